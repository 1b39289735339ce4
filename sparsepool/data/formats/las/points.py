"""The points of a LAS or LAZ file, as batches of rows of bytes."""

from __future__ import annotations

import multiprocessing
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from ..records import require
from .container import LASZIP, Container

_BATCH_BYTES = 1 << 24
_PARALLEL_BATCH_BYTES = 1 << 26  # Threads take a chunk of 50,000 points each.
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # of a compressed chunk, by point format
_IMPORTED_BY = os.getpid()


def point_format(las: Container) -> Any:
    """laspy's description of the standard fields, with which each row starts."""
    import laspy

    if las.point_format not in laspy.supported_point_formats():
        raise ValueError(f"it is damaged: there is no point format {las.point_format}")
    standard = laspy.PointFormat(las.point_format)
    if (size := las.header.get("point_size")) < standard.size:
        raise ValueError(f"it is damaged: points of format {standard.id} do not fit {size} bytes")
    return standard


def standard_fields(las: Container, rows: np.ndarray) -> Any:
    """A view of these rows that laspy can index by a field's name."""
    import laspy

    standard = point_format(las)
    return laspy.PackedPointRecord(rows[:, : standard.size].view(standard.dtype())[:, 0], standard)


def read_rows(las: Container) -> Iterator[np.ndarray]:
    """Batches of uint8 `[points, point size]`. The file must not be read from in between."""
    point_format(las)
    start, size = las.header.get("points_start"), las.header.get("point_size")
    if las.is_compressed:
        with _damage_reported():
            fill, batch_bytes = _decompressor(las)
    else:
        _check_count(las, start + las.points * size)
        las.file.seek(start)
        fill, batch_bytes = las.file.readinto, _BATCH_BYTES  # type: ignore[attr-defined]
    # A compressed file's size does not bound its points, so memory is taken only as they arrive.
    for first in range(0, las.points, batch_bytes // size):
        rows = np.empty(min(batch_bytes // size, las.points - first) * size, np.uint8)
        with _damage_reported():
            fill(rows)
        yield rows.reshape(-1, size)


def write_rows(file: BinaryIO, batches: Iterable[np.ndarray], laszip: Any) -> None:
    """Write rows at the file's position, compressed if there is a `lazrs.LazVlr`."""
    import lazrs

    if laszip is None:
        for rows in batches:
            file.write(rows.data)
        return
    watched = _WatchedFile(file)
    try:
        kind = lazrs.ParLasZipCompressor if _may_use_threads() else lazrs.LasZipCompressor
        compressor = kind(watched, laszip)
        for rows in batches:
            compressor.compress_many(rows.reshape(-1))
        compressor.done()
    except lazrs.LazrsError as error:
        raise watched.failure or error from None


class _WatchedFile:
    """Remembers why a call failed, which lazrs does not pass on: a full disk, or Ctrl-C."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.failure: BaseException | None = None

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.file, name)

        def call(*args: Any) -> Any:
            try:
                return method(*args)
            except BaseException as error:
                self.failure = self.failure or error
                raise

        return call


def _may_use_threads() -> bool:
    """lazrs's threads do not survive a fork, and a data loader's worker would wait for them for ever."""
    return os.getpid() == _IMPORTED_BY and multiprocessing.parent_process() is None


@contextmanager
def _damage_reported() -> Iterator[None]:
    import lazrs

    try:
        yield
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # of lazrs; no module exports the class
        if not (is_panic or isinstance(error, lazrs.LazrsError)):
            raise
        raise ValueError(f"its compressed points are truncated or damaged ({error})") from None


def _check_count(las: Container, end: int) -> None:
    """A writer that was stopped leaves a count that is too low, and a copy would lose the other points."""
    tail = min((record.start for record in [*las.evlrs, las.waveforms] if record), default=las.size)
    require(end, tail, "bytes")
    more, odd = divmod(tail - end, size := las.header.get("point_size"))
    if more and not odd and any(las.bytes_at(end, end + size)):
        raise ValueError(
            f"its header counts {las.points:,} points, but it holds {las.points + more:,}. Repair the header"
        )


def _decompressor(las: Container) -> tuple[Any, int]:
    """A function that fills a buffer with the next rows, and the best size for that buffer."""
    import lazrs

    bodies = las.bodies(LASZIP)
    if not bodies or (laszip := lazrs.LazVlr(bodies[0])).item_size() != las.header.get("point_size"):
        raise ValueError("it is damaged: no record describes the compression of its points")
    _check_chunk_table(las)
    if las.point_format in _LAYERS:
        _check_layers(las)
    in_parallel = _may_use_threads() and _has_sound_chunks(las, laszip)
    las.file.seek(las.header.get("points_start"))
    if in_parallel:
        return lazrs.ParLasZipDecompressor(las.file, bodies[0]).decompress_many, _PARALLEL_BATCH_BYTES
    return lazrs.LasZipDecompressor(las.file, bodies[0]).decompress_many, _BATCH_BYTES


def _has_sound_chunks(las: Container, laszip: Any) -> bool:
    """Threads need the table of chunks, and allocate for what it claims. One thread can do without."""
    import lazrs

    las.file.seek(las.header.get("points_start"))
    try:
        chunks = lazrs.read_chunk_table(las.file, laszip)
    except lazrs.LazrsError:
        return False
    counts = [count for count, _ in chunks]
    fit_file = sum(length for _, length in chunks) <= las.size
    return fit_file and sum(counts) >= las.points > max(counts) and max(counts) < _BATCH_BYTES


def _check_chunk_table(las: Container) -> None:
    """lazrs allocates for as many chunks as the table claims, and aborts the process if it cannot."""
    points_start = las.header.get("points_start")
    for place in (points_start, las.size - 8):  # A writer that could not seek puts the table's address last.
        (start,) = struct.unpack("<q", las.bytes_at(place, place + 8))
        if start > points_start:
            require(struct.unpack("<I", las.bytes_at(start + 4, start + 8))[0], las.size, "bytes")
            return


def _check_layers(las: Container) -> None:
    """lazrs fills a buffer for each layer of a chunk before it reads, of up to 4 GB if the length is damaged.

    A chunk holds one plain point, its count of points, the length of each layer, and then the layers.
    """
    size = las.header.get("point_size")
    start = struct.Struct(f"<{size}xI{_LAYERS[las.point_format] + size - point_format(las).size}I")
    end, left = las.header.get("points_start") + 8, las.points
    while left > 0:
        count, *lengths = start.unpack(las.bytes_at(end, end + start.size))
        end, left = end + start.size + sum(lengths), left - count
        if end > las.size or not count:
            raise ValueError(f"it is truncated or damaged: a chunk of {count:,} points ends at byte {end:,}")
