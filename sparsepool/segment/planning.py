"""From the options and the scans to the model that a run starts with."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsepool.data import Classes

from . import checkpoints, class_list, from_data
from .checkpoints import Checkpoint
from .description import Description
from .fine_tuning import take_over
from .fitting import Fit, fit
from .options import Source, flag, text
from .processes import Process
from .recipe import UNET34, Recipe
from .scans import CHANNELS, Reader
from .segmenter import Segmenter
from .survey import Summary, Survey, all_labels
from .units import conversion, parse_units

_OUTDOOR_SLOPE = 0.3
_ADVICE = "To go on with a change, start a new run with --init"


class Plan(NamedTuple):
    recipe: Recipe  # with what was left to the data filled in
    model: Segmenter
    train: list[Summary]
    fits: list[Fit]  # of the training scans
    val: list[Summary]
    class_weights: np.ndarray

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the first."""
        return {
            "recipe": asdict(self.recipe),
            "scans": [summary.title for summary in self.train],
            "digests": [summary.digest for summary in self.train],
        }


def make_plan(
    train_sources: Sequence[Source],
    val_sources: Sequence[Source],
    choices: dict[str, Any],
    process: Process,
    *,
    cache_bytes: float,
    trust_predictions: bool = False,
    init: Checkpoint | None = None,
    resumed: Checkpoint | None = None,
) -> Plan:
    """`choices` are the recipe's fields that the user gave."""
    earlier, named = resumed or init, choices.get("model")
    builder = (
        checkpoints.builder_for(earlier, named) if earlier else checkpoints.builder(named or Recipe.model)
    )
    recipe = _resumed_recipe(choices, resumed) if resumed else _new_recipe(choices, init)
    if recipe.batch_size < process.world:
        raise ValueError(
            f"--batch-size is {recipe.batch_size}, too few for {process.world} processes to share"
        )

    survey = Survey(min(process.cores, 8), cache_bytes)
    inputs = tuple(CHANNELS) if recipe.inputs is None else recipe.inputs
    reader = Reader(None, inputs, parse_units(recipe.unit), trust_predictions)
    if resumed:
        classes = resumed.description.classes
        train = survey.read(train_sources, reader._replace(classes=classes), training=True)
        _check_same_scans(resumed.training["identity"], train)
    else:
        train, listed, classes = _read_with_classes(survey, train_sources, reader, recipe.classes)
        recipe = replace(recipe, classes=listed)
    weights = from_data.class_weights(
        recipe.class_weights, class_list.count_classes(all_labels(train), classes, "training")
    )
    if val := survey.read(val_sources, reader._replace(classes=classes), training=False):
        class_list.count_classes(all_labels(val), classes, "validation")

    if resumed:
        model = checkpoints.restore(resumed, builder)
        if resumed.training["identity"]["digests"] is None:
            model.description = _completed(model.description, train)
    else:
        source = checkpoints.restore(init, builder) if init else None
        description = from_data.describe(recipe, classes, train, val, source)
        torch.manual_seed(recipe.seed)
        model = Segmenter(description, builder)
        if source:
            take_over(model, source, builder)
    description = model.description
    fits = [_fit(description, summary) for summary in (*train, *val)][: len(train)]
    recipe = replace(recipe, inputs=description.inputs, voxel_size=description.voxel_size)
    if recipe.slope is None:
        recipe = replace(recipe, slope=0.0 if from_data.are_rooms(train) else _OUTDOOR_SLOPE)
    return Plan(recipe, model, train, fits, val, weights)


def _new_recipe(choices: dict[str, Any], init: Checkpoint | None) -> Recipe:
    if "model" in choices:
        choices = choices | {"model": checkpoints.model_name(choices["model"])}
    if init:
        inputs = init.description.inputs
        if choices.get("inputs", inputs) != inputs:
            raise ValueError(
                f"--inputs is {_typed(choices['inputs'])}, but the run in --init has {_typed(inputs)}"
            )
        choices = {"model": init.recipe.model, "inputs": inputs} | choices
    return replace(UNET34 if choices.get("model") == UNET34.model else Recipe(), **choices)


def _resumed_recipe(choices: dict[str, Any], resumed: Checkpoint) -> Recipe:
    described = resumed.description
    recipe = replace(resumed.recipe, inputs=described.inputs, voxel_size=described.voxel_size)
    for name, value in choices.items():
        if name != "model" and value != (old := getattr(recipe, name)):  # `builder_for` checks the model.
            raise ValueError(
                f"{flag(name)} is {_typed(value)}, but the run to resume began with {_typed(old)}. {_ADVICE}"
            )
    return recipe


def _check_same_scans(identity: dict[str, Any], train: Sequence[Summary]) -> None:
    for old, new in zip(
        [*identity["scans"], "no more"], [*(each.title for each in train), "no more"], strict=False
    ):
        if old != new:
            raise ValueError(f"the training scans have changed: expected {old}, found {new}. {_ADVICE}")
    for digest, summary in zip(identity["digests"] or (), train, strict=False):
        if digest != summary.digest:
            raise ValueError(
                f"{summary.profile.name}: its content has changed since the run began. {_ADVICE}"
            )


def _read_with_classes(
    survey: Survey, sources: Sequence[Source], reader: Reader, listed: str | None
) -> tuple[list[Summary], str, Classes]:
    """The classes that are named decide how the scans are read, and the scans' labels decide the rest."""
    listed = listed or class_list.usual_list(sources)
    named = None if listed is None else class_list.parse_list(listed, sources).named
    train = survey.read(sources, reader._replace(classes=named), training=True)
    labels = all_labels(train)
    listed = listed or class_list.list_from_labels(labels)
    return train, listed, class_list.settle(class_list.parse_list(listed, sources), labels)


def _completed(description: Description, train: list[Summary]) -> Description:
    """Format 1 left out what its training scans, once they are at hand again, can tell."""
    blank = tuple(name for name in description.inputs if name not in from_data.find_inputs(train))
    return replace(
        description, blank=blank, spacing=from_data.find_spacing(train, None) or description.spacing
    )


def _fit(description: Description, summary: Summary) -> Fit:
    is_settled = summary.units is not None and description.unit is not None
    profile = summary.profile._replace(spacing=None) if is_settled else summary.profile
    return fit(description, profile, conversion(summary.units, description.unit))


def _typed(value: Any) -> str:
    """A field of the recipe as the command line has it."""
    return "the default" if value is None else text(value) or "none"
