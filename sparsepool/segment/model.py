"""A trained model, as Python programs use it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsepool.data import Classes, Cloud

from . import checkpoints, runs
from .failures import naming
from .labelling import by_tile
from .options import build, parse_options
from .processes import choose_device
from .recipe import Builder
from .scans import Reader, name_of
from .segmenter import Segmenter
from .settings import Hardware, Inference, Network
from .units import parse_units

PathLike = str | os.PathLike[str]


class Prediction(NamedTuple):
    labels: np.ndarray  # [N], the data's own ids
    confidence: np.ndarray  # float32 [N]
    left_out: np.ndarray | None  # bool [N], the points that took no part


class Model:
    """A run's network on a device. `load` makes one.

    Its methods take the options `unit`, `run_unit`, `votes` and `tile_points` of `sparsepool predict`.
    """

    def __init__(self, segmenter: Segmenter, dtype: torch.dtype) -> None:
        self._segmenter, self._dtype = segmenter, dtype

    @property
    def classes(self) -> Classes:
        """Column `i` of `probabilities` is the class `classes.ids[i]`."""
        return self._segmenter.description.classes

    def predict(self, cloud: Cloud | PathLike, **options: Any) -> np.ndarray:
        """`[N]`: each point's class, as the data's own id. Withheld points and noise keep theirs."""
        cloud, name, inference = self._opened(cloud, options)
        return predict_cloud(self._segmenter, cloud, name, self._dtype, inference).labels

    def probabilities(self, cloud: Cloud | PathLike, **options: Any) -> np.ndarray:
        """float32 `[N, classes]`. The rows of withheld points and noise are 0."""
        cloud, name, inference = self._opened(cloud, options)
        reader = reader_for(self._segmenter, inference)
        with naming(name):
            result = np.zeros((len(cloud), len(self.classes)), np.float32)
            scan, used = reader.scan(cloud, name), _used_rows(reader.left_out(cloud))
            for rows, probabilities in by_tile(self._segmenter, scan, self._dtype, inference):
                result[rows if used is None else used[rows]] = probabilities.cpu().numpy()
        return result

    def _opened(self, cloud: Cloud | PathLike, options: dict[str, Any]) -> tuple[Cloud, str, Inference]:
        if not isinstance(cloud, Cloud | str | os.PathLike):
            raise TypeError(f"cloud is a {type(cloud).__name__}; expected a path or a sparsepool.data.Cloud")
        source = cloud if isinstance(cloud, Cloud) else Path(cloud)
        inference = build(Inference, parse_options([Inference], options))
        return reader_for(self._segmenter, inference).cloud(source), name_of(source), inference


def load(
    run: PathLike,
    device: str | torch.device | None = None,
    model: str | Builder | None = None,
    *,
    precision: str | None = None,
) -> Model:
    """The model in a run's folder or checkpoint.

    Args:
        device: a GPU if there is one, unless you name another.
        model: for a run that trained a network of your own, the function that builds it.
        precision: "float32", "bfloat16" or "float16". A GPU takes half precision unless you name another.
    """
    values = parse_options([Hardware, Network], {"device": device, "model": model, "precision": precision})
    place, dtype = choose_device(build(Hardware, values))
    return Model(checkpoints.restore(runs.trained(Path(run)), values.get("model")).to(place), dtype)


def reader_for(model: Segmenter, inference: Inference, trust_predictions: bool = False) -> Reader:
    described = model.description
    return Reader(described.classes, described.inputs, parse_units(inference.unit), trust_predictions)


def predict_cloud(
    model: Segmenter, cloud: Cloud, name: str, dtype: torch.dtype, inference: Inference
) -> Prediction:
    reader, ids = reader_for(model, inference), np.array(model.description.classes.ids, np.int32)
    with naming(name):
        left_out = reader.left_out(cloud)
        labels, confidence = np.zeros(len(cloud), np.int32), np.zeros(len(cloud), np.float32)
        if left_out is not None and cloud.labels is not None:
            labels[left_out] = cloud.labels[left_out]
        used = _used_rows(left_out)
        for rows, probabilities in by_tile(model, reader.scan(cloud, name), dtype, inference):
            greatest, places = probabilities.max(1)
            rows = rows if used is None else used[rows]
            labels[rows], confidence[rows] = ids[places.cpu().numpy()], greatest.cpu().numpy()
    return Prediction(labels, confidence, left_out)


def _used_rows(left_out: np.ndarray | None) -> np.ndarray | None:
    return None if left_out is None else np.flatnonzero(~left_out)
