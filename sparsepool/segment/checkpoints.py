"""A checkpoint: a model's description and weights, and the state of its training."""

from dataclasses import asdict
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparsepool.data import Classes
from sparsepool.data.atomic import atomically

from . import format1, unpickling
from .description import Description
from .failures import naming
from .recipe import NETWORKS, Builder, Recipe
from .segmenter import Segmenter

FORMAT = 2


class Checkpoint(NamedTuple):
    path: Path
    description: Description
    weights: dict[str, torch.Tensor]
    recipe: Recipe
    steps: int  # that have been taken
    training: dict[str, Any]  # what `Trainer` saved


def save(path: Path, model: Segmenter, training: dict[str, Any]) -> None:
    """Only tensors and plain values go in, so that reading runs no code."""
    content = {
        "format": FORMAT,
        "description": asdict(model.description),
        "weights": model.state_dict(),
        "training": training,
    }
    with atomically(path) as partial, partial.open("wb") as file:
        torch.save(content, file)


def read(path: Path) -> Checkpoint:
    if not path.exists():
        raise ValueError(f"{path}: no such run or checkpoint")
    try:
        with naming(path, "Free some to read this checkpoint"):
            content = unpickling.load(path)
        if (version := content["format"]) <= FORMAT:
            if version == 1:
                format1.migrate(content)
            described, training = content["description"], content["training"]
            description = Description(**described | {"classes": Classes(**described["classes"])})
            recipe = Recipe(**training["identity"]["recipe"])
            return Checkpoint(
                path, description, content["weights"], recipe, len(training["losses"]), training
            )
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Foreign bytes can make zipfile and pickle raise nearly anything.
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{path}: it is damaged, or no checkpoint of `sparsepool train` ({cause})") from None
    raise ValueError(f"{path}: its format is {version}, and this version reads up to {FORMAT}. Upgrade")


def restore(checkpoint: Checkpoint, model: str | Builder | None) -> Segmenter:
    """`model` is what the user gave for --model. The name in the checkpoint is never imported."""
    segmenter = Segmenter(checkpoint.description, builder_for(checkpoint, model))
    try:
        segmenter.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        cause = "it is damaged" if checkpoint.description.network else "--model builds another network"
        raise ValueError(f"{checkpoint.path}: {cause}. {str(error).splitlines()[1].strip()[:200]}") from None
    return segmenter


def builder_for(checkpoint: Checkpoint, model: str | Builder | None) -> Builder | None:
    trained = checkpoint.recipe.model
    if checkpoint.description.network is not None:
        if model not in (None, trained):
            raise ValueError(f"--model is {model_name(model)}, but {checkpoint.path} has {trained}")
        return None
    if model is None or model in NETWORKS:
        raise ValueError(
            f"{checkpoint.path}: its network was built by {trained}, and a run imports no code by itself. "
            "Name that function again with --model"
        )
    return builder(model)


def builder(model: str | Builder) -> Builder | None:
    """The function that --model names, or None for a preset."""
    if not isinstance(model, str):
        return model
    if model in NETWORKS:
        return None
    module, _, name = model.partition(":")
    try:
        function = attrgetter(name)(import_module(module))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--model {model}: {error}") from None
    if not callable(function):
        raise ValueError(f"--model {model}: expected a function, got a {type(function).__name__}")
    return function


def model_name(model: Any) -> str:
    if isinstance(model, str):
        return model
    function = getattr(model, "func", model)  # of functools.partial
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__qualname__)}"
