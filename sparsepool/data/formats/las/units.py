"""The units of a LAS file's coordinates, from its WKT or its GeoTIFF keys."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import numpy as np

from ...cloud import Units
from ..decoding import decode
from .container import WKT, Container

_WKT, _KEYS, _DOUBLES = ((b"LASF_Projection", number) for number in (2112, 34735, 34736))
# GeoTIFF's keys, and its values for _MODEL.
_MODEL, _GEODETIC_CRS, _PROJECTED_CRS, _LINEAR_UNIT, _LINEAR_UNIT_SIZE = 1024, 2048, 3072, 3076, 3077
_VERTICAL_CRS, _VERTICAL_UNIT = 4096, 4099
_PROJECTED, _GEOGRAPHIC = 1, 2


class _Axes(NamedTuple):
    horizontal: float | None = None
    vertical: float | None = None
    degrees: bool = False


def read_units(las: Container) -> tuple[Units | None, bool]:
    """The units, if any are named, and whether x and y are degrees."""
    named = [_from_wkt(decode(body.split(b"\0")[0])) for body in las.bodies(_WKT)]
    from_keys = [_from_keys(las, body) for body in las.bodies(_KEYS)]
    named = named + from_keys if las.header.get("encoding") & WKT else from_keys + named
    first = next((axes for axes in named if axes.horizontal or axes.degrees), _Axes())
    if first.degrees:
        return None, True
    vertical = next((axes.vertical for axes in named if axes.vertical), None)
    # The metre is GeoTIFF's default, which matters where z alone is named to be in feet.
    horizontal = first.horizontal or (1.0 if vertical not in (None, 1) else None)
    return (Units(horizontal, vertical or horizontal) if horizontal else None), False


def _from_wkt(wkt: str) -> _Axes:
    axes = _from_crs(wkt) if "[" in wkt else _Axes()
    # PROJ passes over a VERTCS that ESRI's and liblas's dialect puts inside the PROJCS.
    inner = re.search(r'VERT_?CS\[.*?UNIT\["[^"]*",\s*(\d+\.?\d*)', wkt, re.DOTALL)
    return axes._replace(vertical=float(inner[1])) if inner and not axes.vertical else axes


def _from_keys(las: Container, body: bytes) -> _Axes:
    """laspy's `parse_crs` reads no unit key, and takes a projection of the user's own for its degrees."""
    doubles = b"".join(las.bodies(_DOUBLES))
    rows = np.frombuffer(body, "<u2", len(body) // 8 * 4).reshape(-1, 4)[1:].tolist()
    keys = {key: value for key, _, _, value in rows}
    # A unit key overrules the code: surveys in feet often name their zone's metric code.
    horizontal = _metres(keys.get(_LINEAR_UNIT))
    if not horizontal and 8 * keys.get(_LINEAR_UNIT_SIZE, len(doubles)) + 8 <= len(doubles):
        size = float(np.frombuffer(doubles, "<f8", 1, 8 * keys[_LINEAR_UNIT_SIZE])[0])
        horizontal = size if 0 < size < np.inf else None
    vertical = _metres(keys.get(_VERTICAL_UNIT)) or _from_code(keys.get(_VERTICAL_CRS)).vertical
    if keys.get(_PROJECTED_CRS) or keys.get(_MODEL) == _PROJECTED:
        axes = _from_code(keys.get(_PROJECTED_CRS))
    elif keys.get(_MODEL) == _GEOGRAPHIC:
        axes = _Axes(degrees=True)
    else:
        axes = _Axes() if horizontal else _from_code(keys.get(_GEODETIC_CRS))
    return _Axes(horizontal or axes.horizontal, vertical or axes.vertical, axes.degrees)


def _from_code(code: int | None) -> _Axes:
    return _from_crs(f"EPSG:{code}") if code else _Axes()


@functools.lru_cache(maxsize=16)  # The tiles of a survey share theirs.
def _from_crs(text: str) -> _Axes:
    import pyproj

    try:
        crs = pyproj.CRS(text)
    except pyproj.exceptions.CRSError:
        return _Axes()
    sizes = {axis.direction in ("up", "down"): axis.unit_conversion_factor for axis in crs.axis_info}
    return _Axes(sizes.get(False), sizes.get(True), crs.is_geographic)


@functools.lru_cache(maxsize=16)
def _metres(unit: int | None) -> float | None:
    import pyproj

    units = pyproj.database.get_units_map(auth_name="EPSG", category="linear").values()
    return next((known.conv_factor for known in units if known.code == str(unit)), None)
