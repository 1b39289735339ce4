"""`export`: the whole way from points to probabilities, as one ONNX file."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsepool.data.atomic import atomically

from . import checkpoints, runs
from .fitting import intensity_gain
from .model import PathLike
from .options import build, parse_options
from .outputs import check_free
from .scans import CHANNELS, RETURN_FIELDS
from .segmenter import Segmenter
from .settings import OPTIONS, Export, checked_out

_EXAMPLE_POINTS = 500


def export(run: PathLike, out: PathLike | None = None, **options: Any) -> Path:
    """Write a run's model as ONNX, and return the file's path. `options` are those of `sparsepool export`."""
    if torch.__version__ < "2.11":
        raise ValueError(f"export needs torch 2.11 or later, and this is {torch.__version__}")
    import onnxscript  # noqa: F401  # torch would miss it only after tracing, and less clearly

    values = parse_options(OPTIONS["export"], options | {"out": out})
    settings = build(Export, values)
    target, checkpoint = checked_out(settings), runs.trained(Path(run))
    check_free([target], [checkpoint.path], overwrite=settings.overwrite)
    graph = _Graph(checkpoints.restore(checkpoint, values.get("model"))).eval()

    example = [20 * checkpoint.description.voxel_size * torch.rand(_EXAMPLE_POINTS, 3, dtype=torch.float64)]
    example += [torch.rand(_EXAMPLE_POINTS, CHANNELS.get(name, 1)).squeeze(1) for name in graph.names]
    rows = torch.export.Dim("points")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(axis name|LeafSpec)")  # torch's remarks on its own workings
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=["points", *graph.names],
            output_names=["probabilities"],
            dynamic_shapes=([{0: rows}] * len(example),),
            dynamo=True,
            optimize=False,  # It would double the time, and runtimes optimise as they load.
            verbose=False,
        )
    assert program is not None
    classes, unit = checkpoint.description.classes, checkpoint.description.unit
    facts = {"class_ids": classes.ids, "class_names": classes.names, "unit_in_metres": unit}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    with atomically(target) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
    return target


class _Graph(torch.nn.Module):
    """Takes a Cloud's arrays, under their names there."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model
        inputs = model.description.inputs
        self.names = [field for name in inputs for field in (RETURN_FIELDS if name == "returns" else [name])]

    def forward(self, arrays: list[Tensor]) -> Tensor:
        points, *others = arrays
        described = self.model.description
        inputs = {
            name: values.unsqueeze(1) if values.ndim == 1 else values
            for name, values in zip(self.names, others, strict=True)
        }
        if "returns" in described.inputs:
            number, returns = (inputs[name] for name in RETURN_FIELDS)
            inputs["returns"] = torch.cat([number <= 1, number >= returns], dim=1)
        if "intensity" in described.scales:
            size = inputs["intensity"].double().square().mean().sqrt().float()
            inputs["intensity"] = inputs["intensity"] * intensity_gain(described, size)
        return self.model.probabilities(points, inputs)
