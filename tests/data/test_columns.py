"""What a file's columns are taken for."""

import numpy as np
import pytest
from sample_files import POINTS, axes, ply_of, save, scatter

from sparsepool.data import find_scans, read

RNG = np.random.default_rng(0)
COUNT = 1680  # Any of the widths divides the values into rows of four, too.
ROOM, PHOTO = scatter(COUNT), RNG.integers(0, 256, (COUNT, 3))
SWEEP = np.c_[RNG.normal(0, [20, 20, 1], (COUNT, 3)), RNG.random(COUNT)]


def read_npy(folder, *columns):
    return read(save(folder, "a.npy", lambda path: np.save(path, np.column_stack(columns))))


@pytest.mark.parametrize(
    ("table", "found"),
    [
        pytest.param(ROOM, None, id="bare"),
        pytest.param(SWEEP, "intensity", id="kitti"),
        pytest.param(SWEEP * (np.arange(COUNT) % 3 == 0)[:, None], "intensity", id="missing returns"),
        pytest.param(RNG.random((COUNT, 4)), "intensity", id="no pattern"),
        pytest.param(np.c_[SWEEP, np.arange(COUNT) % 32], "intensity", id="nuscenes"),
        pytest.param(np.c_[SWEEP, np.zeros(COUNT)], "intensity", id="zero time"),
        pytest.param(np.c_[SWEEP, RNG.random(COUNT) * 1.5, -np.ones(COUNT)], "intensity", id="waymo"),
        pytest.param(np.c_[SWEEP, np.zeros((COUNT, 2))], "intensity", id="two zero columns"),
        pytest.param(np.c_[ROOM, PHOTO], "colors", id="room"),
        pytest.param(np.c_[ROOM, PHOTO / 255], "colors", id="room of fractions"),
        pytest.param(np.c_[ROOM, np.zeros((COUNT, 3))], None, id="black room"),
        pytest.param(np.c_[SWEEP, PHOTO, np.ones(COUNT)], "intensity", id="eight"),
    ],
)
def test_a_bin_of_any_width_gives_its_points(tmp_path, table, found):
    cloud = read(save(tmp_path, "a.bin", table.astype("<f4").tobytes()))
    assert np.array_equal(cloud.points, table[:, :3].astype(np.float32))
    assert (cloud.colors is not None, cloud.intensity is not None) == (
        found == "colors",
        found == "intensity",
    )


def test_real_sweeps_at_every_width(tmp_path, real_data):
    for path in sorted(real_data.rglob("*.bin")):
        table = np.fromfile(path, "<f4").reshape(-1, 4)
        table = np.c_[table, np.arange(len(table)) % 64, np.zeros(len(table))].astype("<f4")
        for width in 3, 4, 5, 6:
            assert np.array_equal(
                read(save(tmp_path, "a.bin", table[:, :width].tobytes())).points, table[:, :3]
            )


@pytest.mark.parametrize("dtype", ["u1", "<u2", "<i4", "<i8"])
def test_labels_in_a_bin_are_no_scan(tmp_path, dtype):
    scan = save(tmp_path, "a.bin", SWEEP.astype("<f4").tobytes())
    mask = save(tmp_path, "mask.bin", RNG.integers(0, 32, COUNT).astype(dtype).tobytes())
    assert find_scans(tmp_path) == [scan]
    with pytest.raises(ValueError, match=r"mask\.bin: it holds no float32 points"):
        read(mask)


@pytest.mark.parametrize("table", [SWEEP, SWEEP.astype(np.float32)])
def test_a_bin_of_float64_is_refused(tmp_path, table):
    with pytest.raises(ValueError, match="float64"):
        read(save(tmp_path, "a.bin", table.astype("<f8").tobytes()))


@pytest.mark.parametrize("ids", [np.arange(13), np.array([0, 40, 252, 259]), np.array([-1, 3, 304020000])])
@pytest.mark.parametrize("colors", [PHOTO, PHOTO / 255, PHOTO / 127.5 - 1])
def test_seven_columns_that_end_in_a_few_labels(tmp_path, colors, ids):
    labels = RNG.choice(ids, COUNT)
    cloud = read_npy(tmp_path, ROOM, colors, labels)
    assert np.array_equal(cloud.labels, labels) and cloud.colors == pytest.approx(PHOTO / 255, abs=1e-6)


@pytest.mark.parametrize("intensity", [RNG.random(COUNT), RNG.integers(0, 65536, COUNT), -PHOTO[:, 0]])
def test_seven_columns_that_end_in_colours(tmp_path, intensity):
    cloud = read_npy(tmp_path, ROOM, intensity, PHOTO)
    assert cloud.labels is None and cloud.colors == pytest.approx(PHOTO / 255)


@pytest.mark.parametrize("rows", [20, COUNT])
@pytest.mark.parametrize("scale", [1, 255])
def test_blue_is_never_a_label(tmp_path, rows, scale):
    with pytest.raises(ValueError, match=r"7 columns without a header.*structured array"):
        read_npy(tmp_path, ROOM[:rows], RNG.integers(0, 256, (rows, 4)) / scale)


def test_seven_columns_with_returns(tmp_path):
    returns, labels = np.tile([[1, 1], [1, 2], [2, 2]], (COUNT // 3, 1)), np.arange(COUNT) % 9
    cloud = read_npy(tmp_path, ROOM, RNG.integers(0, 65536, COUNT), returns, labels)
    assert cloud.colors is None and np.array_equal(cloud.labels, labels)


@pytest.mark.parametrize(
    "content",
    [
        "1,5401.25,3020.5,12.1\n2,5402.75,3021.5,12.3\n",
        "101 5401.25 3020.5 12.1 255 0 0\n205 5402.75 3021.5 12.3 0 0 0\n",
        "".join(f"{i} {5401250 + i * i} {3020500 - i} 12100\n" for i in range(12)),
        "".join(f"{i * 7 % 12} 5401.{i}5 3020.{i}5 12.1\n" for i in range(12)),
    ],
    ids=["few", "coloured", "millimetres", "shuffled"],
)
def test_a_points_number_is_not_its_x(tmp_path, content):
    with pytest.raises(ValueError, match="first column looks like the points' numbers"):
        read(save(tmp_path, "a.txt", content))


def test_a_surveyors_list_with_remarks_is_not_passed_over(tmp_path):
    path = save(tmp_path, "a.csv", "1,5401.25,3020.5,12.1,TREE\n")
    assert find_scans(tmp_path) == [path]


@pytest.mark.parametrize("content", ["0,1,2\n1.5,2,3\n", ",0,1,2\n0,1.5,2,3\n", "0\t1\t2\t3\n1.5\t2\t3\t9\n"])
def test_the_numbers_that_pandas_gives_columns_are_no_point(tmp_path, content):
    assert read(save(tmp_path, "a.csv", content)).points.tolist() == [[1.5, 2, 3]]


def test_0_1_2_above_whole_numbers_is_ambiguous(tmp_path):
    with pytest.raises(ValueError, match="line 1 may be a point or the columns' numbers"):
        read(save(tmp_path, "a.csv", "0,1,2\n3,4,5\n"))


@pytest.mark.parametrize("gap", ["", " ", '""', "NA", "nan"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_an_empty_cell_is_a_missing_value(tmp_path, delimiter, gap):
    rows = ["label x y z class intensity", "_ 1 2 3 2.0 _", "_ 4 5 6 _ 7", "_ _ _ _ 3 _"]
    content = "\n".join(delimiter.join(row.split()).replace("_", gap) for row in rows)
    cloud = read(save(tmp_path, "a.csv", content))
    assert (cloud.labels.tolist(), cloud.finite.tolist()) == ([2, -1], [True, True, False])
    np.testing.assert_array_equal(cloud.intensity, [np.nan, 7])


@pytest.mark.parametrize(
    ("header", "units"),
    [
        ("x,y,z", None),
        ("X (ft),Y (ft),Z (m)", (0.3048, 1)),
        ("x[mm],y[mm],z", (0.001, 0.001)),
        ("Easting,Northing,Elevation\nUS survey feet,US survey feet,ft", (1200 / 3937, 0.3048)),
        ("x,y,z\n[cm],[cm],[cm]", (0.01, 0.01)),
        ("x,y,z\n°,°,m", "degrees"),
    ],
)
def test_units_in_a_text_header(tmp_path, header, units):
    cloud = read(save(tmp_path, "a.csv", f"{header}\n1,2,3\n".encode("cp1252")))
    assert cloud.points.tolist() == [[1, 2, 3]]
    assert ("degrees" if cloud.degrees else cloud.units) == units


@pytest.mark.parametrize("stray", [b"\0", b"\x81", b"\xb0", b"\xff"])
def test_a_stray_byte_is_reported_with_its_line(tmp_path, stray):
    content = b"x,y,z\n" + b"1.5,2.5,3.5\n" * 9000 + b"1.5,2" + stray + b"5,3.5\n1,2,3\n"
    with pytest.raises(ValueError, match="line 9002"):
        read(save(tmp_path, "a.csv", content))


OBJECTS, KINDS = np.arange(600, dtype="u4") // 2, np.arange(600, dtype="u4") // 200 + 2


@pytest.mark.parametrize(
    "columns",
    [
        {"label": OBJECTS, "class": KINDS},
        {"label": OBJECTS // 100, "scalar_class": KINDS},
        {"label": OBJECTS, "classification": KINDS},
        {"label": KINDS, "classification": np.ones(600, "u1")},
        {"label": KINDS, "class": np.zeros(600, "u1")},
        {"label": KINDS, "classification": KINDS},
        {"sem_class": KINDS, "ins_class": OBJECTS},
    ],
    ids=" ".join,
)
def test_the_classes_among_several_label_columns(tmp_path, columns):
    assert np.array_equal(read(save(tmp_path, "a.ply", ply_of(axes(scatter(600)) | columns))).labels, KINDS)


def test_two_columns_of_different_classes_are_refused(tmp_path):
    columns = axes(scatter(600)) | {"label": KINDS, "classification": KINDS % 2 + 1}
    with pytest.raises(ValueError, match="either of the columns label and classification"):
        read(save(tmp_path, "a.ply", ply_of(columns)))


def read_colors(folder, values):
    return read(save(folder, "a.ply", ply_of(axes(POINTS) | dict.fromkeys(("r", "g", "b"), values)))).colors


@pytest.mark.parametrize(
    "values",
    [
        np.float32([-1, -0.6, 1]),
        np.float32([-0.01, 0.2, 1.3]),
        np.float32([0, 51, 256]),
        np.int8([0, 51, -1]),
        np.uint32([0, 13107, 65535]),
    ],
    ids=str,
)
def test_colours_in_every_usual_range(tmp_path, values):
    assert read_colors(tmp_path, values)[:, 0] == pytest.approx([0, 0.2, 1])


@pytest.mark.parametrize("values", [[-2.1, 0, 2.6], [-128, 0, 127], [0, 1, 1e6]])
def test_colours_in_no_known_range_are_refused(tmp_path, values):
    with pytest.raises(ValueError, match="its colours run from"):
        read_colors(tmp_path, np.float32(values))
