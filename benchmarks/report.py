"""Rewrite the manual's timing tables and the README's chart from benchmarks/results.

python benchmarks/report.py
"""

import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "docs" / "performance.md", ROOT / "docs" / "operators.md")
CHART = ROOT / "docs" / "speed.svg"
WORKLOADS = ("room-12", "sweep-4", "room-1", "sweep-1")
DTYPES = ("float32", "float16", "bfloat16")
MODES = {"train": "Training step", "infer": "Inference"}

Row = dict[str, Any]


def load(name: str) -> Row:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())


def find(library: str, workload: str, device: str = "cuda", **variant: Any) -> Row | None:
    usual = {"precision": "float16" if device == "cuda" else "float32", "stem": 5, "repeated_rows": 0}
    wanted = {"library": library, "workload": workload} | usual | variant
    return next((row for row in load(f"unet-{device}")["rows"] if wanted.items() <= row.items()), None)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *rows])


def against(ours: float, theirs: float) -> str:
    digits = 0 if ours > 200 else 1
    return f"{ours:.{digits}f} / {theirs:.{digits}f} ms, **{theirs / ours:.2f}x**"


def comparison(*cases: tuple[str, str, Row, Row]) -> str:
    """Each case is a label, a library, its variant and spconv's."""
    rows = []
    for label, library, variant, peers in cases:
        for workload in WORKLOADS:
            ours, theirs = find(library, workload, **variant), find("spconv", workload, **peers)
            if ours and theirs:
                cells = [against(ours[mode]["ms"], theirs[mode]["ms"]) for mode in MODES]
                rows.append([workload + label, f"{ours['sites']:,}", *cells])
    return table(["Workload", "Sites", *MODES.values()], rows)


def machine(name: str, with_peer: bool = True) -> str:
    facts = load(name)["machine"]
    peer = f", {facts['spconv']}" if with_peer else ""
    return f"{facts['device']}, {facts['threads']} CPU threads, torch {facts['torch']}{peer}."


def memory() -> str:
    rows = []
    for workload in WORKLOADS:
        if (ours := find("sparsepool", workload)) and (theirs := find("spconv", workload)):
            peaks = [(ours[mode]["MiB"], theirs[mode]["MiB"]) for mode in MODES]
            first = f"{ours['first_step_ms'] / 1000:.1f} / {theirs['first_step_ms'] / 1000:.1f} s"
            rows.append([workload, *(f"{a} / {b} MiB, **{a / b:.2f}**" for a, b in peaks), first])
    return table(["Workload", "Peak in training", "Peak in inference", "First training step"], rows)


def graphed() -> str:
    results, rows = {(row["workload"], row["library"]): row for row in load("graphed-cuda")["rows"]}, []
    for workload in dict.fromkeys(name for name, _ in results):
        ours, plain, peer = (results[workload, name] for name in ("graphed", "sparsepool", "spconv"))
        times = [against(ours[mode]["ms"], peer[mode]["ms"]) for mode in MODES]
        without = " / ".join(f"{plain[mode]['ms']:.1f}" for mode in MODES)
        peaks = " / ".join(f"{ours[mode]['MiB'] / plain[mode]['MiB']:.2f}" for mode in MODES)
        rows.append([workload, *times, f"{without} ms", peaks])
    return table(["Workload", *MODES.values(), "Not graphed", "Memory, as a share of that"], rows)


def minkowski() -> str:
    ours, *others = load("minkowski-cuda")["rows"]

    def cells(row: Row, mode: str) -> list[str]:
        return [
            f"{row[mode][unit]:.{digits}f} {unit}, **{row[mode][unit] / ours[mode][unit]:.2f}**"
            for unit, digits in (("ms", 1), ("MiB", 0))
        ]

    rows = [[row["library"].capitalize(), *cells(row, "train"), *cells(row, "infer")] for row in others]
    return table(["Written with", "Training step", "Its peak", "Inference", "Its peak"], rows)


def cards() -> str:
    results = {(row["plan"], row["precision"]): row for row in load("cards-cuda")["rows"]}
    peer, rows = results.pop(("spconv", "float16")), []
    for plan in dict.fromkeys(plan for plan, _ in results):
        wider = [
            " / ".join(f"{results[plan, name][mode]:.1f}" for mode in MODES) for name in ("tf32", "float32")
        ]
        in_float16 = [against(results[plan, "float16"][mode], peer[mode]) for mode in MODES]
        rows.append([plan, *in_float16, *(f"{times} ms" for times in wider)])
    head = ["Kernels of", *MODES.values(), "TF32, train / infer", "Float32, train / infer"]
    return f"{machine('cards-cuda')}\n\n{table(head, rows)}"


def layers() -> str:
    cases, rows = load("layers-cuda")["rows"], []
    for kernel in dict.fromkeys(case["kernel"] for case in cases):
        own, cells = [case for case in cases if case["kernel"] == kernel], []
        for tables in "building", "cached":
            gains = [
                case["spconv"][tables] / case["sparsepool"][tables]
                for case in own
                if tables in case["spconv"]
            ]
            cells.append(" / ".join(f"{pick(gains):.1f}x" for pick in (min, statistics.median, max) if gains))
        rows.append([kernel, len(own), *cells])
    return table(["Kernel", "Cases", "Tables built in the time", "Tables cached"], rows)


def scaling() -> str:
    rows = [
        [f"{row['sites']:,}", f"{row['tables']['ms']:.2f} ms"]
        + [f"{row[mode]['ms']:.1f} ms, {row[mode]['MiB']:,} MiB" for mode in MODES]
        for row in load("scaling-cuda")["rows"]
    ]
    return table(["Sites", "Tables alone", *MODES.values()], rows)


def depthwise() -> str:
    rows = [
        [row["layer"], f"{row['forward_ms']:.2f} ms", f"{row['forward_backward_ms']:.2f} ms"]
        for row in load("depthwise-cuda")["rows"]
    ]
    return table(["Layer", "Forward", "Forward and backward"], rows)


def cpu() -> str:
    rows = []
    for workload in WORKLOADS:
        if (ours := find("sparsepool", workload, "cpu")) and (theirs := find("spconv", workload, "cpu")):
            train, infer = ours["train"]["ms"], ours["infer"]["ms"]
            rows.append(
                [
                    workload,
                    against(infer, theirs["infer"]["ms"]),
                    f"{train:.0f} ms, {train / infer:.1f} inferences",
                ]
            )
    return table(["Workload", "Inference", "Our training step"], rows)


def operators(device: str, cell: Callable[[Row], str]) -> str:
    name = f"operators-{device}"
    cases: dict[str, dict[str, str]] = {}
    for row in load(name)["rows"]:
        cases.setdefault(row["case"], {})[row["dtype"]] = cell(row)
    rows = [[case, *(cells[dtype] for dtype in DTYPES)] for case, cells in cases.items()]
    return f"{machine(name, with_peer=False)}\n\n{table(['Operator', *DTYPES], rows)}"


def in_floors(row: Row) -> str:
    ours, plain, floor = row["ours_ms"], row["torch_ms"], row["floor_ms"]
    return f"{ours:.3f} ms, **{ours / floor:.2f}** ({plain / floor:.1f})"


def beside_torch(row: Row) -> str:
    return f"{row['ours_ms']:.1f} ms ({row['torch_ms']:.1f})"


def same(label: str, **variant: Any) -> tuple[str, str, Row, Row]:
    return label, "sparsepool", variant, variant


SECTIONS: dict[str, Callable[[], str]] = {
    "gpu": lambda: machine("unet-cuda"),
    "unet": lambda: comparison(same("")),
    "best case": lambda: comparison(same("", stem=3)),
    "types": lambda: comparison(
        (", bfloat16", "sparsepool", {"precision": "bfloat16"}, {}),
        same(", float32", precision="float32"),
        same(", TF32", precision="tf32"),
    ),
    "stand-in": lambda: comparison(
        ("", "stand-in", {}, {}), (", 2% repeated", "stand-in", {"repeated_rows": 0.02}, {})
    ),
    "graphed": graphed,
    "minkowski": minkowski,
    "cards": cards,
    "memory": memory,
    "layers": layers,
    "scaling": scaling,
    "depthwise": depthwise,
    "processor": lambda: machine("unet-cpu"),
    "cpu": cpu,
    "gpu operators": lambda: operators("cuda", in_floors),
    "cpu operators": lambda: operators("cpu", beside_torch),
}


def filled(page: str) -> str:
    """The page with what stands between each `<!-- name -->` and `<!-- end -->` made anew."""
    section = re.compile(r"<!-- ([\w -]+) -->\n.*?<!-- end -->", re.DOTALL)
    return section.sub(lambda found: f"<!-- {found[1]} -->\n{SECTIONS[found[1]]()}\n<!-- end -->", page)


def draw_chart() -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sparsepool", "font.size": 9})
    labels = ["12 rooms\n(synthetic)", "4 sweeps\n(real)", "1 room\n(synthetic)", "1 sweep\n(real)"]
    figure, panels = pyplot.subplots(1, 2, figsize=(8, 2.7), sharey=True, layout="constrained")
    for panel, (mode, title) in zip(panels, MODES.items(), strict=True):
        ours, theirs = (
            [row[mode]["ms"] for name in WORKLOADS if (row := find(library, name))]
            for library in ("sparsepool", "spconv")
        )
        places = range(len(ours))
        bars = panel.barh([i - 0.2 for i in places], ours, 0.38, color="#1f6fb5", label="sparsepool")
        panel.bar_label(
            bars, [f"{a:.1f} ms, {b / a:.1f}x" for a, b in zip(ours, theirs, strict=True)], padding=3
        )
        bars = panel.barh([i + 0.2 for i in places], theirs, 0.38, color="#b9bec4", label="spconv")
        panel.bar_label(bars, fmt="%.1f ms", padding=3)
        panel.set(title=title, xticks=[], xlim=(0, 1.2 * max(theirs)), ylim=(len(ours) - 0.5, -0.5))
        panel.set_yticks(places, labels[: len(ours)])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].legend(loc="lower right", frameon=False)
    figure.supxlabel(
        f"34-layer U-Net in float16, tables built in the time. {machine('unet-cuda')}", fontsize=7
    )
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text()))
    draw_chart()
