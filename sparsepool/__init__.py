"""Fast, reproducible sparse convolution for PyTorch."""

__version__ = "0.1.0"
