"""Replaying a preset's network from CUDA graphs, where that pays."""

from operator import mul
from typing import Any

import torch
from torch.nn import Module

from sparsepool.graphs.replayer import Replayer
from sparsepool.tensor import SparseTensor

# A card with more memory is faster too, so its memory tells how large a batch still leaves it waiting for the
# host. The graphs then take under a tenth of it.
_BYTES_PER_CHANNEL = 64
_PLAIN_CALLS = 200  # A capture takes as long as replaying saves on so many scans.


def most_voxels(arguments: dict[str, Any], device: torch.device) -> int:
    """For a U-Net with these arguments."""
    if device.type != "cuda":
        return 0
    channels = sum(map(mul, arguments["widths"], arguments["depths"]))
    return torch.cuda.get_device_properties(device).total_memory // (_BYTES_PER_CHANNEL * channels)


class Replays:
    """`arguments` are the U-Net's. A user's network has none, and is always called: it might be refused."""

    def __init__(self, arguments: dict[str, Any] | None) -> None:
        self._arguments, self._calls = arguments, 0
        self._replayer: Replayer | None = None
        self.labels = True  # Whether inference may be replayed.

    @property
    def growths(self) -> int:
        """The graphs' sizes follow from the calls that raised this, and the last bits follow the sizes."""
        return self._replayer.growths if self._replayer else 0

    def in_training(self, network: Module, x: SparseTensor) -> Any:
        """Ranks synchronise their norms, which a graph cannot."""
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        return self._replayed(network, x) if is_alone and self._is_small(x) else network(x)

    def in_inference(self, network: Module, x: SparseTensor) -> Any:
        if torch.compiler.is_compiling() or not (self.labels and self._is_small(x)):
            return network(x)
        self._calls += 1
        return self._replayed(network, x) if self._calls > _PLAIN_CALLS else network(x)

    def _replayed(self, network: Module, x: SparseTensor) -> Any:
        if self._replayer is None or self._replayer.model is not network:
            self._replayer = Replayer(network, warns=False)
        return self._replayer((x,), {})

    def _is_small(self, x: SparseTensor) -> bool:
        rows = x.features
        return self._arguments is not None and len(rows) <= most_voxels(self._arguments, rows.device)

    def __reduce__(self) -> tuple:
        return Replays, (self._arguments,)
