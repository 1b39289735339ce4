"""Running a model on a few sites before its capture, with copies of its state.

That finds its levels, wakes the libraries that cannot start in a capture, and meets whatever must be refused.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparsepool.graphs.calling import call_with, gradients
from sparsepool.graphs.levels import Levels
from sparsepool.graphs.run import Run
from sparsepool.graphs.state import State
from sparsepool.graphs.trees import Tree
from sparsepool.kernels.internals import writes_to
from sparsepool.kernels.padding import Rehearsing, refuse
from sparsepool.rules.sites import Sites

_ROWS_AT_EACH_END = 256  # of the sorted sites
# Over half of the rows are padding, so a model that counts them is far from the plain one. Rounding is not.
_TOLERANCE = 0.05


class Rehearsal(NamedTuple):
    levels: Levels
    log: list[tuple]
    is_written: list[bool]  # For each of the state's tensors.
    reads_shape: bool


class _WithoutChance(Rehearsing):
    """Random numbers follow a tensor's size, so two runs can agree only on ones that are all the same."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor):
            result.fill_(int(result.is_floating_point()))
        return result


def sample_of(call: Tree) -> Tree:
    """The call with a few of its sites."""
    picks, sites = [], []
    for given in call.sites:
        order = given.sorted().order
        order = torch.arange(len(given.coords), device=given.coords.device) if order is None else order
        picks.append(torch.cat([order[:_ROWS_AT_EACH_END], order[-_ROWS_AT_EACH_END:]]).unique())
        sites.append(Sites(given.coords[picks[-1]], given.spatial_shape, given.batch_size))
    tensors = []
    for tensor, home in zip(call.tensors, call.homes, strict=True):
        copy = tensor.detach().clone() if home is None else tensor.detach()[picks[home]]
        tensors.append(copy.requires_grad_(tensor.requires_grad))
    return call._replace(tensors=tensors, sites=sites)


def rehearse(model: nn.Module, state: State, sample: Tree) -> Rehearsal:
    """The log shows what torch's operators do. A comparison with the plain model shows the rest."""
    levels = Levels(
        sample.sites, (size for tensor in state.tensors + sample.tensors for size in tensor.shape)
    )
    levels.enlarge(sample.sites, lambda rows: 2 * rows + 1024)
    run, device = Run(sample, levels), sample.tensors[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), _WithoutChance():
        with state.substituted([alias.clone() for alias in state.aliases]) as leaves:
            run.forward(model, sample, leaves)
            if run.expect_gradients():
                for buffer in run.output_grads.values():
                    buffer.load_gradient(_uneven_like(buffer.real()))
                run.backward()
        is_written = [
            bool(writes_to(copy)) or not (own.requires_grad or copy.equal(own))
            for copy, own in zip(leaves, state.tensors, strict=True)
        ]
        with state.substituted([alias.clone() for alias in state.aliases]) as leaves:
            _compare(run, model, sample, leaves)
    levels.complete()
    return Rehearsal(levels, run.log, is_written, run.reads_shape)


def _uneven_like(tensor: Tensor) -> Tensor:
    """A gradient that no norm cancels, and that is too small to overflow float16."""
    angles = torch.ones((), device=tensor.device)
    for size in tensor.shape:
        angles = angles[..., None] * 1.7 + torch.arange(size, device=tensor.device)
    return angles.sin_().add_(0.5).div_(256)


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
    outputs = zip(run.outputs, plain.tensors, strict=True)
    if plain.layout != run.layout or not all(_agree([ours.real()], [theirs]) for ours, theirs in outputs):
        refuse("on padded rows it gives other results, so some code in it reads across the rows")
    if not run.grads:
        return
    roots, leaves = [plain.tensors[place] for place in run.output_grads], sample.tensors + state
    found = gradients(
        roots, [leaves[key] for key in run.grads], [each.real() for each in run.output_grads.values()]
    )
    ours, theirs = [each.real() for each in run.grads.values()], [each for each in found if each is not None]
    if _are_finite(theirs) and not _are_finite(ours):
        refuse(
            "padding, whose rows may be 0, gives it gradients that are not finite",
            "Add an epsilon where it divides by a row's norm or takes a root",
        )
    if _are_finite(theirs) and not _agree(ours, theirs):
        refuse("on padded rows it gives other gradients, so some code in it reads across the rows")


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _agree(padded: Sequence[Tensor], plain: Sequence[Tensor]) -> bool:
    if [each.shape for each in padded] != [each.shape for each in plain]:
        return False
    squares = torch.zeros(2, dtype=torch.float64, device=plain[0].device)
    for pair in zip(padded, plain, strict=True):
        ours, theirs = (each.detach().double().nan_to_num(0, 0, 0) for each in pair)
        squares += torch.stack([(ours - theirs).norm(), theirs.norm()]).square()
    return bool(squares[0] <= _TOLERANCE**2 * squares[1])
