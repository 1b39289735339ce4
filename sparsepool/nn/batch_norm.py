"""Batch norm over active rows, alone or across ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparsepool.checks import check_dtype, check_integer, check_module, check_number
from sparsepool.functional.batch_norm import NormState, Settings, apply_norm
from sparsepool.kernels.eager import eager
from sparsepool.nn.module import SparseModule, weight_and_bias
from sparsepool.tensor import SparseTensor

_STATE_KEYS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_READ_THROUGH = frozenset({*_STATE_KEYS, "num_features", "eps", "momentum", "affine", "track_running_stats"})
TORCH_NORMS = frozenset({nn.BatchNorm1d, nn.SyncBatchNorm})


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

    @eager
    def forward(self, x: SparseTensor | Tensor) -> Any:
        return apply_norm(x, state_of(self))


class SyncBatchNorm(BatchNorm):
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
        converted = cls(norm.num_features, process_group=process_group).train(norm.training)
        for name in _READ_THROUGH:
            setattr(converted, name, getattr(norm, name))
        if isinstance(norm, BatchNorm):
            converted.state.training = norm.state.training
        if isinstance(norm, _BatchNorm) or _flatten_keys in norm._state_dict_hooks.values():
            converted._register_state_dict_hook(_flatten_keys)
        return converted


def _flatten_keys(_: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in _STATE_KEYS:
        if f"{prefix}state.{key}" in state_dict:
            state_dict[prefix + key] = state_dict.pop(f"{prefix}state.{key}")


def _group_of(norm: nn.Module, state: nn.Module) -> Any:
    if not isinstance(norm, SyncBatchNorm) and not isinstance(state, nn.SyncBatchNorm):
        return None
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return vars(norm).get("process_group") or vars(state).get("process_group") or dist.group.WORLD


def state_of(norm: nn.Module) -> NormState:
    """What a norm of ours or of torch's would compute with now."""
    state: Any = norm._modules.get("state", norm)
    buffers, training = state._buffers, norm.training and state.training
    mean, variance = buffers["running_mean"], buffers["running_var"]
    if training:
        tracked = buffers["num_batches_tracked"] if state.track_running_stats and mean is not None else None
        settings = Settings(mean, variance, state.eps, True, tracked, state.momentum, _group_of(norm, state))
    else:
        settings = Settings(mean, variance, state.eps, mean is None, None, None, None)
    return *weight_and_bias(state), settings
