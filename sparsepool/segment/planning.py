"""From the options and the scans to the model that a run starts with."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsepool.data import Classes, Units

from . import checkpoints, class_list, from_data
from .checkpoints import Checkpoint
from .description import Description
from .fitting import Fit, check_present, fit
from .labelling import fit_scan
from .options import Source, flag, text
from .processes import Process
from .recipe import NETWORKS, UNET34, Builder, Recipe
from .scans import CHANNELS, Reader
from .segmenter import Segmenter
from .survey import Summary, Survey, all_labels
from .units import conversion, parse_units

_SCANNET_VOXEL = 0.02  # metres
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
        description = _describe(recipe, classes, train, val, source)
        torch.manual_seed(recipe.seed)
        model = Segmenter(description, builder)
        if source:
            _take_over(model, source, builder)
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


def _describe(
    recipe: Recipe, classes: Classes, train: list[Summary], val: list[Summary], source: Segmenter | None
) -> Description:
    """A run that starts from the model `source` keeps its network and its features."""
    unit = from_data.find_unit(train)
    typical = from_data.typical_scan(train, unit)
    inputs = from_data.find_inputs(train + val) if recipe.inputs is None else recipe.inputs
    for summary in train:
        check_present(summary.profile, set(inputs) - set(source.description.blank if source else ()))
    points, voxel_size = from_data.largest_piece(typical, unit), recipe.voxel_size
    if voxel_size is None and source:  # the same length, in this run's unit
        unit = unit or source.description.unit
        scan = typical.scan()
        scan = scan._replace(
            points=scan.points * conversion(scan.units, unit), units=Units(unit, unit) if unit else None
        )
        voxel_size = source.description.voxel_size / float(fit_scan(source, scan).scale[0])
    elif voxel_size is None:
        like_scannet = recipe.model == UNET34.model and from_data.are_rooms(train)
        voxel_size = _SCANNET_VOXEL / (unit or 1) if like_scannet else from_data.find_voxel_size(points)

    scaled = source.description.scales if source else [name for name in inputs if name not in CHANNELS]
    found: dict[str, Any] = {
        "classes": classes,
        "voxel_size": voxel_size,
        "unit": unit,
        "spacing": from_data.find_spacing(train, unit) or voxel_size,
        "scales": {name: from_data.find_scale(train, name) for name in scaled},
    }
    if source:
        blank = [name for name in source.description.blank if name not in from_data.find_inputs(train)]
        return replace(source.description, blank=tuple(blank), **found)
    widths = from_data.find_widths(points, recipe.crop, voxel_size)
    return Description(
        NETWORKS.get(recipe.model), inputs=inputs, minima=widths, planes=widths, offsets=True, **found
    )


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


def _take_over(model: Segmenter, source: Segmenter, builder: Builder | None) -> None:
    """All of another model's weights, but of its head only the entries for classes that both have."""
    theirs, ours = source.description.classes.ids, model.description.classes.ids
    # The head is what grows in a network with one class more.
    more = Classes(tuple(range(len(ours) + 1)), ("",) * (len(ours) + 1))
    wider = Segmenter(replace(model.description, classes=more), builder).state_dict()
    weights = source.state_dict()
    for name, fresh in model.state_dict().items():
        for axis in range(fresh.ndim):
            if fresh.shape[axis] == len(ours) != wider[name].shape[axis]:
                old, new = weights[name].unbind(axis), fresh.unbind(axis)
                if new[0].shape == old[0].shape:
                    entries = [
                        old[theirs.index(i)] if i in theirs else new[place] for place, i in enumerate(ours)
                    ]
                    weights[name] = torch.stack(entries, axis)
        if weights[name].shape != fresh.shape:
            weights[name] = fresh
    model.load_state_dict(weights)


def _typed(value: Any) -> str:
    """A field of the recipe as the command line has it."""
    return "the default" if value is None else text(value) or "none"
