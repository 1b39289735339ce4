"""Small synthetic rooms, and ways to run the command on them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import sparsepool
from sparsepool.data import SCANNET20, Cloud, synthetic_room, write_scannet
from sparsepool.segment import runs
from sparsepool.segment.cli import main
from sparsepool.segment.training import Trainer

NAMES = ["scene0000_00", "scene0001_00", "scene0002_00"]
QUICK = ["--model", "tiny", "--voxel-size", 0.25, "--batch-size", 2, "--workers", 0]
CHECKPOINTS = Path(__file__).parent / "checkpoints"
ROOT = Path(sparsepool.__file__).parent.parent


def room(seed):
    cloud = synthetic_room(seed, size=(3, 3, 2))
    return Cloud(cloud.points[::10], cloud.colors[::10], cloud.labels[::10])


def write_pointcept(root, name, cloud):
    (root / "train" / name).mkdir(parents=True)
    parts = {"coord": cloud.points, "color": cloud.colors * 255, "segment20": SCANNET20.index(cloud.labels)}
    for part, array in (parts | {"normal": np.tile([0, 0.6, 0.8], (len(cloud), 1))}).items():
        np.save(root / "train" / name / part, array)


def write_votenet(root, name, cloud):
    np.save(root / f"{name}_vert", np.hstack([cloud.points, cloud.colors * 255]))
    np.save(root / f"{name}_sem_label", cloud.labels)


def write_kitti(root, name, cloud):
    (root / "velodyne").mkdir(parents=True)
    (root / "labels").mkdir()
    np.hstack([cloud.points, cloud.colors[:, :1]]).astype("<f4").tofile(root / "velodyne" / f"{name}.bin")
    cloud.labels.astype("<u4").tofile(root / "labels" / f"{name}.label")


def write_rooms(root, write=write_scannet):
    root.mkdir(exist_ok=True)
    for seed, name in enumerate(NAMES):
        write(root, name, room(seed))
    (root / "scannetv2_train.txt").write_text("\n".join(NAMES[:2]))
    (root / "scannetv2_val.txt").write_text(NAMES[2])
    return root


def splits(root):
    return [root / "scannetv2_train.txt", "--val", root / "scannetv2_val.txt"]


def status(*words):
    try:
        return main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code


def run(*words):
    assert status(*words) == 0


def evaluate(capsys, *words):
    capsys.readouterr()
    run("evaluate", *words, "--json")
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *words):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert status(*words) != 0
    (message,) = [line for line in capsys.readouterr().err.split("\r")[-1].splitlines() if line]
    return message


def accuracy(predicted, truth, ids):
    return np.mean((predicted == truth)[np.isin(truth, ids)])


def spawn(*words, processes=1, **options):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else []
    command = [sys.executable, *launcher, *map(str, words)]
    threads = str(max(1, torch.get_num_threads() // processes))
    environment = os.environ | {
        "OMP_NUM_THREADS": threads,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def output(*words, processes=1):
    with spawn(*words, processes=processes) as process:
        text = process.communicate()[0]
    assert process.returncode == 0
    return text


def same_weights(first, second):
    ours, theirs = runs.read(first).weights, runs.read(second).weights
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def interrupt_at(monkeypatch, step):
    def interrupted(self, *batch, original=Trainer._step):
        if len(self.losses) == step:
            raise KeyboardInterrupt
        original(self, *batch)

    monkeypatch.setattr(Trainer, "_step", interrupted)
