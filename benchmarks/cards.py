"""Time the U-Net on room-12 with the kernels and tiles that other cards get, on the card at hand.

    python benchmarks/cards.py

It writes benchmarks/results/cards-cuda.json. The method is unet.py's.
"""

import statistics
from collections.abc import Callable
from typing import Any

import timing
import unet

from sparsepool.kernels.backends import switched

PLANS = {
    "Hopper": {},
    "Hopper without wgmma": {"wgmma": False},
    "A100": {"capability": 80},
    "RTX 30 to 50": {"capability": 86},
}
ROUNDS = {"float16": 3, "tf32": 1, "float32": 1}
MODES = ("train", "infer")


def planned(plan: str, function: Callable[..., Any], *args: Any) -> Any:
    with switched(**PLANS.get(plan, {})):
        return function(*args)


def main() -> None:
    batches = unet.batches_of("room-12")
    runs = [("spconv", "float16"), *(("sparsepool", precision) for precision in ROUNDS)]
    processes = {run: timing.fresh_process(unet.Bench, run[0], "cuda", run[1], batches) for run in runs}
    timing.await_all(list(processes.values()))

    def call(plan: str, precision: str, function: Callable[..., Any], *args: Any) -> Any:
        process = processes["spconv" if plan == "spconv" else "sparsepool", precision]
        return process.submit(planned, plan, function, unet.Variant(precision), *args).result()

    rows = []
    for precision, rounds in ROUNDS.items():
        plans = [*PLANS, *["spconv"] * (precision == "float16")]
        for plan in plans[0], *plans[len(PLANS) :]:
            for mode in MODES:
                call(plan, precision, unet.prepare, mode)
        expected, *others = (call(plan, precision, unet.logits) for plan in plans)
        for plan, logits in zip(plans[1:], others, strict=True):
            if not abs(logits - expected).max() <= unet.TOLERANCE[precision] * abs(expected).max():
                raise SystemExit(f"In {precision}, the logits of {plan} and {plans[0]} differ.")
        times: dict[tuple[str, str], list[float]] = {(plan, mode): [] for plan in plans for mode in MODES}
        for _ in range(rounds):
            for plan, mode in times:
                times[plan, mode] += call(plan, precision, unet.take_turn, mode)
        for plan in plans:
            medians = {mode: round(statistics.median(times[plan, mode]), 3) for mode in MODES}
            rows.append({"plan": plan, "precision": precision, **medians})
            print(rows[-1], flush=True)
        timing.save("cards", "cuda", rows)


if __name__ == "__main__":
    main()
