import errno
import sys

import laspy
import numpy as np
import pytest
import torch
from las_files import las_bytes
from sample_files import COLORS, CSV, FILES, LABELS, POINTS, axes, classes_of, label, ply_of, save, scatter

from sparsepool.data import Cloud, find_scans, read, write_scannet
from sparsepool.data.atomic import atomically
from sparsepool.data.formats import ply
from sparsepool.data.writing import LABEL_SUFFIXES, check_writable

WITH_FIELDS = ["out.ply", "out.las", "out.laz"]


def test_other_formats_become_las(tmp_path):
    (tmp_path / "in.csv").write_text("x,y,z,r,g,b\n6000000.125,2,3,255,0,51\n6000900,5,6,0,0,0\n")
    cloud = read(label(tmp_path / "in.csv", tmp_path / "out.laz", [40, 2]))
    assert cloud.points == pytest.approx(np.array([[6000000.125, 2, 3], [6000900, 5, 6]]), abs=1e-6)
    assert cloud.labels.tolist() == [40, 2] and cloud.colors[0] == pytest.approx([1, 0, 0.2])


def test_every_row_of_the_input_gets_a_label(tmp_path):
    source = tmp_path / "in.xyz"
    source.write_text("1 2 3\nnan nan nan\n4 5 6\n")
    assert label(source, tmp_path / "a.txt", [39, 5]).read_text() == "39\n0\n5\n"
    assert np.fromfile(label(source, tmp_path / "a.label", [39, 5]), "<u4").tolist() == [39, 0, 5]
    assert np.load(label(source, tmp_path / "a.npy", [39, 5])).tolist() == [39, 0, 5]
    assert ply.read(label(source, tmp_path / "a.ply", [39, 5])).columns["label"].tolist() == [39, 0, 5]
    cloud = read(tmp_path / "a.ply")
    assert cloud.points.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert cloud.colors is None  # They show the classes.
    assert read(label(source, tmp_path / "a.laz", [39, 5])).labels.tolist() == [39, 5]


def test_outputs_that_cannot_be_written_are_refused_early(tmp_path):
    with pytest.raises(ValueError, match="classes up to 31, not 40"):
        check_writable(tmp_path / "out.las", save(tmp_path, "in.las", las_bytes()), classes_of(2, 40))
    with pytest.raises(ValueError, match="no benchmark file"):
        check_writable(tmp_path / "out.txt", tmp_path / "scene0000_00_vert.npy", classes_of(1))
    with pytest.raises(ValueError, match="must end in"):
        check_writable(tmp_path / "out.obj", tmp_path / "in.las", classes_of(1))


def test_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomically(path) as partial:
        partial.write_text("ne")
        raise OSError("the disk is full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("color", "label"), [(255, 1), (-0.5, 1), (np.nan, 1), (1, -1), (1, 65536)])
def test_values_that_a_scannet_file_would_wrap_are_refused(tmp_path, color, label):
    with pytest.raises(ValueError, match="must be from 0 to"):
        write_scannet(tmp_path, "a", Cloud(np.zeros((1, 3)), np.full((1, 3), color), np.array([label])))
    assert not list(tmp_path.iterdir())


def test_a_row_without_a_point_gets_no_class_where_0_is_one(tmp_path):
    source = save(tmp_path, "in.xyz", "1 2 3\nnan nan nan\n4 5 6\n")
    assert label(source, tmp_path / "a.txt", [0, 5]).read_text() == "0\n-1\n5\n"
    assert np.load(label(source, tmp_path / "a.npy", [0, 5])).tolist() == [0, -1, 5]
    assert ply.read(label(source, tmp_path / "a.ply", [0, 5])).columns["label"].tolist() == [0, -1, 5]
    assert np.fromfile(label(source, tmp_path / "a.label", [0, 5]), "<u4").tolist() == [0, 65535, 5]


@pytest.mark.parametrize("out", WITH_FIELDS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_keeps_its_points_and_colours(tmp_path, name, out):
    cloud = read(label(save(tmp_path, name, FILES[name]), tmp_path / out, [5, 5, 9]))
    assert cloud.points == pytest.approx(POINTS) and cloud.colors == pytest.approx(COLORS / 255)
    assert cloud.labels.tolist() == [5, 5, 9] and cloud.predicted


@pytest.mark.parametrize("out", WITH_FIELDS)
@pytest.mark.parametrize("name", ["little.ply", "scan.laz", "table.csv"])
def test_a_named_field_leaves_the_truth_alone(tmp_path, name, out):
    options = {"field": "Guess", "extra": {"confidence": np.float32([0.5, 0.25, 1])}}
    cloud = read(label(save(tmp_path, name, FILES[name]), tmp_path / out, [5, 5, 304020000], **options))
    assert np.array_equal(cloud.labels, LABELS) and not cloud.predicted
    assert cloud.fields["guess"].tolist() == [5, 5, 304020000]
    assert cloud.fields["confidence"].tolist() == [0.5, 0.25, 1]


@pytest.mark.parametrize("out", WITH_FIELDS)
def test_predicting_again_replaces_only_what_was_predicted(tmp_path, out):
    confidence = {"confidence": np.ones(3, np.float32)}
    first = label(save(tmp_path, "a.csv", CSV), tmp_path / out, [5, 5, 9], extra=confidence)
    second = label(first, tmp_path / f"2{out}", [1, 2, 3], field="guess")
    cloud = read(label(second, tmp_path / f"3{out}", [3, 2, 1], field="guess"))
    assert cloud.predicted and cloud.labels.tolist() == [5, 5, 9]
    assert cloud.fields["guess"].tolist() == [3, 2, 1] and "confidence" not in cloud.fields


@pytest.mark.parametrize("out", WITH_FIELDS)
def test_intensity_normals_and_other_fields_are_kept(tmp_path, out):
    columns = {"scalar_Intensity": [7, 900, 65535], "nx": [1, 0, 0], "ny": [0, 1, 0], "nz": [0, 0, 1]}
    columns |= {"gps_time": [0.5, 1.5, 2.5], "user_data": [1, 2, 300], "roughness": [0.25, 0.5, np.nan]}
    columns = {name: np.float32(values) for name, values in columns.items()}
    cloud = read(label(save(tmp_path, "in.ply", ply_of(axes(POINTS) | columns)), tmp_path / out, [2, 6, 2]))
    assert cloud.intensity.tolist() == [7, 900, 65535] and np.array_equal(cloud.normals, np.eye(3))
    assert cloud.fields["gps_time"].tolist() == [0.5, 1.5, 2.5]
    assert cloud.fields["user_data" if out == "out.ply" else "source_user_data"].tolist() == [1, 2, 300]
    np.testing.assert_array_equal(cloud.fields["roughness"], columns["roughness"])


def test_a_new_las_file_is_valid_and_has_the_intensity_that_it_cannot_hold(tmp_path):
    source = save(tmp_path, "a.csv", "x,y,z,intensity,return_number\n1,2,3,0.25,0\n4,5,6,1,0\n")
    data = laspy.read(label(source, tmp_path / "a.las", [2, 6]))
    assert data.header.global_encoding.wkt and data.header.number_of_points_by_return[0] == 2
    assert list(data.return_number) == list(data.number_of_returns) == [1, 1]
    assert (data.intensity.tolist(), data.source_intensity.tolist()) == ([16384, 65535], [0.25, 1])


def test_ply_keeps_faces_lists_comments_and_the_objects_numbers(tmp_path):
    columns = axes(scatter(4)) | {"label": np.uint32([1, 2, 3, 4]), "class": np.uint32([7, 7, 8, 8])}
    content = ply_of(columns, faces=[(0, 1, 2), (0, 1, 2, 3)]).replace(b"1.0\n", b"1.0\ncomment Hall 2\n", 1)
    path = label(save(tmp_path, "in.ply", content), tmp_path / "out.ply", [5, 5, 9, 9])
    assert path.read_bytes().endswith(content[-30:]) and b"comment Hall 2\n" in path.read_bytes()
    cloud = read(path)
    assert (cloud.labels.tolist(), cloud.fields["source_label"].tolist()) == ([5, 5, 9, 9], [1, 2, 3, 4])


def test_a_scan_without_colours_is_painted_by_class(tmp_path):
    path = label(save(tmp_path, "in.xyz", "1 2 3\n"), tmp_path / "out.ply", [2])
    painted = ply.load(path).vertices.properties
    assert [painted[name][0] for name in ("red", "green", "blue")] == [255, 0, 0]


@pytest.mark.parametrize("out", [*WITH_FIELDS, "out.npy"])
def test_kept_points_have_their_own_class(tmp_path, out):
    source = save(tmp_path, "scan.las", FILES["scan.las"])
    path = label(source, tmp_path / out, [5, 5, 9], keep=np.array([False, True, False]))
    assert (np.load(path) if out == "out.npy" else read(path).labels).tolist() == [5, 6, 9]


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("a.copc.laz", {}, "no COPC index"),
        ("a.txt", {"extra": ["confidence"]}, "no room for confidence"),
        ("a.ply", {"extra": ["confidence"]}, "has a field confidence already"),
        ("a.ply", {"field": "Class"}, "read back as the scan's own"),
        ("a.ply", {"field": "my classes"}, "a letter and up to 31"),
        ("a.las", {"field": "user_data"}, "user_data already"),
    ],
)
def test_no_field_is_lost_to_a_new_one(tmp_path, out, options, cause):
    source = save(tmp_path, "in.csv", "x,y,z,confidence\n1,2,3,4\n")
    with pytest.raises(ValueError, match=cause):
        check_writable(tmp_path / out, source, classes_of(1), **options)


def test_predictions_are_left_out_of_a_folder_that_has_other_scans(tmp_path):
    source = save(tmp_path, "scan.las", FILES["scan.las"])
    marked = [
        label(source, tmp_path / f"pred/scan{suffix}", [5, 5, 9]) for suffix in (".las", ".laz", ".ply")
    ]
    for suffix in ".label", ".npy", ".txt":
        label(source, tmp_path / f"pred/scan{suffix}", [5, 5, 9])
    with pytest.warns(UserWarning, match="predictions, 3 in all"):
        assert find_scans(tmp_path) == [source]
    assert find_scans(tmp_path / "pred") == find_scans(*marked) == marked
    assert find_scans(tmp_path, predictions=True) == [*marked, source]
    assert not read(source).predicted


@pytest.mark.parametrize(
    ("scan", "out"),
    [
        ("08/velodyne/0.bin", "08/labels/0.label"),
        ("08/velodyne/0.pcd.bin", "08/velodyne/0.LABEL"),
        ("room/coord.npy", "room/segment.npy"),
        ("a_vert.npy", "a_sem_label.npy"),
        ("a_vh_clean_2.ply", "a_vh_clean_2.labels.ply"),
    ],
)
def test_a_prediction_is_never_put_where_the_truth_belongs(tmp_path, scan, out):
    (tmp_path / scan).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / scan).touch()
    with pytest.raises(ValueError, match="would be read as the truth of"):
        check_writable(tmp_path / out, tmp_path / "other.xyz", classes_of(1))
    check_writable(tmp_path / "08/predictions" / (tmp_path / out).name, tmp_path / "other.xyz", classes_of(1))


def refused_by_the_system(write):
    """The error of a write that may fill 5,000 bytes."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    return caught.value.errno, caught.value.filename


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
@pytest.mark.parametrize("suffix", [*LABEL_SUFFIXES, ".pt"])
def test_a_failed_write_tells_its_cause_and_leaves_nothing(tmp_path, suffix):
    source, path = save(tmp_path, "in.las", las_bytes(count=20_000)), tmp_path / f"out{suffix}"

    def save_tensor():
        with atomically(path) as partial, partial.open("wb") as file:
            torch.save(torch.ones(20_000), file)

    write = save_tensor if suffix == ".pt" else lambda: label(source, path, [2] * 20_000)
    assert refused_by_the_system(write) == (errno.EFBIG, str(path))
    assert list(tmp_path.iterdir()) == [source]
