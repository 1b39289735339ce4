"""Sizes as tensors, and checkpoints named by their epoch."""

import glob
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_integer
from sparsepool.rules.geometry import MAX_DIMS, per_axis


def toLongTensor(dimension: int, x: Any) -> Tensor:
    """A size for each axis, from one for all or one each."""
    return torch.tensor(
        per_axis("a size", x, check_integer("dimension", dimension, 1, MAX_DIMS), 1), device="cpu"
    )


def is_power2(num: int) -> bool:
    return num > 0 and not num & (num - 1)


def _file(exp_name: str, name2: str, epoch: int) -> Path:
    return Path(f"{exp_name}-{epoch:09d}-{name2}.pth")


def checkpoint_save(model: nn.Module, exp_name: str, name2: str, epoch: int, use_cuda: bool = True) -> None:
    """Save the state, and delete that of the epoch before unless its number is a power of 2."""
    file = _file(exp_name, name2, epoch)
    partial = file.with_suffix(".partial")  # So that a save which is cut short is never restored.
    torch.save({key: value.cpu() for key, value in model.state_dict().items()}, partial)
    partial.replace(file)
    if not is_power2(epoch - 1):
        _file(exp_name, name2, epoch - 1).unlink(missing_ok=True)


def checkpoint_restore(
    model: nn.Module, exp_name: str, name2: str, use_cuda: bool = True, epoch: int = 0
) -> int:
    """Load the state of `epoch`, or else the latest if there is any. It returns the next epoch."""
    saved = glob.glob(f"{glob.escape(exp_name)}-{'[0-9]' * 9}-{glob.escape(name2)}.pth")
    if epoch > 0 or saved:
        epoch = epoch or int(max(saved).removesuffix(f"-{name2}.pth")[-9:])
        model.load_state_dict(torch.load(_file(exp_name, name2, epoch), "cpu", weights_only=True))
    if use_cuda:
        model.cuda()
    return epoch + 1
