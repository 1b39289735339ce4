"""cumm's wrapper around an array."""

import numpy as np


class Tensor:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.shape, self.ndim = list(array.shape), array.ndim

    def dim(self, axis: int) -> int:
        return self.shape[axis]

    def cpu(self) -> "Tensor":
        return self

    def numpy(self) -> np.ndarray:
        """A copy of the array."""
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


def from_numpy(array: np.ndarray) -> Tensor:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"array is a {type(array).__name__}; expected a NumPy array.")
    return Tensor(array)
