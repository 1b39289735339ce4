"""Whole networks, built from `sparsepool.nn` alone."""

from sparsepool.models.unet import UNet

__all__ = ["UNet"]
