"""Convolution weights from other libraries, in our layout `[out, *kernel, in / groups]`.

Each converter takes the layer of ours that is to hold the weight, since only that knows the kernel's shape.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_choice, check_floats, check_module
from sparsepool.nn.conv import Convolution, _SubmanifoldConv
from sparsepool.nn.instance_norm import InstanceNorm

__all__ = ["convert", "from_minkowski", "from_sparseconvnet", "from_spconv", "from_torchsparse"]


def from_spconv(weight: Tensor, layer: Convolution, *, layout: str = "KRSC") -> Tensor:
    """`layout` is spconv's name for the order of the axes: K is out, RS the kernel and C in.

    Since 2.2 it is "KRSC". Release 2.1 has "RSKC" in its native layers, and 1.x has "RSCK".
    """
    out, *kernel, channels = _shape_of(layer)
    check_choice("layout", layout, ("KRSC", "RSKC", "RSCK"))
    axes = {"K": [out], "R": kernel, "S": [], "C": [channels]}
    _check_weight(weight, layer, [size for letter in layout for size in axes[letter]])
    if max(kernel) == 1 and max(getattr(layer, "stride", [1])) == 1 and layer.groups == 1:
        # Whatever the layout, spconv reads this weight's memory as [in, out].
        return _from_matrices(weight, layer)
    if layout == "RSCK":
        return _from_matrices(weight, layer)
    return _copy(weight if layout == "KRSC" else weight.movedim(-2, 0))


def from_minkowski(weight: Tensor, layer: Convolution) -> Tensor:
    """The `kernel` of a MinkowskiEngine convolution, plain, transposed or channelwise, over a hypercube."""
    out, *kernel, channels = _shape_of(layer)
    offsets = math.prod(kernel)
    if layer.groups == 1:
        _check_weight(weight, layer, [offsets, channels, out], *[[channels, out]] * (offsets == 1))
    elif layer.groups == layer.in_channels == out:
        _check_weight(weight, layer, [offsets, out])
    else:
        raise ValueError(f"layer has {layer.groups} groups; MinkowskiEngine has one, or one a channel.")
    _check_window(layer, "MinkowskiEngine", lambda size: size // 2 if size % 2 else 0)
    return _from_matrices(weight, layer, first_axis_fastest=True)


def from_torchsparse(weight: Tensor, layer: Convolution, *, before_2_1: bool = False) -> Tensor:
    """The `kernel` of a TorchSparse `Conv3d`, transposed or not.

    Release 2.1 changed even submanifold kernels and dilation, so those need `before_2_1`.
    """
    out, *kernel, channels = _shape_of(layer)
    offsets = math.prod(kernel)
    if layer.groups > 1 or len(kernel) != 3:
        raise ValueError(f"layer has {layer.groups} groups and {len(kernel)} axes; TorchSparse has 1 and 3.")
    _check_weight(weight, layer, [offsets, channels, out], *[[channels, out]] * (offsets == 1))
    is_even = isinstance(layer, _SubmanifoldConv) and not offsets % 2
    if not before_2_1 and (is_even or max(getattr(layer, "dilation", [1])) > 1):
        raise ValueError(
            f"{layer} has {'an even submanifold kernel' if is_even else 'dilation'}, which TorchSparse 2.1 "
            "treats otherwise than we do. For a checkpoint of an earlier release, pass before_2_1=True."
        )
    return _from_matrices(weight, layer, first_axis_fastest=offsets % 2 == 1)


def from_sparseconvnet(weight: Tensor, layer: Convolution) -> Tensor:
    """The `weight` of a SparseConvNet convolution, deconvolution or `NetworkInNetwork`."""
    out, *kernel, channels = _shape_of(layer)
    offsets, groups = math.prod(kernel), layer.groups
    before_groups = [[offsets, channels, out], [offsets * channels, out]] * (groups == 1)
    _check_weight(weight, layer, [offsets, groups, channels, out // groups], *before_groups)
    _check_window(layer, "SparseConvNet", lambda size: size // 2)
    return _from_matrices(weight.reshape(offsets, groups, channels, -1).transpose(1, 2), layer)


def convert(
    state_dict: Mapping[str, Tensor], model: nn.Module, converter: Callable[[Tensor, Convolution], Tensor]
) -> dict[str, Tensor]:
    """A checkpoint that `model` can load, from one whose modules have the same names.

    It converts each convolution's `weight` or `kernel`, flattens its bias, and takes MinkowskiEngine's inner
    `bn`, `linear` and `module` out of the keys. All else is passed on, for strict loading to report.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict is a {type(state_dict).__name__}; expected a mapping of keys to tensors."
        )
    if not callable(converter):
        raise TypeError(f"converter is {converter!r}; expected a function such as from_spconv.")
    modules = dict(check_module("model", model).named_modules(remove_duplicate=False))
    converted = {}
    for key, value in state_dict.items():
        *path, name = key.split(".")
        if path[-1:] in (["bn"], ["linear"], ["module"]) and ".".join(path) not in modules:
            path.pop()
        if isinstance(layer := modules.get(".".join(path)), Convolution):
            if name in ("weight", "kernel"):
                try:
                    name, value = "weight", converter(value, layer)
                except ValueError as error:
                    raise ValueError(f"{key}: {error}") from None
            elif name == "bias":
                value = value.flatten()
        elif isinstance(layer, InstanceNorm):
            value = value.flatten()
        converted[".".join([*path, name])] = value
    return converted


def _shape_of(layer: Any) -> tuple[int, ...]:
    if not isinstance(layer, Convolution):
        raise TypeError(f"layer is a {type(layer).__name__}; expected a convolution of sparsepool.nn.")
    return layer.weight.shape


def _check_weight(weight: Tensor, layer: Convolution, *shapes: list[int]) -> None:
    if list(check_floats("weight", weight).shape) not in shapes:
        raise ValueError(
            f"weight is {list(weight.shape)}; expected {' or '.join(map(str, shapes))} for {layer}."
        )


def _check_window(layer: Convolution, library: str, cells_before: Callable[[int], int]) -> None:
    """Libraries disagree on where a submanifold kernel of even size lies, which no reordering mends."""
    if isinstance(layer, _SubmanifoldConv):
        for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True):
            theirs, ours = cells_before(size) * dilation, (size - 1) * dilation // 2
            if theirs != ours:
                raise ValueError(
                    f"a submanifold kernel of size {size} starts {theirs} cells before its site in "
                    f"{library}, but {ours} here. Pad the kernel with zeros to an odd size."
                )


def _from_matrices(matrices: Tensor, layer: Convolution, first_axis_fastest: bool = False) -> Tensor:
    """From an `[in / groups, out]` matrix for each offset."""
    out, *kernel, channels = layer.weight.shape
    axes = range(len(kernel))
    if first_axis_fastest:
        return _copy(matrices.reshape(*kernel[::-1], channels, out).permute(-1, *axes[::-1], -2))
    return _copy(matrices.reshape(*kernel, channels, out).movedim(-1, 0))


def _copy(weight: Tensor) -> Tensor:
    return weight.detach().clone(memory_format=torch.contiguous_format)
