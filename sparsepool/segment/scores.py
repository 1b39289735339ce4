"""IoU and accuracy, from a confusion matrix with a row for each true class."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsepool.data import Classes

from .labelling import Inference, label
from .processes import Process
from .scans import Scan
from .segmenter import Segmenter


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    counted = truth >= 0
    return np.bincount(truth[counted] * classes + predicted[counted], minlength=classes**2).reshape(
        classes, -1
    )


def score(model: Segmenter, scans: Iterable[Scan], inference: Inference, process: Process) -> dict[str, Any]:
    """The metrics over the scans of all processes."""
    classes = model.description.classes
    matrix = np.zeros((len(classes), len(classes)), np.int64)
    for scan in scans:
        assert scan.labels is not None
        matrix += confusion(classes.index(scan.labels), label(model, scan, inference), len(classes))
    return metrics(process.sum(matrix), classes)


def metrics(matrix: np.ndarray, classes: Classes) -> dict[str, Any]:
    """A class that is neither there nor predicted has no IoU, and is left out of the mean."""
    if not matrix.any():
        raise ValueError(f"no point is in one of the model's classes, {','.join(map(str, classes.ids))}")
    hits, points = matrix.diagonal(), matrix.sum(1)
    unions = points + matrix.sum(0) - hits
    ious = [float(hit / union) if union else None for hit, union in zip(hits, unions, strict=True)]
    return {
        "miou": float(np.mean([iou for iou in ious if iou is not None])),
        "accuracy": float(hits.sum() / points.sum()),
        "classes": [
            {"id": number, "name": name, "iou": iou, "points": int(count)}
            for number, name, iou, count in zip(classes.ids, classes.names, ious, points, strict=True)
        ],
        "confusion": matrix.tolist(),
    }


def table(metrics: dict[str, Any]) -> str:
    rows = [row for row in metrics["classes"] if row["iou"] is not None]
    width = max(len("class"), *(len(row["name"]) for row in rows))
    lines = [f"{'id':>5}  {'class':{width}}  {'IoU':>5}  {'points':>12}"]
    lines += [f"{row['id']:5}  {row['name']:{width}}  {row['iou']:.3f}  {row['points']:12,}" for row in rows]
    return "\n".join([*lines, f"mIoU {metrics['miou']:.3f}, accuracy {metrics['accuracy']:.3f}"])
