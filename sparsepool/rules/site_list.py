"""Opens a SparseTensor that version 0.1 pickled, which names this function for its coordinates."""

from torch import Tensor


def _restore(coords: Tensor, *_: object) -> Tensor:
    return coords
