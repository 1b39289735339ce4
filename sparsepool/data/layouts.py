"""Where data sets keep their scans, and the files that belong to each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from .formats import text

TEXT_SUFFIXES = (".txt", ".xyz", ".pts", ".csv")
SUFFIXES = (".ply", ".las", ".laz", ".pcd", ".bin", ".npy", *TEXT_SUFFIXES)
MESH, LABELLED_MESH = "_vh_clean_2.ply", "_vh_clean_2.labels.ply"  # ScanNet as downloaded
VERTICES, VERTEX_LABELS = "_vert.npy", "_sem_label.npy"  # VoteNet's form
COORDINATES = "coord.npy"  # Pointcept's form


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

    wanted: set[str] = set()
    present = {scan_name(scan).lower() for scan in scans.values()}
    for split in splits:
        with text.open_text(split) as file:
            names = [scan_name(Path(name)) for name in file.read().split()]
        if missing := [name for name in names if name.lower() not in present]:
            raise ValueError(
                f"{split}: {len(missing)} of the scans that this split file names, the first {missing[0]}, "
                f"are not in {', '.join(map(str, sources))}"
            )
        wanted.update(name.lower() for name in names)
    return [scan for scan in scans.values() if scan_name(scan).lower() in wanted]


def scan_name(path: Path) -> str:
    endings = "|".join(map(re.escape, (LABELLED_MESH, MESH, VERTICES, ".pcd.bin", *SUFFIXES)))
    return re.sub(f"({endings})$", "", Path(os.path.abspath(path)).name, flags=re.IGNORECASE)


def ends_with(path: Path, *endings: str) -> bool:
    return path.name.lower().endswith(endings)


def is_scannet(scan: Path) -> bool:
    """Whether a scan is in one of ScanNet's three layouts."""
    return scan.is_dir() or ends_with(scan, MESH, LABELLED_MESH, VERTICES)


def child(folder: Path | None, name: str) -> Path | None:
    """The folder's entry of that name, in upper or lower case."""
    if folder is None:
        return None
    if (folder / name).exists():
        return folder / name
    return next((folder / entry for entry in os.listdir(folder) if entry.lower() == name.lower()), None)


def is_split(path: Path) -> bool:
    if not (path.is_file() and ends_with(path, ".txt")):
        return False
    lines = [line.strip() for line in text.head(path) if line.strip()]
    return bool(lines) and all(re.fullmatch(r"[\w./-]+", line) for line in lines)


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
