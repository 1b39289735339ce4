"""The package's two counters of work. Counting pairs waits for the device, so it starts once one is set."""

import sys
from typing import Any

import torch
from torch import Tensor

from sparsepool.functional.pooling import pool
from sparsepool.functional.routes import Route

_PRODUCTS, _STATES = "forward_pass_multiplyAdd_count", "forward_pass_hidden_states"


def unset_attribute(name: str) -> Any:
    hint = " until it is set. Set it to 0 to start counting" * (name in (_PRODUCTS, _STATES))
    raise AttributeError(f"sparseconvnet has no attribute {name!r}{hint}.")


def count(out: Tensor, products_per_pair: int, route: Route | None = None) -> None:
    """Without a route, each row of `out` is one pair."""
    if torch.compiler.is_dynamo_compiling():
        return
    counters = vars(sys.modules["sparsepool.compat.sparseconvnet"])
    if _STATES in counters:
        counters[_STATES] += out.numel()
    if _PRODUCTS in counters:
        pairs = len(out)
        if route is not None:
            cache = route.inputs.cache.shared_with(route.outputs.cache)
            pairs = cache.get(("count of pairs", route.geometry, route.transposed), _pairs, route)
        counters[_PRODUCTS] += pairs * products_per_pair


def _pairs(route: Route) -> int:
    ones = torch.ones_like(route.inputs.coords[:, :1], dtype=torch.float32)
    return int(pool(ones, route, "sum").sum(dtype=torch.int64))
