"""Fast, reproducible sparse convolution for PyTorch."""

from sparsepool import _command_threads, functional, models, nn, pytree, rules  # noqa: F401
from sparsepool.graphs import graphed
from sparsepool.tensor import SparseTensor, cat, collate
from sparsepool.voxels import coalesce, voxelize

__version__ = "0.1.0"

__all__ = [
    "SparseTensor",
    "cat",
    "coalesce",
    "collate",
    "functional",
    "graphed",
    "models",
    "nn",
    "rules",
    "voxelize",
]
