"""PLY's lists, and the normals that faces give."""

import numpy as np
import pytest
from sample_files import axes, label, ply_of, save, with_views

from sparsepool.data import read
from sparsepool.data.formats import ply

# A floor of area 2 and a wall of area 1, which share the first two vertices. The last is in no face.
CORNER = np.float32([[0, 0, 0], [1, 0, 0], [1, 2, 0], [0, 2, 0], [0, 0, 2], [9, 9, 9]])


@pytest.mark.parametrize("counts", [(2, 0, 3), (2, 2, 2), (0, 0, 0)])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_vertices_with_lists_are_read_and_written(tmp_path, encoding, counts):
    source = save(tmp_path, "a.ply", with_views(encoding, counts))
    for path in source, label(source, tmp_path / "b.ply", [1, 2, 3]):
        assert read(path).points.tolist() == [[0, 0, 0.5], [1, 2, 0.5], [2, 4, 0.5]]
        views = ply.load(path).vertices.properties["views"]
        assert tuple(views.lengths) == counts and views.values.tolist() == [
            i for n in counts for i in range(n)
        ]


@pytest.mark.parametrize(
    ("encoding", "cause"), [("ascii", "row 3 has fewer"), ("binary_big_endian", "truncated")]
)
def test_a_list_that_is_cut_short_is_refused(tmp_path, encoding, cause):
    with pytest.raises(ValueError, match=cause):
        read(save(tmp_path, "a.ply", with_views(encoding, (2, 0, 3))[:-6]))


@pytest.mark.parametrize("name", ["a.ply", "scene0000_00_vh_clean_2.ply"])
def test_normals_are_the_faces_weighted_by_area(tmp_path, name):
    cloud = read(save(tmp_path, name, ply_of(axes(CORNER), faces=[(0, 1, 2, 3), (1, 0, 4)])))
    edge = np.array([0, 1, 2]) / np.sqrt(5)
    assert cloud.normals == pytest.approx(np.array([edge, edge, [0, 0, 1], [0, 0, 1], [0, 1, 0], [0, 0, 0]]))


def test_stored_normals_win_unless_they_are_placeholders(tmp_path):
    for nx, expected in (1, [1, 0, 0]), (0, [0, 0, 1]):
        stored = {"nx": np.full(6, nx, "f4"), "ny": np.zeros(6, "f4"), "nz": np.zeros(6, "f4")}
        cloud = read(save(tmp_path, "a.ply", ply_of(axes(CORNER) | stored, faces=[(0, 1, 2)])))
        assert cloud.normals[0].tolist() == expected


def test_faces_of_vertices_that_are_gone_give_no_normals(tmp_path):
    assert read(save(tmp_path, "a.ply", ply_of(axes(CORNER), faces=[(0, 1, 6)]))).normals is None
