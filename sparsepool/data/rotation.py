"""Turning points about the upright axis."""

import numpy as np


def turn(angle: float) -> np.ndarray:
    """The matrix that turns row vectors about z: `points @ turn(angle)`."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
