"""LAS and LAZ, through laspy."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..cloud import Cloud
from . import records
from .columns import RGB, Columns, standard_names

SUFFIXES = (".las", ".laz")
_CHUNK_BYTES = 1 << 24
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # of a compressed chunk, by point format


def read(path: Path) -> Columns:
    import laspy

    with _open(path) as reader:
        header = reader.header
        # A compressed file's size does not bound its points, so memory is taken only as they arrive.
        chunks = [chunk.array for chunk in _chunks(reader)]
    records.require(header.point_count, sum(map(len, chunks)), "points")
    if not chunks:
        raise ValueError("it holds no points")
    points = laspy.ScaleAwarePointRecord(
        np.concatenate(chunks), header.point_format, header.scales, header.offsets
    )
    del chunks
    names = [name.lower() for name in header.point_format.standard_dimension_names]  # "x" is "X" scaled
    columns = {name: np.asarray(points[name]) for name in names}
    for name in header.point_format.extra_dimension_names:
        clashes = standard_names([name])[0] in standard_names(columns)
        columns[f"extra_{name}" if clashes else name] = np.asarray(points[name])
    # Point formats have fixed fields, and surveys leave at zero those that they did not measure.
    for group in (RGB, ("intensity",)):
        if not any(columns[name].any() for name in group if name in columns):
            columns = {name: column for name, column in columns.items() if name not in group}
    return columns


def largest_class(path: Path) -> int:
    with _open(path) as reader:
        return int(reader.header.point_format.dimension_by_name("classification").max)


def relabel(source: Path, path: Path, labels: np.ndarray) -> None:
    """Copy a file with all its fields and records, and new classes."""
    import laspy

    with _open(source) as reader:
        header = deepcopy(reader.header)
        # A cloud-optimised file's index points into its own compressed bytes, so it cannot be copied.
        header.vlrs = [record for record in header.vlrs if record.user_id != "copc"]
        extended = [record for record in header.evlrs or () if record.user_id != "copc"]
        with laspy.open(path, "w", header=header, laz_backend=laspy.LazBackend.Lazrs) as writer:
            for chunk in _chunks(reader):
                chunk.classification, labels = labels[: len(chunk)].astype(np.uint8), labels[len(chunk) :]
                writer.write_points(chunk)
            if extended:
                writer.write_evlrs(laspy.vlrs.vlrlist.VLRList(extended))


def write(path: Path, cloud: Cloud, labels: np.ndarray) -> None:
    import laspy

    header = laspy.LasHeader(version="1.4", point_format=6 if cloud.colors is None else 7)
    header.offsets = np.floor(cloud.points.min(axis=0))
    # The finest power of ten at which the coordinates fit 32 bits.
    header.scales = 10 ** np.ceil(np.log10((cloud.points.max(axis=0) - header.offsets + 1) / 2e9))
    data = laspy.LasData(header)
    data.x, data.y, data.z = cloud.points.T
    data.classification = labels.astype(np.uint8)
    if cloud.colors is not None:
        data.red, data.green, data.blue = np.round(cloud.colors.T * 65535).astype(np.uint16)
    data.write(path, laz_backend=laspy.LazBackend.Lazrs)


def _chunks(reader: Any) -> Iterator[Any]:
    return reader.chunk_iterator(_CHUNK_BYTES // reader.header.point_format.size)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import laspy
    import lazrs

    size = path.stat().st_size
    try:
        _check_records(path, size)
        # The parallel backend's thread pool would hang data loader workers forked after it.
        with laspy.open(path, laz_backend=laspy.LazBackend.Lazrs) as reader:
            header = reader.header
            if not header.are_points_compressed:
                end = header.offset_to_point_data + header.point_count * header.point_format.size
                records.require(end, size, "bytes")
            elif header.point_format.id in _LAYERS:
                _check_layers(path, header, size)
            yield reader
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # of lazrs; no module exports the class
        if not (is_panic or isinstance(error, laspy.LaspyException | lazrs.LazrsError | struct.error)):
            raise
        raise ValueError(
            f"it is truncated, damaged or no LAS file ({type(error).__name__}: {error})"
        ) from None


def _check_records(path: Path, size: int) -> None:
    """laspy believes the header's counts and lengths of records, and would loop or allocate for them."""
    with path.open("rb") as file:
        header = file.read(247)
        if not header.startswith(b"LASF"):
            raise ValueError("it is no LAS file: it does not start with 'LASF'")
        points_start, count = struct.unpack_from("<II", header, 96)
        records.require(max(points_start, count * 54), size, "bytes")
        end, count = struct.unpack_from("<QI", header, 235) if header[25] >= 4 else (0, 0)
        for _ in range(count):
            records.require(end + 60, size, "bytes")
            file.seek(end + 20)
            end += 60 + struct.unpack("<Q", file.read(8))[0]
            records.require(end, size, "bytes")
        if header[104] & 0x80:
            _check_chunk_table(file, points_start, size)


def _check_chunk_table(file: BinaryIO, points_start: int, size: int) -> None:
    """lazrs allocates for as many chunks as the table claims, and aborts the process if it cannot."""
    for place in (points_start, size - 8):  # A writer that could not seek puts the table's address last.
        file.seek(place)
        (start,) = struct.unpack("<q", file.read(8))
        if start > points_start:
            records.require(start + 8, size, "bytes")
            file.seek(start + 4)
            records.require(struct.unpack("<I", file.read(4))[0], size, "bytes")
            return


def _check_layers(path: Path, header: Any, size: int) -> None:
    """lazrs fills a buffer for each layer of a chunk before it reads, of up to 4 GB if the length is damaged.

    A chunk holds one plain point, its count of points, the length of each layer, and then the layers.
    """
    point = header.point_format
    start = struct.Struct(f"<{point.size}xI{_LAYERS[point.id] + point.num_extra_bytes}I")
    end, left = header.offset_to_point_data + 8, header.point_count
    with path.open("rb") as file:
        while left > 0:
            file.seek(end)
            count, *lengths = start.unpack(file.read(start.size))
            end, left = end + start.size + sum(lengths), left - count
            if end > size or not count:
                raise ValueError(
                    f"it is truncated or damaged: a chunk of {count:,} points ends at byte {end:,}"
                )
