"""SparseTensor as a node of torch's trees, so that exporters and checkpointing find the tensors in it.

Its leaves are the features, the coordinates, and those of each step on the way back up.
"""

import json
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import GetAttrKey, register_pytree_node

from sparsepool.kernels.tables import Geometry
from sparsepool.kernels.tracing import tracing
from sparsepool.rules.sites import Sites, Step, check_coords
from sparsepool.tensor import SparseTensor, check_features, on_sites

# By the identity of their coordinates and their grid, so that a tree which is put together again unchanged,
# as DistributedDataParallel and FSDP do, keeps its tables.
_flattened: "weakref.WeakValueDictionary[tuple, Sites]" = weakref.WeakValueDictionary()


class _Leaf:
    """Stands for sites in a tree of other things than tensors, such as one of shapes."""

    def __init__(self, coords: Any, spatial_shape: Any, batch_size: int) -> None:
        self.coords, self.spatial_shape, self.batch_size = coords, spatial_shape, batch_size


def _flatten(x: SparseTensor) -> tuple[list[Any], tuple]:
    levels = [x._sites, *(step.sites for step in x._steps)]
    grids = tuple((sites.spatial_shape, sites.batch_size) for sites in levels)
    for sites, grid in zip(levels, grids, strict=True):
        if isinstance(sites, Sites) and not tracing():
            _flattened[(id(sites.coords), *grid)] = sites
    return [x.features, *(sites.coords for sites in levels)], (
        grids,
        tuple(step.geometry for step in x._steps),
    )


def _flatten_with_keys(x: SparseTensor) -> tuple[list[tuple[Any, Any]], tuple]:
    leaves, context = _flatten(x)
    names = ["features", "coords", *(f"step_{index}" for index in range(len(x._steps)))]
    return [(GetAttrKey(name), leaf) for name, leaf in zip(names, leaves, strict=True)], context


def _sites(coords: Any, grid: tuple) -> Any:
    if not isinstance(coords, Tensor):
        return _Leaf(coords, *grid)
    known = None if tracing() else _flattened.get((id(coords), *grid))
    if known is not None and known.coords is coords:
        return known
    check_coords(coords)
    return Sites(coords.int().contiguous(), *grid)


def _unflatten(leaves: Iterable[Any], context: tuple) -> SparseTensor:
    (features, *coords), (grids, geometries) = leaves, context
    sites, *earlier = map(_sites, coords, grids)
    if isinstance(features, Tensor) and isinstance(sites, Sites):
        check_features(features, sites.coords)
    return on_sites(features, sites, tuple(map(Step, geometries, earlier)))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _from_text(text: str) -> tuple:
    grids, geometries = _tuples(json.loads(text))
    return grids, tuple(Geometry(*geometry) for geometry in geometries)


register_pytree_node(
    SparseTensor,
    _flatten,
    _unflatten,
    serialized_type_name="sparsepool.SparseTensor",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_from_text,
    flatten_with_keys_fn=_flatten_with_keys,
)
