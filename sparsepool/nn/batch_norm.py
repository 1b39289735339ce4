"""Batch norm over active rows, alone or across ranks."""

from abc import ABCMeta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm

from sparsepool.checks import check_dtype, check_integer, check_module, check_number
from sparsepool.functional.batch_norm import apply_norm
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.tracing import constant_in
from sparsepool.nn.module import SparseModule, is_plain, weight_and_bias
from sparsepool.tensor import SparseTensor

_STATE_KEYS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_SETTINGS = ("num_features", "eps", "momentum", "affine", "track_running_stats")
_READ_THROUGH = frozenset(_STATE_KEYS + _SETTINGS)


class SyncBatchNorm1d(nn.BatchNorm1d):
    """Torch's state and keys, with our kernels over `process_group`."""

    process_group: Any = None

    def forward(self, input: Any) -> Any:
        return apply_norm(input, norm_of(self))


class BatchNorm(SparseModule):
    """Torch's batch norm over a SparseTensor's rows, or on `[N, C]` or `[N, C, *]`.

    Its state lies in `state`, a torch `BatchNorm1d`, and reads through. Trainers call torch's
    `convert_sync_batchnorm`, which would break a subclass and skip anything else; here it swaps that child,
    and the kernels then synchronise over the child's group.
    """

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        channels, eps = check_integer("channels", channels, 1), check_number("eps", eps, 0)
        momentum = None if momentum is None else check_number("momentum", momentum, 0, 1)
        self.state: _BatchNorm = nn.BatchNorm1d(
            channels, eps, momentum, affine, track_running_stats, device, check_dtype(dtype)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state, name) if name in _READ_THROUGH else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _READ_THROUGH:
            setattr(self.state, name, value)
        else:
            super().__setattr__(name, value)

    def reset_running_stats(self) -> None:
        self.state.reset_running_stats()

    def reset_parameters(self) -> None:
        self.state.reset_parameters()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in _STATE_KEYS:
            if prefix + key in state_dict:
                state_dict.setdefault(f"{prefix}state.{key}", state_dict.pop(prefix + key))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, x: SparseTensor | Tensor) -> Any:
        state: Any = self._modules["state"]
        if is_plain(state, _FLAT_NORMS):
            return apply_norm(x, norm_of(self))
        # It has a hook or a forward of its own, so it must be called.
        if isinstance(state, _SYNCHRONISED):
            state.process_group = _group_of(self, state)
        if isinstance(x, SparseTensor):
            return x.with_features(state(x.features))
        return state(x.flatten(2)).view(x.shape) if x.dim() > 3 else state(x)


class SyncBatchNorm(BatchNorm, metaclass=ABCMeta):
    """One batch norm over all ranks' rows, however uneven. With no process group it is `BatchNorm`."""

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, eps, momentum, affine, track_running_stats, device, dtype)
        self.state.__class__ = SyncBatchNorm1d
        self.process_group = process_group

    @classmethod
    def convert(cls, model: nn.Module, process_group: Any = None) -> nn.Module:
        """Swap every batch norm in `model`, ours or torch's, for one of these. State and keys stay."""
        check_module("model", model)
        if not isinstance(model, BatchNorm | _BatchNorm):
            for name, child in list(model._modules.items()):
                if child is not None:
                    setattr(model, name, cls.convert(child, process_group))
            return model
        norm: Any = model
        kind = cls if isinstance(norm, BatchNorm) else getattr(type(norm), "_synchronised", ConvertedNorm)
        if isinstance(norm, ConvertedNorm):
            kind = type(norm)
        elif kind is ConvertedNorm and type(norm).forward not in _KNOWN_FORWARDS:
            raise TypeError(
                f"{type(norm).__name__} has a forward of its own, which converting it would drop. "
                "Give it a batch norm as a child instead, or convert the other parts of the model one by one."
            )
        converted: Any = kind(norm.num_features).train(norm.training)
        for name in _STATE_KEYS + _SETTINGS:
            setattr(converted, name, getattr(norm, name))
        converted.process_group = process_group
        if isinstance(norm, BatchNorm):
            converted.state.training = norm.state.training
        return converted


@SyncBatchNorm.register
class ConvertedNorm(SyncBatchNorm1d, SparseModule):
    """What one of torch's norms is converted to. It has no child, so its parameters keep their names."""


_FLAT_NORMS = frozenset({nn.BatchNorm1d, nn.SyncBatchNorm, SyncBatchNorm1d, ConvertedNorm})
_SYNCHRONISED = (SyncBatchNorm1d, nn.SyncBatchNorm)
NORMS = _FLAT_NORMS | {BatchNorm, SyncBatchNorm}
_KNOWN_FORWARDS = (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward, SyncBatchNorm1d.forward)


def _flatten_keys(_: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A model that version 0.1 converted and pickled whole names this hook."""
    for key in _STATE_KEYS:
        if f"{prefix}state.{key}" in state_dict:
            state_dict[prefix + key] = state_dict.pop(f"{prefix}state.{key}")


def is_plain_norm(module: Any) -> bool:
    """Whether a container may apply `norm_of(module)` in place of calling it."""
    if not is_plain(module, NORMS):
        return False
    state = module.__dict__["_modules"].get("state")
    return state is None or is_plain(state, _FLAT_NORMS)


def _group_of(module: nn.Module, state: nn.Module) -> Any:
    """Torch's conversion replaces the child, and gives that its own group."""
    own = module.__dict__.get("process_group")
    return getattr(state, "process_group", None) if own is None else own


def group_name(group: Any) -> str:
    """The name of a process group, or for None of all ranks. Empty where there are no ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        return ""
    if isinstance(group, int):  # What a rank gets for a group that it is not in.
        raise ValueError(
            f"rank {dist.get_rank()} is not in its norm's process_group; give it one that it is in."
        )
    ranks: Any = dist.group.WORLD if group is None else group
    return ranks.group_name


def norm_of(module: nn.Module) -> Norm:
    """What a norm of ours or of torch's would compute with now."""
    state: Any = module._modules.get("state", module)
    buffers, (weight, bias) = state._buffers, weight_and_bias(state)
    read = constant_in if is_dynamo_compiling() else getattr
    mean, variance, eps = buffers["running_mean"], buffers["running_var"], read(state, "eps")
    if not (module.training and state.training):
        return Norm(weight, bias, mean, variance, None, eps, 0.0, mean is None)
    tracked = buffers["num_batches_tracked"] if state.track_running_stats and mean is not None else None
    synchronised = isinstance(state, _SYNCHRONISED) or "process_group" in module.__dict__
    group = group_name(_group_of(module, state)) if synchronised else ""
    momentum = -1.0 if (share := read(state, "momentum")) is None else share
    return Norm(weight, bias, mean, variance, tracked, eps, momentum, True, group)
