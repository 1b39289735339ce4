"""Scans as they really come: with strays and noise, in other units and ranges, shuffled and in mosaics."""

from dataclasses import replace

import laspy
import numpy as np
import pytest
from rooms import CHECKPOINTS, evaluate, refusal, room, run
from towns import CORNER, TOWN, TOWN_WORDS, joined, moved, rows_of, save, town

from sparsepool import segment
from sparsepool.data import Cloud, Units, read, synthetic_room
from sparsepool.segment import runs
from sparsepool.segment.batches import Batches
from sparsepool.segment.planning import make_plan
from sparsepool.segment.processes import Process
from sparsepool.segment.recipe import NETWORKS

pytestmark = pytest.mark.filterwarnings("ignore:.*(is unfinished|names no unit)")
FOOT, RNG, SCAN = 0.3048, np.random.default_rng(0), town(1)
FORMAT1 = CHECKPOINTS / "format1-unfinished.pt"  # ground and roofs of a town without a unit


@pytest.fixture(params=["new", "format 1"])
def any_run(request, surveyed):
    return surveyed if request.param == "new" else FORMAT1


def plan(scans, **choices):
    return make_plan(scans, [], choices, Process("cpu", None), cache_bytes=1e9)


@pytest.mark.parametrize("depths", [[3], np.linspace(5, 50, 20)], ids=["one", "twenty"])
def test_strays_under_the_ground_leave_the_other_labels_alone(any_run, depths):
    model = segment.load(any_run)
    strays = rows_of(SCAN, np.flatnonzero(SCAN.labels == 2)[: len(depths)])
    strays.points[:, 2] -= depths
    clean = model.predict(SCAN)
    assert np.mean(clean == SCAN.labels) > 0.98
    assert np.mean(model.predict(joined(SCAN, strays))[: len(SCAN)] != clean) < 0.002


@pytest.mark.parametrize("version", [1, 2])
def test_strays_under_a_room_leave_the_other_labels_alone(version):
    model, cloud = segment.load(CHECKPOINTS / f"format{version}.pt"), room(7)
    strays = cloud.points[::200][:20] * [1, 1, 0] - np.outer(np.linspace(3, 50, 20), [0, 0, 1])
    noisy = Cloud(np.r_[cloud.points, strays], np.r_[cloud.colors, cloud.colors[:20]])
    assert np.array_equal(model.predict(noisy)[: len(cloud)], model.predict(cloud))


def with_flagged_layer(path):
    """A second ground, 9 m down, of withheld points and of both kinds of noise."""
    layer = moved(rows_of(SCAN, np.arange(1500)), shift=[0, 0, -9])
    layer.labels = np.repeat([9, 7, 18], 500)
    both = joined(SCAN, layer)
    return save(path, both, withheld=both.labels == 9), both.labels


def test_withheld_points_and_noise_take_no_part_and_keep_their_class(surveyed, tmp_path):
    (path, truth), model = with_flagged_layer(tmp_path / "a.las"), segment.load(surveyed)
    expected = np.r_[model.predict(save(tmp_path / "clean.las", SCAN)), truth[len(SCAN) :]]
    (written,) = segment.predict(surveyed, path, tmp_path / "b.las")
    assert np.array_equal(read(written).labels, expected) and np.array_equal(model.predict(path), expected)
    assert np.array_equal(model.probabilities(path).sum(1).round(), truth < 7)
    assert segment.evaluate(surveyed, path) == segment.evaluate(surveyed, tmp_path / "clean.las")


def test_noise_takes_part_if_the_model_has_its_class(tmp_path):
    path, truth = with_flagged_layer(tmp_path / "a.las")
    metrics = segment.train(path, path, tmp_path / "run", classes="2,6,7,*=other", steps=1, **TOWN)
    assert [(row["id"], row["points"]) for row in metrics["classes"]][2:] == [(7, 500)]
    used = segment.load(tmp_path / "run").probabilities(path).any(1)
    assert np.array_equal(used, truth <= 7)


def test_scan_that_is_all_withheld_is_copied(surveyed, tmp_path):
    path = save(tmp_path / "a.las", SCAN, withheld=np.ones(len(SCAN), bool))
    assert np.array_equal(read(*segment.predict(surveyed, path, tmp_path / "b.las")).labels, SCAN.labels)
    with pytest.raises(ValueError, match="no point of the training"):
        plan([path], classes="2,6")


@pytest.mark.parametrize(("scale", "crs"), [(1 / FOOT, "EPSG:2222"), ([1, 1, 1 / FOOT], "EPSG:2154+8228")])
def test_feet_in_the_header_are_converted(any_run, tmp_path, scale, crs):
    model, scan = segment.load(any_run), town(1, trees=True)
    found = model.probabilities(save(tmp_path / "a.las", moved(scan, scale), crs))
    assert np.abs(found - model.probabilities(scan)).mean() < 1e-3


def test_run_stores_its_unit_and_passes_its_voxels_on(surveyed, tmp_path):
    feet = save(tmp_path / "feet.las", moved(town(0), 1 / FOOT), "EPSG:2222")
    metres = save(tmp_path / "metres.las", SCAN, "EPSG:2154")
    options = {"init": surveyed, "steps": 2, "lr": 1e-9, "batch_size": 2}
    assert segment.train([feet, metres], metres, tmp_path / "run", **options)["accuracy"] > 0.98
    described = runs.read(tmp_path / "run").description
    assert (described.unit, described.voxel_size) == pytest.approx((FOOT, 0.5 / FOOT))


def test_run_that_names_no_unit_may_be_in_feet():
    model, feet = segment.load(FORMAT1), replace(SCAN, units=Units(FOOT, FOOT))  # the numbers that it knows
    with pytest.warns(UserWarning, match="seems to be in that of the scans"):
        assert np.array_equal(model.probabilities(feet), model.probabilities(SCAN))
    assert np.array_equal(model.probabilities(feet, run_unit="ft"), model.probabilities(SCAN))
    assert np.array_equal(model.predict(feet, run_unit="m"), model.predict(moved(SCAN, FOOT)))
    with pytest.raises(ValueError, match=r"its z is not in metres.* --run-unit"):
        model.predict(replace(town(1, trees=True), units=Units(1, FOOT)))


@pytest.mark.parametrize(("crs", "cause"), [("EPSG:4326", "in degrees"), (None, "--unit")])
def test_degrees_are_refused(any_run, tmp_path, crs, cause):
    path = save(tmp_path / "a.las", moved(moved(SCAN, shift=-CORNER), [1e-5, 1e-5, 1], [2, 46, 0]), crs)
    with pytest.raises(ValueError, match=f"a.las: .*{cause}"):
        segment.evaluate(any_run, path)


@pytest.mark.parametrize(("scale", "unit"), [(100, "cm"), (1e-3, "km"), ([1000, 1000, 1], "mm,1")])
def test_unnamed_unit_is_refused_until_stated(any_run, scale, unit):
    model, other = segment.load(any_run), moved(SCAN, scale)
    with pytest.raises(ValueError, match="State the scan's unit with --unit"):
        model.predict(other)
    assert np.mean(model.predict(other, unit=unit) == model.predict(SCAN)) > 0.999


def test_training_scan_in_another_unit_is_refused():
    with pytest.raises(ValueError, match=r"cloud of 3,000 points: .* --unit"):
        plan([SCAN, moved(town(2, 3000), 100), town(3)], voxel_size=0.5)


def test_thinner_and_smaller_scans_still_run(any_run):
    model = segment.load(any_run)
    for cloud in moved(SCAN, [10, 10, 1]), moved(rows_of(SCAN, np.arange(1000)), 100), rows_of(SCAN, [0]):
        assert set(model.predict(cloud)) <= {2, 6}


@pytest.mark.parametrize("gain", [1 / 256, 16])
def test_intensity_may_have_any_range(any_run, gain):
    model = segment.load(any_run)
    clean = model.probabilities(SCAN)
    assert np.abs(model.probabilities(replace(SCAN, intensity=SCAN.intensity * gain)) - clean).max() < 0.01
    assert np.abs(model.probabilities(replace(SCAN, intensity=SCAN.intensity[::-1])) - clean).max() > 0.03


def test_input_that_is_zero_throughout_is_absent(any_run):
    zeros = replace(SCAN, fields={name: 0 * values for name, values in SCAN.fields.items()})
    with pytest.raises(ValueError, match="it has no returns, or 0 throughout"):
        segment.load(any_run).predict(zeros)
    assert plan([SCAN, zeros]).recipe.inputs == ("intensity",)


def test_input_that_some_scans_lack_is_left_out_aloud(tmp_path, capsys):
    segment.train([SCAN, replace(town(2, 3000), intensity=None)], out=tmp_path, steps=1, **TOWN)
    assert "intensity is left out, as it is absent from the cloud of 3,000" in capsys.readouterr().out


def test_slope_leaves_the_labels_right(surveyed):
    sloped = moved(SCAN, shift=np.outer((SCAN.points - CORNER) @ [0.12, -0.16, 0], [0, 0, 1]))
    assert (
        segment.evaluate(surveyed, sloped)["accuracy"] > segment.evaluate(surveyed, SCAN)["accuracy"] - 0.01
    )


def test_order_and_distant_points_change_nothing(any_run):
    model, order = segment.load(any_run), RNG.permutation(len(SCAN))
    clean = model.probabilities(SCAN)
    assert np.abs(model.probabilities(rows_of(SCAN, order)) - clean[order]).max() < 1e-4
    mosaic = joined(moved(town(2), shift=[-777.7, 333.3, -41.2]), SCAN)
    assert np.abs(model.probabilities(mosaic)[-len(SCAN) :] - clean).max() < 1e-4


def test_lower_and_brighter_neighbour_changes_only_the_edge(surveyed):
    model, neighbour = segment.load(surveyed), moved(town(2), shift=[30, 0, -5])
    mosaic = joined(SCAN, replace(neighbour, intensity=neighbour.intensity * 3))
    inner = SCAN.points[:, 0] < CORNER[0] + 10
    assert np.abs(model.probabilities(mosaic)[: len(SCAN)] - model.probabilities(SCAN))[inner].max() < 0.01


def test_crop_counts_different_points():
    cloud = moved(SCAN, shift=-CORNER - 15)
    heap = moved(rows_of(cloud, np.zeros(9000, int)), 0)
    batches = Batches(plan([joined(heap, cloud)], crop=1000, augment="none"), Process("cpu", None))
    batch, _ = batches[0]
    assert [len(batch.points[batch.sample == scan].unique(dim=0)) for scan in range(4)] == [1000] * 4


def test_unet34_has_voxels_of_two_centimetres_only_for_rooms(monkeypatch):
    monkeypatch.setitem(NETWORKS, "unet34", NETWORKS["tiny"])  # quicker to build
    indoors, outdoors = (
        plan([scan], model="unet34").recipe for scan in (synthetic_room(0, size=(3, 3, 2)), SCAN)
    )
    assert (indoors.voxel_size, indoors.slope, outdoors.voxel_size, outdoors.slope) == (0.02, 0, 0.5, 0.3)


def test_trees_are_not_dropped_in_silence(tmp_path, capsys):
    cloud = town(0, trees=True)
    cloud.labels[:200] = 0  # unlabelled, and so neither ignored nor of the rest
    path, out = save(tmp_path / "a.las", cloud), tmp_path / "run"
    share = np.mean(cloud.labels[200:] == 5)
    command = ["train", path, *TOWN_WORDS, "--out", out, "--overwrite", "--classes"]
    assert f"leaves out {share:.0%}" in refusal(capsys, *command, "2,6")
    run(*command, "2,6,*=ignore", "--steps", 1, "--val", path)
    assert f"{100 * share:.3g}% of the labelled points" in capsys.readouterr().out
    run(*command, "2,6,*=other", "--steps", 40)
    assert sum(row["points"] for row in evaluate(capsys, out, path)["classes"]) == len(cloud) - 200
    assert np.mean(segment.load(out).predict(path)[cloud.labels == 5] == 5) > 0.9


@pytest.mark.filterwarnings("ignore:.*predict")
def test_predictions_are_never_the_truth(surveyed, tmp_path, capsys):
    save(tmp_path / "a.las", SCAN)
    before = evaluate(capsys, surveyed, tmp_path)
    run("predict", surveyed, tmp_path, "--out", tmp_path / "labels")
    assert evaluate(capsys, surveyed, tmp_path) == before
    for command in ["evaluate", surveyed], ["train", "--out", tmp_path / "run"]:
        assert "a.las: its labels are predictions" in refusal(capsys, *command, tmp_path / "labels")
    assert evaluate(capsys, surveyed, tmp_path / "labels", "--trust-predictions")["accuracy"] == 1


def test_any_numeric_field_can_be_an_input(tmp_path):
    """Only the near infrared tells the two halves of the ground apart."""
    cloud = town(0)
    cloud.labels[(cloud.labels == 2) & (cloud.points[:, 1] % 4 < 2)] = 3
    nir = np.where(cloud.labels == 3, 40_000, 10_000) + RNG.integers(0, 5000, len(cloud))
    path = save(tmp_path / "a.las", cloud, nir=nir)
    assert segment.train(path, path, tmp_path / "run", inputs="NIR", steps=50, **TOWN)["miou"] > 0.9
    with pytest.raises(ValueError, match=r"values of nir .* same range"):
        segment.evaluate(tmp_path / "run", save(tmp_path / "b.las", cloud, nir=nir // 256))


def test_field_and_confidence_leave_the_scans_own_classes(surveyed, tmp_path):
    path = save(tmp_path / "a.laz", replace(SCAN, labels=np.ones(len(SCAN), int)))
    run("predict", surveyed, path, "--out", tmp_path / "b.laz", "--field", "guess", "--confidence")
    written, model = laspy.read(tmp_path / "b.laz"), segment.load(surveyed)
    assert set(written.classification) == {1} and np.array_equal(written.guess, model.predict(path))
    assert np.array_equal(written.confidence, model.probabilities(path).max(1))
