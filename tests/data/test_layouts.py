import os

import numpy as np
import pytest

from sparsepool.data import SCANNET20, SEMANTICKITTI, Classes, Cloud, find_scans, read, write_scannet
from sparsepool.data.folders import child
from sparsepool.data.layouts import files_of, label_file, scan_name

NAMES = ["scene0000_00", "scene0001_00"]
COLORS = np.array([[255, 0, 51], [0, 102, 0], [1, 2, 3], [9, 9, 9]])
ROOM = Cloud(np.arange(12.0).reshape(4, 3), (COLORS / 255).astype(np.float32), np.array([1, 39, 0, 14]))


def downloaded(root, name):
    write_scannet(root, name, ROOM)
    scan = root / "scans" / name
    (scan / f"{name}.txt").write_text("axisAlignment = 1 0 0 0\n")
    (scan / f"{name}_vh_clean.ply").write_text("ply")
    # The real labelled mesh is painted by class.
    write_scannet(root / ".painted", name, Cloud(ROOM.points, ROOM.colors * 0, ROOM.labels))
    labelled = f"scans/{name}/{name}_vh_clean_2.labels.ply"
    (root / ".painted" / labelled).replace(root / labelled)


def pointcept(root, name):
    (root / "train" / name).mkdir(parents=True)
    for part, array in {"coord": ROOM.points, "color": COLORS, "segment20": [0, 19, -1, 12]}.items():
        np.save(root / "train" / name / part, array)


def votenet(root, name):
    for part, array in {
        "vert": np.hstack([ROOM.points, COLORS]),
        "sem_label": ROOM.labels,
        "bbox": np.eye(7),
    }.items():
        np.save(root / f"{name}_{part}", array)


@pytest.mark.parametrize("write", [downloaded, pointcept, votenet])
def test_every_scannet_layout_gives_the_same_scans(tmp_path, write):
    for name in NAMES:
        write(tmp_path, name)
    scans = find_scans(tmp_path)
    assert [scan_name(scan) for scan in scans] == NAMES
    cloud = read(scans[0])
    assert np.array_equal(cloud.points, ROOM.points) and np.array_equal(cloud.labels, ROOM.labels)
    assert cloud.colors == pytest.approx(ROOM.colors)

    (tmp_path / "val.txt").write_bytes(b"\xef\xbb\xbfscene0001_00\r\n\r\n")
    assert find_scans(tmp_path / "val.txt") == find_scans(tmp_path, tmp_path / "val.txt") == scans[1:]
    assert find_scans(tmp_path) == scans


def test_colour_never_comes_from_the_labelled_mesh(tmp_path):
    downloaded(tmp_path, "a")
    labelled = tmp_path / "scans/a/a_vh_clean_2.labels.ply"
    assert read(labelled).colors == pytest.approx(ROOM.colors)
    assert read(labelled.parent).colors == pytest.approx(ROOM.colors)
    assert set(files_of(labelled)) == {labelled, tmp_path / "scans/a/a_vh_clean_2.ply"}
    (tmp_path / "scans/a/a_vh_clean_2.ply").unlink()
    assert read(labelled).colors is None


def test_semantickitti_sequence(tmp_path):
    sequence = tmp_path / "sequences" / "08"
    for folder in ("velodyne", "labels", "voxels"):
        (sequence / folder).mkdir(parents=True)
    np.arange(12, dtype="<f4").tofile(sequence / "velodyne/000000.bin")
    np.array([252 + (7 << 16), 40, 1], "<u4").tofile(sequence / "labels/000000.label")
    (sequence / "voxels/000000.bin").write_bytes(bytes(16))
    (sequence / "poses.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n")
    (scan,) = find_scans(tmp_path)
    cloud = read(scan)
    assert (cloud.labels.tolist(), cloud.intensity.tolist()) == ([252, 40, 1], [3, 7, 11])
    assert SEMANTICKITTI.index(cloud.labels).tolist() == [0, 8, -1]
    (tmp_path / "val.txt").write_text("08/000000\nsequences/08/velodyne/000000.bin")
    assert find_scans(tmp_path / "val.txt") == [scan]

    np.zeros(2, "<u4").tofile(sequence / "labels/000000.label")
    with pytest.raises(ValueError, match=r"000000\.label has 2 rows for 3 points"):
        read(scan)


def test_a_folder_of_unlabelled_sweeps_is_listed_again_only_when_it_changes(tmp_path, monkeypatch):
    sweeps = [tmp_path / f"{number}.bin" for number in range(9)]
    for sweep in sweeps:
        sweep.touch()
    os.utime(tmp_path, (0, 0))
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    assert not any(map(label_file, sweeps))
    assert listed.count(tmp_path) == 1
    (tmp_path / "3.LABEL").touch()
    assert label_file(sweeps[3]).samefile(tmp_path / "3.LABEL")


def test_a_file_called_labels_is_not_taken_for_their_folder(tmp_path):
    (tmp_path / "labels").touch()
    (tmp_path / "sweeps").mkdir()
    assert label_file(tmp_path / "sweeps/0.bin") is None


def test_plain_folder_holds_other_files_too(tmp_path):
    (tmp_path / "deep").mkdir()
    files = {
        "A.XYZ": "1 2 3",
        "deep/b.txt": "1 2 3",
        "LICENSE.txt": "Free to use.",
        "._c.ply": "",
        "d.jpg": "",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert find_scans(tmp_path, tmp_path / "A.XYZ") == [tmp_path / "A.XYZ", tmp_path / "deep/b.txt"]


@pytest.mark.parametrize(
    ("line", "picked"),
    [
        ("hall", ["Area_1/hall.xyz", "Area_5/hall.xyz"]),
        ("Area_5/hall", ["Area_5/hall.xyz"]),
        (".\\area_5\\HALL.xyz", ["Area_5/hall.xyz"]),
        ("office (1).xyz", ["Area_1/office (1).xyz"]),
    ],
)
def test_split_file_tells_scans_of_one_name_apart_by_their_folders(tmp_path, line, picked):
    root = tmp_path / "Area_5"  # Only the last folders count.
    for name in ("Area_1/hall.xyz", "Area_1/office (1).xyz", "Area_5/hall.xyz"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("1 2 3")
    (root / "val.txt").write_text(line)
    assert find_scans(root / "val.txt") == [root / name for name in picked]


def test_missing_scans_are_named(tmp_path):
    with pytest.raises(ValueError, match="found no scans"):
        find_scans(tmp_path)
    with pytest.raises(ValueError, match="typo: no such file"):
        find_scans(tmp_path / "typo")
    votenet(tmp_path, "a")
    (tmp_path / "split.txt").write_text("a\nb\n")
    with pytest.raises(ValueError, match=r"split\.txt: 1 of the scans .* the first b"):
        find_scans(tmp_path / "split.txt")


def test_labels_outside_the_classes_are_ignored():
    assert SCANNET20.index(np.array([1, 39, 0, 13, -100, 1 << 40])).tolist() == [0, 19, -1, -1, -1, -1]
    with pytest.raises(ValueError, match="different numbers"):
        Classes((1, 1), ("a", "b"))


def test_classes_take_labels_of_any_integer_type_and_no_other():
    assert SCANNET20.index(np.array([1, 39, 255], np.uint8)).tolist() == [0, 19, -1]
    with pytest.raises(TypeError, match="integers"):
        SCANNET20.index(np.array([1.5]))
    for merged in (-1, 1), (2, 3):
        with pytest.raises(ValueError, match="merged"):
            Classes((1,), ("a",), (merged,))


def test_a_new_file_is_found_though_its_folder_kept_its_time(tmp_path, monkeypatch):
    before = tmp_path.stat()
    monkeypatch.setattr("time.time_ns", lambda: before.st_mtime_ns + 10**9)
    assert child(tmp_path, "a.label") is None
    (tmp_path / "A.LABEL").touch()
    os.utime(tmp_path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert child(tmp_path, "a.label").samefile(tmp_path / "A.LABEL")
