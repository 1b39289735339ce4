"""Time grouped convolutions and pools beside the full convolution: 96 float16 channels, tables cached.

    python benchmarks/depthwise.py [--workload room-1]

It writes benchmarks/results/depthwise-DEVICE.json. On a CPU the features are float32.
"""

import argparse

import timing
import torch
import workloads

import sparsepool as sp

CHANNELS = 96


def layers() -> dict[str, torch.nn.Module]:
    def conv(size: int, groups: int) -> torch.nn.Module:
        return sp.nn.SubmanifoldConv3d(CHANNELS, CHANNELS, size, groups=groups, bias=False)

    return {
        "full 3x3x3": conv(3, 1),
        "depthwise 3x3x3": conv(3, CHANNELS),
        "depthwise 7x7x7": conv(7, CHANNELS),
        "24 groups 3x3x3": conv(3, 24),
        "max pool 2x2x2": sp.nn.MaxPool3d(2),
        "average pool 3x3x3, stride 2": sp.nn.AvgPool3d(3, 2, 1),
    }


def measure(layer: torch.nn.Module, x: sp.SparseTensor, device: str) -> dict[str, float]:
    grad = torch.randn_like(layer(x).features)

    def both_ways() -> None:
        torch.autograd.grad(layer(x).features, [x.features, *layer.parameters()], grad)

    rounds = 21 if device == "cuda" else 3
    return {
        "forward_ms": timing.measure([lambda: layer(x)], device, rounds)["ms"],
        "forward_backward_ms": timing.measure([both_ways], device, rounds)["ms"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workload", default="room-12")
    workload, device = parser.parse_args().workload, timing.default_device()
    coords = workloads.batch(workload).coords.to(device)
    dtype = torch.float16 if device == "cuda" else torch.float32
    features = torch.randn(len(coords), CHANNELS, device=device, dtype=dtype, requires_grad=True)
    rows = []
    for name, layer in layers().items():
        times = measure(layer.to(features), sp.SparseTensor(features, coords), device)
        rows.append({"layer": name, "workload": workload, "sites": len(coords)} | times)
        print(rows[-1], flush=True)
    timing.save("depthwise", device, rows)


if __name__ == "__main__":
    main()
