"""Running a model on a few sites before its capture, with copies of its state.

That finds its levels, wakes the libraries that cannot start in a capture, and meets whatever must be refused.
"""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparsepool.graphs.levels import Levels
from sparsepool.graphs.run import Run, call_with, gradients
from sparsepool.graphs.state import State
from sparsepool.graphs.trees import Tree
from sparsepool.kernels.internals import writes_to
from sparsepool.kernels.padding import Onlooker, refuse
from sparsepool.rules.sites import Sites

_ROWS_AT_EACH_END = 256  # of the sorted sites
# Over half of the rows are padding, so a model that counts them is far from the plain one. Rounding is not.
_TOLERANCE = 0.05


class Rehearsal(NamedTuple):
    levels: Levels
    log: list[tuple]
    shapes: list[Any]  # Of each level.
    changes_state: bool


class _WithoutChance(Onlooker):
    """Random numbers follow a tensor's size, so two runs can agree only on ones that are all the same."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor):
            result.fill_(int(result.is_floating_point()))
        return result


def sample_of(call: Tree, more_cells: int) -> Tree:
    """The call with a few of its sites, on grids that have `more_cells` along each axis."""
    picks, sites = [], []
    for given in call.sites:
        order = given.sorted().order
        order = torch.arange(len(given.coords), device=given.coords.device) if order is None else order
        picks.append(torch.cat([order[:_ROWS_AT_EACH_END], order[-_ROWS_AT_EACH_END:]]).unique())
        shape = given.spatial_shape and tuple(cells + more_cells for cells in given.spatial_shape)
        sites.append(Sites(given.coords[picks[-1]], shape, given.batch_size))
    tensors = [
        (tensor.detach().clone() if home is None else tensor.detach()[picks[home]]).requires_grad_(
            tensor.requires_grad
        )
        for tensor, home in zip(call.tensors, call.homes, strict=True)
    ]
    return call._replace(tensors=tensors, sites=sites)


def rehearse(model: nn.Module, state: State, sample: Tree) -> Rehearsal:
    """The log shows what torch's operators do. A comparison with the plain model shows what others do."""
    levels = Levels(
        sample.sites, (size for tensor in state.tensors + sample.tensors for size in tensor.shape)
    )
    levels.enlarge(sample.sites, lambda rows: 2 * rows + 1024)
    device = sample.tensors[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), _WithoutChance():
        with state.substituted([alias.clone() for alias in state.aliases]) as leaves:
            run = Run(model, sample, levels, leaves, lambda work: work())
            changes_state = any(module.training for module in model.modules()) or any(
                writes_to(copy) or not (own.requires_grad or copy.equal(own))
                for copy, own in zip(leaves, state.tensors, strict=True)
            )
        with state.substituted([alias.clone() for alias in state.aliases]) as leaves:
            _compare(run, model, sample, leaves)
    levels.complete()
    return Rehearsal(levels, run.log, [level.shape for level in levels.all], changes_state)


def _chance_of_python() -> tuple:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _compare(run: Run, model: nn.Module, sample: Tree, state: list[Tensor]) -> None:
    chance = _chance_of_python()
    plain = call_with(model, sample.layout, sample.tensors, sample.sites)
    if chance != _chance_of_python():
        refuse(
            "it draws from Python's or NumPy's random numbers, which a replay would not",
            "Draw them with torch, on the GPU",
        )
    if plain.layout != run.layout or not all(
        map(_agree, [each.real() for each in run.outputs], plain.tensors)
    ):
        refuse("on padded rows it gives other results, so some code in it reads across the rows")
    if not _are_finite(run.grads.values()):  # They should be 0, as the outputs' were.
        outputs = [plain.tensors[place] for place in run.output_grads]
        leaves = [leaf for leaf in sample.tensors + state if leaf.requires_grad]
        if _are_finite(gradients(outputs, leaves, [*map(torch.zeros_like, outputs)])):
            refuse(
                "padding, whose rows are 0, gives it gradients that are not finite",
                "Add an epsilon where it divides by a row's norm or takes a root",
            )


def _are_finite(tensors: Iterable[Tensor | None]) -> bool:
    return bool(
        torch.stack(
            [tensor.isfinite().all() for tensor in tensors if tensor is not None] or [torch.tensor(True)]
        ).all()
    )


def _agree(padded: Tensor, plain: Tensor) -> bool:
    if padded.shape != plain.shape:
        return False
    padded, plain = (each.detach().double().nan_to_num(0, 0, 0) for each in (padded, plain))
    return bool((padded - plain).norm() <= _TOLERANCE * plain.norm())
