"""Generated scans in each data set's layout."""

import numpy as np
import pye57
import pytest
from layout_files import COLORS, POINTS, e57, nuscenes, pointcept, put
from pye57 import libe57
from sample_files import axes, label, ply_of

from sparsepool.data import (
    DALES,
    NUSCENES,
    S3DIS,
    SCANNET20,
    SCANNET200,
    SEMANTIC3D,
    Classes,
    Cloud,
    find_scans,
    read,
    write_scannet,
)
from sparsepool.data.layouts import files_of, is_scannet, usual_classes, zero_is_unlabelled


def names(classes, labels):
    return [classes.names[place] if place >= 0 else None for place in classes.index(labels)]


def test_s3dis_from_pointcept(tmp_path):
    segment = np.int16([[0], [12], [-1], [7]])
    room = pointcept(tmp_path / "Area_5/office_1", color=COLORS, segment=segment, instance=segment)
    assert find_scans(tmp_path) == [room] and usual_classes(room) == S3DIS
    assert names(S3DIS, read(room).labels) == ["ceiling", "clutter", None, "table"]
    assert not zero_is_unlabelled(room) and not is_scannet(room)


@pytest.mark.parametrize("segment", [[0, 99, 3, -1], [[0, 1, 1], [99, -1, -1], [3, 4, 5], [-1, -1, -1]]])
def test_own_data_in_pointcepts_layout(tmp_path, segment):
    scan = pointcept(tmp_path / "Area_1/drive", strength=np.float32([[0], [0.5], [1], [0]]), segment=segment)
    cloud = read(scan)
    assert (cloud.labels.tolist(), cloud.intensity.tolist()) == ([0, 99, 3, -1], [0, 0.5, 1, 0])
    assert usual_classes(scan) is None and set(files_of(scan)) == set(scan.iterdir())


def test_scannet200_from_pointcept(tmp_path):
    scan = pointcept(tmp_path / "a", segment20=[0, 4, -1, 19], segment200=[0, 1, -1, 199])
    assert read(scan).labels.tolist() == [1, 5, 0, 39] and usual_classes(scan) == SCANNET20
    assert read(scan, classes=SCANNET200).labels.tolist() == [1, 2, 0, 1191]
    assert names(SCANNET200, np.array([1, 2, 0, 1191])) == ["wall", "chair", None, "mattress"]
    with_rest = Classes((*SCANNET200.ids, 0), (*SCANNET200.names, "other"), rest=0)
    assert read(scan, classes=with_rest).labels.tolist() == [1, 2, 0, 1191]
    (scan / "segment20.npy").unlink()
    assert read(scan).labels.tolist() == [1, 2, 0, 1191] and usual_classes(scan) == SCANNET200


@pytest.mark.parametrize(
    ("arrays", "classes", "cause"),
    [
        ({"segment20": [0, 20, 1, 1]}, None, r"segment20\.npy must hold 0 to 19.* has 20"),
        ({"segment200": [0, 200, 1, 1]}, None, "must hold 0 to 199"),
        ({"segment20": [0, 1, 1, 1]}, SCANNET200, r"needs segment200\.npy"),
        ({"segment": [0, 1]}, None, r"segment\.npy has 2 rows for 4 points"),
        ({"strength": np.ones((4, 2))}, None, r"strength\.npy must hold intensity"),
    ],
)
def test_faults_in_pointcepts_layout(tmp_path, arrays, classes, cause):
    with pytest.raises(ValueError, match=f"room: .*{cause}"):
        read(pointcept(tmp_path / "room", **arrays), classes=classes)


def test_scannet200_from_the_download(tmp_path):
    write_scannet(tmp_path, "a", Cloud(POINTS, COLORS / 255, np.array([5, 5, 23, 0])))
    (scan,) = find_scans(tmp_path)
    with pytest.raises(ValueError, match=r"a\.aggregation\.json"):
        read(scan, classes=SCANNET200)
    put(scan.with_name("a_vh_clean_2.0.010000.segs.json"), {"segIndices": [70, 70, 3, 8]})
    groups = [{"label": "chair", "segments": [70]}, {"label": "books", "segments": [3, 4]}]
    objects = put(scan.with_name("a.aggregation.json"), {"segGroups": groups})
    with pytest.raises(ValueError, match=r"scannetv2-labels\.combined\.tsv\. Put it in"):
        read(scan, classes=SCANNET200)
    put(tmp_path / "scannetv2-labels.combined.tsv", "id\traw_category\tnyu40id\n2\tchair\t5\n22\tbooks\t23\n")
    assert names(SCANNET200, read(scan, classes=SCANNET200).labels) == ["chair", "chair", "book", None]
    assert read(scan).labels.tolist() == [5, 5, 23, 0] and objects in files_of(scan)
    put(objects, "{")
    with pytest.raises(ValueError, match=r"a\.aggregation\.json is damaged"):
        read(scan, classes=SCANNET200)


def test_nuscenes_with_lidarseg(tmp_path):
    first, second, between = nuscenes(tmp_path)
    assert find_scans(tmp_path) == [first, second] and usual_classes(first) == NUSCENES
    assert names(NUSCENES, read(first).labels) == ["car", "pedestrian", "bus", None]
    assert read(second).labels.tolist() == [24, 24, 30, 0] and read(between).labels is None
    assert find_scans(put(tmp_path / "val.txt", "scene-0061\n")) == [second]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("lidarseg/v1.0-mini/t0_lidarseg.bin", None, r"t0_lidarseg\.bin, which is missing"),
        ("lidarseg/v1.0-mini/t0_lidarseg.bin", b"123", "3 rows for 4 points"),
        ("v1.0-mini/sample_data.json", '[{"token": "t0",', r"sample_data\.json is truncated"),
        ("v1.0-mini/lidarseg.json", [{}], "tables in .* are damaged"),
    ],
)
def test_faults_in_nuscenes(tmp_path, file, content, cause):
    first, *_ = nuscenes(tmp_path)
    (tmp_path / file).unlink()
    if content:
        put(tmp_path / file, content)
    with pytest.raises(ValueError, match=cause):
        read(first)


@pytest.mark.parametrize("dtype", ["<i8", "<i4"])
@pytest.mark.parametrize(
    ("name", "classes"), [("scene0000_00", SCANNET20), ("Area_1_office_1", S3DIS), ("a", None)]
)
def test_mmdetection3d(tmp_path, name, classes, dtype):
    scan = put(tmp_path / f"points/{name}.bin", np.c_[POINTS, COLORS].astype("<f4"))
    for folder in "semantic_mask", "instance_mask":
        put(tmp_path / f"{folder}/{name}.bin", np.array([0, 1, 2, 12], dtype))
    put(tmp_path / "seg_info/train_label_weight.npy", "")
    assert find_scans(tmp_path) == [scan] and usual_classes(scan) == classes and not zero_is_unlabelled(scan)
    cloud = read(scan)
    assert np.array_equal(cloud.points, POINTS) and cloud.colors == pytest.approx(COLORS / 255)
    assert cloud.labels.tolist() == [0, 1, 2, 12]
    if classes == SCANNET20:
        with pytest.raises(ValueError, match="NYU40 ids only"):
            read(scan, classes=SCANNET200)


@pytest.mark.parametrize("intensity", [[-1200, 35, -640], [12, 35, 200]])
def test_semantic3d(tmp_path, intensity):
    rows = "".join(f"{i}.5 2.25 -1.5 {value} 255 0 51\n" for i, value in enumerate(intensity))
    scan = put(tmp_path / "square_station1_xyz_intensity_rgb.txt", rows)
    labels = put(scan.with_suffix(".labels"), "0\r\n5\r\n8\r\n")
    assert find_scans(tmp_path) == [scan] and usual_classes(scan) == SEMANTIC3D and zero_is_unlabelled(scan)
    cloud = read(scan)
    assert names(SEMANTIC3D, cloud.labels) == [None, "buildings", "cars"]
    assert cloud.intensity.tolist() == intensity and cloud.colors[0] == pytest.approx([1, 0, 0.2])
    for content, cause in ("0\n5\n", "2 rows for 3 points"), ("0\ncar\n8\n", r"\.labels: line 2"):
        put(labels, content)
        with pytest.raises(ValueError, match=cause):
            read(scan)


def test_dales_objects(tmp_path):
    columns = axes(POINTS) | {"sem_class": np.int32([0, 1, 7, 8]), "ins_class": np.int32([5, 6, 7, 8])}
    cloud = read(put(tmp_path / "tile.ply", ply_of(columns, "testing")))
    assert names(DALES, cloud.labels) == [None, "ground", "poles", "buildings"]


def test_paris_lille_long_ids(tmp_path):
    ids = np.uint32([202020000, 304020000, 304020001, 0])
    scan = put(tmp_path / "a.ply", ply_of(axes(POINTS) | {"label": np.uint32([1, 2, 3, 0]), "class": ids}))
    classes = Classes((304020000, 202020000), ("tree", "road"))
    assert names(classes, read(scan).labels) == ["road", "tree", None, None]
    assert np.array_equal(read(label(scan, tmp_path / "b.ply", ids[::-1])).labels, ids[::-1])
    for out in "b.las", "b.label":
        with pytest.raises(ValueError, match="not 304020001"):
            label(scan, tmp_path / out, ids)


@pytest.mark.parametrize("large", [60, 304020000])
def test_the_rest_counts_as_one_class(large):
    classes = Classes((large, 1), ("tree", "other"), merged=((4, large),), rest=1)
    assert classes.index(np.array([large, 4, 1, 0, 5, large + 1, 1 << 40, -1, -7])).tolist() == [
        0,
        0,
        *[1] * 5,
        -1,
        -1,
    ]


def test_gaussian_splats(tmp_path):
    colors = np.float32([[1, 0, 0.5], [0.2, 0.4, 0.6], [1.4, -0.3, 0], [0, 0, 0]])
    columns = axes(POINTS) | dict.fromkeys(("nx", "ny", "nz"), np.zeros(4, "f4"))
    columns |= {f"f_dc_{i}": (colors[:, i] - 0.5) / np.float32(0.2820948) for i in range(3)}
    scan = put(tmp_path / "a.ply", ply_of(columns))
    for cloud in read(scan), read(label(scan, tmp_path / "b.ply", [1, 1, 2, 2])):
        assert cloud.colors == pytest.approx(colors.clip(0, 1), abs=1e-6) and cloud.normals is None


def test_e57_scans_are_joined_in_their_poses(tmp_path):
    cloud = read(*find_scans(e57(tmp_path / "site.e57").parent))
    turned = POINTS[[0, 2, 3]][:, [1, 0, 2]].astype(float) * [-1, 1, 1] + [6e2, 0, 1]
    np.testing.assert_allclose(cloud.points, np.vstack([POINTS, turned]), rtol=0, atol=1e-6)
    assert cloud.finite.tolist() == [1, 1, 1, 1, 1, 0, 1, 1] and cloud.units == (1, 1)
    assert cloud.colors[:4] == pytest.approx(COLORS / 255) and cloud.intensity[:4].tolist() == [
        0,
        0.25,
        0.5,
        1,
    ]


def test_e57_in_spherical_coordinates_with_deep_colours(tmp_path):
    columns = {
        "sphericalRange": [2, 3],
        "sphericalAzimuth": [np.pi / 2, 0],
        "sphericalElevation": [0, np.pi / 2],
    }
    columns |= {f"color{name}": [819, 4095] for name in ("Red", "Green", "Blue")}
    arrays = {name: np.array(values, float) for name, values in columns.items()}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        image = file.image_file
        scan, prototype, buffers = (
            libe57.StructureNode(image),
            libe57.StructureNode(image),
            libe57.VectorSourceDestBuffer(),
        )
        for name, values in arrays.items():
            prototype.set(
                name,
                libe57.IntegerNode(image, 0, 0, 4095) if "color" in name else libe57.FloatNode(image, 0.0),
            )
            buffers.append(libe57.SourceDestBuffer(image, name, values, 2, True, True))
        points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
        scan.set("points", points)
        file.data3d.append(scan)
        writer = points.writer(buffers)
        writer.write(2)
        writer.close()
    cloud = read(tmp_path / "a.e57")
    assert cloud.points == pytest.approx(np.array([[0, 2, 0], [0, 0, 3]])) and cloud.colors[
        :, 0
    ] == pytest.approx([0.2, 1])


def test_a_damaged_e57_gets_one_line_and_stays(tmp_path):
    whole = e57(tmp_path / "a.e57").read_bytes()
    for content in whole[:2000], whole[:60] + b"\xff" * 8 + whole[68:], b"no E57":
        with pytest.raises(ValueError, match=r"a\.e57: it is truncated, damaged or no E57 file .*\)$"):
            read(put(tmp_path / "a.e57", content))
        assert (tmp_path / "a.e57").read_bytes() == content
