"""Each layout is trained on, scored and labelled with no option that names it."""

import json

import numpy as np
import pytest
from layout_files import COLORS, POINTS, e57, nuscenes, pointcept, put
from sample_files import axes, ply_of

from sparsepool.data import read
from sparsepool.segment.cli import main


def s3dis(root):
    pointcept(root / "Area_1/hallway_1", color=COLORS, segment=[[0], [12], [-1], [7]])


def own(root):
    pointcept(root / "drive", strength=[[0], [0.5], [1], [0]], segment=[0, 99, 99, -1])


def scannet200(root):
    pointcept(root / "scene0000_00", color=COLORS, segment20=[0, 4, -1, 19], segment200=[0, 1, 5, 199])


def mmdetection3d(root):
    put(root / "points/room.bin", np.c_[POINTS, COLORS].astype("<f4"))
    put(root / "semantic_mask/room.bin", np.int64([0, 1, 2, 2]))


def semantic3d(root):
    put(root / "a_intensity_rgb.txt", "".join(f"{x} {y} {z} -{x * 99:.0f} 255 0 51\n" for x, y, z in POINTS))
    put(root / "a_intensity_rgb.labels", "0\n5\n8\n1\n")


def dales(root):
    put(root / "a.ply", ply_of(axes(POINTS) | {"sem_class": np.int32([2, 1, 7, 8])}, "testing"))


def paris_lille(root):
    ids = {"label": np.uint32([1, 2, 3, 4]), "class": np.uint32([202020000, 304020000] * 2)}
    put(root / "a.ply", ply_of(axes(POINTS) | ids))


def command(*args):
    assert main([*map(str, args), "--device", "cpu"]) == 0


def train(scans, run, *options):
    command("train", scans, "--model", "tiny", "--steps", 1, "--voxel-size", 1, "--out", run, *options)


@pytest.mark.parametrize(
    ("write", "options", "classes", "scored"),
    [
        (s3dis, [], 13, 3),
        (own, [], 2, 3),
        (scannet200, ["--classes", "scannet200"], 200, 4),
        (nuscenes, [], 16, 6),
        (mmdetection3d, [], 3, 4),
        (semantic3d, [], 8, 3),
        (dales, ["--classes", "dales"], 8, 4),
        (paris_lille, [], 2, 4),
    ],
)
def test_layout(tmp_path, capsys, write, options, classes, scored):
    scans, run = tmp_path / "scans", tmp_path / "run"
    write(scans)
    train(scans, run, *options)
    capsys.readouterr()
    command("evaluate", run, scans, "--json")
    confusion = np.array(json.loads(capsys.readouterr().out)["confusion"])
    assert (len(confusion), confusion.sum()) == (classes, scored)
    command("predict", run, scans, "--out", tmp_path / "out", "--format", ".ply")
    cloud = read(min((tmp_path / "out").iterdir()))
    assert cloud.predicted and cloud.points == pytest.approx(POINTS)


def test_e57_with_a_missing_return_becomes_laz(tmp_path):
    dales(tmp_path / "scans")
    train(tmp_path / "scans", tmp_path / "run")
    site = e57(tmp_path / "site.e57")
    command("predict", tmp_path / "run", site, "--out", tmp_path / "site.laz")
    cloud = read(tmp_path / "site.laz")
    np.testing.assert_allclose(cloud.points, read(site).points, rtol=0, atol=0.01)
    assert set(cloud.labels) <= {1, 2, 7, 8}
