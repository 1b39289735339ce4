"""The choices that decide what a training run learns, and their defaults for each model."""

# ruff: noqa: RUF009  # `option` is `dataclasses.field`

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .options import AMOUNT, COUNT, POSITIVE, SHARE, WHOLE, Expected, one_of, option, text
from .scans import CHANNELS
from .units import UNIT_HELP, unit_text

Builder = Callable[[int, int], torch.nn.Module]  # from the counts of input channels and of classes

# The U-Net's arguments.
NETWORKS: dict[str, dict[str, Any]] = {
    "tiny": {"widths": (32, 48, 64, 48, 32, 32), "depths": (1,) * 6, "stem_kernel": 3},
    "small": {"widths": (32, 64, 96, 128, 96, 64, 32, 32), "depths": (1,) * 8, "stem_kernel": 3},
    "unet34": {
        "widths": (32, 64, 128, 256, 256, 128, 96, 96),
        "depths": (2, 3, 4, 6, 2, 2, 2, 2),
        "stem_kernel": 5,
    },
}
_LOSSES = ("focal", "cross-entropy", "focal+lovasz", "cross-entropy+lovasz")


def model_choice(value: Any) -> str | Builder:
    if isinstance(value, str) and (value in NETWORKS or re.fullmatch(r"\w[\w.]*:.+", value)):
        return value
    if not callable(value) or isinstance(value, torch.nn.Module):
        raise Expected(f"{', '.join(NETWORKS)}, or a package.module:function that builds a network")
    return value


def _inputs(value: Any) -> tuple[str, ...]:
    names = {name.strip().lower() for name in text(value).split(",")} - {"none", ""}
    return (*(name for name in CHANNELS if name in names), *sorted(names - CHANNELS.keys()))


@dataclass(frozen=True)
class Recipe:
    """What the run learns. Defaults are those of small, then those of unet34."""

    model: Any = option("small", model_choice, f"{', '.join(NETWORKS)}, or your package.module:function")
    classes: str | None = option(
        None, text, "a benchmark such as scannet20, or ids such as '2=ground,3+4+5=vegetation,*=other'"
    )
    inputs: tuple[str, ...] | None = option(
        None, _inputs, f"none, or some of {','.join(CHANNELS)} and the scans' numeric fields"
    )
    unit: str | None = option(None, unit_text, UNIT_HELP)
    voxel_size: float | None = option(None, POSITIVE, "in the unit of the coordinates", "SIZE")
    steps: int = option(2000, COUNT, "batches to train on", "N")
    batch_size: int = option(4, COUNT, "scans in a step, over all processes", "N")
    crop: int = option(120_000, COUNT, "the most points taken from a scan at once", "N")
    augment: str = option(
        "upright",
        one_of("none", "upright", "elastic"),
        "none, upright, or elastic, which also tilts and bends",
    )
    slope: float | None = option(
        None, SHARE, "the steepest that a scan is put on (0.3, or 0 for rooms)", "RISE"
    )
    mix: float = option(0.0, SHARE, "the share of steps that overlay scans in pairs", "SHARE")
    loss: str = option("focal", one_of(*_LOSSES), "focal or cross-entropy, with or without +lovasz")
    class_weights: str = option("balanced", text, "none, balanced, or a number for each class", "WEIGHTS")
    optimizer: str = option("adamw", one_of("adamw", "sgd"), "adamw, or sgd with Nesterov momentum")
    schedule: str = option(
        "cosine", one_of("cosine", "one-cycle"), "cosine, or one-cycle, which also lowers the momentum"
    )
    lr: float = option(0.006, POSITIVE, "the peak learning rate")
    weight_decay: float = option(0.05, AMOUNT, "of all weights", "RATE")
    seed: int = option(0, WHOLE, "of the weights, the order and the augmentation", "N")


# Pointcept's recipe for ScanNet: 800 passes over its 1,201 training scans.
UNET34 = Recipe(
    "unet34",
    steps=80_000,
    batch_size=12,
    augment="elastic",
    mix=0.8,
    loss="cross-entropy",
    class_weights="none",
    optimizer="sgd",
    schedule="one-cycle",
    lr=0.05,
    weight_decay=1e-4,
)
