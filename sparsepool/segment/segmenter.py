"""The network from points to their logits, with all that prediction must know about it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.data import Classes
from sparsepool.data.rotation import turn
from sparsepool.models import UNet
from sparsepool.voxels import voxelize

from .scans import CHANNELS, Batch

# A point's height is measured from the lowest point in a column of each width, in voxels. Unlike z, that
# means the same on a hill as in a valley. Saved models depend on these.
GROUND_CELLS = (4, 16, 64, 256)


@dataclass(frozen=True)
class Description:
    network: dict[str, Any]  # the U-Net's arguments
    classes: Classes
    inputs: tuple[str, ...]
    voxel_size: float
    intensity_scale: tuple[float, float]  # mean and standard deviation


class Segmenter(torch.nn.Module):
    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description = description
        channels = 1 + len(GROUND_CELLS) + sum(CHANNELS[name] for name in description.inputs)
        self.unet = UNet(channels, len(description.classes), **description.network)
        for module in self.unet.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.momentum = 0.05  # The statistics must keep up with a run of a few hundred steps.

    def normalize(self, batch: Batch) -> Batch:
        """Bring the inputs to about -1 to 1, as `forward` expects them."""
        inputs = dict(batch.inputs)
        if "colors" in inputs:
            inputs["colors"] = inputs["colors"] * 2 - 1
        if "intensity" in inputs:
            mean, deviation = self.description.intensity_scale
            inputs["intensity"] = ((inputs["intensity"] - mean) / deviation).clamp(-5, 5)
        return batch._replace(inputs=inputs)

    def forward(self, batch: Batch, dtype: torch.dtype, mix: bool = False) -> Tensor:
        """Each point's logits. With `mix`, the scans are laid over one another in pairs."""
        points, inputs, sample = batch
        size = self.description.voxel_size
        # The ones tell an active site from an empty one, whatever its other features.
        features = [torch.ones_like(points[:, :1]), heights(batch, size).log1p() / 2]
        features += [inputs[name] for name in self.description.inputs]
        voxels = voxelize(points, torch.cat(features, dim=1), size, sample // 2 if mix else sample)
        with torch.autocast(points.device.type, dtype, enabled=dtype != torch.float32):
            logits = self.unet(voxels.tensor).features.float()
        # On each device, the one whose gradient adds in a fixed order.
        return logits[voxels.inverse] if logits.is_cuda else logits.index_select(0, voxels.inverse)


def heights(batch: Batch, voxel_size: float) -> Tensor:
    """`[N, len(GROUND_CELLS)]`, in voxels."""
    z = batch.points[:, 2:]
    # Each width is a multiple of the first, so only the first needs all the points.
    finest = voxelize(batch.points[:, :2], -z, GROUND_CELLS[0] * voxel_size, batch.sample, reduce="max")
    coords, depths = finest.tensor.coords, [finest.tensor.features]
    for width in GROUND_CELLS[1:]:
        columns = voxelize(
            coords[:, 1:] + 0.5, depths[0], width / GROUND_CELLS[0], coords[:, 0], reduce="max"
        )
        depths.append(columns.tensor.features[columns.inverse])
    return (z + torch.cat(depths, dim=1)[finest.inverse]) / voxel_size


def turns(angles: np.ndarray) -> np.ndarray:
    return np.stack([turn(angle) for angle in angles])
