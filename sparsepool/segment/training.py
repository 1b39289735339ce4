"""The training loop."""

import json
import math
import sys
import time
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from sparsepool.data.writing import atomically
from sparsepool.functional import softmax_focal_loss
from sparsepool.nn import SyncBatchNorm

from . import pictures, runs
from .augment import augment
from .batches import Batches
from .labelling import Inference
from .planning import Plan
from .processes import Process, progress
from .recipe import Recipe
from .scans import CHANNELS, Batch, Scan
from .scores import score
from .segmenter import Segmenter

_WARM_UP = 0.05  # share of the steps
_AUGMENT = 2  # a stream of random numbers apart from those in `batches`


class Pace(NamedTuple):
    """What may change between a run and its resumption, for it leaves the weights alone."""

    workers: int
    val_every: int  # steps
    save_every: float  # seconds


class Trainer:
    def __init__(self, plan: Plan, run: Path, process: Process, resumed: dict[str, Any] | None) -> None:
        self.plan, self.run, self.process = plan, run, process
        self.model = plan.model.to(process.device)
        self.network = _distributed(self.model, process) if process.world > 1 else self.model
        self.class_weights = torch.tensor(plan.class_weights, dtype=torch.float32, device=process.device)
        self.optimizer = _optimizer(self.model, plan.recipe)
        self.scaler = torch.amp.GradScaler(process.device.type, enabled=process.dtype == torch.float16)
        self.losses: list[float] = []  # one a step
        self.validations: dict[int, float] = {}  # mIoU by step
        if resumed:
            state = resumed["training"]
            self.optimizer.load_state_dict(state["optimizer"])
            if state["scaler"]:
                self.scaler.load_state_dict(state["scaler"])
            self.losses, self.validations = state["losses"].tolist(), state["validations"]

    def train(self, pace: Pace) -> dict[str, Any]:
        """Take the remaining steps, write the run's files, and return its metrics."""
        steps = self.plan.recipe.steps
        if self.process.rank == 0:
            self._save()
            for name in (runs.METRICS, runs.CURVES, runs.CONFUSION):  # of a run that this one replaces
                (self.run / name).unlink(missing_ok=True)
        timings = []
        saved = asked = time.perf_counter()
        with progress("training", steps, "step", done=len(self.losses), leave=True) as bar:
            for batch, target in self._batches(pace.workers):
                arrived = time.perf_counter()
                self._step(batch, target)
                timings.append((arrived - asked, time.perf_counter() - asked))
                done = len(self.losses)
                if self.plan.val and done % pace.val_every == 0 and done < steps:
                    self._validate()
                    self._draw_curves()
                if self.process.rank == 0 and (done == steps or arrived - saved >= pace.save_every):
                    self._save()
                    saved = time.perf_counter()
                bar.set_postfix_str(self._status(), refresh=False)
                bar.update()
                asked = time.perf_counter()

        metrics = (self._validate() if self.plan.val else {}) | {"steps": steps}
        if len(timings) > 1:  # The first step also starts the workers and the device.
            waiting, total = np.mean(timings[1:], axis=0).tolist()
            metrics |= {"seconds_per_step": total, "data_wait": waiting / total}
        self._draw_curves()
        if self.process.rank == 0:
            if self.plan.val:
                pictures.draw_confusion(self.run / runs.CONFUSION, metrics)
            with atomically(self.run / runs.METRICS) as partial:
                partial.write_text(json.dumps(metrics, indent=2) + "\n")
        return metrics

    def _batches(self, workers: int) -> Iterator[tuple[Batch, Tensor]]:
        yield from DataLoader(
            Batches(self.plan.train, self.plan.recipe, self.model.description, self.process),
            batch_size=None,
            sampler=range(len(self.losses), self.plan.recipe.steps),
            num_workers=workers,
            # Forked workers share the kept scans, where others would each get a copy.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            pin_memory=workers > 0 and self.process.device.type == "cuda",
        )

    def _step(self, batch: Batch, target: Tensor) -> None:
        recipe, process, step = self.plan.recipe, self.process, len(self.losses)
        rng = np.random.default_rng([recipe.seed, _AUGMENT, step, process.rank])
        scans = int(batch.sample[-1]) + 1
        batch, target = self.model.normalize(batch.to(process.device)), target.to(process.device)
        batch = augment(batch, scans, recipe, self.model.description.voxel_size, rng)

        self.network.train()
        logits = self.network(batch, process.dtype, rng.random() < recipe.mix)
        gamma = 2.0 if recipe.loss == "focal" else 0.0
        loss = softmax_focal_loss(logits, target, gamma, 1.0, self.class_weights, check=False)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(recipe, step)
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

    def _validate(self) -> dict[str, Any]:
        scans = (summary.scan() for summary in self.process.share(self.plan.val))
        metrics = score(self.model, scans, Inference(self.process.dtype), self.process)
        self.validations[len(self.losses)] = metrics["miou"]
        return metrics

    def _status(self) -> str:
        status = f"loss {np.mean(self.losses[-20:]):.3f}"
        return f"{status}, mIoU {self.validations[max(self.validations)]:.3f}" if self.validations else status

    def _draw_curves(self) -> None:
        if self.process.rank == 0:
            pictures.draw_curves(self.run / runs.CURVES, self.losses, self.validations)

    def _save(self) -> None:
        state = {
            "identity": self.plan.identity(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "validations": self.validations,
        }
        runs.save(self.run, self.model, state)


def _distributed(model: Segmenter, process: Process) -> DistributedDataParallel:
    network = DistributedDataParallel(SyncBatchNorm.convert(model))
    # After its first pass it regroups the gradients, which changes the order of their sums. With that pass
    # spent on a single point, the first step after a resumption adds like any other.
    inputs = {name: np.zeros((1, width), np.float32) for name, width in CHANNELS.items()}
    point = Batch.of([Scan(np.zeros((1, 3), np.float32), inputs, None)], model.description.inputs)
    state = deepcopy(model.state_dict())
    network(point.to(process.device), process.dtype).sum().backward()
    model.load_state_dict(state)
    return network


def _optimizer(model: torch.nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, **options)
    return torch.optim.AdamW(model.parameters(), fused=True, **options)


def learning_rate(recipe: Recipe, step: int) -> float:
    """One cycle: up along a line, then down along a cosine."""
    share = (step + 0.5) / recipe.steps
    if share < _WARM_UP:
        return recipe.lr * share / _WARM_UP
    return recipe.lr * (1 + math.cos(math.pi * (share - _WARM_UP) / (1 - _WARM_UP))) / 2
