"""Curves, confusion matrices and labelled scans as pictures."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sparsepool.data import Classes, Cloud
from sparsepool.data.atomic import atomically
from sparsepool.data.rotation import turn

_MOST_POINTS = 300_000
_UNLABELLED = (0.82, 0.82, 0.82)
_NATURAL = {
    "other": "#8e6bbf", "ground": "#d2b48c", "low vegetation": "#d4e157", "medium vegetation": "#66bb6a",
    "high vegetation": "#1b6e3a", "vegetation": "#1b6e3a", "building": "#d1493f", "water": "#3d85c6",
    "wall": "#aec7e8", "floor": "#d2b48c",
}  # fmt: skip


def palette(classes: Classes) -> np.ndarray:
    """A colour for each class, and a last one for points that have none."""
    tab20 = colormaps["tab20"](np.arange(20))[:, :3]
    others = cycle([*tab20[::2], *tab20[3::2], *colormaps["tab20b"](np.arange(20))[:, :3]])
    colors = [to_rgb(_NATURAL[name]) if name in _NATURAL else next(others) for name in classes.names]
    return np.array([*colors, _UNLABELLED])


def draw_curves(path: Path, losses: Sequence[float], validations: dict[int, float]) -> None:
    figure = Figure((10 if validations else 5, 3.5), layout="constrained")
    axes = figure.subplots(1, 2 if validations else 1, sharex=True, squeeze=False)[0]
    steps, window = np.arange(len(losses)) + 1, len(losses) // 50 + 1
    mean = np.full(window, 1 / window)
    axes[0].plot(steps, losses, color="C0", alpha=0.25, linewidth=0.7)
    axes[0].plot(np.convolve(steps, mean, "valid"), np.convolve(losses, mean, "valid"), color="C0")
    axes[0].set(title="Training loss", xlabel="step", ylim=(0, None))
    if validations:
        axes[1].plot(list(validations), list(validations.values()), "o-", color="C1")
        axes[1].set(title="Validation mIoU", xlabel="step", ylim=(0, 1))
    for panel in axes:
        panel.grid(alpha=0.3)
    _save(figure, path)


def draw_confusion(path: Path, metrics: dict[str, Any]) -> None:
    shown = [place for place, row in enumerate(metrics["classes"]) if row["iou"] is not None]
    names = [metrics["classes"][place]["name"] for place in shown]
    counts = np.array(metrics["confusion"])[np.ix_(shown, shown)]
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    side = min(3.5 + 0.3 * len(shown), 24)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(shares >= 0.005):
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(
            column, row, f"{100 * shares[row, column]:.0f}", ha="center", va="center", color=color, size=8
        )
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Percent of each true class", xlabel="prediction", ylabel="truth")
    _save(figure, path)


def draw_scan(path: Path, cloud: Cloud, labels: np.ndarray, classes: Classes, title: str) -> None:
    """The input, the truth if the cloud has one, and the prediction, seen from above at a slant."""
    rows = np.random.default_rng(0).choice(len(cloud), min(len(cloud), _MOST_POINTS), replace=False)
    view = _project(cloud.points[rows])
    order = view[:, 2].argsort()  # far points first
    rows, view = rows[order], view[order]
    labelled = {"Prediction": classes.index(labels[rows])}
    if cloud.labels is not None and ((truth := classes.index(cloud.labels[rows])) >= 0).any():
        labelled = {"Truth": truth, **labelled}
    colors = palette(classes)
    # Darker towards the ground, so that shapes show within one class.
    height = _spread(cloud.points[rows, 2])
    panels = {"Input": colormaps["viridis"](height) if cloud.colors is None else cloud.colors[rows]}
    panels |= {name: colors[values] * (0.8 + 0.2 * height[:, None]) for name, values in labelled.items()}

    low, high = np.percentile(view[:, :2], [0.1, 99.9], axis=0)
    span = np.maximum(high - low, 1e-6)
    present = sorted(np.unique(list(labelled.values())), key=lambda place: place % len(colors))
    columns = 2 * len(panels)
    inches = 4.5 * np.clip(span[1] / span[0], 0.4, 1.4) + 0.9 + 0.22 * (len(present) // columns)
    figure = Figure((4.5 * len(panels), inches), layout="constrained")
    figure.suptitle(title)
    for axes, (name, color) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.scatter(*view[:, :2].T, s=np.clip(150_000 / len(rows), 0.5, 20), c=color, linewidths=0)
        limits = np.stack([low - 0.05 * span, high + 0.05 * span], axis=1)
        axes.set(title=name, aspect="equal", xlim=limits[0], ylim=limits[1])
        axes.set_axis_off()
    legend = [Patch(color=colors[place], label=(*classes.names, "no class")[place]) for place in present]
    figure.legend(handles=legend, loc="outside lower center", ncols=columns, frameon=False)
    _save(figure, path)


def _project(points: np.ndarray) -> np.ndarray:
    """Right, up and towards the eye."""
    sin, cos = np.sin(np.radians(60)), np.cos(np.radians(60))
    return points @ turn(np.radians(25)) @ np.array([[1, 0, 0], [0, sin, -cos], [0, cos, sin]])


def _spread(values: np.ndarray) -> np.ndarray:
    low, high = np.percentile(values, [1, 99])
    return ((values - low) / (high - low or 1)).clip(0, 1)


def _save(figure: Figure, path: Path) -> None:
    with atomically(path) as partial:
        figure.savefig(partial, dpi=120)
