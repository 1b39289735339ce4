"""Whatever the bytes, `read` gives a sound cloud that can be written, or a ValueError that names the file."""

import itertools
import os
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from las_files import descriptor, extra_bytes, geo_keys, las_bytes
from sample_files import AS_PEOPLE_SAVE_THEM, COLORS, FILES, POINTS, ROWS, label, save, with_views

from sparsepool.data import find_scans, read

SEEDS = {
    **FILES,
    **{name: AS_PEOPLE_SAVE_THEM[name] for name in ("german.csv", "wide.txt", "units.txt", "named_rows.csv")},
    "counted.pts": f"3\n{ROWS}",
    "lists.ply": with_views("binary_little_endian", (2, 0, 3)),
    "text_lists.ply": with_views("ascii", (2, 0, 3)),
    "fields.las": las_bytes(
        4,
        9,
        3,
        vlrs=[geo_keys({3072: 2263}), extra_bytes(descriptor(b"a", 1, no_data=1))],
        extra=COLORS,
        waves=b"1",
    ),
    "sweep.bin": np.ones((3, 4), "<f4").tobytes(),
    "records.npy": lambda path: np.save(path, np.rec.fromarrays(POINTS.T, names="x,y,z")),
}
WORDS = [
    *(b"0", b"1", b"-1", b"2", b"8", b"255", b"65535", b"4294967296", b"9" * 30, b"1e999", b"nan", b"0.5"),
    *(b"x", b"rgb", b"red", b"label", b"list", b"double", b"vertex", b"element", b"ascii", b"binary", b"_"),
    *(b"F", b"U", b"", b" ", b"\n", b"\r", b"\t", b",", b";", b'"', b"#", b"\0", b"\xff" * 4, "²".encode()),
]
PLACE = st.integers(0, 1000)
EDITS = st.lists(
    st.tuples(
        st.sampled_from(["word", "overwrite", "insert", "repeat line", "drop line", "cut"]),
        PLACE,
        st.sampled_from(WORDS) | st.binary(min_size=1, max_size=4),
    ),
    min_size=1,
    max_size=3,
)
fuzz = settings(
    max_examples=int(os.environ.get("SPARSEPOOL_FUZZ", 100)), derandomize=True, deadline=None, database=None
)


def edited(content, kind, place, new):
    if kind in ("overwrite", "insert", "cut"):
        place %= len(content) + 1
        rest = {"overwrite": content[place + len(new) :], "insert": content[place:], "cut": b""}[kind]
        return content[:place] + new + rest
    parts = re.split(rb"([\w.]+)", content) if kind == "word" else content.splitlines(keepends=True) or [b""]
    place %= len(parts)
    parts[place] = {"word": new, "repeat line": parts[place] * 2, "drop line": b""}[kind]
    return b"".join(parts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SEEDS)
def test_damaged_file_gives_a_cloud_or_a_value_error(tmp_path, name):
    whole = save(tmp_path, name, SEEDS[name]).read_bytes()

    @fuzz
    @given(EDITS)
    def check(edits):
        content = whole
        for edit in edits:
            content = edited(content, *edit)
        try:
            cloud = read(*find_scans(save(tmp_path, name, content)))
        except ValueError as error:
            assert name in str(error) and "\n" not in str(error)
            return
        assert cloud.points.shape == (len(cloud), 3) and np.isfinite(cloud.points).all()
        assert cloud.colors is None or ((cloud.colors >= 0) & (cloud.colors <= 1)).all()
        for column in (cloud.colors, cloud.labels, cloud.intensity, cloud.normals, *cloud.fields.values()):
            assert column is None or len(column) == len(cloud)
        for out in "out.ply", "out.laz":
            try:
                path = label(tmp_path / name, tmp_path / out, [1] * len(cloud))
            except ValueError as error:
                assert name in str(error) and "\n" not in str(error)
            else:
                assert read(path).labels.tolist() == [1] * len(cloud)

    check()


def test_table_reads_back_exactly_in_any_dialect(tmp_path):
    @fuzz
    @given(
        st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 3), min_size=1, max_size=4),
        st.permutations(range(3)),
        st.sampled_from([(",", "."), (", ", "."), *itertools.product([";", "\t", "  "], ".,")]),
        st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    )
    def check(points, order, marks, newline, encoding):
        rows = ["XYZ", *([repr(value).replace(".", marks[1]) for value in point] for point in points)]
        text = newline.join(marks[0].join(row[axis] for axis in order) for row in rows)
        assert np.array_equal(read(save(tmp_path, "a.txt", text.encode(encoding))).points, points)

    check()
