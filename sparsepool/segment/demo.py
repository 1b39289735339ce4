"""`sparsepool demo`: from nothing to a picture, on synthetic rooms."""

import tempfile
from argparse import Namespace
from pathlib import Path

from sparsepool.data import SCANNET20, find_scans, read, synthetic_room, write_scannet
from sparsepool.data.furnishing import FLOOR, KINDS, WALL

from . import pictures, runs
from .labelling import Inference, label
from .planning import make_plan
from .processes import Process, progress
from .scans import prepare
from .scores import table
from .training import Pace, Trainer

_TRAIN_ROOMS, _VAL_ROOMS = 32, 4
_NAME = "synthetic-room-"
_CLASSES = ",".join(
    f"{number}={name}"
    for number, name in zip(SCANNET20.ids, SCANNET20.names, strict=True)
    if number in (WALL, FLOOR, *KINDS)
)
_RECIPE = {
    "model": "tiny",
    "classes": _CLASSES,
    "voxel_size": 0.08,
    "batch_size": 2,
    "crop": 40_000,
    "lr": 0.01,
}


def demo(args: Namespace, process: Process) -> None:
    process.from_first(lambda: _check_replaceable(args.out))
    process.say(f"Training a small U-Net on {_TRAIN_ROOMS} synthetic rooms, on {process.device}")
    with tempfile.TemporaryDirectory() as folder:
        with progress("generating", _TRAIN_ROOMS + _VAL_ROOMS, "room") as bar:
            for seed in range(bar.total):
                write_scannet(folder, f"{_NAME}{seed:02}", synthetic_room(seed))
                bar.update()
        rooms = find_scans(folder)
        choices = _RECIPE | {"steps": args.steps}
        plan = make_plan(rooms[:_TRAIN_ROOMS], rooms[_TRAIN_ROOMS:], choices, process, cache_bytes=1e9)
        shown = read(rooms[-1])
    pace = Pace(workers=0, val_every=max(args.steps // 3, 50), save_every=60)
    metrics = Trainer(plan, args.out, process, None).train(pace)
    process.say(f"On {_VAL_ROOMS} synthetic rooms that it has not seen:\n{table(metrics)}")
    if process.rank == 0:
        picture, model = args.out / "prediction.png", plan.model
        places = label(model, prepare(shown), Inference(process.dtype))
        pictures.draw_scan(picture, shown, places, model.description.classes, "An unseen synthetic room")
        print(f"Input, truth and prediction are in {picture}")


def _check_replaceable(run: Path) -> None:
    """The demo may replace an earlier demo, and no other run."""
    if (run / runs.CHECKPOINT).exists():
        if not runs.read(run)["training"]["identity"]["scans"][0].startswith(_NAME):
            raise ValueError(f"{run}: another run is there already. Choose another --out")
    else:
        runs.previous(run, resume=False, overwrite=False)
