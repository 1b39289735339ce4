"""Where spconv defines `ConvAlgo`."""

from sparsepool.compat.spconv import ConvAlgo

__all__ = ["ConvAlgo"]
