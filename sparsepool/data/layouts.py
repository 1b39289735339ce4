"""Where data sets keep their scans, and the files that belong to each."""

from __future__ import annotations

import functools
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath, PureWindowsPath

from .formats import text

TEXT_SUFFIXES = (".txt", ".xyz", ".pts", ".csv")
SUFFIXES = (".ply", ".las", ".laz", ".pcd", ".bin", ".npy", *TEXT_SUFFIXES)
MESH, LABELLED_MESH = "_vh_clean_2.ply", "_vh_clean_2.labels.ply"  # ScanNet as downloaded
VERTICES, VERTEX_LABELS = "_vert.npy", "_sem_label.npy"  # VoteNet's form
COORDINATES, COLORS, NORMALS = "coord.npy", "color.npy", "normal.npy"  # Pointcept's form
_COARSEST_TICK_NS = 2 * 10**9  # FAT's. Within a tick, a folder can change again and keep its time.


def find_scans(*paths: str | os.PathLike[str]) -> list[Path]:
    """The scans in these files and folders, each as a path that `read` takes.

    A split file, with one name a line, picks scans from the other paths, or else from its own folder.
    """
    given = [Path(path) for path in paths]
    for path in given:
        if not path.exists():
            raise ValueError(f"{path}: no such file or folder")
    splits = [path for path in given if is_split(path)]
    sources = [path for path in given if path not in splits] or [split.parent for split in splits]

    scans: dict[Path, Path] = {}
    for source in sources:
        found = list(_walk(source, set())) if source.is_dir() else [source]
        if not found and source in given:
            raise ValueError(f"{source}: found no scans there; looked for {', '.join(SUFFIXES)}")
        scans |= {scan.resolve(): scan for scan in found}
    if not splits:
        return list(scans.values())

    by_name = defaultdict(list)
    for scan in scans.values():
        by_name[scan_name(scan).lower()].append(scan)
    wanted: set[Path] = set()
    for split in splits:
        with text.open_text(split) as file:
            picks = {line: _pick(line, by_name) for line in map(str.strip, file) if line}
        if missing := [line for line, picked in picks.items() if not picked]:
            raise ValueError(
                f"{split}: {len(missing)} of the scans that this split file names, the first {missing[0]}, "
                f"are not in {', '.join(map(str, sources))}"
            )
        wanted.update(*picks.values())
    return [scan for scan in scans.values() if scan in wanted]


def scan_name(path: Path) -> str:
    endings = "|".join(map(re.escape, (LABELLED_MESH, MESH, VERTICES, ".pcd.bin", *SUFFIXES)))
    return re.sub(f"({endings})$", "", Path(os.path.abspath(path)).name, flags=re.IGNORECASE)


def label_file(scan: Path) -> Path | None:
    """The file beside a scan that holds its labels, if there is one."""
    if scan.is_dir():
        return child(scan, "segment20.npy")
    name = scan_name(scan)
    if ends_with(scan, MESH, LABELLED_MESH):
        return child(scan.parent, name + LABELLED_MESH)
    if ends_with(scan, VERTICES):
        return child(scan.parent, name + VERTEX_LABELS)
    if ends_with(scan, ".bin"):
        labels = child(Path(os.path.abspath(scan)).parent.parent, "labels")
        return child(labels, name + ".label") or child(scan.parent, name + ".label")
    return None


def files_of(scan: Path) -> list[Path]:
    """All that `read` opens for a scan."""
    parts = [child(scan, name) for name in (COORDINATES, COLORS, NORMALS)] if scan.is_dir() else [scan]
    mesh = child(scan.parent, scan_name(scan) + MESH) if ends_with(scan, LABELLED_MESH) else None
    return [path for path in (*parts, mesh, label_file(scan)) if path]


def ends_with(path: Path, *endings: str) -> bool:
    return path.name.lower().endswith(endings)


def is_scannet(scan: Path) -> bool:
    """Whether a scan is in one of ScanNet's three layouts."""
    return scan.is_dir() or ends_with(scan, MESH, LABELLED_MESH, VERTICES)


def child(folder: Path | None, name: str) -> Path | None:
    """The folder's entry of that name, in upper or lower case."""
    if folder is None or not folder.is_dir():
        return None
    if (folder / name).exists():
        return folder / name
    changed = folder.stat().st_mtime_ns
    listing = _entries.__wrapped__ if abs(time.time_ns() - changed) < _COARSEST_TICK_NS else _entries
    entry = listing(folder.absolute(), changed).get(name.lower())
    return folder / entry if entry else None


@functools.lru_cache(maxsize=16)
def _entries(folder: Path, changed: int) -> dict[str, str]:
    """Each name by its lower case. Without the cache, every unlabelled sweep would list all the others."""
    return {entry.lower(): entry for entry in sorted(os.listdir(folder))}


def is_split(path: Path) -> bool:
    if not (path.is_file() and ends_with(path, ".txt")):
        return False
    lines = [line.strip().lower() for line in text.head(path)[:100] if line.strip()]
    return bool(lines) and all(
        re.fullmatch(r"[\w./\\:-]+", line) or line.endswith(SUFFIXES) for line in lines
    )


def _pick(line: str, by_name: dict[str, list[Path]]) -> list[Path]:
    """The scans that a split file's line names. Any folders on it must be the scan's last ones."""
    entry = PureWindowsPath(line)  # which takes either slash
    name = scan_name(Path(entry.name)).lower()

    def folders(path: PurePath) -> str:
        optional = (path.anchor.lower(), "..", name, "velodyne")
        return "".join(f"/{part}" for part in map(str.lower, path.parent.parts) if part not in optional)

    ending = folders(entry)
    return [scan for scan in by_name.get(name, []) if folders(scan.absolute()).endswith(ending)]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # links may form a loop
        return
    seen.add(folder.resolve())
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    if child(folder, COORDINATES):
        yield folder
    # Data sets keep other arrays and tables beside their scans: poses, boxes, raw meshes.
    elif scans := [entry for entry in entries if ends_with(entry, MESH, VERTICES)]:
        yield from scans
    elif inner := child(folder, "velodyne") or child(folder, "sequences"):
        yield from _walk(inner, seen)
    else:
        for entry in entries:
            if entry.is_dir():
                yield from _walk(entry, seen)
            elif ends_with(entry, *SUFFIXES) and (
                not ends_with(entry, ".txt", ".csv") or text.holds_table(entry)
            ):
                yield entry
