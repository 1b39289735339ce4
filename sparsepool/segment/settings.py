"""Every option but the recipe's. Each class's docstring heads its part of `--help`."""

# ruff: noqa: RUF009  # `option` is `dataclasses.field`

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsepool.data.writing import LABEL_SUFFIXES

from .options import (
    AMOUNT,
    COUNT,
    WHOLE,
    Expected,
    Source,
    number,
    one_of,
    option,
    path,
    sources,
    switch,
    text,
)
from .recipe import Recipe, model_choice
from .units import UNIT_HELP, unit_text

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
_TILE = number(int, "a whole number from 1000 up", lambda value: value >= 1000)


def _suffix(value: Any) -> str:
    return one_of(*LABEL_SUFFIXES)("." + str(value).lower().lstrip("."))


def _picture(value: Any) -> Path:
    if path(value).suffix.lower() not in PICTURE_SUFFIXES:
        raise Expected(f"a name that ends in {' or '.join(PICTURE_SUFFIXES)}")
    return path(value)


@dataclass(frozen=True)
class Job:
    """The scans, and the run's folder."""

    scans: tuple[Source, ...] = option((), sources, "point-cloud files, data set folders and split files")
    val: tuple[Source, ...] = option((), sources, "scans to validate on", "DATA")
    out: Path | None = option(None, path, "the folder for the checkpoint and reports", "RUN")
    init: Path | None = option(None, path, "start from this run's weights", "RUN")
    resume: bool = option(False, switch, "carry on the run in --out, or start it")
    overwrite: bool = option(False, switch, "replace the run in --out, once the new one has finished")


@dataclass(frozen=True)
class Truth:
    """What counts as the truth."""

    trust_predictions: bool = option(False, switch, "take labels that predict wrote, if you corrected them")


@dataclass(frozen=True)
class Pace:
    """The pace. These leave the weights as they are, so a resumed run may change them."""

    workers: int | None = option(None, WHOLE, "loading processes (up to 12 with a GPU, else 0)", "N")
    cache: float = option(2, AMOUNT, "scans to keep in memory", "GB")
    val_every: int | None = option(None, COUNT, "between scores (a tenth of the run, at least 100)", "STEPS")
    save_every: float = option(120, AMOUNT, "between checkpoints", "SECONDS")
    votes: int = option(1, COUNT, "average the last score over N turns of each scan", "N")


@dataclass(frozen=True)
class Hardware:
    """The device."""

    device: str | None = option(None, text, "cpu, cuda or cuda:N (a GPU if there is one)")
    precision: str | None = option(
        None, one_of("float32", "bfloat16", "float16"), "float32, bfloat16 or float16 (half on a GPU)", "TYPE"
    )


@dataclass(frozen=True)
class Network:
    """For a run that trained a network of your own."""

    model: Any = option(None, model_choice, "the package.module:function that builds it")


@dataclass(frozen=True)
class Inference:
    """How a scan is labelled."""

    unit: str | None = option(None, unit_text, UNIT_HELP)
    run_unit: str | None = option(None, unit_text, "of the training scans, if the run names none", "UNIT")
    votes: int = option(1, COUNT, "average over N turns of each scan", "N")
    tile_points: int = option(500_000, _TILE, "label larger scans in overlapping tiles", "N")


@dataclass(frozen=True)
class Outputs:
    """What is written."""

    out: Path | None = option(None, path, "a file for one scan, or a folder")
    format: str | None = option(
        None, _suffix, f"of a folder's files: {', '.join(LABEL_SUFFIXES)} (the one that suits each scan)"
    )
    field: str | None = option(None, text, "write the classes to this new field, and keep the scan's", "NAME")
    confidence: bool = option(False, switch, "add each point's greatest probability as the field confidence")
    picture: Path | None = option(None, _picture, "draw the first scan", "FILE.png")
    resume: bool = option(False, switch, "label only the scans whose output is missing")
    overwrite: bool = option(False, switch, "replace output files that exist")


@dataclass(frozen=True)
class Export:
    """What is written."""

    out: Path | None = option(None, path, "the ONNX file", "FILE.onnx")
    overwrite: bool = option(False, switch, "replace it if it exists")


@dataclass(frozen=True)
class Demo:
    """The run."""

    out: Path = option(Path("runs/demo"), path, "its folder", "RUN")
    steps: int = option(300, COUNT, "batches to train on", "N")


OPTIONS: dict[str, tuple[type, ...]] = {
    "train": (Job, Recipe, Truth, Pace, Hardware),
    "evaluate": (Inference, Truth, Network, Hardware),
    "predict": (Outputs, Inference, Network, Hardware),
    "export": (Export, Network),
    "demo": (Demo, Hardware),
}


def checked_out(group: Job | Outputs | Export) -> Path:
    if group.out is None:
        raise ValueError("--out is required. See --help")
    if group.overwrite and getattr(group, "resume", False):
        raise ValueError("give --resume or --overwrite, not both")
    return group.out
