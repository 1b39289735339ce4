"""Training, scoring and labelling in the commonest layouts. tests/data has the others."""

from dataclasses import replace

import laspy
import numpy as np
import pytest
from rooms import (
    NAMES,
    QUICK,
    accuracy,
    evaluate,
    room,
    run,
    splits,
    write_kitti,
    write_pointcept,
    write_rooms,
    write_votenet,
)

from sparsepool import segment
from sparsepool.data import SCANNET20, find_scans, read
from sparsepool.segment import runs


@pytest.mark.parametrize(("write", "suffix"), [(write_pointcept, ".txt"), (write_votenet, ".ply")])
def test_prepared_layouts_end_to_end(tmp_path, capsys, write, suffix):
    data, out = write_rooms(tmp_path / "data", write), tmp_path / "run"
    run("train", *splits(data), *QUICK, "--steps", 3, "--augment", "elastic", "--mix", 0.5, "--out", out)
    assert runs.read(out).description.inputs == (("colors", "normals") if suffix == ".txt" else ("colors",))
    run("predict", out, data, "--out", tmp_path / "labels")
    path = tmp_path / "labels" / (NAMES[2] + suffix)
    predicted = np.loadtxt(path) if suffix == ".txt" else read(path).labels
    expected = evaluate(capsys, out, data / "scannetv2_val.txt")["accuracy"]
    assert accuracy(predicted, room(2).labels, SCANNET20.ids) == expected


def test_survey_tiles_end_to_end(tmp_path, capsys):
    for seed in range(2):
        cloud, tile = room(seed), laspy.create(point_format=1)
        tile.header.offsets = [7e5, 6e6, 0]
        tile.x, tile.y, tile.z = (cloud.points * 10 + tile.header.offsets).T
        tile.classification = np.select([cloud.labels == 2, cloud.labels == 1], [2, 6], 0)
        tile.intensity = (cloud.colors[:, 0] * 4000).astype(np.uint16)
        tile.write(tmp_path / f"{seed}.laz")
    out = tmp_path / "run"
    run("train", tmp_path / "0.laz", "--model", "tiny", "--steps", 20, "--batch-size", 1, "--out", out)
    description = runs.read(out).description
    assert (description.classes.names, description.inputs) == (
        ("ground", "building"),
        ("intensity",),  # Its return numbers are all 0.
    )
    run("predict", out, tmp_path / "1.laz", "--out", tmp_path / "labelled.laz")
    labelled = laspy.read(tmp_path / "labelled.laz")
    assert np.array_equal(labelled.xyz, tile.xyz)
    found = accuracy(np.array(labelled.classification), np.array(tile.classification), [2, 6])
    assert found == evaluate(capsys, out, tmp_path / "1.laz")["accuracy"] > 0.8


def test_semantickitti_end_to_end(tmp_path):
    cloud = room(0)
    for sequence in ("00", "08"):
        folder = tmp_path / "kitti/sequences" / sequence
        write_kitti(folder, "000000", replace(cloud, labels=np.where(cloud.labels == 2, 60, 252)))
    out = tmp_path / "run"
    run("train", folder, *QUICK, "--classes", "semantickitti", "--steps", 20, "--out", out)
    run("predict", out, tmp_path / "kitti", "--out", tmp_path / "labels")
    for sequence in ("00", "08"):
        predicted = np.fromfile(tmp_path / f"labels/sequences/{sequence}/predictions/000000.label", "<u4")
        assert np.mean(predicted == np.where(cloud.labels == 2, 40, 10)) > 0.85


@pytest.mark.parametrize(("scan", "suffix"), [("aerial/77060_627755.laz", ".laz"), ("offroad", ".label")])
def test_real_scans_end_to_end(real_data, tmp_path, capsys, scan, suffix):
    scan, out, labels = real_data / scan, tmp_path / "run", tmp_path / f"labels{suffix}"
    run("train", scan, *QUICK, "--voxel-size", 1, "--steps", 30, "--batch-size", 1, "--out", out)
    run("predict", out, scan, "--out", labels)
    predicted = read(labels).labels if suffix == ".laz" else np.fromfile(labels, "<u4")
    found = accuracy(predicted, read(scan).labels, runs.read(out).description.classes.ids)
    assert found == evaluate(capsys, out, scan)["accuracy"] > 0.5


def test_model_of_pointcepts_scannet_takes_the_download(tmp_path):
    """A floor and a wall as a mesh, whose normals only Pointcept's form stores."""
    u, v = np.indices((30, 30)).reshape(2, -1) / 10
    points = np.r_[np.c_[u, v, 0 * u], np.c_[0 * u, u, v + 0.1]]
    corner = np.flatnonzero(np.tile((u < 2.85) & (v < 2.85), 2))
    faces = np.r_[np.c_[corner, corner + 30, corner + 1], np.c_[corner + 1, corner + 30, corner + 31]]
    normals, places = np.repeat([[0.0, 0, 1], [1, 0, 0]], 900, axis=0), np.repeat([1, 0], 900)
    for folder in ("pointcept/scene0000_00", "scans"):
        (tmp_path / folder).mkdir(parents=True)
    for name, array in {"coord": points, "normal": normals, "segment20": places}.items():
        np.save(tmp_path / f"pointcept/scene0000_00/{name}.npy", array)
    lines = [
        "ply",
        "format ascii 1.0",
        f"element vertex {len(points)}",
        *(f"property double {axis}" for axis in "xyz"),
    ]
    lines += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header"]
    lines += [" ".join(map(str, row)) for row in (*points.tolist(), *np.insert(faces, 0, 3, axis=1).tolist())]
    (tmp_path / "scans/scene0000_00_vh_clean_2.ply").write_text("\n".join(lines) + "\n")

    segment.train(
        tmp_path / "pointcept", out=tmp_path / "run", model="tiny", voxel_size=0.2, steps=2, workers=0
    )
    assert runs.read(tmp_path / "run").description.inputs == ("normals",)
    model = segment.load(tmp_path / "run")
    prepared, downloaded = (
        model.probabilities(*find_scans(tmp_path / name)) for name in ("pointcept", "scans")
    )
    assert np.abs(prepared - downloaded).mean() < 1e-4
