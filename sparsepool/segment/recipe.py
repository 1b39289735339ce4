"""The choices that decide what a training run learns, and their defaults for each model."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Recipe:
    """Each field is an option of `sparsepool train`. None leaves the choice to the data."""

    model: str = "small"
    classes: str | None = None
    inputs: tuple[str, ...] | None = None
    voxel_size: float | None = None
    steps: int = 2000
    batch_size: int = 4
    crop: int = 120_000
    augment: str = "upright"
    mix: float = 0.0
    loss: str = "focal"
    class_weights: str = "balanced"
    optimizer: str = "adamw"
    lr: float = 0.006
    weight_decay: float = 0.05
    seed: int = 0


DEFAULTS = {
    "tiny": Recipe("tiny"),
    "small": Recipe("small"),
    # The usual recipe for ScanNet: 800 passes over its 1,201 training scans.
    "unet34": Recipe(
        "unet34",
        voxel_size=0.02,
        steps=80_000,
        batch_size=12,
        augment="elastic",
        mix=0.8,
        loss="cross-entropy",
        class_weights="none",
        optimizer="sgd",
        lr=0.05,
        weight_decay=1e-4,
    ),
}
