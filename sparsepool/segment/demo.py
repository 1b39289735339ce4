"""`sparsepool demo`: from nothing to a picture, on synthetic rooms."""

import tempfile
from pathlib import Path
from typing import Any

from sparsepool.data import SCANNET20, find_scans, read, synthetic_room, write_scannet
from sparsepool.data.furnishing import FLOOR, KINDS, WALL

from . import runs
from .commands import train
from .model import load
from .options import build, chosen, parse_options
from .processes import progress
from .scores import table
from .settings import OPTIONS, Demo, Hardware

_TRAIN_ROOMS, _VAL_ROOMS = 32, 4
_NAME = "synthetic-room-"
_CLASSES = ",".join(
    f"{number}={name}"
    for number, name in zip(SCANNET20.ids, SCANNET20.names, strict=True)
    if number in (WALL, FLOOR, *KINDS)
)
_RECIPE: dict[str, Any] = {
    "model": "tiny",
    "classes": _CLASSES,
    "voxel_size": 0.08,
    "batch_size": 2,
    "crop": 40_000,
    "lr": 0.01,
    "workers": 0,
}


def demo(**options: Any) -> str:
    """Returns what there is to say of the result."""
    from . import pictures  # It needs the extra `segment`, which `load` and `info` do without.

    values = parse_options(OPTIONS["demo"], options)
    settings, hardware = build(Demo, values), chosen(Hardware, values)
    run, steps = settings.out, settings.steps
    overwrite = _holds_demo(run)
    with tempfile.TemporaryDirectory() as folder:
        with progress("generating", _TRAIN_ROOMS + _VAL_ROOMS, "room") as bar:
            for seed in range(bar.total):
                write_scannet(folder, f"{_NAME}{seed:02}", synthetic_room(seed))
                bar.update()
        rooms = find_scans(folder)
        pace = {"steps": steps, "val_every": max(steps // 3, 50), "overwrite": overwrite}
        metrics = train(rooms[:_TRAIN_ROOMS], rooms[_TRAIN_ROOMS:], run, **_RECIPE, **pace, **hardware)
        shown = read(rooms[-1])
    model, picture = load(run, **hardware), run / "prediction.png"
    pictures.draw_scan(picture, shown, model.predict(shown), model.classes, "An unseen synthetic room")
    return (
        f"On {_VAL_ROOMS} synthetic rooms that it has not seen:\n{table(metrics)}\n"
        f"Input, truth and prediction are in {picture}"
    )


def _holds_demo(run: Path) -> bool:
    """The demo may replace an earlier demo, and no other run."""
    if not any((run / name).exists() for name in runs.FILES):
        return False
    if not runs.read(run).training["identity"]["scans"][0].startswith(_NAME):
        raise ValueError(f"{run}: another run is there already. Choose another --out")
    return True
