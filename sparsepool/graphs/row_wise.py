"""Which of torch's operators compute each row of their result from the same row of their operands alone."""

import math
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

# Their results take only a type and a device from any operand.
_FACTORIES = {
    "arange", "full", "ones", "rand", "randint", "randn", "zeros", "new_full", "new_ones", "new_zeros",
}  # fmt: skip
# These keep the rows apart whenever every result still has them.
_SAFE = {
    "_fused_rms_norm", "_prelu_kernel", "_to_copy", "addmm", "alias", "baddbmm", "bernoulli", "bmm", "celu",
    "clone", "copy", "detach", "elu", "embedding", "expand", "exponential", "fill", "floor_divide",
    "full_like", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "log_sigmoid_forward", "masked_fill", "mish", "mm", "mv", "native_dropout", "native_group_norm",
    "native_layer_norm", "normal", "ones_like", "permute", "rand_like", "randn_like", "repeat",
    "rrelu_with_noise", "select", "silu", "slice", "softplus", "softshrink", "split", "split_with_sizes",
    "squeeze", "stack", "t", "threshold", "transpose", "unbind", "uniform", "unsqueeze", "where", "zero",
    "zeros_like",
}  # fmt: skip
# These work along the axes that their argument `dim` or `dims` names.
_ALONG = {
    "_log_softmax", "_safe_softmax", "_softmax", "all", "amax", "amin", "any", "argmax", "argmin", "cat",
    "cumprod", "cumsum", "flip", "gather", "glu", "index_select", "linalg_cross", "linalg_vector_norm",
    "logsumexp", "max", "mean", "min", "norm", "prod", "roll", "scatter", "sort", "std", "std_mean", "sum",
    "topk", "var", "var_mean",
}  # fmt: skip


def counts_zeros(name: str) -> bool:
    """In backward the padding is 0, so a weight's gradient may sum over it. A mean, for one, may not."""
    return name in _ALONG and name not in ("sum", "norm", "linalg_vector_norm")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, Tensor)]


def _is_pointwise(func: Any) -> bool:
    """Torch does not tag every operator that works in place."""
    packet = getattr(torch.ops.aten, func.overloadpacket.__name__.removesuffix("_"), func.overloadpacket)
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def keeps_rows_apart(
    func: Any, named: dict[str, Any], outputs: list[Tensor], capacities: Container[int]
) -> bool:
    """For a call in which some tensor has an axis of rows, which is one whose size is among `capacities`."""

    def axes_of(tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(tensor.shape) if size in capacities]

    name = func.overloadpacket.__name__.removesuffix("_")
    if func.namespace != "aten" or any(len(axes_of(tensor)) > 1 for tensor in outputs):
        return False
    if name in _FACTORIES:
        return True
    if not outputs or not all(axes_of(tensor) for tensor in outputs if tensor.numel()):
        return False
    operands = tensors_in([next(iter(named.values()))])
    rows = [(tensor, axis) for tensor in operands for axis in axes_of(tensor)]
    if name in ("view", "_unsafe_view"):
        return all(
            math.prod(tensor.shape[:axis]) == math.prod(outputs[0].shape[: axes_of(outputs[0])[0]])
            for tensor, axis in rows
        )
    if name == "index":
        indices = named["indices"]
        return all(axis >= len(indices) or indices[axis] is None for _, axis in rows)
    if name == "constant_pad_nd":
        return not any(any(named["pad"][2 * (tensor.ndim - 1 - axis) :][:2]) for tensor, axis in rows)
    if name in _ALONG and torch.Tag.pointwise not in func.tags:
        dims = named.get("dim", named.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or []
        return bool(dims) and not any(dim % tensor.ndim == axis for dim in dims for tensor, axis in rows)
    return name in _SAFE or _is_pointwise(func)
