"""Units of length, as the user states them."""

import math
from typing import Any

import numpy as np

from sparsepool.data import Units

from .options import Expected, text

_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048, "us-ft": 1200 / 3937, "in": 0.0254}
_FORMS = f"{', '.join(_METRES)} or a length in metres, and z's after a comma if it differs"
UNIT_HELP = f"of scans whose header names none: {_FORMS}"


def parse_units(stated: str | None) -> Units | None:
    if stated is None:
        return None
    try:
        metres = [_METRES.get(word.strip().lower()) or float(word) for word in stated.split(",")]
    except ValueError:
        metres = []
    if len(metres) not in (1, 2) or not all(0 < each < math.inf for each in metres):
        raise Expected(_FORMS)
    return Units(metres[0], metres[-1])


def unit_text(value: Any) -> str:
    parse_units(text(value))
    return text(value)


def unit_name(metres: float) -> str:
    return next((name for name, each in _METRES.items() if math.isclose(each, metres)), f"x {metres:g} m")


def conversion(units: Units | None, unit: float | None) -> np.ndarray:
    """What takes x, y and z from `units` to `unit`, in metres. Where either is unknown, nothing changes."""
    if units is None or unit is None:
        return np.ones(3)
    return np.array([units.horizontal, units.horizontal, units.vertical]) / unit
