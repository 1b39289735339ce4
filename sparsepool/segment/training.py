"""The training loop."""

import json
import math
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from sparsepool.data.atomic import atomically
from sparsepool.nn import SyncBatchNorm

from . import augment, checkpoints, pictures, runs, scores, signals
from .batches import Batches
from .checkpoints import Checkpoint
from .events import Events
from .failures import naming
from .optimizing import loss_of, make_optimizer, set_step
from .options import text
from .planning import Plan
from .processes import Process, progress
from .segmenter import Batch, Segmenter
from .settings import Inference, Pace

_AUGMENT = 2  # a stream of random numbers apart from those in `batches`
_MOST_WORKERS = 12


class Trainer:
    def __init__(self, plan: Plan, folder: Path, process: Process, resumed: Checkpoint | None) -> None:
        self.plan, self.folder, self.process = plan, folder, process
        self.model = plan.model.to(process.device)
        self.network = _distributed(self.model, process) if process.world > 1 else self.model
        self.model.replays.labels = False  # Or a resumed run would score otherwise, in the last bits.
        self.class_weights = torch.tensor(plan.class_weights, dtype=torch.float32, device=process.device)
        self.optimizer = make_optimizer(plan.recipe, self.model)
        self.scaler = torch.amp.GradScaler(process.device.type, enabled=process.dtype == torch.float16)
        self.events = Events(folder / runs.EVENTS)
        self.losses: list[float] = []  # one a step
        self.validations: dict[int, float] = {}  # mIoU by step
        self.val_digests = [summary.digest for summary in plan.val]
        self.best: int | None = None  # the step whose weights are in runs.BEST
        self.growths: list[int] = []  # the steps that gave the CUDA graphs their sizes
        self.signals: list[int] = []
        self.is_mid_step = False
        if resumed:
            state = resumed.training
            self.optimizer.load_state_dict(state["optimizer"])
            if state["scaler"]:
                self.scaler.load_state_dict(state["scaler"])
            self.losses, self.validations = state["losses"].tolist(), state["validations"]
            self.growths = state.get("growths", [])
            if (
                not plan.val or state["val_digests"] == self.val_digests
            ):  # Other scans' scores do not compare.
                self.best, self.val_digests = state.get("best"), state["val_digests"]

    def train(self, pace: Pace, recipe_toml: str) -> dict[str, Any]:
        """Take the remaining steps, write the run's files, and return its metrics."""
        if self.process.rank == 0:
            self._save()
            if not self.losses:  # Any others are of an earlier run.
                for name in (runs.BEST, runs.METRICS, runs.CURVES, runs.CONFUSION):
                    (self.folder / name).unlink(missing_ok=True)
            if not (self.losses and (self.folder / runs.RECIPE).exists()):
                self._write(runs.RECIPE, recipe_toml)
        with signals.deferred() as self.signals:
            try:
                with naming(self.folder, "Lower --batch-size, --crop or --workers"):
                    timings = self._take_steps(pace)
                metrics = self._validate() if self.plan.val else {}
                if self.plan.val and pace.votes > 1:
                    metrics = self._score(pace.votes) | {"votes": pace.votes}
                metrics["steps"] = len(self.losses)
                self._stop_if_asked()
            finally:  # Whatever ends the run, the steps taken are kept.
                if self.process.rank == 0 and not self.is_mid_step:
                    self._save()

        if self.best is not None:
            metrics["best"] = {"step": self.best, "miou": self.validations[self.best]}
        if len(timings) > 1:  # The first step also starts the workers and the device.
            waiting, total = np.mean(timings[1:], axis=0).tolist()
            metrics |= {"seconds_per_step": total, "data_wait": waiting / total}
        if self.process.rank == 0:
            pictures.draw_curves(self.folder / runs.CURVES, self.losses, self.validations)
            if self.plan.val:
                pictures.draw_confusion(self.folder / runs.CONFUSION, metrics)
            self._write(runs.METRICS, json.dumps(metrics, indent=2) + "\n")
        return metrics

    def _take_steps(self, pace: Pace) -> list[tuple[float, float]]:
        """Returns the seconds that each step waited for its batch, and took in all."""
        steps, is_first = self.plan.recipe.steps, self.process.rank == 0
        val_every, timings = pace.val_every or max(steps // 10, 100), []
        if self.growths and len(self.losses) < steps:
            self._regrow()
        saved = asked = time.perf_counter()
        with (
            progress("training", steps, "step", done=len(self.losses), leave=True) as bar,
            closing(self._batches(range(len(self.losses), steps), pace.workers)) as batches,
        ):
            for batch, target in batches:
                arrived = time.perf_counter()
                self._step(batch, target)
                timings.append((arrived - asked, time.perf_counter() - asked))
                done = len(self.losses)
                if self.plan.val and done % val_every == 0 and done < steps:
                    self._validate()
                    if is_first:
                        pictures.draw_curves(self.folder / runs.CURVES, self.losses, self.validations)
                if is_first and (done == steps or arrived - saved >= pace.save_every):
                    self._save()
                    saved = time.perf_counter()
                self._stop_if_asked()
                bar.set_postfix_str(self._status(), refresh=False)
                bar.update()
                asked = time.perf_counter()
        return timings

    def _batches(
        self, steps: Sequence[int], workers: int | None
    ) -> Generator[tuple[Batch, Tensor], None, None]:
        on_gpu = self.process.device.type == "cuda"
        if workers is None:  # On the CPU, workers would take cores from the kernels.
            workers = min(self.process.cores - 1, _MOST_WORKERS) if on_gpu else 0
        loader = DataLoader(
            Batches(self.plan, self.process),
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            worker_init_fn=signals.outlive_signals,
            # Forked workers share the kept scans, where others would each get a copy.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            pin_memory=workers > 0 and on_gpu,
        )
        for item in loader:
            if isinstance(item, Exception):
                raise item
            yield item

    def _regrow(self) -> None:
        """Give a resumed run's graphs the sizes that they had, so that it goes on with the same bits."""
        state, self.is_mid_step = deepcopy(self.model.state_dict()), True
        for step, (batch, _) in zip(self.growths, self._batches(self.growths, 0), strict=True):
            self.model.train()(*self._inputs(batch, step))
        self.model.load_state_dict(state)
        self.is_mid_step = False

    def _inputs(self, batch: Batch, step: int) -> tuple[Tensor, dict[str, Tensor], Tensor, torch.dtype]:
        recipe, process = self.plan.recipe, self.process
        rng = np.random.default_rng([recipe.seed, _AUGMENT, step, process.rank])
        torch.manual_seed(rng.integers(2**63))  # for any dropout in a network of the user's
        scans = int(batch.sample[-1]) + 1
        batch = batch.to(process.device)
        if recipe.augment == "none":
            features = self.model.features(batch)
        else:
            batch = augment.move(batch, scans, recipe, rng)
            features = augment.tint(self.model.features(batch), batch.sample, scans, rng)
        sample = batch.sample // 2 if rng.random() < recipe.mix else batch.sample
        return batch.points, features, sample, process.dtype

    def _step(self, batch: Batch, target: Tensor) -> None:
        recipe, process, step = self.plan.recipe, self.process, len(self.losses)
        inputs, growths = self._inputs(batch, step), self.model.replays.growths
        target = target.to(process.device)

        self.is_mid_step = True
        loss = loss_of(recipe, self.network.train()(*inputs), target, self.class_weights)
        if self.model.replays.growths != growths:
            self.growths.append(step)
        set_step(recipe, self.optimizer, step)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

        mean = float(process.sum(np.array(loss.item()))) / process.world
        if not math.isfinite(mean):
            raise ValueError(
                f"the loss is {mean} at step {step + 1}. Try a lower --lr or another --precision"
            )
        self.losses.append(mean)
        self.is_mid_step = False

    def _stop_if_asked(self) -> None:
        """All processes stop at the same place, whichever of them got a signal."""
        if self.process.sum(np.array(len(self.signals))):
            raise KeyboardInterrupt

    def _score(self, votes: int) -> dict[str, Any]:
        summaries = takewhile(lambda _: not self.signals, self.process.share(self.plan.val))
        units = self.plan.train[0].units  # Format 1 stored none, and took the scans as they were.
        inference = Inference(run_unit=text(units) if units else None, votes=votes)
        tally = scores.tally(self.model, (summary.scan() for summary in summaries), inference, self.process)
        self._stop_if_asked()
        return scores.metrics(*tally, self.model.description.classes)

    def _validate(self) -> dict[str, Any]:
        """With one vote, so that all of a run's scores compare."""
        metrics, step = self._score(1), len(self.losses)
        self.validations[step] = metrics["miou"]
        if self.best is None or metrics["miou"] >= self.validations[self.best]:
            self.best = step
            if self.process.rank == 0:
                checkpoints.save(self.folder / runs.BEST, self.model, self._history())
                self._save()
        return metrics

    def _status(self) -> str:
        status = f"loss {np.mean(self.losses[-20:]):.3f}"
        return f"{status}, mIoU {self.validations[max(self.validations)]:.3f}" if self.validations else status

    def _history(self) -> dict[str, Any]:
        return {
            "identity": self.plan.identity(),
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "validations": self.validations,
            "val_digests": self.val_digests,
            "best": self.best,
        }

    def _save(self) -> None:
        state = {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "growths": self.growths,
        }
        checkpoints.save(self.folder / runs.CHECKPOINT, self.model, self._history() | state)
        self.events.write(self.losses, self.validations)

    def _write(self, name: str, text: str) -> None:
        with atomically(self.folder / name) as partial:
            partial.write_text(text, encoding="utf-8")


def _distributed(model: Segmenter, process: Process) -> DistributedDataParallel:
    network = DistributedDataParallel(SyncBatchNorm.convert(model))
    # After its first pass it regroups the gradients, which changes the order of their sums. With that pass
    # spent on a single point, the first step after a resumption adds like any other.
    point = torch.zeros(1, 3, device=process.device)
    features = {"all": point.new_zeros(1, model.description.channels)}
    state = deepcopy(model.state_dict())
    network(point, features, point[:, 0].int(), process.dtype).sum().backward()
    model.load_state_dict(state)
    return network
