"""IoU and accuracy, from a confusion matrix with a row for each true class."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsepool.data import Classes

from .failures import naming
from .labelling import label
from .processes import Process
from .scans import Scan
from .segmenter import Segmenter
from .settings import Inference


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    counted = truth >= 0
    pairs = truth[counted] * classes + predicted[counted]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def tally(
    model: Segmenter, scans: Iterable[Scan], inference: Inference, process: Process
) -> tuple[np.ndarray, int]:
    """The confusion matrix and the count of labelled points, over the scans of all processes."""
    classes = model.description.classes
    matrix, labelled = np.zeros((len(classes), len(classes)), np.int64), 0
    for scan in scans:
        assert scan.labels is not None
        with naming(scan.name):
            places = label(model, scan, process.dtype, inference)
            matrix += confusion(classes.index(scan.labels), places, len(classes))
        labelled += int((scan.labels >= 0).sum())
    return process.sum(matrix), int(process.sum(np.array(labelled)))


def metrics(matrix: np.ndarray, labelled: int, classes: Classes) -> dict[str, Any]:
    """A class that is neither there nor predicted has no IoU, and is left out of the mean."""
    if not matrix.any():
        raise ValueError(f"no point is in one of the model's classes, {','.join(map(str, classes.ids))}")
    hits, points = matrix.diagonal(), matrix.sum(1)
    unions = points + matrix.sum(0) - hits
    ious = [float(hit / union) if union else None for hit, union in zip(hits, unions, strict=True)]
    return {
        "miou": float(np.mean([iou for iou in ious if iou is not None])),
        "accuracy": float(hits.sum() / points.sum()),
        "mean_accuracy": float(np.mean(hits[points > 0] / points[points > 0])),
        "ignored": float(1 - points.sum() / labelled),
        "classes": [
            {"id": number, "name": name, "iou": iou, "points": int(count)}
            for number, name, iou, count in zip(classes.ids, classes.names, ious, points, strict=True)
        ],
        "confusion": matrix.tolist(),
    }


def table(metrics: dict[str, Any]) -> str:
    rows = [row for row in metrics["classes"] if row["iou"] is not None]
    digits = max(5, *(len(str(row["id"])) for row in rows))
    width = max(len("class"), *(len(row["name"]) for row in rows))
    lines = [f"{'id':>{digits}}  {'class':{width}}  {'IoU':>5}  {'points':>12}"]
    lines += [
        f"{row['id']:{digits}}  {row['name']:{width}}  {row['iou']:.3f}  {row['points']:12,}" for row in rows
    ]
    lines.append(
        f"mIoU {metrics['miou']:.3f}, accuracy {metrics['accuracy']:.3f}, "
        f"mean class accuracy {metrics['mean_accuracy']:.3f}"
    )
    if metrics["ignored"]:
        lines.append(
            f"{100 * metrics['ignored']:.3g}% of the labelled points are in no class, and were ignored"
        )
    return "\n".join(lines)
