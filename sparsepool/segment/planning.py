"""From the options and the files to the model that a run starts with."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsepool.data import Classes
from sparsepool.data.layouts import scan_name

from . import from_data, runs
from .processes import Process
from .recipe import DEFAULTS, NETWORKS, Recipe
from .scans import check_extent, check_inputs
from .segmenter import Description, Segmenter
from .survey import Summary, survey


class Plan(NamedTuple):
    recipe: Recipe
    model: Segmenter
    train: list[Summary]
    val: list[Summary]
    class_weights: np.ndarray

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the first."""
        return _identity(self.recipe, self.train)


def make_plan(
    train_paths: Sequence[Path],
    val_paths: Sequence[Path],
    choices: dict[str, Any],
    process: Process,
    *,
    cache_bytes: float,
    init: dict[str, Any] | None = None,
    resumed: dict[str, Any] | None = None,
) -> Plan:
    """`choices` are the recipe's fields that the user gave. `init` and `resumed` are checkpoints."""
    recipe = _recipe(choices, init, resumed)
    if recipe.batch_size < process.world:
        raise ValueError(
            f"--batch-size is {recipe.batch_size}, too few for {process.world} processes to share"
        )
    classes = None if recipe.classes is None else from_data.parse_classes(recipe.classes, train_paths)

    summaries = survey([*train_paths, *val_paths], min(process.cores, 8), cache_bytes)
    train, val = summaries[: len(train_paths)], summaries[len(train_paths) :]
    if resumed:
        _check_unchanged(resumed["training"]["identity"], _identity(recipe, train))
        description = runs.describe(resumed)
    else:
        description = _describe(recipe, classes or from_data.find_classes(train), train, val, init)
    for summary in summaries:
        check_extent(summary.path, summary.extent, description.voxel_size)
        check_inputs(summary.path, summary.inputs, description.inputs)
    weights = from_data.class_weights(
        recipe.class_weights, from_data.count_classes(train, description.classes, "training")
    )
    if val:
        from_data.count_classes(val, description.classes, "validation")

    torch.manual_seed(recipe.seed)
    model = Segmenter(description)
    if resumed:
        model.load_state_dict(resumed["weights"])
    elif init:
        _take_over(model, init)
    return Plan(recipe, model, train, val, weights)


def _recipe(choices: dict[str, Any], init: dict[str, Any] | None, resumed: dict[str, Any] | None) -> Recipe:
    if resumed:
        return Recipe(**resumed["training"]["identity"]["recipe"] | choices)
    if init:
        source = runs.describe(init)
        fixed = {"model": init["training"]["identity"]["recipe"]["model"], "inputs": source.inputs}
        for name, value in fixed.items():
            if choices.get(name, value) != value:
                raise ValueError(
                    f"--{name} is {_typed(choices[name])}, but the run in --init has {_typed(value)}"
                )
        choices = {"voxel_size": source.voxel_size} | fixed | choices
    return replace(DEFAULTS[choices.get("model", Recipe.model)], **choices)


def _describe(
    recipe: Recipe, classes: Classes, train: list[Summary], val: list[Summary], init: dict[str, Any] | None
) -> Description:
    voxel_size = recipe.voxel_size
    if voxel_size is None:
        piece = max(train[0].pieces, key=lambda rows: rows.stop - rows.start)
        voxel_size = from_data.find_voxel_size(train[0].scan().map(lambda values: values[piece]))
    network = runs.describe(init).network if init else NETWORKS[recipe.model]
    inputs = from_data.find_inputs(train + val) if recipe.inputs is None else recipe.inputs
    return Description(network, classes, inputs, voxel_size, from_data.intensity_scale(train))


def _take_over(model: Segmenter, init: dict[str, Any]) -> None:
    """All of another run's weights, but of its head only the rows for classes that both have."""
    theirs, ours = runs.describe(init).classes.ids, model.description.classes.ids
    weights = dict(init["weights"])
    for name, fresh in model.unet.head.state_dict(prefix="unet.head.").items():
        rows = [
            weights[name][theirs.index(i)] if i in theirs else fresh[place] for place, i in enumerate(ours)
        ]
        weights[name] = torch.stack(rows)
    model.load_state_dict(weights)


def _identity(recipe: Recipe, train: Sequence[Summary]) -> dict[str, Any]:
    return {"recipe": asdict(recipe), "scans": [f"{scan_name(s.path)} ({s.points:,} points)" for s in train]}


def _check_unchanged(before: dict[str, Any], now: dict[str, Any]) -> None:
    advice = "To go on with a change, start a new run with --init"
    for name, value in now["recipe"].items():
        if (old := before["recipe"][name]) != value:
            raise ValueError(
                f"--{name.replace('_', '-')} is {_typed(value)}, "
                f"but the run to resume began with {_typed(old)}. {advice}"
            )
    for old, new in zip([*before["scans"], "no more"], [*now["scans"], "no more"], strict=False):
        if old != new:
            raise ValueError(f"the training scans have changed: expected {old}, found {new}. {advice}")


def _typed(value: Any) -> str:
    """A field of the recipe as the command line has it."""
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return "the default" if value is None else str(value)
