"""nuScenes' tables, which alone tell a sweep's label file and its scene."""

from __future__ import annotations

import functools
import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .folders import above, ends_with

SUFFIX, SENSOR = ".pcd.bin", "LIDAR_TOP"
_TABLES = ("sample_data.json", "lidarseg.json", "sample.json", "scene.json")


class _KeyFrame(NamedTuple):
    labels: str | None  # from the data set's folder
    scene: str | None


def label_file(scan: Path) -> Path | None:
    """The file that the tables name. It may be missing."""
    frame = _key_frame(scan)
    return above(scan, 3) / frame.labels if frame and frame.labels else None


def scene_name(scan: Path) -> str | None:
    """Such as scene-0061. The official splits are lists of these."""
    frame = _key_frame(scan)
    return frame.scene if frame else None


def _key_frame(scan: Path) -> _KeyFrame | None:
    if not ends_with(scan, SUFFIX) or above(scan).name != SENSOR:
        return None
    found = []
    for table in sorted(above(scan, 3).glob(f"v*/{_TABLES[0]}")):
        changed = tuple(
            file.stat().st_mtime_ns for name in _TABLES if (file := table.with_name(name)).exists()
        )
        found.append(_key_frames(table.parent, changed).get(scan.name))
    # v1.0-mini repeats some of v1.0-trainval, and only one may have been given its labels.
    return min(filter(None, found), key=lambda frame: frame.labels is None, default=None)


@functools.lru_cache(maxsize=8)
def _key_frames(version: Path, changed: tuple[int, ...]) -> dict[str, _KeyFrame]:
    def column(table: str, key: str, value: str) -> dict[str, str]:
        rows = json.loads((version / table).read_bytes()) if (version / table).exists() else []
        return {row[key]: row[value] for row in rows}

    try:
        labels = column("lidarseg.json", "sample_data_token", "filename")
        names = column("scene.json", "token", "name")
        scenes = {
            sample: names.get(scene)
            for sample, scene in column("sample.json", "token", "scene_token").items()
        }
        return {
            row["filename"].rpartition("/")[2]: _KeyFrame(
                labels.get(row["token"]), scenes.get(row.get("sample_token", ""))
            )
            for row in _lidar_rows(version / _TABLES[0])
            if row["filename"].startswith("samples/")
        }
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"the nuScenes tables in {version} are damaged ({type(error).__name__}: {error})"
        ) from None


def _lidar_rows(table: Path) -> Iterator[dict[str, str]]:
    """Parsing all its millions of rows would take gigabytes. They are flat, so braces bound each."""
    with table.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not content[-64:].rstrip().endswith(b"]"):
            raise ValueError(f"{table.name} is truncated")
        end = 0
        while (found := content.find(SUFFIX.encode() + b'"', end)) >= 0:
            end = content.find(b"}", found) + 1
            yield json.loads(content[content.rfind(b"{", 0, found) : end])
