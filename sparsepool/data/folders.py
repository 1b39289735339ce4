"""Looking for files by name, in upper or lower case."""

from __future__ import annotations

import functools
import os
import time
from pathlib import Path

_COARSEST_TICK_NS = 2 * 10**9  # FAT's. Within a tick, a folder can change again and keep its time.


def ends_with(path: Path, *endings: str) -> bool:
    return path.name.lower().endswith(endings)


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


def above(path: Path, levels: int = 1) -> Path:
    """The folder so many levels up, even from a path such as `.`. Links are not followed."""
    return Path(os.path.abspath(path.joinpath(*[".."] * levels)))
