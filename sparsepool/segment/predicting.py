"""`predict`: from scans on disk to labelled files."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparsepool.data import find_scans
from sparsepool.data.layouts import files_of, scan_name
from sparsepool.data.writing import check_writable, write_labels

from . import checkpoints, runs
from .failures import EXPECTED, naming, one_line
from .model import PathLike, predict_cloud, reader_for
from .options import build, parse_options, parse_scans
from .outputs import check_free, output_paths
from .processes import joined, progress
from .segmenter import Segmenter
from .settings import OPTIONS, Hardware, Inference, Outputs, checked_out


def predict(
    run: PathLike, scans: PathLike | list[PathLike], out: PathLike | None = None, **options: Any
) -> list[Path]:
    """Label files and folders, and return the outputs' paths. `options` are those of `sparsepool predict`.

    Each of several scans that fails gets a warning. The others are labelled, and a `ValueError` follows.
    """
    values = parse_options(OPTIONS["predict"], options | {"out": out})
    outputs, inference = build(Outputs, values), build(Inference, values)
    given = [each for each in parse_scans(scans) if isinstance(each, Path)]
    if len(given) != len(parse_scans(scans)) or not given:
        raise TypeError("scans must be files and folders. For a Cloud, use segment.load(run).predict(cloud)")
    with joined(build(Hardware, values)) as process:
        paths, with_fields = find_scans(*given), outputs.confidence or outputs.field is not None
        targets = output_paths(paths, checked_out(outputs), outputs.format, with_fields=with_fields)
        model = checkpoints.restore(runs.trained(Path(run)), values.get("model")).to(process.device)
        jobs = process.share(list(zip(paths, targets, strict=True)))
        picture = outputs.picture if process.rank == 0 else None
        check_free(
            [*(target for _, target in jobs), *filter(None, [picture])],
            [*given, *(file for path in paths for file in files_of(path))],
            overwrite=outputs.overwrite or outputs.resume,
        )
        process.sum(np.array(0))  # None writes before all have listed the scans.

        failed = []
        with progress("labelling", len(jobs), "scan") as bar:
            for path, target in jobs:
                wanted = [target, picture if path == paths[0] else None]
                missing = [None if outputs.resume and file and file.exists() else file for file in wanted]
                try:
                    if any(missing):
                        _label_file(model, path, missing[0], missing[1], outputs, inference, process.dtype)
                except EXPECTED as error:
                    if len(paths) == 1:
                        raise
                    failed.append(path)
                    bar.clear()
                    warnings.warn(one_line(error), stacklevel=2)
                bar.update()
        failures = int(process.sum(np.array(len(failed))))
    if failures:
        raise ValueError(
            f"{failures:,} of {len(paths):,} scans could not be labelled"
            + (f", the first {failed[0]}" if failed else "")
            + ". Mend them, then --resume labels what is missing"
        )
    return targets


def _label_file(
    model: Segmenter,
    path: Path,
    target: Path | None,
    picture: Path | None,
    outputs: Outputs,
    inference: Inference,
    dtype: torch.dtype,
) -> None:
    from . import pictures  # It needs the extra `segment`, which `load` and `info` do without.

    classes, field, names = model.description.classes, outputs.field, ["confidence"] * outputs.confidence
    if target:
        check_writable(target, path, classes, field=field, extra=names)
    with naming(path):
        cloud = reader_for(model, inference).cloud(path)
        labels, confidence, kept = predict_cloud(model, cloud, str(path), dtype, inference)
        if target:
            extra, colors = dict.fromkeys(names, confidence), pictures.palette(classes)[:-1]
            write_labels(
                target, path, cloud, labels, classes, keep=kept, field=field, extra=extra, colors=colors
            )
        if picture:
            pictures.draw_scan(picture, cloud, labels, classes, scan_name(path))
