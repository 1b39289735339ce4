"""Dense convolution in float64, in any number of dimensions, from torch's own operators."""

import torch
import torch.nn.functional as F

CONVS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def conv(x, weight, stride, padding, dilation, groups=1):
    """`weight` is `[out, in / groups, *kernel]`. A fourth axis is a sum of 3D convolutions."""
    if x.dim() <= 5:
        return CONVS[x.dim() - 2](x, weight, None, stride, padding, dilation, groups)
    x = F.pad(x, [0] * 6 + [padding[0]] * 2)
    size, step = weight.shape[2], dilation[0]
    planes = [
        sum(
            F.conv3d(
                x[:, :, start + j * step],
                weight[:, :, j],
                None,
                stride[1:],
                padding[1:],
                dilation[1:],
                groups,
            )
            for j in range(size)
        )
        for start in range(0, x.shape[2] - (size - 1) * step, stride[0])
    ]
    return torch.stack(planes, dim=2)


def conv_transpose(x, weight, shape, stride, padding, dilation, groups=1):
    """Onto a grid of `shape`, as the adjoint of `conv`. `weight` is `[out, in / groups, *kernel]`."""
    adjoint = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    fine = x.new_zeros((len(x), len(weight), *shape), requires_grad=True)
    coarse = conv(fine, adjoint, stride, padding, dilation, groups)
    # An output padding as long as the stride adds coarse cells, which hold nothing.
    x = F.pad(
        x,
        [
            extra
            for have, need in zip(x.shape[:1:-1], coarse.shape[:1:-1], strict=True)
            for extra in (0, need - have)
        ],
    )
    return torch.autograd.grad(coarse, fine, x, create_graph=True)[0]


def scatter(features, x):
    """Rows on the sites of `x`, as `[B, C, *spatial_shape]`."""
    grid = features.new_zeros((x.batch_size, *x.spatial_shape, features.shape[1]))
    return grid.index_put(x.coords.cpu().long().unbind(1), features).movedim(-1, 1)


def gather(grid, x):
    """The rows of `[B, C, *spatial_shape]` at the sites of `x`."""
    return grid.movedim(1, -1)[x.coords.cpu().long().unbind(1)]


def exact(tensor):
    """A float64 leaf on the CPU with the same values."""
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()
