"""Replaying a whole model from CUDA graphs, on new sites at every call. docs/graphs.md says how."""

from sparsepool.graphs.module import graphed

__all__ = ["graphed"]
