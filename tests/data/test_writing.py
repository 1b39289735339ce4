import laspy
import numpy as np
import pytest

from sparsepool.data import Classes, Cloud, read, write_scannet
from sparsepool.data.formats import ply
from sparsepool.data.writing import atomically, check_writable, write_labels

PALETTE = np.linspace(0, 1, 3 * 256).reshape(256, 3)


def classes_of(*ids):
    return Classes(tuple(map(int, ids)), tuple(map(str, ids)))


def label(source, path, labels, **options):
    classes = classes_of(*dict.fromkeys(labels))
    write_labels(
        path, source, read(source), np.array(labels), classes, colors=PALETTE[list(classes.ids)], **options
    )
    return path


def survey(path, point_format):
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.add_extra_dim(laspy.ExtraBytesParams("echo", "f4"))
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["Lambert-93"]'))
    data = laspy.LasData(header)
    data.x, data.y, data.z = np.arange(9).reshape(3, 3) + 6e6
    data.intensity, data.echo, data.withheld = [7, 8, 9], [0.5, 1.5, 2.5], [1, 0, 1]
    data.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 1, record_data=b"notes")])
    data.write(path)
    return path


def assert_only_classes_changed(source, path, labels):
    before, after = laspy.read(source), laspy.read(path)
    assert np.array_equal(after.classification, labels)
    assert np.array_equal(after.xyz, before.xyz)
    for name in set(before.point_format.dimension_names) - {"classification"}:
        assert np.array_equal(after[name], before[name]), name
    assert after.header.are_points_compressed == (path.suffix.lower() == ".laz")
    return after


@pytest.mark.parametrize(("name", "point_format"), [("out.las", 1), ("OUT.LAZ", 6)])
def test_las_keeps_its_fields_and_coordinate_system(tmp_path, name, point_format):
    source = survey(tmp_path / "in.laz", point_format)
    after = assert_only_classes_changed(source, label(source, tmp_path / name, [2, 6, 5]), [2, 6, 5])
    assert after.vlrs.get("WktCoordinateSystemVlr")[0].string == 'PROJCS["Lambert-93"]'
    assert after.evlrs[0].record_data == b"notes"


def test_las_files_of_other_tools_can_be_relabelled(tmp_path, real_data):
    for source in (real_data / "formats/las").iterdir():
        labels = np.arange(len(read(source))) % 7
        assert_only_classes_changed(
            source, label(source, tmp_path / source.name.replace(".copc", ""), labels), labels
        )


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


def test_outputs_that_cannot_be_written_are_refused_early(tmp_path):
    with pytest.raises(ValueError, match="classes up to 31, not 40"):
        check_writable(tmp_path / "out.las", survey(tmp_path / "in.las", 1), classes_of(2, 40))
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
