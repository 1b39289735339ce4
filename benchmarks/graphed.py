"""Time the 34-layer U-Net under `sparsepool.graphed`, on 100 single scans whose sizes vary by 20%.

    python benchmarks/graphed.py [--workloads room-1 sweep-1] [--libraries graphed sparsepool spconv]

It needs a GPU, and writes benchmarks/results/graphed-cuda.json. A figure is the mean time of the steps after
the tenth, so it includes every later capture. The rest of the method is that of unet.py.
"""

import argparse
import statistics
from typing import Any

import numpy as np
import timing
import torch
import workloads
from unet import SCANS, TOLERANCE, Bench, Variant, logits

VARIANT, STEPS, UNTIMED, TURN = Variant("float16"), 100, 10, 10


def varied_batches(workload: str) -> list[workloads.Batch]:
    """Each is cut off along x, to between 80% and all of its sites."""
    batches = []
    for seed, share in enumerate(np.random.default_rng(0).uniform(0.8, 1, STEPS)):
        coords, *grid = workloads.batch(workload, seed)
        batches.append(workloads.Batch(coords[coords[:, 1] <= np.quantile(coords[:, 1], share)], *grid))
    return batches


def prepare(mode: str) -> None:
    bench = Bench.current
    bench.prepared = {}
    bench.prepared[VARIANT, mode] = bench.steps(VARIANT, mode)
    torch.cuda.empty_cache()
    bench.bytes_held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()


def take_turn(mode: str, first: int) -> list[float]:
    """Steps on the very first batch wake the processor. That one has been seen, so they hide no capture."""
    steps, awake = Bench.current.prepared[VARIANT, mode], 0.0
    while awake < 100:
        awake += timing.milliseconds(steps[0], "cuda")
    return [timing.milliseconds(step, "cuda") for step in steps[first : first + TURN]]


def peak_mebibytes() -> int:
    """Beyond the weights and the inputs. A graph's memory counts as reserved, and not as allocated."""
    return round((torch.cuda.max_memory_reserved() - Bench.current.bytes_held) / 2**20)


def run(workload: str, libraries: list[str]) -> list[dict[str, Any]]:
    batches = varied_batches(workload)
    processes = {name: timing.fresh_process(Bench, name, "cuda", "float16", batches) for name in libraries}
    timing.await_all(list(processes.values()))
    sites = round(statistics.mean(len(batch.coords) for batch in batches))
    rows = {name: {"workload": workload, "sites": sites, "library": name} for name in libraries}

    expected, *others = (process.submit(logits, VARIANT).result() for process in processes.values())
    for name, actual in zip(libraries[1:], others, strict=True):
        if not (error := abs(actual - expected).max() / abs(expected).max()) <= TOLERANCE["float16"]:
            raise SystemExit(f"On {workload}, the logits of {name} and {libraries[0]} differ by {error:.2g}.")

    for mode in "train", "infer":
        times: dict[str, list[float]] = {name: [] for name in libraries}
        for process in processes.values():
            process.submit(prepare, mode).result()
        for first in range(0, STEPS, TURN):
            for name, process in processes.items():
                times[name] += process.submit(take_turn, mode, first).result()
        for name, process in processes.items():
            rows[name][mode] = {
                "ms": round(statistics.mean(times[name][UNTIMED:]), 3),
                "slowest_ms": round(max(times[name][UNTIMED:]), 3),
                "MiB": process.submit(peak_mebibytes).result(),
            }
    for name, process in processes.items():
        process.shutdown()
        print(rows[name], flush=True)
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", default=SCANS)
    libraries = ["sparsepool", "graphed", "spconv"]
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    args = parser.parse_args()
    timing.save("graphed", "cuda", [row for name in args.workloads for row in run(name, args.libraries)])


if __name__ == "__main__":
    main()
