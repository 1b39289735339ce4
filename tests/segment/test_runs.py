"""A run's folder: stopping, resuming, replacing, and failing."""

import json
import shutil
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from marks import WHERE
from rooms import QUICK, interrupt_at, output, refusal, run, same_weights, spawn, splits, status, write_rooms
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from towns import TOWN, TOWN_WORDS, save, town

from sparsepool import segment
from sparsepool.segment import commands, runs, scores
from sparsepool.segment.training import Trainer

# The command, killed at the worst moment: halfway through writing its fifth checkpoint.
DOOMED = """
import os, signal, torch
from sparsepool.segment.cli import main

def save(content, file, whole=torch.save):
    whole(content, file)
    if len(content["training"]["losses"]) == 4 and "optimizer" in content["training"]:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
main()
"""
# A whole run that sets aside its checkpoint of step 1, and then a run that resumes from there.
KEEPING = """
import sys
from sparsepool.segment import checkpoints, cli

def save(path, model, training, save=checkpoints.save):
    save(path, model, training)
    if len(training["losses"]) == 1:
        save(path.parent.with_name("broken") / path.name, model, training)

checkpoints.save = save
for name in ("whole", "broken"):
    assert cli.main([*sys.argv[2:], "--out", f"{sys.argv[1]}/{name}"]) == 0
"""
# The command, whose whole job gets a signal halfway through its third step.
SIGNALLED = """
import os, sys
from sparsepool.segment import cli, training

def set_step(recipe, optimizer, step, original=training.set_step):
    original(recipe, optimizer, step)
    if step == 2:
        os.killpg(0, int(sys.argv[1]))

training.set_step = set_step
sys.exit(cli.main(sys.argv[2:]))
"""


def files(folder):
    return {path.name for path in folder.iterdir()} - {".lock"}


@pytest.mark.parametrize("device", WHERE)
def test_killed_run_resumes_to_the_same_weights(tmp_path, device):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command = ["train", *splits(write_rooms(tmp_path / "data")), *QUICK, "--steps", 8, "--device", device]
    command += ["--augment", "elastic", "--mix", 0.5, "--crop", 2000, "--resume"]
    run(*command, "--out", whole)
    with spawn("-c", DOOMED, *command, "--out", broken, "--save-every", 0, "--val-every", 2) as process:
        assert process.wait() == -signal.SIGKILL
    assert runs.read(broken).steps == 3
    run(*command, "--out", broken, "--workers", 2, "--cache", 0)
    assert same_weights(whole, broken)
    assert files(broken) == set(runs.FILES)


def test_three_processes_resume_to_the_same_weights(tmp_path):
    """From three on, the order in which they add their gradients shows in the result."""
    script = tmp_path / "both.py"
    script.write_text(KEEPING)
    command = ["train", write_rooms(tmp_path / "data"), *QUICK, "--batch-size", 3, "--steps", 3]
    output(script, tmp_path, *command, "--device", "cpu", "--save-every", 0, "--resume", processes=3)
    assert (tmp_path / "broken" / runs.METRICS).exists()
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_run_that_lost_only_its_reports_writes_them_again(tmp_path):
    data, out = write_rooms(tmp_path / "data"), tmp_path / "run"
    run("train", *splits(data), *QUICK, "--steps", 2, "--out", out)
    (tmp_path / "before.pt").write_bytes((out / runs.CHECKPOINT).read_bytes())
    (out / runs.METRICS).unlink()
    run("train", *splits(data), "--out", out, "--resume")
    assert (out / runs.METRICS).exists() and same_weights(out, tmp_path / "before.pt")


@pytest.mark.skipif(sys.platform == "win32", reason="signals a group of processes")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_the_step_that_it_lands_in(tmp_path, number):
    command = ["train", save(tmp_path / "a.las", town(0)), *TOWN_WORDS, "--steps", 5, "--resume", "--out"]
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){SIGNALLED}"
    with spawn(
        "-c", script, int(number), *command, tmp_path / "broken", "--workers", 1, start_new_session=True
    ) as process:
        assert process.wait() == 128 + number
    assert runs.read(tmp_path / "broken").steps == 3
    with pytest.warns(UserWarning, match="unfinished, at step 3 of 5"):
        segment.load(tmp_path / "broken")
    for name in ("broken", "whole"):
        run(*command, tmp_path / name)
    assert same_weights(tmp_path / "broken", tmp_path / "whole")


def test_random_weights_are_never_used(tmp_path, monkeypatch, capsys):
    interrupt_at(monkeypatch, 0)
    scan = save(tmp_path / "a.las", town(0))
    assert status("train", scan, *TOWN_WORDS, "--out", tmp_path / "run") == 130
    assert "weights are random" in refusal(capsys, "evaluate", tmp_path / "run", scan)


def test_finished_model_stays_until_its_successor_has_finished(
    trained, scannet, tmp_path, monkeypatch, capsys
):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.md").write_text("mine")
    command = ["train", scannet, *QUICK, "--steps", 3, "--out", tmp_path]
    with monkeypatch.context() as patch:
        interrupt_at(patch, 2)
        assert status(*command, "--overwrite") == 130
    assert all((tmp_path / name).read_bytes() == (trained / name).read_bytes() for name in runs.FILES)
    run("evaluate", tmp_path, scannet / "scannetv2_val.txt")
    assert "this is the earlier model" in capsys.readouterr().err

    run(*command, "--resume")
    assert runs.read(tmp_path).steps == 3 == json.loads((tmp_path / runs.METRICS).read_text())["steps"]
    assert files(tmp_path) == {*runs.FILES, "notes.md"} - {runs.CONFUSION, runs.BEST}


def test_of_two_commands_on_one_folder_one_is_refused(tmp_path, monkeypatch):
    def plan(*arguments, original=commands.make_plan, **options):
        with pytest.raises(ValueError, match="another command is training there"):
            segment.train(town(1), out=tmp_path, overwrite=True)
        return original(*arguments, **options)

    monkeypatch.setattr(commands, "make_plan", plan)
    assert segment.train(town(0), out=tmp_path, steps=1, **TOWN)["steps"] == 1


@pytest.mark.parametrize("on_disk", [True, False])
def test_resume_notices_changed_content(tmp_path, on_disk):
    def resume(cloud):
        scan = save(tmp_path / "a.las", cloud) if on_disk else cloud
        segment.train(scan, out=tmp_path / "run", steps=1, resume=True, **TOWN)

    resume(town(0))
    resume(town(0))
    with pytest.raises(ValueError, match="its content has changed"):
        resume(replace(town(0), labels=8 - town(0).labels))


def test_best_weights_and_curves_survive_a_resumption(tmp_path, monkeypatch):
    mious, metrics = iter([0.2, 0.9, 0.5, 0.4]), scores.metrics
    monkeypatch.setattr(scores, "metrics", lambda *counts: metrics(*counts) | {"miou": next(mious)})
    options = {"steps": 4, "val_every": 1, "resume": True, **TOWN}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 2)
        segment.train(town(0), town(1), tmp_path, **options)
    second = shutil.copy(tmp_path / runs.CHECKPOINT, tmp_path / "second.pt")
    found = segment.train(town(0), town(1), tmp_path, **options)
    assert (found["miou"], found["best"]) == (0.4, {"step": 2, "miou": 0.9})
    assert same_weights(tmp_path / runs.BEST, second) and not same_weights(tmp_path, second)

    events = EventAccumulator(str(tmp_path)).Reload()
    curves = [[(each.step, each.value) for each in events.Scalars(tag)] for tag in ("val/miou", "train/loss")]
    expected = [
        list(enumerate(values, 1))
        for values in ([0.2, 0.9, 0.5, 0.4], runs.read(tmp_path).training["losses"])
    ]
    np.testing.assert_allclose(curves, expected, rtol=1e-6)


def test_diverged_run_stops_before_it_spoils_the_checkpoint(scannet, tmp_path, capsys):
    command = ["train", scannet, *QUICK, "--steps", 9, "--lr", 1e30, "--out", tmp_path]
    assert "Try a lower --lr" in refusal(capsys, *command)
    assert all(weight.isfinite().all() for weight in runs.read(tmp_path).weights.values())


def test_scan_that_vanishes_mid_run_is_named_and_the_steps_are_kept(tmp_path, monkeypatch, capsys):
    scan = save(tmp_path / "a.las", town(0))
    monkeypatch.setattr(Trainer, "_status", lambda _: scan.unlink(missing_ok=True) or "")
    command = ["train", scan, *TOWN_WORDS, "--cache", 0, "--workers", 1, "--out", tmp_path / "run"]
    assert refusal(capsys, *command).startswith(f"sparsepool: {scan}: ")
    assert runs.read(tmp_path / "run").steps >= 1


@pytest.mark.filterwarnings("default")
def test_bad_tile_does_not_stop_the_others_and_resume_does_the_rest(surveyed, tmp_path, capsys):
    tiles = [save(tmp_path / f"tiles/{name}.laz", town(seed)) for seed, name in enumerate("abcd")]
    tiles[0].write_bytes(tiles[0].read_bytes()[:900])
    save(tiles[2], replace(town(2), intensity=np.zeros(4000)))
    command, out = ["predict", surveyed, tmp_path / "tiles", "--out", tmp_path / "out"], tmp_path / "out"
    assert status(*command) == 1
    errors = capsys.readouterr().err
    assert (
        "a.laz: it is truncated" in errors and "c.laz: it has no intensity" in errors and "2 of 4" in errors
    )
    done = {path: path.stat().st_ino for path in out.iterdir()}
    assert {path.name for path in done} == {"b.laz", "d.laz"}

    for tile in tiles[::2]:
        save(tile, town(0))
    run(*command, "--resume")
    done |= {out / "a.laz": (out / "a.laz").stat().st_ino}
    run(*command, "--resume", "--picture", tmp_path / "a.png")
    assert (tmp_path / "a.png").exists()
    assert len(files(out)) == 4 and all(path.stat().st_ino == node for path, node in done.items())


@pytest.mark.parametrize("out", ["labels.laz", "labels.ply", "run"])
def test_failed_write_names_the_file_and_the_cause(surveyed, tmp_path, capsys, out):
    resource, scan = pytest.importorskip("resource"), save(tmp_path / "a.las", town(1))
    command = ["train", scan, *TOWN_WORDS, "--steps", 1] if out == "run" else ["predict", surveyed, scan]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        message = refusal(capsys, *command, "--out", tmp_path / out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert str(tmp_path / out) in message and message.endswith(": File too large")


@pytest.mark.parametrize("exhaust", [torch.empty, np.empty])
def test_exhausted_memory_names_the_file(surveyed, tmp_path, monkeypatch, capsys, exhaust):
    monkeypatch.setattr("sparsepool.segment.segmenter.voxelize", lambda *_: exhaust(2**57))
    scan, out = save(tmp_path / "a.las", town(0)), tmp_path / "out"
    for command, name in [
        (["evaluate", surveyed, scan], scan),
        (["predict", surveyed, scan, "--out", out], scan),
        (["train", scan, *TOWN_WORDS, "--out", out], out),
    ]:
        assert f"{name}: the machine is out of memory. Lower" in refusal(capsys, *command)


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the patches")
def test_worker_without_memory_gets_one_line(tmp_path, monkeypatch, capsys):
    def full(_):
        raise RuntimeError("No space left on device")

    command = [
        "train",
        save(tmp_path / "a.las", town(0)),
        *TOWN_WORDS,
        "--workers",
        1,
        "--resume",
        "--out",
        tmp_path / "run",
    ]
    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    assert "out of shared memory (No space left" in refusal(capsys, *command)
    monkeypatch.setattr(torch.Tensor, "share_memory_", lambda _: signal.raise_signal(signal.SIGKILL))
    assert "out of memory. Lower" in refusal(capsys, *command)
