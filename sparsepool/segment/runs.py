"""A run's folder: who may write to it, and how one run takes the place of another."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from . import checkpoints
from .checkpoints import Checkpoint

CHECKPOINT, BEST, RECIPE, METRICS = "checkpoint.pt", "best.pt", "recipe.toml", "metrics.json"
CURVES, CONFUSION, EVENTS = "curves.png", "confusion.png", "events.out.tfevents.sparsepool"
FILES = (BEST, RECIPE, METRICS, CURVES, CONFUSION, EVENTS, CHECKPOINT)
SUCCESSOR = "unfinished"  # the folder in which a run trains until it can replace the one above
_LOCK = ".lock"


def read(run: Path) -> Checkpoint:
    """The checkpoint in a run's folder, or in a file."""
    return checkpoints.read(run / CHECKPOINT if run.is_dir() else run)


def trained(run: Path) -> Checkpoint:
    """The checkpoint, to use its weights. The user is told if they are not the final ones."""
    checkpoint = read(run)
    if not checkpoint.steps:
        raise ValueError(
            f"{run}: its training has taken no step, so its weights are random. See train's --resume"
        )
    if checkpoint.steps < checkpoint.recipe.steps and "optimizer" in checkpoint.training:
        warnings.warn(
            f"{run}: the run is unfinished, at step {checkpoint.steps:,} of {checkpoint.recipe.steps:,}. "
            "Finish it with train's --resume",
            stacklevel=3,
        )
    if (run / SUCCESSOR / CHECKPOINT).exists():
        warnings.warn(
            f"{run}: this is the earlier model, as the run that replaces it is unfinished", stacklevel=3
        )
    return checkpoint


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however that happens."""
    if run.exists() and not run.is_dir():
        raise ValueError(f"{run}: --out must be a folder, but this is a file")
    made = [folder for folder in (run, *run.parents) if not folder.exists()]
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / _LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"{run}: another command is training there. Wait, or choose another --out") from None
    with lock:
        try:
            yield
        finally:
            if made and [entry.name for entry in run.iterdir()] == [
                _LOCK
            ]:  # A mistake leaves nothing behind.
                with suppress(OSError):
                    (run / _LOCK).unlink()
                    for folder in made:
                        folder.rmdir()


def start(run: Path, *, resume: bool, overwrite: bool) -> tuple[Path, Checkpoint | None]:
    """The folder to train in, and the checkpoint to carry on from. A run that is there needs a flag."""
    if resume:
        for folder in (run / SUCCESSOR, run):
            if (folder / CHECKPOINT).exists():
                return folder, read(folder)
    if not overwrite and any((run / name).exists() for name in FILES):
        if resume:
            raise ValueError(f"{run}: the run has lost its {CHECKPOINT}. Start again with --overwrite")
        raise ValueError(
            f"{run}: a run is there already. Add --resume or --overwrite, or choose another --out"
        )
    return run / SUCCESSOR if (run / CHECKPOINT).exists() else run, None


def promote(run: Path, *, validated: bool) -> None:
    """Move a finished successor up. Its checkpoint goes last, so that --resume can finish a broken move."""
    for name in FILES:
        if (run / SUCCESSOR / name).exists():
            (run / SUCCESSOR / name).replace(run / name)
        elif name in (BEST, CONFUSION) and not validated:
            (run / name).unlink(missing_ok=True)
    with suppress(OSError):  # The user may keep files of their own there.
        (run / SUCCESSOR).rmdir()
