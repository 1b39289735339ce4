"""The loss, the optimiser and its schedule, as the recipe names them."""

import math

import torch
from torch import Tensor

from sparsepool.functional import lovasz_softmax_loss, softmax_focal_loss

from .recipe import Recipe

_WARM_UP = 0.05  # share of the steps
# Those of Pointcept's OneCycleLR: the first and last rates as shares of the peak, and the momentum's range.
_FIRST_RATE, _LAST_RATE, _MOMENTUM, _MOMENTUM_AT_PEAK = 0.1, 1e-5, 0.95, 0.85


def loss_of(recipe: Recipe, logits: Tensor, target: Tensor, class_weights: Tensor) -> Tensor:
    gamma = 2.0 if recipe.loss.startswith("focal") else 0.0
    loss = softmax_focal_loss(logits, target, gamma, 1.0, class_weights, check=False)
    return loss + lovasz_softmax_loss(logits, target) if recipe.loss.endswith("+lovasz") else loss


def make_optimizer(recipe: Recipe, model: torch.nn.Module) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(
            model.parameters(), recipe.lr, 0.9, weight_decay=recipe.weight_decay, nesterov=True
        )
    return torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True)


def set_step(recipe: Recipe, optimizer: torch.optim.Optimizer, step: int) -> None:
    """The schedule is a function of the step, so it has no state to save."""
    for group in optimizer.param_groups:
        if recipe.schedule == "cosine":  # up along a line, then down along a cosine
            share = (step + 0.5) / recipe.steps
            rate = share / _WARM_UP if share < _WARM_UP else _fall((share - _WARM_UP) / (1 - _WARM_UP))
        else:
            rate, momentum = _one_cycle(step, recipe.steps)
            group |= {"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum}
        group["lr"] = recipe.lr * rate


def _one_cycle(step: int, steps: int) -> tuple[float, float]:
    """The share of the peak rate, and the momentum."""
    peak = _WARM_UP * steps - 1
    if step < peak:
        height, floor = 1 - _fall(step / peak), _FIRST_RATE
    else:
        height, floor = _fall((step - peak) / (steps - 1 - peak)), _LAST_RATE
    return floor + (1 - floor) * height, _MOMENTUM + (_MOMENTUM_AT_PEAK - _MOMENTUM) * height


def _fall(share: float) -> float:
    """From 1 to 0 along a cosine."""
    return (1 + math.cos(math.pi * share)) / 2
