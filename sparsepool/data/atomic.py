"""Files that are written whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` once it is whole and on the disk.

    A write that the system refuses raises an `OSError` with its cause and the name `path`.
    """
    partial = path.with_name(f".partial.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:
        cause: BaseException | None = error
        # Libraries such as torch raise an error of their own while they handle the system's.
        while isinstance(cause, RuntimeError):
            cause = cause.__context__
        if isinstance(cause, OSError) and cause.errno and cause.filename in (None, str(partial)):
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):  # It may never have been made.
            partial.unlink()
