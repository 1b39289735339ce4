"""Running modules in order, with each convolution, norm and ReLU that follow one another as one step."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparsepool.functional.batch_norm import apply_norm
from sparsepool.kernels.internals import quickly
from sparsepool.kernels.tracing import uses_sites
from sparsepool.nn.batch_norm import NORMS, is_plain_norm, norm_of
from sparsepool.nn.module import is_plain


class Dialect(NamedTuple):
    """What a container must know of its library's tensors and layers."""

    tensor: Any  # The class. It has `features`.
    with_features: Callable[[Any, Tensor], Any]
    convolutions: Container[type]  # Each has `_fused(x, norm, residual, relu)`.
    takes_tensor: Callable[[nn.Module], bool]  # Any other module gets the features.


@uses_sites
def run_in_order(dialect: Dialect, modules: Sequence[Any], x: Any) -> Any:
    pending: list[Any] = [None, None, *reversed(modules)]
    tensor, with_features, convolutions, takes_tensor = dialect
    while len(pending) > 2:
        module = pending.pop()
        if not isinstance(x, tensor):
            x = module(x)
            continue
        kind = type(module)
        fuses = kind in convolutions and is_plain(module, (kind,)) and is_plain_norm(pending[-1])
        if not fuses and not (kind in NORMS and is_plain_norm(module)):
            x = quickly(module)(x) if takes_tensor(module) else with_features(x, module(x.features))
            continue
        norm = norm_of(pending.pop() if fuses else module)
        relu = is_plain(pending[-1], (nn.ReLU,)) and pending.pop() is not None
        if fuses:
            x = module._fused(x, norm, None, relu)
        else:
            x = with_features(x, apply_norm(x.features, norm, relu))
    return x
