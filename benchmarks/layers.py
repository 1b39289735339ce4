"""Look for cliffs: forward plus backward of single float16 layers, on sparsepool and on spconv.

    python benchmarks/layers.py [--libraries sparsepool]

It needs a GPU, and writes benchmarks/results/layers-cuda.json. docs/performance.md gives the method.
"""

import argparse
import importlib
from typing import Any, NamedTuple

import timing
import torch
import workloads

import sparsepool as sp

# kernel size, stride
KINDS = {"3": (3, 1), "3, stride 2": (3, 2), "2, stride 2": (2, 2), "5": (5, 1)}
# For each kind and number of sites, the input and output channels. No pair comes twice, because spconv keeps
# the kernels that it picked for the first.
CHANNELS = {
    "3": {
        1_000: [(16, 16), (108, 108), (864, 864)],
        10_000: [(36, 54), (252, 252), (512, 512)],
        100_000: [(54, 54), (128, 128), (432, 432)],
        1_000_000: [(16, 32), (36, 36), (96, 96), (256, 256)],
    },
    "3, stride 2": {
        1_000: [(54, 108), (432, 864)],
        10_000: [(16, 36), (256, 512)],
        100_000: [(32, 64), (108, 252), (128, 256)],
        1_000_000: [(16, 24), (36, 72)],
    },
    "2, stride 2": {
        1_000: [(32, 32), (252, 504)],
        10_000: [(72, 108), (648, 864)],
        100_000: [(54, 36), (96, 192), (384, 384)],
        1_000_000: [(32, 48), (108, 216)],
    },
    "5": {
        1_000: [(48, 48), (252, 128)],
        10_000: [(24, 16), (108, 54), (192, 192)],
        100_000: [(36, 108), (64, 64)],
        1_000_000: [(32, 16), (54, 64)],
    },
}


class Case(NamedTuple):
    kernel: str
    sites: int
    in_channels: int
    out_channels: int
    bias: bool


def cases() -> list[Case]:
    sizes = [
        (kind, sites, *pair) for kind in KINDS for sites, pairs in CHANNELS[kind].items() for pair in pairs
    ]
    return [Case(*size, bias=i % 2 == 0) for i, size in enumerate(sizes)]


def prepare(library: str) -> None:
    if library == "spconv":
        importlib.import_module("spconv.pytorch")
    torch.ones(1).cuda()


def measure(library: str, case: Case, batch: workloads.Batch) -> dict[str, float]:
    (size, stride), channels = KINDS[case.kernel], (case.in_channels, case.out_channels)
    if library == "spconv":
        spconv = importlib.import_module("spconv.pytorch")
        tensor, same, strided, options = (
            spconv.SparseConvTensor,
            spconv.SubMConv3d,
            spconv.SparseConv3d,
            {"indice_key": "key"},
        )
    else:
        tensor, same, strided, options = sp.SparseTensor, sp.nn.SubmanifoldConv3d, sp.nn.Conv3d, {}
    kind, sizes = (same, [size]) if stride == 1 else (strided, [size, stride, (size - 1) // 2])
    layer = kind(*channels, *sizes, bias=case.bias, **options).cuda().half()
    features = torch.randn(case.sites, case.in_channels, device="cuda", dtype=torch.half, requires_grad=True)
    coords = batch.coords.cuda()

    def fresh() -> Any:
        return tensor(features, coords, batch.spatial_shape, batch.batch_size)

    first = layer(fresh())
    grad = torch.randn_like(first.features)

    def step(x: Any) -> None:
        torch.autograd.grad(layer(x).features, [features, *layer.parameters()], grad)

    times = {"building": timing.measure([lambda: step(fresh())], "cuda", 9)["ms"]}
    if stride == 1:
        x = first.replace_feature(features) if library == "spconv" else first.with_features(features)
        times["cached"] = timing.measure([lambda: step(x)], "cuda", 9)["ms"]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--libraries", nargs="+", default=["sparsepool", "spconv"])
    processes = {name: timing.fresh_process(prepare, name) for name in parser.parse_args().libraries}
    rooms = workloads.batch("room-14")
    by_place = rooms.coords[(rooms.coords[:, 0] * 2**16 + rooms.coords[:, 1]).argsort(stable=True)]
    timing.await_all(list(processes.values()))
    rows = []
    for case in cases():
        batch = rooms._replace(coords=by_place[torch.randperm(case.sites)])
        times = {
            name: process.submit(measure, name, case, batch).result() for name, process in processes.items()
        }
        rows.append(case._asdict() | times)
        print(rows[-1], flush=True)
    timing.save("layers", "cuda", rows)


if __name__ == "__main__":
    main()
