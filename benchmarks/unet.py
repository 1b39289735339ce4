"""Time the 34-layer U-Net on sparsepool and on spconv, after checking that both give the same logits.

    python benchmarks/unet.py [--device cpu] [--workloads room-12 sweep-4] [--libraries sparsepool spconv]

It writes benchmarks/results/unet-DEVICE.json. docs/performance.md gives the method.
"""

import argparse
import copy
import functools
import gc
import importlib
import statistics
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
BATCHES, SCANS = ["sweep-4", "room-12"], ["sweep-1", "room-1"]
MODULES = {"spconv": "spconv.pytorch", "stand-in": "sparsepool.compat.spconv"}
# The greatest difference in the logits, as a share of the greatest logit.
TOLERANCE = {"float16": 2e-2, "tf32": 2e-2, "float32": 1e-4}


class Variant(NamedTuple):
    precision: str
    stem: int = 5
    repeated_rows: float = 0


def variants(library: str, workload: str, precision: str) -> list[Variant]:
    """What one process times. spconv keeps the kernels that it picks first, so TF32 runs apart."""
    if library == "stand-in":
        wanted = precision == "float16" and workload in BATCHES
        return [Variant(precision), Variant(precision, repeated_rows=0.02)] * wanted
    if precision != "float16" or library == "compiled":
        return [Variant(precision)]
    return [
        Variant(precision),
        Variant(precision, stem=3),
        *[Variant("bfloat16")] * (library == "sparsepool"),
    ]


class Ours(nn.Module):
    def __init__(self, stem: int, graphed: bool) -> None:
        super().__init__()
        unet = sp.models.UNet(IN_CHANNELS, CLASSES, stem_kernel=stem)
        self.unet = sp.graphed(unet) if graphed else unet

    def forward(self, features: Tensor, *sites: Any) -> Tensor:
        return self.unet(sp.SparseTensor(features, *sites)).features


@functools.cache
def network(library: str, stem: int, norms: bool = True) -> nn.Module:
    """The same random state on every library."""
    if library not in MODULES:
        net: nn.Module = Ours(stem, graphed=library == "graphed")
    else:
        net = spconv_unet.build(importlib.import_module(MODULES[library]), IN_CHANNELS, CLASSES, stem, norms)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in net.state_dict().items():
        if tensor.dim() > 1:
            values = torch.randn(tensor.shape, generator=generator) / tensor[0].numel() ** 0.5
            if library in MODULES and tensor.shape[1:-1] == (1, 1, 1):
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
        self.prepared: dict[tuple[Variant, str], list[Callable[[], Tensor]]] = {}
        self.bytes_held = 0  # by those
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
        net = copy.deepcopy(network(self.library, variant.stem, norms=not folded)).to(self.device)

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
        if self.library == "compiled":
            net.compile(fullgraph=True, dynamic=True)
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
    torch.cuda.empty_cache()
    return result.float().cpu().numpy()


def prepare(variant: Variant, mode: str) -> dict[str, float]:
    """Warm a variant up and keep it. On a GPU, give the peak memory that it would have alone."""
    bench = Bench.current
    gc.collect()
    before = torch.cuda.memory_allocated()
    steps = bench.prepared[variant, mode] = bench.steps(variant, mode)
    steps[0]()
    if bench.device == "cpu":
        return {}
    torch.cuda.reset_peak_memory_stats()
    for step in steps:
        step()
    peak = torch.cuda.max_memory_allocated() - bench.bytes_held
    gc.collect()
    bench.bytes_held += torch.cuda.memory_allocated() - before
    return {"MiB": round(peak / 2**20)}


def take_turn(variant: Variant, mode: str) -> list[float]:
    """The time of each batch's step, once the processor has been awake for a while."""
    bench = Bench.current
    steps = bench.prepared[variant, mode]
    awake = 0.0
    while awake < 100:
        awake += timing.milliseconds(steps[-1], bench.device)
    return [timing.milliseconds(step, bench.device) for step in steps]


@functools.cache
def batches_of(workload: str) -> list[workloads.Batch]:
    return [workloads.batch(workload, seed) for seed in range(3)]


def run(workload: str, precision: str, libraries: list[str], device: str) -> list[dict[str, Any]]:
    batches = batches_of(workload)
    plans = {name: plan for name in libraries if (plan := variants(name, workload, precision))}
    processes = {name: timing.fresh_process(Bench, name, device, precision, batches) for name in plans}
    timing.await_all(list(processes.values()))
    modes = {name: ["infer"] if (name, device) == ("spconv", "cpu") else ["train", "infer"] for name in plans}

    notes: dict[str, dict[str, float]] = {name: {} for name in plans}
    expected = None
    for name, process in processes.items():
        if "train" in modes[name]:
            notes[name]["first_step_ms"] = round(process.submit(first_step, plans[name][0]).result())
        actual = process.submit(logits, plans[name][0]).result()
        expected = actual if expected is None else expected
        error = float(abs(actual - expected).max() / abs(expected).max())
        if not error <= TOLERANCE[precision]:
            raise SystemExit(f"On {workload}, the logits of {name} and {libraries[0]} differ by {error:.2g}.")
        notes[name]["logits_differ_by"] = float(f"{error:.2g}")

    cases = [(name, variant, mode) for name in plans for variant in plans[name] for mode in modes[name]]
    results = {case: processes[case[0]].submit(prepare, *case[1:]).result() for case in cases}
    times: dict[tuple[str, Variant, str], list[float]] = {case: [] for case in cases}
    # A host's speed drifts, so the cases take turns.
    for _ in range(1 if precision != "float16" else 5 if workload in BATCHES else 10):
        for case in cases:
            times[case] += processes[case[0]].submit(take_turn, *case[1:]).result()
    for process in processes.values():
        process.shutdown()

    rows = []
    for name, plan in plans.items():
        for variant in plan:
            row = {
                "workload": workload,
                "sites": len(batches[0].coords),
                "library": name,
                **variant._asdict(),
            }
            for mode in modes[name]:
                case = name, variant, mode
                row[mode] = {"ms": round(statistics.median(times[case]), 3), **results[case]}
            rows.append(row | notes.pop(name, {}))
            print(rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=timing.default_device())
    parser.add_argument("--workloads", nargs="+")
    libraries = ["sparsepool", *MODULES]
    parser.add_argument("--libraries", nargs="+", choices=[*libraries, "compiled"], default=libraries)
    args = parser.parse_args()
    if args.device == "cpu":
        runs = [(name, "float32") for name in args.workloads or SCANS]
    else:
        names = args.workloads or BATCHES + SCANS
        runs = [(name, "float16") for name in names]
        runs += [("room-12", precision) for precision in ("float32", "tf32") if "room-12" in names]
    rows: list[dict[str, Any]] = []
    for workload, precision in runs:
        rows += run(workload, precision, args.libraries, args.device)
        timing.save("unet", args.device, rows)


if __name__ == "__main__":
    main()
