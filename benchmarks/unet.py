"""Time the 34-layer U-Net on sparsepool and on spconv, after checking that both give the same logits.

    python benchmarks/unet.py [--device cpu] [--workloads room-12 sweep-4] [--libraries sparsepool spconv]

It writes benchmarks/results/unet-DEVICE.json. docs/performance.md gives the method.
"""

import argparse
import functools
import gc
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import spconv_unet
import timing
import torch
import workloads
from torch import Tensor, nn

import sparsepool as sp

IN_CHANNELS, CLASSES = 6, 20
MODULES = {"spconv": "spconv.pytorch", "stand-in": "sparsepool.compat.spconv"}
# The greatest difference in the logits, as a share of the greatest logit.
TOLERANCE = {"float16": 2e-2, "tf32": 2e-2, "float32": 1e-4}


class Variant(NamedTuple):
    precision: str
    stem: int = 5
    repeated_rows: float = 0


def variants(library: str, workload: str, device: str) -> list[list[Variant]]:
    """What to time, a list for each process. spconv keeps the kernels that it picks first, TF32 or not."""
    if device == "cpu":
        return [[Variant("float32")]] * (library != "stand-in")
    is_batch = not workload.endswith("-1")
    if library == "stand-in":
        return [[Variant("float16"), Variant("float16", repeated_rows=0.02)]] * is_batch
    half = [
        Variant("float16"),
        Variant("float16", stem=3),
        *[Variant("bfloat16")] * (library == "sparsepool"),
    ]
    return [half, *[[Variant("float32")], [Variant("tf32")]] * is_batch]


class Ours(sp.models.UNet):
    def forward(self, features: Tensor, *sites: Any) -> Tensor:
        return super().forward(sp.SparseTensor(features, *sites)).features


def network(library: str, stem: int, norms: bool = True) -> nn.Module:
    """The same random state on every library."""
    if library == "sparsepool":
        net: nn.Module = Ours(IN_CHANNELS, CLASSES, stem_kernel=stem)
    else:
        net = spconv_unet.build(importlib.import_module(MODULES[library]), IN_CHANNELS, CLASSES, stem, norms)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in net.state_dict().items():
        if tensor.dim() > 1:
            values = torch.randn(tensor.shape, generator=generator) / tensor[0].numel() ** 0.5
            if library != "sparsepool" and tensor.shape[1:-1] == (1, 1, 1):
                values = values.flatten(1).T.reshape(tensor.shape)  # spconv reads these as [in, out].
            tensor.copy_(values)
        elif tensor.is_floating_point():
            centre = 1 if name.endswith(("weight", "running_var")) else 0
            tensor.copy_(centre + 0.1 * torch.randn(tensor.shape, generator=generator))
    return net


class Bench:
    """One library on one workload, in a process of its own."""

    current: "Bench"

    def __init__(self, library: str, device: str, precision: str, batches: list[workloads.Batch]) -> None:
        self.library, self.device, self.batches = library, device, batches
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        if library == "spconv":
            importlib.import_module("spconv.pytorch")
            importlib.import_module("spconv.constants").SPCONV_ALLOW_TF32 = precision == "tf32"
        torch.ones(1).to(device)
        Bench.current = self

    def steps(self, variant: Variant, mode: str) -> list[Callable[[], Tensor]]:
        """A training step or an inference for each batch. Each starts from bare coordinates."""
        gc.collect()
        dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(variant.precision, torch.float32)
        # spconv's best case infers as if its norms were folded into the weights.
        folded = self.library == "spconv" and mode == "infer" and variant.stem == 3
        net = network(self.library, variant.stem, norms=not folded).to(self.device)

        def train(labels: Tensor, *inputs: Any) -> Tensor:
            net.zero_grad()
            with torch.autocast(self.device, dtype, enabled=dtype != torch.float32):
                loss = nn.functional.cross_entropy(net(*inputs), labels)
            loss.backward()
            return loss

        @torch.no_grad()
        def infer(labels: Tensor, features: Tensor, *sites: Any) -> Tensor:
            return net(features.to(dtype), *sites)

        if mode == "infer":
            net.eval().to(dtype)
        generator, steps = torch.Generator().manual_seed(0), []
        for coords, *grid in self.batches:
            repeats = torch.randperm(len(coords), generator=generator)[
                : int(variant.repeated_rows * len(coords))
            ]
            coords = torch.cat([coords, coords[repeats]])
            features = torch.randn(len(coords), IN_CHANNELS, generator=generator)
            labels = torch.randint(CLASSES, (len(coords),), generator=generator)
            tensors = (tensor.to(self.device) for tensor in (labels, features, coords))
            steps.append(functools.partial(train if mode == "train" else infer, *tensors, *grid))
        return steps


def first_step(variant: Variant) -> float:
    return timing.milliseconds(Bench.current.steps(variant, "train")[0], Bench.current.device)


def logits(variant: Variant) -> np.ndarray:
    threads = torch.get_num_threads()
    if Bench.current.library == "spconv":
        torch.set_num_threads(1)  # On more, its CPU build has a race.
    result = Bench.current.steps(variant, "infer")[0]()
    torch.set_num_threads(threads)
    return result.float().cpu().numpy()


def measure(variant: Variant, mode: str) -> dict[str, float]:
    bench = Bench.current
    rounds = 5 if variant.precision.endswith("16") else 1
    return timing.measure(bench.steps(variant, mode), bench.device, rounds)


def run(workload: str, libraries: list[str], device: str) -> list[dict[str, Any]]:
    batches = [workloads.batch(workload, seed) for seed in range(3)]
    jobs = [
        (library, group, timing.fresh_process(Bench, library, device, group[0].precision, batches))
        for library in libraries
        for group in variants(library, workload, device)
    ]
    timing.await_all([process for *_, process in jobs])
    rows, references = [], {}
    for library, group, process in jobs:
        precision = group[0].precision
        trains = device == "cuda" or library != "spconv"
        notes = {"first_step_ms": round(process.submit(first_step, group[0]).result())} if trains else {}
        actual = process.submit(logits, group[0]).result()
        expected = references.setdefault(precision, actual)
        if expected is not actual:
            notes["logits_differ_by"] = error = float(
                f"{abs(actual - expected).max() / abs(expected).max():.2g}"
            )
            if not error <= TOLERANCE[precision]:
                raise SystemExit(
                    f"{library} and {libraries[0]} give other logits on {workload}: off by {error}."
                )
        for variant in group:
            row = {
                "workload": workload,
                "sites": len(batches[0].coords),
                "library": library,
                **variant._asdict(),
            }
            row |= {
                mode: process.submit(measure, variant, mode).result()
                for mode in ["train"] * trains + ["infer"]
            }
            rows.append(row | notes)
            notes = {}
            print(rows[-1], flush=True)
        process.shutdown()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=timing.default_device())
    parser.add_argument("--workloads", nargs="+")
    parser.add_argument(
        "--libraries", nargs="+", choices=["sparsepool", *MODULES], default=["sparsepool", *MODULES]
    )
    args = parser.parse_args()
    names = args.workloads or ["room-12", "sweep-4"] * (args.device == "cuda") + ["room-1", "sweep-1"]
    rows: list[dict[str, Any]] = []
    for name in names:
        rows += run(name, args.libraries, args.device)
        timing.save("unet", args.device, rows)


if __name__ == "__main__":
    main()
