import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from rooms import (
    NAMES,
    QUICK,
    accuracy,
    evaluate,
    output,
    refusal,
    room,
    run,
    spawn,
    splits,
    status,
    write_kitti,
    write_pointcept,
    write_votenet,
)
from towns import save, town

from sparsepool.data import SCANNET20, write_scannet
from sparsepool.segment import runs


def test_run_learns_and_reports(trained, scannet, capsys):
    assert evaluate(capsys, trained, scannet / "scannetv2_train.txt")["accuracy"] > 0.7
    metrics = json.loads((trained / "metrics.json").read_text())
    assert metrics["accuracy"] > 0.45  # The commonest class has 0.28, and the two rooms lack another.
    assert [row["id"] for row in metrics["classes"]] == list(SCANNET20.ids)
    assert list(runs.read(trained).training["validations"]) == [30, 60]
    for name in ("curves.png", "confusion.png"):
        assert imread(trained / name).std() > 0.05


def test_evaluate_agrees_with_training_and_with_predicted_files(trained, scannet, tmp_path, capsys):
    val = scannet / "scannetv2_val.txt"
    metrics = evaluate(capsys, trained, val)
    assert metrics["confusion"] == json.loads((trained / "metrics.json").read_text())["confusion"]

    voted = evaluate(capsys, trained, val, "--votes", 3)
    run("predict", trained, val, "--votes", 3, "--out", tmp_path, "--picture", tmp_path / "a.png")
    predicted = np.loadtxt(tmp_path / f"{NAMES[2]}.txt")
    assert accuracy(predicted, room(2).labels, SCANNET20.ids) == voted["accuracy"] != metrics["accuracy"]
    assert imread(tmp_path / "a.png").std() > 0.05


def test_training_may_end_on_a_score_with_votes(scannet, tmp_path, capsys):
    run("train", *splits(scannet), *QUICK, "--steps", 20, "--votes", 3, "--out", tmp_path)
    metrics, val = json.loads((tmp_path / "metrics.json").read_text()), scannet / "scannetv2_val.txt"
    assert metrics["votes"] == 3
    assert metrics["confusion"] == evaluate(capsys, tmp_path, val, "--votes", 3)["confusion"]
    assert metrics["best"]["miou"] == evaluate(capsys, tmp_path, val)["miou"] != metrics["miou"]


def test_tiles_give_nearly_the_labels_of_the_whole_scan(trained, tmp_path):
    cloud = room(2)
    rooms = [np.hstack([cloud.points + np.array([4 * i, 0, 0]), cloud.colors]) for i in range(8)]
    np.save(tmp_path / "floor.npy", np.random.default_rng(0).permutation(np.concatenate(rooms)))
    run("predict", trained, tmp_path / "floor.npy", "--out", tmp_path / "whole.npy")
    run("predict", trained, tmp_path / "floor.npy", "--out", tmp_path / "tiled.npy", "--tile-points", 10_000)
    assert np.mean(np.load(tmp_path / "whole.npy") == np.load(tmp_path / "tiled.npy")) > 0.97


def test_init_keeps_the_weights_and_the_shared_classes(trained, scannet, tmp_path):
    options = ["--classes", "40,2,1,*=ignore", "--steps", 1, "--lr", 1e-30, "--workers", 0]
    run("train", scannet, "--init", trained, *options, "--out", tmp_path)
    before, after = runs.read(trained), runs.read(tmp_path)
    assert after.description.voxel_size == 0.25
    assert torch.equal(
        after.weights["network.head.weight"][1:], before.weights["network.head.weight"][[1, 0]]
    )
    kernels = [name for name in before.weights if name.endswith("conv.weight")]
    assert kernels and all(torch.equal(after.weights[name], before.weights[name]) for name in kernels)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_learns(scannet, tmp_path, precision):
    run("train", scannet, *QUICK, "--steps", 15, "--precision", precision, "--out", tmp_path)
    losses = runs.read(tmp_path).training["losses"]
    assert losses[-3:].mean() < 0.8 * losses[0]


def test_three_commands_under_torchrun(scannet, tmp_path, capsys):
    """Two processes with a scan each take the step that one process takes with both."""
    scan = scannet / "scans" / NAMES[0]
    options = [scan, "--val", scannet, *QUICK, "--steps", 3, "--device", "cpu", "--augment", "none"]
    options += ["--optimizer", "sgd"]
    run("train", *options, "--out", tmp_path / "one")
    text = output("-m", "sparsepool", "train", *options, "--out", tmp_path / "two", processes=2)
    assert text.count("mIoU") == 1
    one, two = (runs.read(tmp_path / name).weights for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=1e-3)

    inference = [tmp_path / "two", scannet, "--device", "cpu"]
    shared = json.loads(output("-m", "sparsepool", "evaluate", *inference, "--json", processes=2))
    assert shared["classes"] == json.loads((tmp_path / "two/metrics.json").read_text())["classes"]
    assert shared["accuracy"] == pytest.approx(evaluate(capsys, *inference)["accuracy"], abs=1e-3)
    output("-m", "sparsepool", "predict", *inference, "--out", tmp_path / "labels", processes=2)
    sizes = [len(np.loadtxt(tmp_path / "labels" / f"{name}.txt")) for name in NAMES]
    assert sizes == [len(room(seed)) for seed in range(3)]


MISTAKES = {
    "train {data}/typo --out {new}": "typo: no such file",
    "train {data} --val {broken} --out {new}": "cut.ply: it is truncated",
    "train {data} {bare} --out {new}": "bare.xyz: it has no labels",
    "train {data} {stray} --voxel-size 0.1 --out {new}": "stray.csv: its points span",
    "train {data} --out {run}": "Add --resume or --overwrite",
    "train {data} --out {bare}": "must be a folder",
    "train {data} --out {new} --steps 0": "--steps: expected a whole number from 1",
    "train {data} --out {new} --voxel-size nan": "--voxel-size: expected a number above 0",
    "train {data} --out {new} --voxelsize 1": "unrecognized arguments: --voxelsize",
    "train {data} --out {new} --classes 1;2": "--classes must be",
    "train {data} --out {new} --classes 1,1": "must be different",
    "train {data} --out {new} --classes 98,99": "no point of the training scans",
    "train {data} --out {new} --class-weights 1,2": "20 numbers",
    "train {data} --out {new} --inputs intensity": "it has no intensity",
    "train {data} --out {new} --device tpu": "--device must be",
    "train {data} --out {new} --init {run} --model unet34": "checkpoint.pt has tiny",
    "train {data} --out {new} --init {run} --inputs none": "is none, but the run in --init has colors",
    "train {data} --out {run} --resume": "the training scans have changed",
    "train {data}/scannetv2_train.txt --out {run} --resume --steps 99": "began with 60",
    "train {data}": "--out is required",
    "train --out {new}": "no scans were given",
    "train {data} --out {run} --resume --overwrite": "not both",
    "train {data} --out {new} --classes 1,2": "leaves out",
    "train {data} --out {new} --classes 1,*=a,*=b": "at most one",
    "train {data} --out {new} --classes *=other": "at least one class",
    "train {data} --out {new} --inputs nir": "it has no nir",
    "train {data} --out {new} --unit furlong": "--unit: expected m, cm",
    "train {data} --out {new} --loss dice": "--loss: expected one of",
    "train {data} --out {new} --model huge": "--model: expected tiny",
    "train {data} --out {new} --model absent:build": "No module named 'absent'",
    "train {data} --out {new} --model math:absent": "no attribute 'absent'",
    "train {data} --out {new} --model operator:add": "must return a torch.nn.Module",
    "train {data} --out {new} --config {bare}": "bare.xyz: it is no TOML file",
    "train {data} --out {new} --config {new}.toml": "new.toml: No such file",
    "predict {run} {data}": "--out is required",
    "predict {run} {data}/scannetv2_val.txt --out {new}.npy --confidence": "no room for confidence",
    "evaluate {run} {data} --model operator:add": "checkpoint.pt has tiny",
    "evaluate {new} {data}": "no such run",
    "evaluate {bare} {data}": "no checkpoint",
    "evaluate {run} {bare}": "it has no labels",
    "predict {run} {bare} --out {new}": "it has no colors",
    "predict {run} {data} --out {new}.ply": "there are 3 scans",
    "predict {run} {bare} --out {new}.obj": "must end in",
    "predict {run} {bare} --out {broken}": "Add --overwrite",
    "predict {run} {broken} --out {broken} --overwrite": "this is an input",
    "predict {run} {data} --out {bare}": "bare.xyz: expected a folder",
    "predict {run} {data} --out {new} --picture {run}/curves.png": "Add --overwrite",
    "predict {run} {data} --out {new} --picture a.gif": "--picture: expected a name that ends in",
    "demo --out {run}": "another run is there",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_mistake_gets_one_line_and_changes_nothing(trained, scannet, tmp_path, capsys, line):
    files = {"broken": tmp_path / "cut.ply", "bare": tmp_path / "bare.xyz", "stray": tmp_path / "stray.csv"}
    files["broken"].write_bytes(next(scannet.rglob("*.ply")).read_bytes()[:-9])
    files["bare"].write_text("1 2 3\n")
    files["stray"].write_text("x,y,z,label\n1,2,3,1\n1,2,4,1\n1e300,2,3,2\n")
    before = (trained / "checkpoint.pt").stat().st_mtime_ns
    words = [word.format(data=scannet, run=trained, new=tmp_path / "new", **files) for word in line.split()]
    assert MISTAKES[line] in refusal(capsys, *words)
    assert set(tmp_path.iterdir()) == set(files.values())
    assert (trained / "checkpoint.pt").stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_scannet, "scans/a/a_vh_clean_2.labels.ply"),
        (write_pointcept, "train/a/segment20.npy"),
        (write_pointcept, "train/a/coord.npy"),
        (write_votenet, "a_sem_label.npy"),
        (write_kitti, "labels/a.label"),
    ],
)
def test_predict_never_replaces_a_file_of_its_scans(trained, tmp_path, capsys, write, name):
    write(tmp_path, "a", room(0))
    before = (tmp_path / name).read_bytes()
    assert status("predict", trained, tmp_path, "--out", tmp_path / name, "--overwrite") == 1
    assert "this is an input" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == before


def test_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    save(tmp_path / "a.laz", town(0))
    monkeypatch.setitem(sys.modules, "laspy", None)
    assert status("train", tmp_path, "--out", tmp_path) == 1
    assert 'pip install "laspy[lazrs]"' in capsys.readouterr().err


def test_info_needs_no_extra():
    hide = "import sys; sys.modules.update(dict.fromkeys(['laspy', 'matplotlib', 'tensorboard', 'tqdm']))"
    text = output("-c", f"{hide}; from sparsepool.segment.cli import main; sys.exit(main(['info']))")
    assert f"torch: {torch.__version__}" in text and "CUDA kernels: " in text and "\ncpu: " in text


def test_demo_can_be_run_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sparsepool.segment.demo.synthetic_room", lambda seed: room(0))
    monkeypatch.setattr("sparsepool.segment.demo._TRAIN_ROOMS", 2)
    for _ in range(2):
        run("demo", "--steps", 2, "--out", tmp_path)
        assert "bookshelf" in capsys.readouterr().out
    assert imread(tmp_path / "prediction.png").std() > 0.05


def test_script_learns(scannet, tmp_path):
    script = Path(__file__).parents[2] / "demos/segment_scannet.py"
    text = output(script, scannet, "--voxel-size", 0.25, "--steps", 25, "--out", tmp_path)
    scores = re.findall(r"mIoU.* ([\d.]+)$", text, re.MULTILINE)
    assert len(scores) == 2 and min(map(float, scores)) > 0.15


@pytest.mark.parametrize(
    ("words", "waits"), [(["-m", "sparsepool", "info"], True), (["-c", "import sparsepool"], False)]
)
def test_only_the_command_makes_its_threads_wait_passively(monkeypatch, words, waits):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "VERBOSE")
    with spawn(*words, stderr=subprocess.PIPE) as process:
        spins = re.findall(r"GOMP_SPINCOUNT = '(\d+)'", process.communicate()[1])
    if not spins:
        pytest.skip("torch does not use GNU OpenMP")
    assert (max(map(int, spins)) <= 10_000) == waits
