"""The network, with the way from points to its features and from its logits back to the points."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsepool.data.rotation import turn
from sparsepool.models import UNet
from sparsepool.tensor import SparseTensor
from sparsepool.voxels import voxelize

from .description import Description
from .recipe import Builder
from .replays import Replays
from .scans import Scan
from .surroundings import Surroundings

PERIOD = 256  # voxels. A shift by this many leaves every column and every level of a network as it was.
# Floors lie at round heights and LAS coordinates on round steps. Were a voxel's face there too, noise and
# rounding would split them, so the grid starts at an odd share of a voxel from the origin.
PHASE = math.sqrt(2) - 1
_MOST_DEVIATIONS = 5


class Batch(NamedTuple):
    """The points of several scans, one after another."""

    points: Tensor  # [N, 3], in voxels
    inputs: dict[str, Tensor]
    sample: Tensor  # int32 [N], the scan that each point is from

    @staticmethod
    def of(scans: Sequence[Scan], inputs: Iterable[str]) -> "Batch":
        sizes = [len(scan.points) for scan in scans]
        return Batch(
            torch.from_numpy(np.concatenate([scan.points for scan in scans])),
            {
                name: torch.from_numpy(np.concatenate([scan.inputs[name] for scan in scans]))
                for name in inputs
            },
            torch.from_numpy(np.repeat(np.arange(len(scans), dtype=np.int32), sizes)),
        )

    def to(self, device: torch.device) -> "Batch":
        def move(values: Tensor) -> Tensor:
            return values.to(device, non_blocking=device.type == "cuda")

        inputs = {name: move(values) for name, values in self.inputs.items()}
        return Batch(move(self.points), inputs, move(self.sample))

    def transformed(self, matrices: np.ndarray, shift: np.ndarray) -> "Batch":
        """Each scan's points times its matrix `[scans, 3, 3]`, plus `shift`. Normals follow."""

        def times(vectors: Tensor, matrices: np.ndarray) -> Tensor:
            own = vectors.new_tensor(matrices).index_select(0, self.sample)
            return (vectors[:, :, None] * own).sum(1)

        inputs = dict(self.inputs)
        if "normals" in inputs:
            inputs["normals"] = times(inputs["normals"], np.linalg.inv(matrices).transpose(0, 2, 1))
        return Batch(times(self.points, matrices) + self.points.new_tensor(shift), inputs, self.sample)


class Segmenter(torch.nn.Module):
    def __init__(self, description: Description, builder: Builder | None = None) -> None:
        super().__init__()
        self.description = description
        sizes = description.channels, len(description.classes)
        self.network = builder(*sizes) if builder else _unet(*sizes, description)
        if not isinstance(self.network, torch.nn.Module):
            raise ValueError(f"--model must return a torch.nn.Module, got a {type(self.network).__name__}")
        self.replays = Replays(description.network)

    def features(self, batch: Batch) -> dict[str, Tensor]:
        """Each point's features, in the order of the network's channels, and all from about -1 to 1."""
        described, (points, inputs, sample) = self.description, batch
        is_local = "intensity" in described.inputs and "intensity" not in described.scales
        intensity = _finite(inputs["intensity"]) if is_local else None
        surroundings = Surroundings(points, sample, described.minima + described.planes, intensity)
        heights = surroundings.heights(described.minima, described.planes)
        # The ones tell an active site from an empty one, whatever its other features. Inputs have lower-case
        # names, and so cannot take the place of these.
        features = {
            "Ones": torch.ones_like(heights[:, :1]),
            "Heights": heights.abs().log1p() * heights.sign() / 2,
        }
        if described.offsets:
            features["Offsets"] = (points - points.floor()).float() * 2 - 1
        for name in described.inputs:
            values = inputs[name].float()
            if name == "colors":
                values = values * 2 - 1
            elif name in described.scales:
                values = (values - described.scales[name][0]) / described.scales[name][1]
            elif name == "intensity":
                values = surroundings.contrast()
            features[name] = _finite(values).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return features

    def forward(
        self, points: Tensor, features: dict[str, Tensor], sample: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Each point's logits."""
        logits, inverse = self._by_voxel(self.replays.in_training, points, features, sample, dtype)
        # On each device, the one whose gradient adds in a fixed order.
        return logits[inverse] if logits.is_cuda else logits.index_select(0, inverse)

    def probabilities(
        self, points: Tensor, inputs: dict[str, Tensor], dtype: torch.dtype = torch.float32, votes: int = 1
    ) -> Tensor:
        """`[N, classes]` for one scan, whose `points` are float64 and in the run's unit."""
        # The divisor is a tensor, since a GPU multiplies by a number's reciprocal, and that rounds otherwise.
        points = points / points.new_tensor([self.description.voxel_size]) + PHASE
        upright = Batch(points, inputs, torch.zeros_like(points[:, 0], dtype=torch.int32))
        total = None
        for share in (turned / votes for turned in range(votes)):
            # The shift makes the votes differ in their voxels' levels too.
            batch = (
                upright.transformed(turn(2 * math.pi * share)[None], np.full(3, share)) if share else upright
            )
            # Map coordinates may not fit the grid. Whole periods are taken off exactly, so the grid stays
            # anchored to the coordinates, whatever other points the scan has and in whatever order.
            batch = batch._replace(points=batch.points - (batch.points[:1] / PERIOD).floor() * PERIOD)
            logits, inverse = self._by_voxel(
                self.replays.in_inference, batch.points, self.features(batch), batch.sample, dtype
            )
            vote = (logits.softmax(1) / votes).index_select(0, inverse)
            total = vote if total is None else total + vote
        assert total is not None
        return total

    def _by_voxel(
        self,
        call: Callable[[torch.nn.Module, SparseTensor], Any],
        points: Tensor,
        features: dict[str, Tensor],
        sample: Tensor,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """Each voxel's logits, and each point's voxel."""
        voxels = voxelize(points, torch.cat(list(features.values()), dim=1), 1, sample)
        with torch.autocast(points.device.type, dtype, enabled=dtype != torch.float32):
            output = call(self.network, voxels.tensor)
        if self.description.network is None and not torch.compiler.is_compiling():
            _check_output(output, voxels.tensor, len(self.description.classes))
        return (output.features if isinstance(output, SparseTensor) else output).float(), voxels.inverse


def _unet(in_channels: int, classes: int, description: Description) -> UNet:
    assert description.network is not None
    unet = UNet(in_channels, classes, **description.network)
    for module in unet.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 0.05  # The statistics must keep up with a run of a few hundred steps.
    return unet


def _finite(values: Tensor) -> Tensor:
    return values.where(values.abs() < torch.inf, 0)


def _check_output(output: object, x: SparseTensor, classes: int) -> None:
    logits = output.features if isinstance(output, SparseTensor) else output
    expected = [len(x.features), classes]
    if not isinstance(logits, Tensor) or list(logits.shape) != expected:
        found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"--model's network must give logits of the shape {expected}, a row a site; got {found}"
        )
    if isinstance(output, SparseTensor) and not torch.equal(output.coords, x.coords):
        raise ValueError("--model's network must give its logits on its input's sites, row for row")
