"""What `train`, `evaluate` and `predict` do."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import numpy as np

from sparsepool.data import find_scans, read
from sparsepool.data.layouts import files_of, is_split, scan_name
from sparsepool.data.writing import check_writable, write_labels

from . import pictures, runs
from .labelling import Inference, label
from .outputs import check_free, output_paths
from .planning import make_plan
from .processes import Process, progress
from .recipe import Recipe
from .scans import Scan, check_extent, check_inputs, extent, load_labelled, prepare
from .scores import score, table
from .segmenter import Segmenter
from .training import Pace, Trainer


def train(args: Namespace, process: Process) -> None:
    train_paths = find_scans(*args.data)
    val_paths = _validation_scans(args.val or [], args.data)
    resumed = process.from_first(
        lambda: runs.previous(args.out, resume=args.resume, overwrite=args.overwrite)
    )
    init = process.from_first(lambda: runs.read(args.init)) if args.init and not resumed else None
    given = {field.name: getattr(args, field.name) for field in fields(Recipe)}
    choices = {name: value for name, value in given.items() if value is not None}
    cache_bytes = args.cache * 1e9 / process.on_machine
    plan = make_plan(
        train_paths, val_paths, choices, process, cache_bytes=cache_bytes, init=init, resumed=resumed
    )

    description = plan.model.description
    process.say(
        f"Training {plan.recipe.model} on {process.device}: {len(plan.train):,} scans, "
        f"{len(description.classes)} classes, voxels of {description.voxel_size:g}, "
        f"inputs {', '.join(['heights', *description.inputs])}"
    )
    if seen := {path.resolve() for path in train_paths} & {path.resolve() for path in val_paths}:
        process.say(
            f"{len(seen):,} of the validation scans are training scans too, which flatters the scores"
        )
    # On the CPU, workers would take cores from the kernels.
    workers = min(process.cores - 1, 12) if process.device.type == "cuda" else 0
    val_every = args.val_every or max(plan.recipe.steps // 10, 100)
    pace = Pace(workers if args.workers is None else args.workers, val_every, args.save_every)
    metrics = Trainer(plan, args.out, process, resumed).train(pace)
    if plan.val:
        process.say(table(metrics))
    process.say(f"The run is in {args.out}")


def _validation_scans(val: list[Path], data: list[Path]) -> list[Path]:
    """Split files alone pick from the same folders as the training scans' split files did."""
    if val and all(map(is_split, val)) and any(map(is_split, data)):
        return find_scans(*val, *(path for path in data if not is_split(path)))
    return find_scans(*val)


def evaluate(args: Namespace, process: Process) -> None:
    paths = process.share(find_scans(*args.data))
    model = runs.load(args.run).to(process.device)

    def scans() -> Iterator[Scan]:
        with progress("evaluating", len(paths), "scan") as bar:
            for path in paths:
                yield _checked(path, load_labelled(path), model)
                bar.update()

    metrics = score(model, scans(), Inference(process.dtype, args.votes, args.tile_points), process)
    process.say(json.dumps(metrics, indent=2) if args.json else table(metrics))


def predict(args: Namespace, process: Process) -> None:
    paths = find_scans(*args.data)
    model = runs.load(args.run).to(process.device)
    classes = model.description.classes
    jobs = process.share(list(zip(paths, output_paths(paths, args.out, args.format), strict=True)))
    if args.picture and args.picture.suffix.lower() not in pictures.SUFFIXES:
        raise ValueError(f"{args.picture}: --picture must end in {' or '.join(pictures.SUFFIXES)}")
    picture = [args.picture] if args.picture and process.rank == 0 else []
    inputs = [*args.data, *(file for path in paths for file in files_of(path))]
    check_free([*(out for _, out in jobs), *picture], inputs, overwrite=args.overwrite)
    for path, out in jobs:
        check_writable(out, path, classes.ids)

    ids = np.array(classes.ids, np.int32)
    colors = pictures.palette(classes)[classes.index(np.arange(ids.max() + 1))]
    with progress("labelling", len(jobs), "scan") as bar:
        for path, out in jobs:
            cloud = read(path)
            scan = _checked(path, prepare(cloud), model)
            cloud.fields.clear()  # A large survey's other fields take gigabytes.
            places = label(model, scan, Inference(process.dtype, args.votes, args.tile_points))
            write_labels(out, path, cloud, ids[places], colors)
            if args.picture and path == paths[0]:
                pictures.draw_scan(args.picture, cloud, places, classes, scan_name(path))
            bar.update()
    process.sum(np.array(0))  # waits for the other processes
    process.say(f"The labels are in {args.out}")


def _checked(path: Path, scan: Scan, model: Segmenter) -> Scan:
    check_inputs(path, scan.inputs, model.description.inputs)
    check_extent(path, extent(scan), model.description.voxel_size)
    return scan
