import multiprocessing
import struct

import laspy
import numpy as np
import pyproj
import pytest
from las_files import descriptor, extra_bytes, geo_keys, las_bytes, point_rows, vlr, wkt
from sample_files import label, save

from sparsepool.data import read

FOOT, US_FOOT = 0.3048, 1200 / 3937
LABELS = [2, 6, 5, 2, 6, 5]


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


def through_laz(folder, content, **options):
    """The bytes of a labelled copy, which has been compressed on the way."""
    packed = label(save(folder, "in.las", content), folder / "packed.laz", LABELS, **options)
    return label(packed, folder / "out.las", LABELS, **options).read_bytes()


@pytest.mark.parametrize(("minor", "form"), [(0, 1), (1, 0), (2, 1), (3, 4), (4, 6), (4, 9)])
def test_every_version_is_copied_byte_for_byte_but_for_the_classes(tmp_path, minor, form):
    record = vlr("Société".encode("latin-1"), 7, b"notes", "Höhe über NN".encode())
    content = las_bytes(minor, form, vlrs=[record], software="Relevé 3D".encode("latin-1"))
    copy = through_laz(tmp_path, content)
    expected = point_rows(content, 6).copy()
    expected[:, 16 if form >= 6 else 15] = LABELS
    assert np.array_equal(point_rows(copy, 6), expected)
    assert copy[:96] == content[:96] and copy[104:227] == content[104:227] and record in copy
    assert copy[: -expected.size].endswith(b"\xdd\xcc") == (minor == 0)


@pytest.mark.parametrize("extra", [{}, {"confidence": np.ones(6, np.float32)}])
def test_extra_fields_of_two_records_keep_names_ranges_and_no_data(tmp_path, extra):
    tree, width = descriptor(b"tree", 10, "d", -9999, (1, 30)), descriptor(b"width", 3, scale=0.5)
    values = np.rec.fromarrays([[7.0, 1, 30, -9999, 12, 2], np.arange(6, dtype="<u2"), np.ones(6, "u1")])
    content = las_bytes(4, 6, vlrs=[extra_bytes(tree), extra_bytes(width)], extra=values)
    copy = through_laz(tmp_path, content, extra=extra)
    assert tree in copy and width in copy
    fields = read(tmp_path / "out.las").fields
    np.testing.assert_array_equal(fields["tree"], [7, 1, 30, np.nan, 12, 2])
    assert fields["width"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5] and fields["extrabytes"].tolist() == [1] * 6
    for name, written in extra.items():  # It follows a byte that no record described.
        assert np.array_equal(laspy.read(tmp_path / "packed.laz")[name], written)


@pytest.mark.parametrize(("minor", "form"), [(3, 4), (4, 9)])
def test_waveforms_are_where_the_header_says(tmp_path, minor, form):
    waves = bytes(range(100))
    copy = through_laz(tmp_path, las_bytes(minor, form, waves=waves), extra={"sure": np.ones(6)})
    (start,) = struct.unpack_from("<Q", copy, 227)
    assert copy[start + 60 :] == waves and copy[6] & 2
    assert minor == 3 or struct.unpack_from("<QI", copy, 235) == (start, 1)


def test_waveforms_in_a_file_of_their_own_follow_the_copy(tmp_path):
    save(tmp_path, "in.wdp", b"waves")
    label(save(tmp_path, "in.las", las_bytes(3, 4)), tmp_path / "out/b.laz", LABELS)
    assert (tmp_path / "out/b.wdp").read_bytes() == b"waves"


def test_a_copc_index_is_not_copied(tmp_path):
    assert b"copc" not in through_laz(tmp_path, las_bytes(4, 6, vlrs=[vlr(b"copc", 1, bytes(160))]))


def crs(code):
    return wkt(pyproj.CRS(code).to_wkt("WKT1_GDAL"))


ESRI = pyproj.CRS(26910).to_wkt("WKT1_ESRI")[:-1] + ',VERTCS["NAVD88",VDATUM["NAVD88"],UNIT["Foot",0.3048]]]'


@pytest.mark.parametrize(
    ("vlrs", "units"),
    [
        ([], None),
        ([crs(2154)], (1, 1)),
        ([crs(2263)], (US_FOOT, US_FOOT)),
        ([crs("EPSG:26910+6360")], (1, US_FOOT)),
        ([wkt(ESRI)], (1, FOOT)),
        ([wkt("''")], None),
        ([wkt("PROJCS[cut off")], None),
        ([crs(4326)], "degrees"),
        ([crs("EPSG:4269+5703")], "degrees"),
        ([geo_keys({1024: 1, 3072: 2263})], (US_FOOT, US_FOOT)),
        ([geo_keys({1024: 1, 3072: 26910, 4099: 9002})], (1, FOOT)),
        ([geo_keys({1024: 1, 3072: 26910, 4096: 6360})], (1, US_FOOT)),
        ([geo_keys({1024: 1, 3072: 32118, 3076: 9003, 4099: 9001})], (US_FOOT, 1)),
        ([geo_keys({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002})], (FOOT, FOOT)),
        ([geo_keys({1024: 1, 2048: 4269, 3072: 32767})], None),
        ([geo_keys({1024: 2, 2048: 4326, 3076: 9001})], "degrees"),
        ([geo_keys({4099: 9002})], (1, FOOT)),
        ([geo_keys({2048: 4326})], "degrees"),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_units_come_from_the_header(tmp_path, vlrs, units):
    cloud = read(save(tmp_path, "a.las", las_bytes(vlrs=vlrs)))
    assert cloud.degrees == (units == "degrees")
    assert cloud.units == (pytest.approx(units, rel=1e-9) if isinstance(units, tuple) else None)


@pytest.mark.parametrize("point_format", [3, 8])
def test_flags_noise_and_fields_that_were_not_measured(tmp_path, point_format):
    data = laspy.create(point_format=point_format)
    data.x, data.classification, data.withheld = np.arange(4), [2, 7, 18, 6], [1, 0, 0, 0]
    data.gps_time = data.user_data = [1, 2, 3, 4]
    data.write(tmp_path / "a.las")
    cloud = read(tmp_path / "a.las", fields=["GPS_time", "return_number", "absent"])
    assert (cloud.withheld.tolist(), cloud.noise.tolist()) == ([1, 0, 0, 0], [0, 1, 1, 0])
    assert set(cloud.fields) == {"gps_time", "return_number"}
    assert cloud.column("GPS_TIME").tolist() == [1, 2, 3, 4]
    assert cloud.colors is cloud.intensity is cloud.column("return_number") is cloud.column("absent") is None


@pytest.mark.parametrize("count", [0, 4])
def test_points_beyond_the_headers_count_are_not_lost_in_silence(tmp_path, count):
    content = bytearray(las_bytes())
    struct.pack_into("<I", content, 107, count)
    with pytest.raises(ValueError, match=f"counts {count} points, but it holds 6"):
        read(save(tmp_path, "a.las", content))


def count_points(path):
    return len(read(path))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_many_batches_in_threads_and_then_in_a_forked_worker(tmp_path, monkeypatch):
    for name in "_BATCH_BYTES", "_PARALLEL_BATCH_BYTES":
        monkeypatch.setattr(f"sparsepool.data.formats.las.points.{name}", 1_000_000)
    labels = np.arange(120_000) % 7
    source = save(tmp_path, "in.las", las_bytes(4, 6, len(labels)))
    packed = label(source, tmp_path / "a.laz", labels[::-1], extra={"row": np.arange(len(labels))})
    assert_only_classes_changed(source, label(packed, tmp_path / "b.laz", labels), labels)
    cloud = read(tmp_path / "b.laz")
    assert np.array_equal(cloud.points, laspy.read(source).xyz) and np.array_equal(cloud.labels, labels)
    assert np.array_equal(cloud.fields["row"], np.arange(len(labels)))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_points, [packed]).get(60) == len(labels)
