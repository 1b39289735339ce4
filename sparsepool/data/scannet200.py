"""ScanNet200's labels for a scan of the download, whose labelled mesh has NYU40 ids only."""

from __future__ import annotations

import csv
import json
from pathlib import Path

import numpy as np

from .folders import above, child
from .formats.decoding import decode, lines_of
from .layouts import CATEGORIES, OBJECTS, SEGMENTS, label_file, scan_name


def read_labels(mesh: Path) -> tuple[np.ndarray, Path] | None:
    """Each vertex's id, or 0, and the file that has a row for each. None for a test scan.

    Each vertex is in a segment, an object is a list of segments, and a table has the id for an object's name.
    """
    names = [scan_name(mesh) + ending for ending in (SEGMENTS, OBJECTS)]
    segments, objects = (child(mesh.parent, name) for name in names)
    if not objects and not label_file(mesh):
        return None
    if not (segments and objects):
        raise ValueError(f"ScanNet200's labels come from {' and '.join(names)}, which must lie beside it")
    table = next(filter(None, (child(above(mesh, levels), CATEGORIES) for levels in (1, 2, 3))), None)
    if table is None:
        raise ValueError(
            f"ScanNet200's ids come from the download's {CATEGORIES}. Put it in {above(mesh, 3)}"
        )
    current = table
    try:
        rows = list(csv.DictReader(lines_of(decode(table.read_bytes())), delimiter="\t"))
        ids = {row["raw_category"]: int(row["id"]) for row in reversed(rows)}
        current = objects
        groups = json.loads(objects.read_bytes())["segGroups"]
        by_segment = {
            segment: ids.get(group["label"], 0) for group in groups for segment in group["segments"]
        }
        current = segments
        labels = [by_segment.get(segment, 0) for segment in json.loads(segments.read_bytes())["segIndices"]]
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise ValueError(f"{current.name} is damaged ({type(error).__name__}: {error})") from None
    return np.array(labels, np.int64), segments
