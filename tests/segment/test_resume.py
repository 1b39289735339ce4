import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from rooms import QUICK, output, room, run, same_weights, spawn, splits, write_rooms

from sparsepool.segment import runs
from sparsepool.segment.labelling import Inference, label
from sparsepool.segment.scans import prepare

CHECKPOINTS = Path(__file__).parent / "checkpoints"
# The command, killed at the worst moment: halfway through writing its fifth checkpoint.
DOOMED = """
import os, signal, torch
from sparsepool.segment.cli import main

def save(content, file, whole=torch.save):
    whole(content, file)
    if len(content["training"]["losses"]) == 4:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
main()
"""
# A whole run that sets aside its checkpoint of step 1, and then a run that resumes from there.
KEEPING = """
import sys
from sparsepool.segment import cli, commands, processes, runs

def save(run, model, training, save=runs.save):
    save(run, model, training)
    if len(training["losses"]) == 1:
        save(run.with_name("broken"), model, training)

runs.save = save
with processes.joined("cpu", None) as process:
    for name in ("whole", "broken"):
        commands.train(cli._parser().parse_args([*sys.argv[2:], "--out", f"{sys.argv[1]}/{name}"]), process)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_killed_run_resumes_to_the_same_weights(tmp_path, device):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command = ["train", *splits(write_rooms(tmp_path / "data")), *QUICK, "--steps", 8, "--device", device]
    command += ["--augment", "elastic", "--mix", 0.5, "--crop", 2000, "--resume"]
    run(*command, "--out", whole)
    with spawn("-c", DOOMED, *command, "--out", broken, "--save-every", 0, "--val-every", 2) as process:
        assert process.wait() == -signal.SIGKILL
    assert len(runs.read(broken)["training"]["losses"]) == 3
    run(*command, "--out", broken, "--workers", 2, "--cache", 0)
    assert same_weights(whole, broken)
    assert {path.name for path in broken.iterdir()} == set(runs.FILES)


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


@pytest.mark.parametrize("version", range(1, runs.FORMAT + 1))
def test_checkpoint_of_each_format_still_labels_a_room(version):
    """Each file is a narrow network, trained on synthetic rooms to tell walls from floors and beds."""
    model, cloud = runs.load(CHECKPOINTS / f"format{version}.pt"), room(7)
    truth = model.description.classes.index(cloud.labels)
    predicted = label(model, prepare(cloud), Inference(torch.float32))
    assert np.mean((predicted == truth)[truth >= 0]) > 0.9


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_checkpoint_runs_no_code(tmp_path):
    torch.save({"format": 1, "weights": Trap(tmp_path / "ran")}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="no checkpoint"):
        runs.read(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_damaged_foreign_and_future_checkpoints_are_refused(tmp_path):
    path, whole = tmp_path / "a.pt", (CHECKPOINTS / "format1.pt").read_bytes()
    for content in (b"", whole[:-100], whole[:30_000] + bytes(200) + whole[30_200:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.pt: it is damaged"):
            runs.load(path)
    for content, cause in [
        ({"a": 1}, "no checkpoint"),
        ({"format": 1}, "no checkpoint"),
        ({"format": 99}, "is 99"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=cause):
            runs.load(path)
