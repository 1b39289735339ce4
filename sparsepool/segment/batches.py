"""Each step's batch. It follows from the seed and the step alone, so a resumed run sees the same ones."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from .failures import EXPECTED
from .planning import Plan
from .processes import Process
from .sampling import column
from .scans import Scan
from .segmenter import PERIOD, PHASE, Batch

_ORDER, _CROP = 0, 1  # separate streams of random numbers


class Batches(Dataset):
    """Item `step` is this process's share of that step's points, and each point's class or -1."""

    def __init__(self, plan: Plan, process: Process) -> None:
        self.recipe, self.description, self.process = plan.recipe, plan.model.description, process
        # In one pass, each piece of a scan is drawn as often as a crop fits into it.
        self.draws = [
            (summary, fit, piece)
            for summary, fit in zip(plan.train, plan.fits, strict=True)
            for piece in summary.pieces
            for _ in range(max(1, round((piece.stop - piece.start) / self.recipe.crop)))
        ]

    def __getitem__(self, step: int) -> tuple[Batch, Tensor] | Exception:
        """A failure is returned, since DataLoader would put the worker's traceback into its message."""
        size = self.recipe.batch_size
        try:
            scans = [self._draw(index) for index in self.process.share(range(step * size, (step + 1) * size))]
        except EXPECTED as error:
            return error
        target = self.description.classes.index(np.concatenate([scan.labels for scan in scans]))
        batch, places = Batch.of(scans, self.description.inputs), torch.from_numpy(target.astype(np.int32))
        try:
            # Containers have little of it, and a failure in the queue's own thread would hang the run.
            for values in (
                (batch.points, *batch.inputs.values(), batch.sample, places) if get_worker_info() else ()
            ):
                values.share_memory_()
        except RuntimeError as error:
            return OSError(
                f"the workers have run out of shared memory ({error}). Enlarge it, or lower --workers"
            )
        return batch, places

    def _draw(self, index: int) -> Scan:
        recipe = self.recipe
        epoch, place = divmod(index, len(self.draws))
        order = np.random.default_rng([recipe.seed, _ORDER, epoch]).permutation(len(self.draws))
        rng = np.random.default_rng([recipe.seed, _CROP, index])
        summary, fit, piece = self.draws[order[place]]
        scan = summary.scan().map(lambda values: values[piece])
        rows = column(scan.points, scan.points[rng.integers(len(scan.points))], recipe.crop)
        if recipe.augment != "none" and rng.random() < 0.2 and len(rows) > 100:
            rows = rows[rng.random(len(rows)) < 0.8]
        scan = fit.apply(scan if len(rows) == len(scan.points) else scan.take(rows))

        # Map coordinates run to millions of metres, where float32 steps by half a metre.
        points = scan.points / self.description.voxel_size
        some = points[:: len(points) // 1000 + 1]
        centre = np.append(
            np.median(some[:, :2], axis=0), np.percentile(some[:, 2], 2)
        )  # Mixed scans share a floor.
        if recipe.augment == "none" and not recipe.mix:  # on the grid that prediction will use
            centre = np.round(centre / PERIOD) * PERIOD - PHASE
        return scan._replace(points=np.subtract(points, centre, out=np.empty(points.shape, np.float32)))
