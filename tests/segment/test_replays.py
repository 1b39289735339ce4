"""Training and labelling from CUDA graphs. On the CPU, tapes stand in for those."""

import numpy as np
import pytest
import tapes
from marks import WHERE
from rooms import interrupt_at, same_weights
from towns import TOWN, town

import sparsepool as sp
from sparsepool import segment
from sparsepool.graphs.replay import Replay
from sparsepool.segment import replays, runs


@pytest.fixture(params=WHERE)
def where(request, monkeypatch):
    if request.param == "cpu":
        tapes.install(monkeypatch)
        monkeypatch.setattr(replays, "most_voxels", lambda *_: 10**6)
    return request.param


@pytest.fixture
def capacities(monkeypatch):
    """Those of the levels in each replay."""
    seen, result = [], Replay.result

    def noting(replay, call):
        seen.append([*replay.levels.by_capacity])
        return result(replay, call)

    monkeypatch.setattr(Replay, "result", noting)
    return seen


def test_a_resumed_run_has_the_graphs_and_the_weights_of_an_unbroken_one(
    where, capacities, tmp_path, monkeypatch
):
    scans = [town(0, 1000), town(1)]
    options = {**TOWN, "steps": 6, "batch_size": 1, "crop": 10**6, "device": where, "resume": True}
    segment.train(scans, out=tmp_path / "whole", **options)
    unbroken = capacities.copy()
    assert len(unbroken) == 6 and unbroken[0] != unbroken[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 4)
        segment.train(scans, out=tmp_path / "broken", **options)
    segment.train(scans, out=tmp_path / "broken", **options)
    assert capacities[-2:] == unbroken[-2:]
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    assert runs.read(tmp_path / "broken").steps == 6


def test_labelling_replays_once_there_have_been_enough_scans(where, capacities, surveyed, monkeypatch):
    monkeypatch.setattr(replays, "_PLAIN_CALLS", 1)
    model, cloud = segment.load(surveyed, device=where), town(1)
    plain = model.probabilities(cloud)
    assert not capacities
    np.testing.assert_allclose(model.probabilities(cloud), plain, atol=1e-5 if where == "cpu" else 0.03)
    assert len(capacities) == 1


def test_large_batches_and_a_users_network_are_not_replayed(where, capacities, tmp_path, monkeypatch):
    options = {**TOWN, "steps": 1, "device": where}
    own = lambda inputs, classes: sp.nn.SubmanifoldConv3d(inputs, classes, 3)  # noqa: E731
    segment.train(town(0), out=tmp_path / "own", **options | {"model": own})
    monkeypatch.setattr(replays, "most_voxels", lambda *_: 10)
    segment.train(town(0), out=tmp_path / "large", **options)
    assert not capacities
