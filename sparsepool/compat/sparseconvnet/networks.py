"""SparseConvNet's network builders. A checkpoint's keys are positions, so they nest as its do."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from sparsepool.compat.sparseconvnet.containers import AddTable, ConcatTable, Identity, JoinTable, Sequential
from sparsepool.compat.sparseconvnet.pointwise import BatchNormLeakyReLU, BatchNormReLU, NetworkInNetwork
from sparsepool.compat.sparseconvnet.windows import (
    Convolution,
    Deconvolution,
    MaxPooling,
    SubmanifoldConvolution,
    UnPooling,
)


def _conv(dimension: int, wide: int, width: int, stride: int = 1) -> nn.Module:
    if stride == 1:
        return SubmanifoldConvolution(dimension, wide, width, 3, False)
    return Convolution(dimension, wide, width, 3, stride, False)


def _shortcut(wide: int, width: int) -> nn.Module:
    return Identity() if wide == width else NetworkInNetwork(wide, width, False)


def _blocks(
    dimension: int, reps: int, wide: int, width: int, residual: bool, norm: Callable[[int], nn.Module]
) -> list[nn.Module]:
    """`reps` blocks from `wide` channels to `width`."""
    layers: list[nn.Module] = []
    for channels in [wide, *[width] * reps][:reps]:
        if residual:
            shortcut = _shortcut(channels, width)
            first = norm(channels), _conv(dimension, channels, width)
            branch = Sequential(*first, norm(width), _conv(dimension, width, width))
            layers += [ConcatTable(shortcut, branch), AddTable()]
        else:
            layers.append(Sequential(norm(channels), _conv(dimension, channels, width)))
    return layers


def UNet(
    dimension: int,
    reps: int,
    nPlanes: Sequence[int],
    residual_blocks: bool = False,
    downsample: Sequence[Any] = (2, 2),
    leakiness: float = 0,
    n_input_planes: int = -1,
) -> Sequential:
    """A level for each width in `nPlanes`, with `reps` blocks on the way down and as many on the way up."""

    def norm(channels: int) -> nn.Module:
        return BatchNormLeakyReLU(channels, leakiness=leakiness)

    (width, *deeper), (size, stride) = nPlanes, downsample
    wide = width if n_input_planes == -1 else n_input_planes
    layers = _blocks(dimension, reps, wide, width, residual_blocks, norm)
    if deeper:
        below = Sequential(
            norm(width),
            Convolution(dimension, width, deeper[0], size, stride, False),
            UNet(dimension, reps, deeper, residual_blocks, downsample, leakiness),
            norm(deeper[0]),
            Deconvolution(dimension, deeper[0], width, size, stride, False),
        )
        layers += [ConcatTable(Identity(), below), JoinTable()]
        layers += _blocks(dimension, reps, 2 * width, width, residual_blocks, norm)
    return Sequential(*layers)


def FullyConvolutionalNet(
    dimension: int,
    reps: int,
    nPlanes: Sequence[int],
    residual_blocks: bool = False,
    downsample: Sequence[Any] = (2, 2),
) -> Sequential:
    """The way down of `UNet`. Its output has every level's channels, unpooled to the input's sites."""
    (width, *deeper), (size, stride) = nPlanes, downsample
    layers = _blocks(dimension, reps, width, width, residual_blocks, BatchNormReLU)
    if deeper:
        below = Sequential(
            BatchNormReLU(width),
            Convolution(dimension, width, deeper[0], size, stride, False),
            FullyConvolutionalNet(dimension, reps, deeper, residual_blocks, downsample),
            UnPooling(dimension, size, stride),
        )
        layers += [ConcatTable(Identity(), below), JoinTable()]
    return Sequential(*layers)


def _detour(dimension: int, wide: int, width: int, depth: int) -> Sequential:
    """Down by `depth` levels and up again, with a submanifold layer between each two steps."""
    steps = [_conv(dimension, width if level else wide, width, 2) for level in range(depth)]
    steps += [Deconvolution(dimension, width, width, 3, 2, False) for _ in range(depth)]
    layers = steps[:1]
    for step in steps[1:]:
        layers += [BatchNormReLU(width), _conv(dimension, width, width), BatchNormReLU(width), step]
    return Sequential(*layers)


def SparseVggNet(dimension: int, nInputPlanes: int, layers: Sequence[Any]) -> Sequential:
    """Each layer is "MP", ["MP", size, stride], "C3/2", ["C3/2", width] or ["C", width, ...].

    Further widths after "C" are those of branches that go down by one level, two and so on.
    """
    net, channels = Sequential(), nInputPlanes
    for layer in layers:
        kind, numbers = (layer, []) if isinstance(layer, str) else (layer[0], layer[1:])
        if kind == "MP":
            net.add(MaxPooling(dimension, *(numbers or (3, 2))))
            continue
        if kind != "C3/2" and not (kind == "C" and numbers):
            raise ValueError(f"layers has {layer!r}; expected 'MP', 'C3/2' or ['C', width].")
        width, *others = numbers or [channels]
        first = _conv(dimension, channels, width, 1 if kind == "C" else 2)
        detours = [_detour(dimension, channels, wide, depth) for depth, wide in enumerate(others, 1)]
        for part in [ConcatTable(first, *detours), JoinTable()] if detours else [first]:
            net.add(part)
        channels = width + sum(others)
        net.add(BatchNormReLU(channels))
    return net


def SparseResNet(dimension: int, nInputPlanes: int, layers: Sequence[Any]) -> Sequential:
    """A pre-activation ResNet. Each stage is `["basic", width, blocks, stride]`."""
    net, channels = Sequential(), nInputPlanes
    for kind, width, blocks, stride in layers:
        if not kind.startswith("b"):
            raise ValueError(f"layers has a stage of kind {kind!r}; expected 'basic'.")
        for block in range(blocks):
            step = 1 if block else stride
            branch = [
                _conv(dimension, channels, width, step),
                BatchNormReLU(width),
                _conv(dimension, width, width),
            ]
            if block:
                branch.insert(0, BatchNormReLU(channels))
            else:  # A stage's first shortcut takes the normalised input too.
                net.add(BatchNormReLU(channels))
            shortcut = _shortcut(channels, width) if step == 1 else _conv(dimension, channels, width, step)
            net.add(ConcatTable(Sequential(*branch), shortcut)).add(AddTable())
            channels = width
    return net.add(BatchNormReLU(channels))
