"""Time each operator's forward and backward, beside plain torch and beside the time that its bytes need.

    python benchmarks/operators.py [--device cpu] [--only "focal loss"]

It prints a table. A whole run also writes benchmarks/results/operators-DEVICE.json.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import timing
import torch
import torch.nn.functional as F
from torch import Tensor

import sparsepool as sp

CHANNELS = 96
ROWS = {"cuda": 1_000_000, "cpu": 125_000}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Case(NamedTuple):
    x: Tensor
    ours: Callable[[Tensor], Tensor]
    plain: Callable[[Tensor], Tensor]
    passes: float  # The bytes that must move, as a multiple of those of x.


def pooling(rows: int, samples: int, mode: str, dtype: torch.dtype) -> Case:
    x = torch.randn(rows, CHANNELS).to(dtype)
    size = -(-rows // samples)
    batch = torch.arange(rows) // size
    sites = sp.SparseTensor(x, torch.stack([batch, torch.arange(rows)], dim=1))
    reduce = {"mean": torch.mean, "max": lambda part, dim: part.max(dim).values}[mode]

    def plain(x: Tensor) -> Tensor:
        if samples > 100:
            return x.new_zeros(samples, CHANNELS).index_add(0, batch, x) / size
        return torch.stack([reduce(part, 0) for part in x.split(size)])

    # With ten rows a sample, the result and its gradient count too.
    return Case(x, lambda x: sp.functional.active_pooling(sites.with_features(x), mode), plain, 2 + 2 / size)


def response_norm(rows: int, layout: str, dtype: torch.dtype) -> Case:
    x = torch.randn(rows, CHANNELS).to(dtype)
    if layout != "rows":
        x = x.view(-1, 125, 125, CHANNELS).movedim(-1, 1)
        x = x.contiguous() if layout == "NCHW" else x

    def plain(x: Tensor) -> Tensor:
        return F.local_response_norm(x.view(len(x), CHANNELS, -1), 5).view(x.shape)

    return Case(x, sp.nn.LocalResponseNorm(5), plain, 5)


def batch_norm(rows: int, dtype: torch.dtype) -> Case:
    x = torch.randn(rows, CHANNELS).to(dtype)
    sites = sp.SparseTensor(x, F.pad(torch.arange(rows)[:, None], (1, 0)))
    ours = sp.nn.Sequential(sp.nn.SyncBatchNorm(CHANNELS), torch.nn.ReLU())
    plain = torch.nn.Sequential(torch.nn.BatchNorm1d(CHANNELS), torch.nn.ReLU())
    return Case(x, lambda x: ours(sites.with_features(x)).features, plain, 8)


def softmax_loss(rows: int, classes: int, dtype: torch.dtype) -> Case:
    target = torch.randint(classes, (rows,))

    def plain(x: Tensor) -> Tensor:
        entropy = F.cross_entropy(x, target, reduction="none")
        return (0.25 * (1 - torch.exp(-entropy)) ** 2 * entropy).mean()

    ours = partial(sp.functional.softmax_focal_loss, target=target, check=False)
    return Case(torch.randn(rows, classes).to(dtype), ours, plain, 3)


def sigmoid_loss(rows: int, classes: int, dtype: torch.dtype) -> Case:
    targets = F.one_hot(torch.randint(classes, (rows,)), classes).to(dtype)

    def plain(x: Tensor) -> Tensor:
        miss = (x.sigmoid() - targets).abs()
        entropy = F.binary_cross_entropy_with_logits(x, targets, reduction="none")
        return ((0.75 - 0.5 * targets) * miss**2 * entropy).mean()

    ours = partial(sp.functional.sigmoid_focal_loss, targets=targets, reduction="mean")
    return Case(torch.randn(rows, classes).to(dtype), ours, plain, 5)


def attention_mask(batch: int, mode: str, dtype: torch.dtype) -> Case:
    side, mask = 59, 117
    steps = torch.arange(side)[:, None] - torch.arange(side) + mask // 2
    cells = (steps[:, None, :, None] * mask + steps[:, None]).view(side**2, side**2)

    def plain(x: Tensor) -> Tensor:
        collected = x.flatten(2).gather(1, cells.expand(batch, -1, -1))
        return (collected if mode == "collect" else collected.mT.contiguous()).unflatten(2, (side, side))

    x = torch.randn(batch, mask**2, side, side).to(dtype)
    return Case(x, sp.nn.PSAMask(mode, mask), plain, 1 + 3 * side**2 / mask**2)


def cases(rows: int) -> Iterator[tuple[str, Callable[[torch.dtype], Case]]]:
    yield "active pooling, mean, 12 samples", partial(pooling, rows, 12, "mean")
    yield "active pooling, max, 12 samples", partial(pooling, rows, 12, "max")
    if rows == ROWS["cuda"]:
        yield "active pooling, mean, one sample of 10x the rows", partial(pooling, 10 * rows, 1, "mean")
    yield "active pooling, mean, samples of 10 rows", partial(pooling, rows, rows // 10, "mean")
    for layout in "rows", "NCHW", "NHWC":
        yield f"LRN, {layout}", partial(response_norm, rows, layout)
    yield "SyncBatchNorm and ReLU, one rank", partial(batch_norm, rows)
    for classes in 20, 200:
        yield f"softmax focal loss, {classes} classes", partial(softmax_loss, rows, classes)
    yield "sigmoid focal loss, 80 classes", partial(sigmoid_loss, rows, 80)
    for mode in "collect", "distribute":
        yield f"PSA mask, {mode}", partial(attention_mask, rows // 125_000, mode)


class Clock:
    """Median times in ms, and the rate of a large copy."""

    def __init__(self) -> None:
        self.source, self.copy = torch.ones(2, 2**28).unbind()
        self.bytes_per_ms = 2 * self.source.nbytes / self.median(lambda: self.copy.copy_(self.source), 9)

    def median(self, work: Callable[[], object], repeats: int) -> float:
        work()
        return statistics.median(self._once(work) for _ in range(repeats))

    def _once(self, work: Callable[[], object]) -> float:
        if not self.source.is_cuda:
            return timing.milliseconds(work, "cpu")
        # The copies empty the GPU's cache, and keep it busy while the host queues the work.
        for _ in range(3):
            self.copy.copy_(self.source)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)


def measure(case: Case, clock: Clock) -> dict[str, float]:
    x = case.x.requires_grad_()
    result, plain_result = case.ours(x).detach(), case.plain(x).detach()
    if x.dtype == torch.float32:
        torch.testing.assert_close(result, plain_result, rtol=1e-4, atol=1e-4)
    grad = torch.randn_like(result, dtype=torch.float32).to(result.dtype)

    def both_ways(function: Callable[[Tensor], Tensor], grad: Tensor) -> Callable[[], object]:
        return lambda: torch.autograd.grad(function(x), x, grad)

    return {
        "ours_ms": clock.median(both_ways(case.ours, grad), 9 if x.is_cuda else 3),
        "torch_ms": clock.median(both_ways(case.plain, grad.to(plain_result.dtype)), 3),
        "floor_ms": case.passes * x.nbytes / clock.bytes_per_ms,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=ROWS, default=timing.default_device())
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    torch.manual_seed(0)
    rows, clock, results = ROWS[arguments.device], Clock(), []
    print(f"{rows} rows, copy at {clock.bytes_per_ms / 1e6:.0f} GB/s. Times in ms, and in floors.")
    for name, make in cases(rows):
        for dtype in DTYPES if arguments.only in name else ():
            times = measure(make(DTYPES[dtype]), clock)
            ours, plain, floor = times.values()
            print(
                f"{name:49} {dtype:9} ours {ours:8.3f} {ours / floor:5.2f}x"
                f"   torch {plain:8.3f} {plain / floor:6.2f}x"
            )
            rounded = {key: round(ms, 4) for key, ms in times.items()}
            results.append({"case": name, "dtype": dtype, "rows": rows, **rounded})
    if not arguments.only:
        timing.save("operators", arguments.device, results)


if __name__ == "__main__":
    main()
