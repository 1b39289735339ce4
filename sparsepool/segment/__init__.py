"""Train, evaluate and use a model that gives each point of a scan its class."""

from .commands import evaluate, train
from .exporting import export
from .model import Model, load
from .predicting import predict

__all__ = ["Model", "evaluate", "export", "load", "predict", "train"]
