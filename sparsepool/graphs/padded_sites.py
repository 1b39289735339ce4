"""The sites that a model sees while it is recorded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsepool.graphs.levels import Level, Levels, Step
from sparsepool.kernels.active_pooling import group_rows
from sparsepool.kernels.padding import padding, shown
from sparsepool.kernels.tables import Axes, Geometry, Groups
from sparsepool.rules.sites import Sites, scattered


class PaddedSites(Sites):
    """A level, padding included. Its tables are built anew by each replay."""

    def __init__(self, levels: Levels, level: Level, batch_size: int, has_edges: bool = True) -> None:
        self._levels, self.level, self.has_edges = levels, level, has_edges
        shape = level.shape if has_edges else None
        no_bounds = level.count.new_empty(0)  # They differ from call to call, and only `Levels` needs them.
        super().__init__(level.coords, shape, batch_size, survey=(level.sorted, no_bounds))
        padding().note_sites(self)

    def current(self) -> Sites:
        return self  # The recording refuses a model that has written to the coordinates.

    def hand_out(self) -> Tensor:
        return self.coords

    def _reach(self, geometry: Geometry, output_padding: Axes | None) -> tuple[Sites, Tensor]:
        with padding().unchecked():
            level = self._levels.reached_by(Step(self.level, self.has_edges, geometry, output_padding))
        return PaddedSites(self._levels, level, self.batch_size), level.coords

    def table_builder(self, others: Sites) -> Callable[..., Any]:
        """The levels are filled before the graph starts, and the recording keeps their tables to its end."""
        build, recording = super().table_builder(others), padding()
        is_early = isinstance(others, PaddedSites) and recording.is_forward
        return functools.partial(recording.branch.ahead, build) if is_early else build

    def _without_edges(self) -> Sites:
        return PaddedSites(self._levels, self.level, self.batch_size, has_edges=False)

    def _batch_indices(self) -> Tensor:
        """Padding lies in a sample after the last."""
        is_real = torch.arange(self.level.capacity, device=self.coords.device) < self.level.count
        return torch.where(is_real, self.coords[:, 0], self.batch_size)

    def _group_samples(self) -> Groups:
        with padding().unchecked():
            return group_rows(self._batch_indices(), self.batch_size)

    def dense(self, rows: Tensor) -> Tensor:
        assert self.spatial_shape is not None
        with padding().unchecked():
            coords = torch.cat([self._batch_indices()[:, None], self.coords[:, 1:]], dim=1)
            return scattered(rows, coords, self.batch_size + 1, shown(self.spatial_shape))[:-1]
