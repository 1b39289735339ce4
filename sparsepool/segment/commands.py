"""`train` and `evaluate`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparsepool.data import Cloud
from sparsepool.data.layouts import is_split

from . import checkpoints, runs, scores
from .failures import naming
from .model import PathLike, reader_for
from .options import Source, as_toml, build, chosen, parse_options, parse_scans
from .planning import Plan, make_plan
from .processes import Process, joined, progress
from .recipe import Recipe
from .scans import CHANNELS, Scan, find_sources, name_of
from .settings import OPTIONS, Hardware, Inference, Job, Pace, Truth, checked_out
from .units import unit_name

Scans = PathLike | Cloud | Sequence[PathLike | Cloud]


def train(
    scans: Scans | None = None, val: Scans | None = None, out: PathLike | None = None, **options: Any
) -> dict[str, Any]:
    """Train a model on labelled scans, write the run to the folder `out`, and return its metrics.

    Args:
        scans: files, folders, split files or `Cloud`s.
        val: the same, to validate on.
        options: those of `sparsepool train`, such as `voxel_size=0.1`. `model` may also be a function
            `(in_channels, classes) -> Module`, whose module maps a SparseTensor to logits.
    """
    from .training import Trainer  # It needs the extra `segment`, which `load` and `info` do without.

    values = parse_options(OPTIONS["train"], options | {"scans": scans, "val": val, "out": out})
    job, pace, truth = build(Job, values), build(Pace, values), build(Truth, values)
    run = checked_out(job)
    with joined(build(Hardware, values)) as process, ExitStack() as stack:
        process.from_first(lambda: stack.enter_context(runs.locked(run)))
        folder, resumed = process.from_first(
            lambda: runs.start(run, resume=job.resume, overwrite=job.overwrite)
        )
        start = None if resumed else job.init
        plan = make_plan(
            find_sources(job.scans, truth.trust_predictions),
            _validation_sources(job, truth),
            chosen(Recipe, values),
            process,
            cache_bytes=pace.cache * 1e9 / process.on_machine,
            trust_predictions=truth.trust_predictions,
            init=process.from_first(lambda: runs.trained(start)) if start else None,
            resumed=resumed,
        )
        _announce(plan, process, chose_inputs=not (resumed or start or "inputs" in values))
        recipe = {
            "scans": job.scans,
            "val": job.val,
            "init": job.init,
            **asdict(plan.recipe),
            **asdict(truth),
        }
        metrics = Trainer(plan, folder, process, resumed).train(pace, as_toml(recipe))
        if folder != run:
            process.from_first(lambda: runs.promote(run, validated="best" in metrics))
    return metrics


def evaluate(run: PathLike, scans: Scans, **options: Any) -> dict[str, Any]:
    """A run's metrics on labelled scans. `options` are those of `sparsepool evaluate`."""
    values = parse_options(OPTIONS["evaluate"], options)
    inference, trust = build(Inference, values), build(Truth, values).trust_predictions
    with joined(build(Hardware, values)) as process:
        own = process.share(find_sources(parse_scans(scans), trust))
        model = checkpoints.restore(runs.trained(Path(run)), values.get("model")).to(process.device)
        reader = reader_for(model, inference, trust)

        def read() -> Iterator[Scan]:
            with progress("evaluating", len(own), "scan") as bar:
                for source in own:
                    with naming(name_of(source)):
                        yield reader.labelled(source)
                    bar.update()

        tally = scores.tally(model, read(), inference, process)
    return scores.metrics(*tally, model.description.classes)


def _validation_sources(job: Job, truth: Truth) -> list[Source]:
    """Split files alone pick from the same folders as the training scans' split files did."""

    def is_list(source: Source) -> bool:
        return isinstance(source, Path) and is_split(source)

    val = list(job.val)
    if val and all(map(is_list, val)) and any(map(is_list, job.scans)):
        val += [source for source in job.scans if isinstance(source, Path) and not is_list(source)]
    return find_sources(val, truth.trust_predictions) if val else []


def _announce(plan: Plan, process: Process, *, chose_inputs: bool) -> None:
    described = plan.model.description
    unit = f" {unit_name(described.unit)}" if described.unit else ""
    process.say(
        f"Training {plan.recipe.model} on {process.device}: {len(plan.train):,} scans, "
        f"{len(described.classes)} classes, voxels of {described.voxel_size:g}{unit}, "
        f"inputs {', '.join(['heights', *described.inputs])}"
    )
    for name in CHANNELS if chose_inputs else ():
        lacking = [each.profile.name for each in (*plan.train, *plan.val) if name not in each.profile.inputs]
        if 0 < len(lacking) < len(plan.train) + len(plan.val):
            process.say(f"The input {name} is left out, as it is absent from {lacking[0]}")
    if seen := {summary.digest for summary in plan.train} & {summary.digest for summary in plan.val}:
        process.say(
            f"{len(seen):,} of the validation scans are training scans too, which flatters the scores"
        )
