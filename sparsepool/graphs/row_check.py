"""Watches torch's operators on padded rows, and refuses any whose result the padding could change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sparsepool.graphs.branch import Branch
from sparsepool.graphs.levels import Levels
from sparsepool.graphs.padded_sites import PaddedSites
from sparsepool.graphs.row_wise import counts_zeros, keeps_rows_apart, tensors_in
from sparsepool.kernels.internals import arguments_by_name, writes_to
from sparsepool.kernels.padding import Padding, refuse
from sparsepool.kernels.tables import Axes

_ENDS = ("end", "N")  # The arguments, other than lists of sizes, where a count of rows is a size.
_NEW_SITES = "it makes sites other than by layers, from features or from changed coordinates"


class RowCheck(Padding):
    """Its `log` holds all that a graph fixes, with levels in the place of their capacities.

    So if two runs on other capacities differ in their logs, the model computes with a count of rows.
    """

    def __init__(self, levels: Levels, device: torch.device) -> None:
        super().__init__()
        self._levels, self._device, self._is_checking = levels, device, True
        self.is_forward = True
        self.log: list[tuple] = []
        self._sites: list[PaddedSites] = []
        # Each level's coordinates and their copies, with their writes so far.
        self._copies: list[tuple[Tensor, int, Tensor]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For the length of one pass, forward or backward."""
        self.branch = Branch(self._device)
        try:
            with self:
                yield
        finally:
            self.branch.join()

    @contextmanager
    def unchecked(self) -> Iterator[None]:
        """For code of ours that knows of the padding."""
        before, self._is_checking = self._is_checking, False
        try:
            yield
        finally:
            self._is_checking = before

    def end_forward(self) -> None:
        """The sites and their tables are now the graph's alone."""
        self.is_forward, self._sites, self._copies = False, [], []

    def note_sites(self, sites: PaddedSites) -> None:
        self._sites.append(sites)
        self._copies.append((sites.coords, writes_to(sites.coords), sites.coords))

    def saw_edits(self) -> bool:
        return any(copy is own and writes != writes_to(own) for copy, writes, own in self._copies)

    def count_of(self, rows: int) -> Tensor | None:
        level = self._levels.by_capacity.get(rows)
        return None if level is None else level.count

    def sites_at(self, coords: Tensor, spatial_shape: Axes | None, batch_size: int) -> PaddedSites:
        for sites in self._sites:
            is_on_grid = (sites.spatial_shape, sites.batch_size) == (spatial_shape, batch_size)
            if is_on_grid and sites.coords is self._original(coords):
                return sites
        refuse(_NEW_SITES + ", or on another grid", "Keep a tensor's sites with `with_features` or its like")

    def _original(self, coords: Tensor) -> Tensor | None:
        found = (own for copy, writes, own in self._copies if copy is coords and writes == writes_to(copy))
        return next(found, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if not self._is_checking or "empty" in name or func.namespace == "profiler":
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            refuse(
                "it talks to other ranks, as a synchronised norm does in training",
                "Use plain norms, and wrap the graphed module in DistributedDataParallel",
            )
        if name == "equal" and args[0].dtype in (torch.int32, torch.int64) and self._has_rows(args):
            if self._original(args[0]) is None or self._original(args[0]) is not self._original(args[1]):
                refuse(_NEW_SITES + ", or joins tensors whose sites were built apart")
            return True
        result = func(*args, **kwargs)
        named, outputs = arguments_by_name(func, args, kwargs), tensors_in([result])
        self._check_devices(func, name, tensors_in(named.values()), outputs)
        is_checked = self._has_rows([*named.values(), result]) and (self.is_forward or counts_zeros(name))
        if is_checked and not keeps_rows_apart(func, named, outputs, self._levels.by_capacity):
            refuse(
                f"it applies {func} across the rows, where padding would count",
                "Reduce rows with ActivePooling or a batch norm, or do it outside the graphed module",
            )
        if self.is_forward:
            self._note(func, name, named, result)
        elif torch.Tag.nondeterministic_seeded in func.tags:
            refuse(
                "it draws random numbers in backward, as a checkpoint's dropout does, and would get others",
                "Move dropout out of the checkpoint",
            )
        return result

    def _note(self, func: Any, name: str, named: dict[str, Any], result: Any) -> None:
        is_copy = name in ("clone", "_to_copy") and result.dtype in (torch.int32, torch.int64)
        if is_copy and (original := self._original(named["self"])) is not None:
            self._copies.append((result, writes_to(result), original))
        self._levels.sizes_in_use.update(size for tensor in tensors_in([result]) for size in tensor.shape)
        values = [self._logged(value, key in _ENDS) for key, value in named.items()]
        self.log.append((str(func), *values, result.tolist() if name == "lift_fresh" else None))

    def _has_rows(self, values: Any) -> bool:
        return any(size in self._levels.by_capacity for tensor in tensors_in(values) for size in tensor.shape)

    def _check_devices(self, func: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        elsewhere = [tensor for tensor in inputs + outputs if tensor.device != self._device]
        if len(elsewhere) == len(inputs + outputs):
            if self.is_forward and (name.endswith("_") or torch.Tag.nondeterministic_seeded in func.tags):
                refuse(f"it runs {func} on the host, which a replay would not", "Do that on the GPU")
            return
        is_mask = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in inputs[1:])
        if torch.Tag.data_dependent_output in func.tags or (
            torch.Tag.dynamic_output_shape in func.tags and (name != "index" or is_mask)
        ):
            refuse(f"it waits for values in {func}, as pruning, masks and `.item()` do")
        if any(tensor.ndim or "copy" in name for tensor in elsewhere) or (
            name == "lift_fresh" and outputs[0].is_cuda
        ):
            refuse(
                f"it copies between the host and the GPU in {func}, as new tensors and lists of indices do",
                "Keep constants in buffers, and read results outside the graphed module",
            )

    def _size(self, size: Any) -> Any:
        level = self._levels.by_capacity.get(size) if type(size) is int else None
        return repr(size) if level is None else f"level {self._levels.all.index(level)}"

    def _logged(self, value: Any, is_size: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._logged(each, True) for each in value]
        if not isinstance(value, Tensor):
            return self._size(value) if is_size else repr(value)
        if value.device != self._device:
            return value.tolist()
        # Tables are integers, and their sizes follow the capacities.
        return [*map(self._size, value.shape)] if value.is_floating_point() else None
