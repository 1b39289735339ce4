"""The functions of `sparsepool.segment`, networks of one's own, and files of options."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from rooms import evaluate, refusal, run, same_weights
from towns import TOWN, TOWN_WORDS, save, town

import sparsepool as sp
from sparsepool import segment
from sparsepool.data import Cloud
from sparsepool.segment import runs
from sparsepool.segment.training import Trainer

OWN = TOWN | {"lr": 0.03}


def own_network(in_channels, classes, width=16):
    block = sp.nn.ConvBlock(sp.nn.SubmanifoldConv3d(in_channels, width, 3), sp.nn.BatchNorm(width))
    return sp.nn.Sequential(block, torch.nn.Dropout(0.1), torch.nn.Linear(width, classes))


def test_functions_give_what_the_command_does(tmp_path, capsys):
    scan, val = save(tmp_path / "a.las", town(0)), save(tmp_path / "b.las", town(1))
    options = {"steps": 3, "classes": [2, 6], "inputs": ["returns"], "loss": "cross-entropy+lovasz"}
    metrics = segment.train(str(scan), [val], tmp_path / "python", **options, **TOWN)
    words = ["--steps", 3, "--classes", "2,6", "--inputs", "returns", "--loss", "cross-entropy+lovasz"]
    run("train", scan, *TOWN_WORDS, *words, "--out", tmp_path / "command")
    assert same_weights(tmp_path / "python", tmp_path / "command")
    assert metrics == json.loads((tmp_path / "python" / runs.METRICS).read_text())
    found = segment.evaluate(tmp_path / "python", val)
    assert found == evaluate(capsys, tmp_path / "command", val) == {name: metrics[name] for name in found}


def test_lovasz_is_added_to_the_loss(tmp_path):
    losses = []
    for loss in ("cross-entropy", "cross-entropy+lovasz"):
        segment.train(town(0), out=tmp_path / loss, steps=1, loss=loss, **TOWN)
        losses.append(float(runs.read(tmp_path / loss).training["losses"]))
    assert 0.3 < losses[1] - losses[0] < 1


def test_model_takes_a_cloud_or_a_path(surveyed, tmp_path):
    model, cloud = segment.load(str(surveyed), torch.device("cpu")), town(1)
    probabilities = model.probabilities(cloud, votes=2)
    assert probabilities.shape == (len(cloud), 2) and probabilities.sum(1) == pytest.approx(1, abs=1e-5)
    assert np.array_equal(np.array(model.classes.ids)[probabilities.argmax(1)], model.predict(cloud, votes=2))
    assert np.mean(model.predict(str(save(tmp_path / "a.laz", cloud))) == cloud.labels) > 0.98
    assert np.array_equal(cloud.points, town(1).points) and np.array_equal(cloud.intensity, town(1).intensity)


def test_bad_arguments_are_named(surveyed, tmp_path):
    model, cloud = segment.load(surveyed), town(1)
    for call, kind, cause in [
        (lambda: segment.train(cloud, out=tmp_path, stepz=1), TypeError, "no option 'stepz'"),
        (lambda: segment.train(cloud, out=tmp_path, steps=1.5), ValueError, "--steps: expected a whole"),
        (lambda: segment.train(cloud, out=tmp_path, resume="no"), ValueError, "expected true or false"),
        (lambda: segment.train(cloud, out=tmp_path, model=own_network(1, 1)), ValueError, "builds a network"),
        (lambda: segment.evaluate(surveyed, cloud.points), TypeError, "scans is a ndarray"),
        (lambda: segment.predict(surveyed, cloud, tmp_path), TypeError, "For a Cloud"),
        (lambda: model.predict(cloud.points), TypeError, "cloud is a ndarray"),
        (lambda: model.predict(Cloud(cloud.points[:, :2])), ValueError, "points must be"),
        (lambda: model.predict(Cloud(cloud.points * np.nan)), ValueError, "not finite"),
        (lambda: model.predict(replace(cloud, colors=cloud.points)), ValueError, "from 0 to 1"),
    ]:
        with pytest.raises(kind, match=cause):
            call()


def test_own_network_trains_resumes_and_fine_tunes(tmp_path, monkeypatch):
    options = OWN | {"model": own_network, "steps": 40, "resume": True}
    assert segment.train(town(0), town(1), tmp_path / "whole", **options)["accuracy"] > 0.95
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_status", lambda self: str(1 / (37 - len(self.losses))))
        segment.train(town(0), out=tmp_path / "broken", **options)
    segment.train(town(0), out=tmp_path / "broken", **options)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")

    options |= {"init": tmp_path / "whole", "classes": "5,6,2", "steps": 1, "lr": 1e-30}
    segment.train(town(0, trees=True), out=tmp_path / "tuned", **options)
    before, after = (runs.read(tmp_path / name).weights["network.2.weight"] for name in ("whole", "tuned"))
    assert torch.equal(after[1:], before[[1, 0]])
    with pytest.raises(ValueError, match=r"--model builds another network\. size mismatch"):
        segment.load(tmp_path / "whole", model=lambda *sizes: own_network(*sizes, width=8))


def test_run_never_imports_its_network_by_itself(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_nets.py").write_text("from test_python import own_network as build")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    scan = save(tmp_path / "a.las", town(0))
    run("train", scan, "--model", "my_nets:build", "--steps", 1, "--out", "run")
    del sys.modules["my_nets"]
    for command in [
        ["evaluate", "run", scan],
        ["train", scan, "--out", "run", "--resume"],
        ["train", scan, "--out", "next", "--init", "run"],
    ]:
        assert "built by my_nets:build, and a run imports no code" in refusal(capsys, *command)
    assert "my_nets" not in sys.modules
    run("predict", "run", scan, "--model", "my_nets:build", "--out", "a.npy")
    assert np.array_equal(np.load("a.npy"), segment.load("run", model=own_network).predict(scan))


@pytest.mark.parametrize(
    "build",
    [
        lambda channels, classes: own_network(channels, classes + 1),
        lambda channels, classes: sp.nn.Conv3d(channels, classes, 2, stride=2),
        lambda channels, classes: sp.nn.Conv3d(channels, classes, 1, padding=1),
    ],
    ids=["classes", "fewer sites", "other sites"],
)
def test_network_with_the_wrong_output_is_refused(tmp_path, build):
    with pytest.raises(ValueError, match="--model's network must give"):
        segment.train(town(0), out=tmp_path, **OWN | {"model": build})


def test_config_gives_what_the_command_line_leaves_out(tmp_path, capsys):
    save(tmp_path / "tiles/a.las", town(0))
    config = tmp_path / "job.toml"
    config.write_text('scans = "tiles"\nout = "run"\nmodel = "tiny"\nbatch-size = 1\nsteps = 9\nseed = 5\n')
    run("train", "--config", config, "--steps", 2)
    recipe = runs.read(tmp_path / "run").recipe
    assert (recipe.steps, recipe.seed, recipe.batch_size, recipe.voxel_size) == (2, 5, 1, 0.5)

    segment.train(config=tmp_path / "run" / runs.RECIPE, out=tmp_path / "again")
    assert same_weights(tmp_path / "run", tmp_path / "again")
    run("train", "--config", tmp_path / "run" / runs.RECIPE, "--out", tmp_path / "run", "--resume")
    for line, cause in (
        ("stepz = 1", "there is no option 'stepz'"),
        ("steps = true", "steps: expected a whole"),
    ):
        config.write_text(line)
        assert f"job.toml: {cause}" in refusal(capsys, "train", "--config", config)
