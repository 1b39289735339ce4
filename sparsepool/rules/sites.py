"""Active sites on their grid, and the other sites that are made from them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsepool.checks import INT32, check_size, check_tensor
from sparsepool.kernels import sites as ops
from sparsepool.kernels.active_pooling import group_rows
from sparsepool.kernels.indexing import positions, unsorted
from sparsepool.kernels.padding import count_of, padding
from sparsepool.kernels.search import build_table
from sparsepool.kernels.tables import Axes, Geometry, Groups, Sorted
from sparsepool.kernels.tracing import tracing
from sparsepool.rules.cache import Cache, TraceCache
from sparsepool.rules.edits import Edits, TracedEdits
from sparsepool.rules.geometry import MAX_DIMS, output_shape, per_axis

# The sorted sites, and their bounds as kernels/sites.py describes them. Outside a trace, a Box will do.
Survey = tuple[Sorted, Any]


class Sites:
    """Coordinates in their row order, with a cache of all that is built from them.

    They are sorted and checked when first needed. Sites refer only to sites made from them, so there are no
    cycles. Code that takes sites from a tensor starts with `current`.
    """

    def __init__(
        self,
        coords: Tensor,
        spatial_shape: Axes | None,
        batch_size: int,
        *,
        may_repeat: bool = False,
        check: bool = True,
        survey: Survey | None = None,
        edits: Edits | TracedEdits | None = None,
    ) -> None:
        """Takes over `coords`, contiguous int32. Without `check`, sorting them reads nothing back."""
        self.coords, self.spatial_shape, self.batch_size = coords, spatial_shape, batch_size
        self.dims, self.may_repeat, self._check = coords.shape[1] - 1, may_repeat, check
        self._start(survey, edits)

    def _start(self, survey: Survey | None, edits: Edits | TracedEdits | None) -> None:
        self._survey, self.is_traced = survey, tracing()
        # In a trace, the last features computed here. What is built from the sites waits for them, or the
        # compiler would build all tables first, while the GPU has no layer to run.
        self.latest: Tensor | None = None
        self.cache: Cache | TraceCache
        if self.is_traced:
            self.cache, self._edits, self._edition = TraceCache(), edits or TracedEdits(), 0
            return
        if self.coords.is_inference():  # Torch would count no writes to it, and backward could not save it.
            with torch.inference_mode(False):
                self.coords = self.coords.clone()
                if survey is not None:
                    (ascending, order), bounds = survey
                    self._survey = Sorted(ascending.clone(), None if order is None else order.clone()), bounds
        self.cache = Cache(self.coords.get_device() if self.coords.is_cuda else None)
        self._edits = edits or Edits(self.coords)
        self._edition = self._edits.count(self.coords)

    def current(self) -> "Sites":
        """These sites, rid of whatever no longer follows from their coordinates."""
        if tracing() == self.is_traced:
            if self._edits.count(self.coords) != self._edition:
                self._check = True
                self._start(None, self._edits)
        elif self.is_traced:  # They have come out of a trace. torch.func leaves its wrappers on them.
            self.coords = self.coords.clone()
            self._start(None, None)
        else:  # A trace cannot rely on what was built outside it, so it gets sites of its own.
            own = self.on(self.coords)
            own.hand_out()
            return own
        return self

    def hand_out(self) -> Tensor:
        """The coordinates, for a user who may write to them."""
        if tracing() == self.is_traced:
            self._edits.hand_out(self.coords)
        elif self.is_traced:
            return self.current().hand_out()
        return self.coords

    def on(self, coords: Tensor) -> "Sites":
        """Other coordinates on the same grid."""
        return Sites(
            coords, self.spatial_shape, self.batch_size, may_repeat=self.may_repeat, check=self._check
        )

    def _sort(self, check: bool) -> Survey:
        grid = self.spatial_shape or (), self.batch_size
        coords, order, bounds = ops.sort_sites(self.coords, *grid, check, self.may_repeat)
        return Sorted(coords, order), bounds

    def survey(self) -> Survey:
        return self._survey or self.cache.get(("survey", self._check), self._sort, self._check)

    def checked_coords(self) -> Tensor:
        """For code that indexes by coordinates: sites that were taken on trust are checked now."""
        (ascending, order), _ = self._survey or self.cache.get(("survey", True), self._sort, True)
        if order is None or not tracing():
            return self.coords
        # A traced program keeps the check only if it uses the result.
        return ascending.index_select(0, unsorted(positions(order), order))

    def sorted(self) -> Sorted:
        return self.survey()[0]

    def reached(self, geometry: Geometry, output_padding: Axes | None = None) -> "Sites":
        """The output sites of a convolution or, given `output_padding`, of a transposed one."""
        return self._made(("reached", geometry, output_padding), self._reach, geometry, output_padding)[0]

    def _reach(self, geometry: Geometry, output_padding: Axes | None) -> tuple["Sites", Tensor]:
        shape = self.spatial_shape and output_shape(self.spatial_shape, geometry, output_padding)
        (coords, _), bounds = self.survey()
        way = geometry, output_padding is not None, shape or ()
        if self.is_traced:
            coords, bounds = ops.reach_sites(coords, bounds, *way, self.latest)
        else:
            coords, bounds = ops.reach(coords, ops.box_of(bounds), *way)
        return Sites(coords, shape, self.batch_size, survey=(Sorted(coords, None), bounds)), coords

    def distinct(self) -> tuple["Sites", Groups]:
        """The distinct sites, sorted, and the rows on each, ascending. Counting them is a host read."""
        return self._made("distinct", self._find_distinct)[:2]

    def _find_distinct(self) -> tuple["Sites", Groups, Tensor]:
        ascending, bounds = self.survey()
        coords, starts, owners = ops.distinct_sites(ascending)
        sites = Sites(coords, self.spatial_shape, self.batch_size, survey=(Sorted(coords, None), bounds))
        order = starts[:-1] if ascending.order is None else ascending.order
        return sites, Groups(order, starts, owners), coords

    def _made(self, key: Any, build: Any, *args: Any) -> Any:
        """Cached sites, unless a user has moved them since: those then belong to that user's tensor."""
        made = self.cache.get(key, build, *args)
        if made[0]._edits.count(made[0].coords):
            return self._made((key, "again"), build, *args)
        return made

    def table_builder(self, others: "Sites") -> Callable[..., Any]:
        """`build_table` for tables between these sites and `others`."""
        return build_table if self.is_traced else build_table.run

    def repeated_rows(self) -> Groups:
        """The rows of each site that has several. Counting them is a host read."""
        return self.cache.get("repeated rows", ops.repeated_rows, self.sorted())

    def samples(self) -> Groups:
        """The rows of each sample."""
        return self.cache.get("samples", self._group_samples)

    def _group_samples(self) -> Groups:
        return group_rows((self.checked_coords() if self._check else self.coords)[:, 0], self.batch_size)

    def dense(self, rows: Tensor) -> Tensor:
        """`[B, C, *spatial_shape]`, with each site's row in its cell and 0 elsewhere."""
        assert self.spatial_shape is not None
        return scattered(rows, self.checked_coords(), self.batch_size, self.spatial_shape)

    def unbounded(self) -> "Sites":
        """The same sites on a grid without edges."""
        return self if self.spatial_shape is None else self.cache.get("unbounded", self._without_edges)

    def _without_edges(self) -> "Sites":
        survey = self.survey() if self._check else None
        options = {"may_repeat": self.may_repeat, "check": self._check, "edits": self._edits}
        return Sites(self.coords, None, self.batch_size, survey=survey, **options)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple:
        return Sites, (self.coords, self.spatial_shape, self.batch_size), {"may_repeat": self.may_repeat}


class Step(NamedTuple):
    """A strided layer that has not been undone: its geometry and its input sites."""

    geometry: Geometry
    sites: Sites


def scattered(rows: Tensor, coords: Tensor, batch_size: int, spatial_shape: Axes) -> Tensor:
    dense = rows.new_zeros((batch_size, rows.shape[1], *spatial_shape))
    dense.movedim(1, -1)[coords.long().unbind(1)] = rows
    return dense


def check_coords(coords: Tensor) -> None:
    check_tensor("coords", coords)
    if coords.is_floating_point() or coords.is_complex() or coords.dtype == torch.bool:
        raise TypeError(f"coords must be integers, got {coords.dtype}. For points, use sparsepool.voxelize.")
    if coords.dim() != 2 or not 2 <= coords.shape[1] <= 1 + MAX_DIMS:
        raise ValueError(
            f"coords must be [N, 1 + D]: rows of a batch index and 1 to {MAX_DIMS} axes. "
            f"Got {list(coords.shape)}."
        )


def samples_in(bounds: Tensor) -> int:
    """The greatest batch index plus one, and at least one."""
    greatest: Any = bounds[bounds.shape[0] // 2].clamp(min=0).item()
    torch._check(greatest >= 0)
    return greatest + 1


def make_sites(
    coords: Tensor,
    spatial_shape: Sequence[int] | None = None,
    batch_size: int | None = None,
    *,
    check: bool = True,
    allow_repeats: bool = False,
) -> Sites:
    """Sites from a copy of a user's coordinates, checked with one host read."""
    check_coords(coords)
    traced = tracing()
    if not traced and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return make_sites(coords, spatial_shape, batch_size, check=check, allow_repeats=allow_repeats)
    shape = None
    if spatial_shape is not None:
        shape = per_axis("spatial_shape", spatial_shape, coords.shape[1] - 1, 1, INT32.stop, check_size)
    samples = 0 if batch_size is None else check_size("batch_size", batch_size, 1)
    if not traced and count_of(coords.shape[0]) is not None:
        return padding().sites_at(coords, shape, samples)
    # Before the host read, after which the GPU waits for whatever comes first.
    copy, survey = coords.to(torch.int32, copy=True, memory_format=torch.contiguous_format), None
    if check or batch_size is None:
        ascending, order, bounds = ops.sort_sites(coords, shape or (), samples, True, allow_repeats)
        survey, samples = (
            (Sorted(ascending, order), bounds),
            samples_in(bounds) if batch_size is None else samples,
        )
        allow_repeats = allow_repeats and (traced or bool(bounds[-1]))
    return Sites(copy, shape, samples, may_repeat=allow_repeats, check=survey is not None, survey=survey)
