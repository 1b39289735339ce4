"""Copying a LAS or LAZ file with new classes and fields, and making one from another format."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import numpy as np

from ...cloud import Cloud
from ..columns import Columns, are_whole
from ..names import NORMAL, RGB
from . import extra
from .container import (
    COMPRESSED,
    EXTRA_BYTES,
    INTERNAL_WAVEFORMS,
    LASZIP,
    PREDICTED,
    Container,
    Header,
    Record,
    parse,
    vlr,
)
from .points import point_format, read_rows, standard_fields, write_rows
from .reading import extra_fields

_BLOCK_BYTES = 1 << 24
_RETURNS = ("return_number", "number_of_returns")


def copy(
    source: BinaryIO,
    file: BinaryIO,
    *,
    compress: bool,
    classes: np.ndarray | None,
    added: Columns,
    dropped: Collection[str],
    predicted: Collection[str],
) -> None:
    """Copy all of `source` but the extra fields `dropped`, with these classes and the extra fields `added`.

    A record of ours lists the `predicted` fields.
    """
    import lazrs

    las = parse(source)
    standard = point_format(las)
    added = {name: extra.storable(values) for name, values in added.items()}
    kept = [field for name, field in extra_fields(las).items() if name not in dropped]
    spans = [slice(standard.size), *(field.span for field in kept)]
    size = sum(span.stop - (span.start or 0) for span in spans) + sum(v.itemsize for v in added.values())
    is_reshaped = bool(added) or size != las.header.get("point_size")
    laszip = lazrs.LazVlr.new_for_compression(standard.id, size - standard.size) if compress else None

    def is_kept(record: Record) -> bool:
        # A cloud-optimised file's index points into its own compressed bytes, so it cannot be copied.
        is_replaced = record.key in (LASZIP, PREDICTED) or (is_reshaped and record.key == EXTRA_BYTES)
        return record.key[0] != b"copc" and not is_replaced

    vlrs = [las.bytes_at(record.start, record.end) for record in las.vlrs if is_kept(record)]
    if is_reshaped and (kept or added):
        descriptors = [field.descriptor for field in kept]
        descriptors += [extra.describe(name, values.dtype) for name, values in added.items()]
        vlrs.append(vlr(EXTRA_BYTES, b"Extra bytes", b"".join(descriptors)))
    vlrs.append(vlr(PREDICTED, b"Fields that a model predicted", " ".join(predicted).encode()))
    if laszip:
        vlrs.append(vlr(LASZIP, b"Compression", laszip.record_data()))
    # LAS 1.0 has a signature between the records and the points, and some writers keep data there.
    padding = las.bytes_at(las.vlrs[-1].end if las.vlrs else len(las.header), las.header.get("points_start"))
    file.write(b"".join([las.header, *vlrs, padding]))

    header = Header(las.header)
    header.update(points_start=file.tell(), vlrs=len(vlrs), point_size=size)
    header.update(point_format=standard.id | (COMPRESSED if compress else 0))
    write_rows(file, _changed_rows(las, classes, spans if is_reshaped else None, added), laszip)
    _copy_tail(las, file, header, list(filter(is_kept, las.evlrs)))
    file.seek(0)
    file.write(header)


def create(cloud: Cloud) -> tuple[BinaryIO, Columns]:
    """A LAS 1.4 file in memory for `copy` to take, and the columns that its standard fields cannot hold."""
    import laspy

    form = 6 if cloud.colors is None else 8 if "nir" in cloud.fields else 7
    header = laspy.LasHeader(version="1.4", point_format=form)
    header.global_encoding.wkt = True  # which these point formats require
    header.offsets = np.floor(cloud.points.min(axis=0))
    # The finest power of ten at which the coordinates fit 32 bits.
    header.scales = 10 ** np.ceil(np.log10((cloud.points.max(axis=0) - header.offsets + 1) / 2e9))
    data = laspy.LasData(header)
    data.x, data.y, data.z = cloud.points.T
    data.return_number = data.number_of_returns = np.ones(len(cloud), np.uint8)

    # Returns that are all 0 would be invalid.
    columns = {name: values for name, values in cloud.fields.items() if name not in _RETURNS or values.any()}
    if cloud.colors is not None:
        columns.update(zip(RGB, np.round(cloud.colors.T * 65535), strict=True))
    if cloud.normals is not None:
        columns.update(zip(NORMAL, cloud.normals.T, strict=True))
    if cloud.labels is not None:
        columns["classification"] = cloud.labels
    if cloud.intensity is not None:
        columns["intensity"] = cloud.intensity
        data.intensity = _sixteen_bits(cloud.intensity)
    others: Columns = {}
    standard = {dimension.name: dimension for dimension in header.point_format.dimensions}
    for name, values in columns.items():
        if name in standard and _fits(values, standard[name]):
            data[name] = values.astype(standard[name].dtype or np.uint8)
        else:
            key = (f"source_{name}" if name in standard else name).encode("ascii", "replace").decode()
            if len(key) > extra.NAME_BYTES or key in others:
                key = f"{key[: extra.NAME_BYTES - 4]}_{len(others)}"
            others[key] = values
    file = io.BytesIO()
    data.write(file, do_compress=False)
    return file, others


def new_field_names() -> list[str]:
    """The standard fields that a file from `create` may have."""
    import laspy

    return [name.lower() for name in laspy.PointFormat(8).dimension_names]


def _changed_rows(
    las: Container, classes: np.ndarray | None, spans: list[slice] | None, added: Columns
) -> Iterator[np.ndarray]:
    end = 0
    for rows in read_rows(las):
        start, end = end, end + len(rows)
        if classes is not None:
            standard_fields(las, rows)["classification"] = classes[start:end].astype(np.uint8)
        if spans is not None:
            new = [values[start:end, None].view(np.uint8) for values in added.values()]
            rows = np.hstack([rows[:, span] for span in spans] + new)
        yield rows


def _copy_tail(las: Container, file: BinaryIO, header: Header, evlrs: list[Record]) -> None:
    """Copy the records that follow the points, and tell the header where they now are."""
    end = file.seek(0, io.SEEK_END)
    header.update(evlrs_start=end if evlrs else 0, evlrs=len(evlrs), waveforms_start=0)
    if las.waveforms is None:
        header.update(encoding=header.get("encoding") & ~INTERNAL_WAVEFORMS)
    elif las.waveforms not in evlrs:
        evlrs = [*evlrs, las.waveforms]
    for record in evlrs:
        if record == las.waveforms:
            header.update(waveforms_start=file.tell())
        for start in range(record.start, record.end, _BLOCK_BYTES):
            file.write(las.bytes_at(start, min(start + _BLOCK_BYTES, record.end)))


def _fits(values: np.ndarray, dimension: Any) -> bool:
    if values.ndim != 1:
        return False
    if dimension.dtype is not None and dimension.dtype.kind == "f":
        return True
    values = values.astype(np.float64)
    return are_whole(values) and dimension.min <= values.min() and values.max() <= dimension.max


def _sixteen_bits(intensity: np.ndarray) -> np.ndarray:
    """Fractions and signed values, spread over the range that LAS has."""
    values = np.nan_to_num(intensity.astype(np.float64), posinf=0, neginf=0)
    low, top = min(values.min(), 0), max(values.max(), 1)
    return np.round((values - low) / (top - low) * 65535).astype(np.uint16)
