import json
import struct
import sys
import tracemalloc
from pathlib import Path

import laspy
import numpy as np
import pytest
from sample_files import AS_PEOPLE_SAVE_THEM, COLORS, CSV, FILES, LABELS, POINTS, ROWS, ply, save

from sparsepool.data import read


@pytest.mark.parametrize("name", FILES | AS_PEOPLE_SAVE_THEM)
def test_every_form_gives_the_same_cloud(tmp_path, name):
    cloud = read(save(tmp_path, name, (FILES | AS_PEOPLE_SAVE_THEM)[name]))
    assert (cloud.points.dtype, cloud.colors.dtype, cloud.labels.dtype) == (np.float64, np.float32, np.int64)
    assert np.array_equal(cloud.points, POINTS) and np.array_equal(cloud.labels, LABELS)
    assert cloud.colors == pytest.approx(COLORS / 255)


@pytest.mark.parametrize(
    ("name", "content", "found"),
    [
        ("a.xyz", "1 2 3\n4 5 6\n", set()),
        ("a.xyz", "1,5 2,5 3 -7\n", {"intensity"}),
        ("a.xyz", "1 2 3 0 0.6 0.8\n", {"normals"}),
        ("a.xyz", "1 2 3 0.2 0.6 0.2\n", {"colors"}),
        ("a.xyz", "1 2 3 0 0.6 -0.8 10 20 30\n", {"normals", "colors"}),
        ("a.xyz", "1 2 3 10 20 30 255\n", {"colors"}),
        ("a.txt", "1 2 3 -900 10 20 30\n", {"intensity", "colors"}),
        ("a.pts", "1\n1 2 3 40 10 20 30\n1\n1 2 3 40 10 20 30\n", {"intensity", "colors"}),
    ],
)
def test_columns_without_a_header_are_known_by_their_content(tmp_path, name, content, found):
    cloud = read(save(tmp_path, name, content))
    assert {
        key for key in ("colors", "normals", "intensity", "labels") if getattr(cloud, key) is not None
    } == found


def test_rows_that_are_not_finite_are_left_out_and_remembered(tmp_path):
    cloud = read(
        save(tmp_path, "a.csv", "x,y,z,label,time\n1,2,3,4,5\nnan,2,3,nan,6\n1,2,inf,7,7\n3,2,1,9,8\n")
    )
    assert cloud.points.tolist() == [[1, 2, 3], [3, 2, 1]]
    assert (cloud.labels.tolist(), cloud.fields["time"].tolist()) == ([4, 9], [5, 8])
    assert cloud.finite.tolist() == [True, False, False, True]


def test_point_whose_label_is_nan_has_no_class(tmp_path):
    assert read(save(tmp_path, "a.csv", "x,y,z,label\n1,2,3,nan\n1,2,4,2\n")).labels.tolist() == [-1, 2]


def test_nuscenes_sweep_has_five_columns(tmp_path):
    cloud = read(save(tmp_path, "a.pcd.bin", np.arange(20, dtype="<f4").tobytes()))
    assert (cloud.points[1].tolist(), cloud.intensity[1], cloud.fields["ring"][1]) == ([5, 6, 7], 8, 9)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.obj", "v 1 2 3", "expected one of .ply"),
        ("a.txt", "", "it is empty"),
        ("a.txt", "Free to use.", "neither a header"),
        ("a.txt", ROWS, "7 columns without a header"),
        ("a.txt", "1 2\n3 4\n", "at least the 3 columns"),
        ("a.csv", "lat,lon,alt\n1,2,3\n", "neither a header with x, y and z"),
        ("a.csv", "x,y,z\n", "no points"),
        ("a.csv", "x,y,z\n1,2,3\n4,5\n", "line 3"),
        ("a.csv", "x,y,z\n1,2,3\n#N/A,5,6\n", "line 3"),
        ("a.csv", "x,y,z\n1,5,2,5,3,5\n", "names 3 columns, but the rows have 6"),
        ("a.txt", "Points in x y z order\n1 2 3\n", "line 1 names 6 columns, but the rows have 3"),
        ("a.csv", "x;y;z\n1;2.5;3\n1,234;2;3\n4;5;6\n", "line 3, '1,234;2;3': .*both points and commas"),
        ("a.csv", "x,y,z,X\n1,2,3,4\n", "more than one column"),
        ("a.csv", "x,y,z,label\n1,2,3,0.5\n", "whole numbers"),
        ("a.pts", "3\n1 2 3\n4 5 6\n", "promises 3 points"),
        ("a.ply", ply("ascii").replace(b"255", b"256"), "does not fit"),
        ("a.ply", ply("ascii") + ROWS.encode(), "more than the 3 vertices"),
        ("a.ply", ply("binary_big_endian") + bytes(16), "more than the 3 vertices"),
        ("a.npy", lambda path: np.save(path, np.ones((3, 100))), r"\[3, 100\]. Transpose"),
        ("a.bin", bytes(20), "no multiple of 16"),
        ("a.las", CSV, "no LAS file"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "no plain NumPy array"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_refusal_names_the_file_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read(save(tmp_path, name, content))


@pytest.mark.parametrize("name", [name for name in FILES if name != "table.csv"])
def test_truncated_file_is_refused(tmp_path, name):
    whole = save(tmp_path, name, FILES[name]).read_bytes()
    for size in range(0, len(whole) - 2, 7):
        with pytest.raises(ValueError, match=name):
            read(save(tmp_path, name, whole[:size]))


@pytest.mark.parametrize("name", [name for name in FILES if name != "table.csv"])
def test_nothing_is_allocated_for_a_false_promise(tmp_path, name):
    content = save(tmp_path, name, FILES[name]).read_bytes()
    if name.startswith("scan"):
        content = content[:107] + struct.pack("<I", 4_000_000_000) + content[111:]
    for count in (b"vertex 3", b"POINTS 3"):
        content = content.replace(count, count + b"000000000")
    path = save(tmp_path, name, content.replace(b"(3, 7), }         ", b"(3000000000, 7), }"))
    tracemalloc.start()
    with pytest.raises(ValueError, match="truncated"):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_laz_with_a_false_count_of_chunks_is_refused(tmp_path):
    content = bytearray(save(tmp_path, "scan.laz", FILES["scan.laz"]).read_bytes())
    (table,) = struct.unpack_from("<q", content, *struct.unpack_from("<I", content, 96))
    struct.pack_into("<I", content, table + 4, 4_000_000_000)
    with pytest.raises(ValueError, match="promises 4,000,000,000"):
        read(save(tmp_path, "scan.laz", content))


def test_laz_with_a_false_size_of_points_is_refused(tmp_path):
    content = bytearray(save(tmp_path, "scan.laz", FILES["scan.laz"]).read_bytes())
    (points,) = struct.unpack_from("<I", content, 96)
    content[points - 16] = 1  # The compression record ends with three items: type, size and version.
    with pytest.raises(ValueError, match="damaged"):
        read(save(tmp_path, "scan.laz", content))


@pytest.mark.parametrize("point_format", range(6, 11))
def test_laz_with_a_false_length_in_its_last_chunk_is_refused(tmp_path, point_format):
    data = laspy.create(point_format=point_format)
    data.add_extra_dim(laspy.ExtraBytesParams("echo", "u2"))
    data.x = np.arange(50_002.0)  # A chunk holds 50,000.
    data.write(tmp_path / "a.laz", laz_backend=laspy.LazBackend.Lazrs)
    assert np.array_equal(read(tmp_path / "a.laz").points, data.xyz)

    content = bytearray((tmp_path / "a.laz").read_bytes())
    last_chunk = content.rindex(data.points.array[50_000].tobytes())
    struct.pack_into("<I", content, last_chunk + data.point_format.size + 4, 4_000_000_000)
    with pytest.raises(ValueError, match="a chunk of 2 points ends at byte 4,000,"):
        read(save(tmp_path, "a.laz", content))


@pytest.mark.parametrize("name", FILES)
def test_a_plain_install_reads_all_but_las_and_compressed_pcd(tmp_path, monkeypatch, name):
    path = save(tmp_path, name, FILES[name])
    for module in "laspy", "lazrs", "lzf", "pye57", "pyproj":
        monkeypatch.setitem(sys.modules, module, None)
    if package := {"scan.las": "laspy", "scan.laz": "laspy", "compressed.pcd": "python-neo-lzf"}.get(name):
        with pytest.raises(ModuleNotFoundError, match=f"{name}: .*pip install .?{package}"):
            read(path)
    else:
        assert np.array_equal(read(path).points, POINTS)


def test_files_of_other_tools(real_data):
    folder = real_data / "formats"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        if "refuse" in expected:
            with pytest.raises(ValueError, match=Path(name).name):
                read(folder / name)
            continue
        cloud = read(folder / name)
        found = len(cloud), cloud.colors is not None, cloud.labels is not None
        assert found == (expected["points"], expected["colour"], expected["labels"]), name
        assert cloud.points.min(0) == pytest.approx(expected["min"], rel=1e-12), name
        assert cloud.points.max(0) == pytest.approx(expected["max"], rel=1e-12), name
