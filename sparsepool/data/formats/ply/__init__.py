"""PLY, as text or binary."""

from .elements import Element, Ply
from .reading import load, load_header, read
from .writing import write

__all__ = ["Element", "Ply", "load", "load_header", "read", "write"]
