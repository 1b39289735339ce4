"""spconv's sum of tensors on different sites."""

from collections.abc import Sequence

import torch

from sparsepool.compat.spconv._indices import Indices
from sparsepool.compat.spconv._window import moved
from sparsepool.compat.spconv.core import SparseConvTensor, checked
from sparsepool.kernels.tracing import tracing, uses_sites
from sparsepool.tensor import SparseTensor
from sparsepool.voxels import coalesce


@uses_sites
def operands(tensors: Sequence[SparseConvTensor], summed: bool) -> list[SparseTensor]:
    """Tensors that share a grid and, if they are to be `summed`, a channel count."""
    if not isinstance(tensors, Sequence):
        raise TypeError(f"input is a {type(tensors).__name__}; expected a list of SparseConvTensors.")
    parts = [checked(x) for x in tensors]
    kinds = [(x.batch_size, x._sites.dims, x.spatial_shape, str(x._sites.coords.device)) for x in parts]
    if not kinds or any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"expected tensors of one (batch_size, axes, spatial_shape, device), got {kinds}.")
    channels = [x.features.shape[1] for x in parts]
    if summed and len(set(channels)) > 1:
        raise ValueError(f"expected tensors with equal channel counts, got {channels}.")
    return parts


@uses_sites
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on all sites that any of the tensors has, sorted.

    It has the keys of the tensor with the most rows if it has as many, and else none.
    """
    parts = operands(tens, summed=True)
    features, coords = torch.cat([x.features for x in parts]), torch.cat([x._sites.coords for x in parts])
    total = coalesce(features, coords, "sum", parts[0].spatial_shape, parts[0].batch_size)
    if tracing():  # Which has the most rows is not known there, so the sum has no keys.
        y = moved(tens[0], total.features, Indices(None, total._sites), total._sites)
        y.indice_dict = {}
        return y
    largest = max(tens, key=lambda x: len(x.features))
    y = moved(largest, total.features, Indices(None, total._sites), total._sites)
    if len(y.features) != len(largest.features):
        y.indice_dict = {}
    return y


sparse_add_hash_based = sparse_add
