"""Failures in one line, with the file and the true cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

EXPECTED = (ValueError, OSError, MemoryError)  # what a user can mend, unlike a bug
# The system kills a loading worker when memory runs out, or its shared memory does.
_NO_MEMORY = re.compile(
    "can't allocate memory|not enough memory|bad_alloc|out of memory|signal: (Killed|Bus error)"
)


@contextmanager
def naming(name: object, advice: str = "Lower --tile-points, or cut the scan into tiles") -> Iterator[None]:
    """Turn each kind of exhausted memory into a `MemoryError` that names the file being worked on."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, _Named) or not (
            isinstance(error, MemoryError) or _NO_MEMORY.search(f"{error} {error.__cause__}")
        ):
            raise
        place = "the GPU" if isinstance(error, torch.cuda.OutOfMemoryError) else "the machine"
        raise _Named(f"{name}: {place} is out of memory. {advice}") from error


class _Named(MemoryError):
    pass


def one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split()) or "the machine is out of memory"
