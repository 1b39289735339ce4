"""The parts of a LAS file around its points: the header and the variable-length records (VLRs).

laspy's header does not survive a round trip. It rewrites the extra fields' ranges, forgets waveforms, and
cannot write LAS 1.0 or text outside ASCII. It also believes every count, and would loop or allocate for a
damaged one.
"""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from ..records import require

# The header's fields that are used here: the byte each starts at, and its struct format.
_FIELDS = {
    "encoding": (6, "H"), "minor_version": (25, "B"), "header_size": (94, "H"), "points_start": (96, "I"),
    "vlrs": (100, "I"), "point_format": (104, "B"), "point_size": (105, "H"), "legacy_points": (107, "I"),
    "x_scale": (131, "d"), "y_scale": (139, "d"), "z_scale": (147, "d"),
    "x_offset": (155, "d"), "y_offset": (163, "d"), "z_offset": (171, "d"),
    "waveforms_start": (227, "Q"), "evlrs_start": (235, "Q"), "evlrs": (243, "I"), "points": (247, "Q"),
}  # fmt: skip
_HEADER_SIZES = (227, 227, 227, 235, 375)  # by minor version
_VLR, _EVLR = struct.Struct("<2x16sHH32x"), struct.Struct("<2x16sHQ32x")
_WAVEFORMS = 65535

Key = tuple[bytes, int]  # a record's user id and record id
EXTRA_BYTES, LASZIP, PREDICTED = (b"LASF_Spec", 4), (b"laszip encoded", 22204), (b"sparsepool", 1)
COMPRESSED = 0x80  # in point_format
INTERNAL_WAVEFORMS, WKT = 2, 16  # in encoding


class Header(bytearray):
    """The header's bytes. A field that its version lacks reads as 0, and is not written."""

    def get(self, name: str) -> Any:
        place, code = _FIELDS[name]
        return struct.unpack_from("<" + code, self, place)[0] if self._has(place) else 0

    def update(self, **values: int) -> None:
        for name, value in values.items():
            place, code = _FIELDS[name]
            if self._has(place):
                struct.pack_into("<" + code, self, place, value)

    def _has(self, place: int) -> bool:
        return place < _HEADER_SIZES[min(self[25], 4)]


class Record(NamedTuple):
    key: Key
    start: int
    body: int
    end: int


@dataclass
class Container:
    file: BinaryIO
    size: int
    header: Header
    vlrs: list[Record]
    evlrs: list[Record]
    waveforms: Record | None

    @property
    def point_format(self) -> int:
        return self.header.get("point_format") & 0x3F

    @property
    def is_compressed(self) -> bool:
        return bool(self.header.get("point_format") & COMPRESSED)

    @property
    def points(self) -> int:
        return self.header.get("points") or self.header.get("legacy_points")

    def bytes_at(self, start: int, end: int) -> bytes:
        require(end, self.size, "bytes")
        self.file.seek(start)
        return self.file.read(end - start)

    def bodies(self, key: Key) -> list[bytes]:
        return [self.bytes_at(found.body, found.end) for found in self.vlrs + self.evlrs if found.key == key]


def parse(file: BinaryIO) -> Container:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = Header(file.read(max(_HEADER_SIZES)))
    if not header.startswith(b"LASF"):
        raise ValueError("it is no LAS file: it does not start with 'LASF'")
    require(_HEADER_SIZES[0], size, "bytes")
    header_size, points_start = header.get("header_size"), header.get("points_start")
    require(points_start, size, "bytes")
    if not _HEADER_SIZES[min(header.get("minor_version"), 4)] <= header_size <= points_start:
        raise ValueError(f"it is damaged: its header claims to be {header_size:,} bytes long")
    file.seek(0)
    las = Container(file, size, Header(file.read(header_size)), [], [], None)
    las.vlrs = _records(las, _VLR, header_size, header.get("vlrs"))
    if las.vlrs and las.vlrs[-1].end > points_start:
        raise ValueError("it is damaged: its records run into its points")
    las.evlrs = _records(las, _EVLR, header.get("evlrs_start"), header.get("evlrs"))
    las.waveforms = _waveforms(las)
    return las


def vlr(key: Key, description: bytes, body: bytes) -> bytes:
    if len(body) > 0xFFFF:
        raise ValueError(
            f"its record {description.decode()!r} would need {len(body):,} bytes, which is too many"
        )
    return struct.pack("<2x16sHH32s", *key, len(body), description) + body


def _records(las: Container, head: struct.Struct, start: int, count: int) -> list[Record]:
    if count:
        require(start + count * head.size, las.size, "bytes")
    found = []
    for _ in range(count):
        body = start + head.size
        user, number, length = head.unpack(las.bytes_at(start, body))
        require(body + length, las.size, "bytes")
        found.append(Record((user.split(b"\0")[0], number), start, body, body + length))
        start = body + length
    return found


def _waveforms(las: Container) -> Record | None:
    """LAS 1.3 has no list of records to hold this one, and its writers often leave the length at 0."""
    if listed := [record for record in las.evlrs if record.key == (b"LASF_Spec", _WAVEFORMS)]:
        return listed[0]
    start = las.header.get("waveforms_start")
    if not las.header.get("points_start") < start <= las.size - _EVLR.size:
        return None
    user, number, _ = _EVLR.unpack(las.bytes_at(start, start + _EVLR.size))
    end = min((record.start for record in las.evlrs if record.start > start), default=las.size)
    return Record((user, number), start, start + _EVLR.size, end) if number == _WAVEFORMS else None
