"""Telling what a model wrote from the truth."""

from __future__ import annotations

from pathlib import Path

from .folders import ends_with
from .formats import las, ply

CLASSES = "label"  # among the predicted fields: the file's classes, whatever its format calls them


def predicted_fields(path: Path) -> list[str]:
    """The fields that `write_labels` filled. A LAS record or a PLY comment lists them."""
    if path.is_file() and ends_with(path, *las.SUFFIXES):
        return las.predicted_fields(path)
    if path.is_file() and ends_with(path, ".ply"):
        return ply.load_header(path).predicted
    return []


def is_prediction(path: Path) -> bool:
    try:
        return bool(predicted_fields(path))
    except (ValueError, OSError):  # which `read` will report
        return False
