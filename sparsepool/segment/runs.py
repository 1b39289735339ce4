"""A run's folder and its checkpoint."""

import pickle
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from sparsepool.data import Classes
from sparsepool.data.writing import atomically

from .segmenter import Description, Segmenter

FORMAT = 1
CHECKPOINT, METRICS, CURVES, CONFUSION = "checkpoint.pt", "metrics.json", "curves.png", "confusion.png"
FILES = (CHECKPOINT, METRICS, CURVES, CONFUSION)
_PARTS = {"description", "weights", "training"}


def save(run: Path, model: Segmenter, training: dict[str, Any]) -> None:
    """Only tensors and plain values go in, so that loading runs no code."""
    content = {
        "format": FORMAT,
        "description": asdict(model.description),
        "weights": model.state_dict(),
        "training": training,
    }
    with atomically(run / CHECKPOINT) as partial, partial.open("wb") as file:
        torch.save(content, file)


def read(run: Path) -> dict[str, Any]:
    """The checkpoint in a run's folder, or in a file."""
    path = run / CHECKPOINT if run.is_dir() else run
    if not path.exists():
        raise ValueError(f"{path}: no such run or checkpoint")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not compare the checksums
                raise zipfile.BadZipFile
        content = torch.load(path, "cpu", weights_only=True)
        version = content["format"] if isinstance(content, dict) else None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, KeyError):
        version = None
    if not isinstance(version, int) or (version <= FORMAT and not content.keys() >= _PARTS):
        raise ValueError(f"{path}: it is damaged, or no checkpoint of `sparsepool train`")
    if version > FORMAT:
        raise ValueError(f"{path}: its format is {version}, and this version reads up to {FORMAT}. Upgrade")
    return content


def describe(checkpoint: dict[str, Any]) -> Description:
    fields = checkpoint["description"]
    return Description(**fields | {"classes": Classes(**fields["classes"])})


def load(run: Path) -> Segmenter:
    checkpoint = read(run)
    model = Segmenter(describe(checkpoint))
    model.load_state_dict(checkpoint["weights"])
    return model


def previous(run: Path, *, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """The checkpoint to carry on from, if any. A run that is there needs one of the two flags."""
    if run.exists() and not run.is_dir():
        raise ValueError(f"{run}: --out must be a folder, but this is a file")
    if resume and (run / CHECKPOINT).exists():
        return read(run)
    if not overwrite and any((run / name).exists() for name in FILES):
        if resume:
            raise ValueError(f"{run}: the run has lost its {CHECKPOINT}. Start again with --overwrite")
        raise ValueError(
            f"{run}: a run is there already. Add --resume or --overwrite, or choose another --out"
        )
    return None
