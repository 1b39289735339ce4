"""Time the 34-layer U-Net written layer by layer for MinkowskiEngine, on the stand-in, against our own.

    python benchmarks/minkowski_unet.py [--device cpu] [--workload room-12]

It runs with the library's residual blocks, as OpenScene's does, and with its own, as Mask3D's does. It first
checks that all give the same logits, and writes benchmarks/results/minkowski-DEVICE.json.
"""

import argparse
import copy
import gc
import statistics
from collections.abc import Callable
from typing import Any

import timing
import torch
import workloads
from torch import Tensor, nn
from unet import CLASSES, IN_CHANNELS, TOLERANCE, network

from sparsepool.compat import minkowski as ME
from sparsepool.compat.minkowski.modules.resnet_block import BasicBlock

WIDTHS, DEPTHS = (32, 64, 128, 256, 256, 128, 96, 96), (2, 3, 4, 6, 2, 2, 2, 2)


def normed(layer: type, wide: int, width: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [layer(wide, width, size, stride, dimension=3), ME.MinkowskiBatchNorm(width)]


class OwnBlock(BasicBlock):
    def forward(self: Any, x: Any) -> Any:
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def stage(block: type, wide: int, width: int, depth: int) -> nn.Module:
    shortcut = None if wide == width else nn.Sequential(*normed(ME.MinkowskiConvolution, wide, width, 1))
    others = (block(width, width, dimension=3) for _ in range(depth - 1))
    return nn.Sequential(block(wide, width, downsample=shortcut, dimension=3), *others)


class MinkUNet(nn.Module):
    """Its layers come in the order of `sparsepool.models.UNet`'s. Each is called by itself."""

    def __init__(self, block: type) -> None:
        super().__init__()
        relu, skips = ME.MinkowskiReLU(inplace=True), (32, *WIDTHS[:3])
        self.stem = nn.Sequential(*normed(ME.MinkowskiConvolution, IN_CHANNELS, 32, 5), relu)
        self.down, self.encoder, self.up, self.decoder = (nn.ModuleList() for _ in range(4))
        for level, (wide, width, depth) in enumerate(zip((32, *WIDTHS), WIDTHS, DEPTHS, strict=False)):
            if level < 4:
                self.down.append(nn.Sequential(*normed(ME.MinkowskiConvolution, wide, width, 2, 2), relu))
                self.encoder.append(stage(block, width, width, depth))
            else:
                up = normed(ME.MinkowskiConvolutionTranspose, wide, width, 2, 2)
                self.up.append(nn.Sequential(*up, relu))
                self.decoder.append(stage(block, width + skips[7 - level], width, depth))
        self.head = ME.MinkowskiConvolution(WIDTHS[-1], CLASSES, 1, bias=True, dimension=3)

    def forward(self, features: Tensor, coords: Tensor, *_: Any) -> Tensor:
        levels = [self.stem(ME.SparseTensor(features, coords))]
        for down, encoder in zip(self.down, self.encoder, strict=True):
            levels.append(encoder(down(levels[-1])))
        x = levels[-1]  # Such networks hold every level to the end, in a variable of its own.
        for up, decoder, skip in zip(self.up, self.decoder, levels[-2::-1], strict=True):
            x = ME.cat(up(x), skip)
            x = decoder(x)
        return self.head(x).F


def like(ours: nn.Module, block: type) -> nn.Module:
    net = MinkUNet(block)
    for (name, tensor), given in zip(net.state_dict().items(), ours.state_dict().values(), strict=True):
        if name.endswith("kernel"):
            given = given.permute(3, 2, 1, 4, 0) if given.ndim == 5 else given.T
        tensor.copy_(given.reshape(tensor.shape))
    for module in net.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.eps, module.momentum = 1e-3, 0.01
    return net


def step_of(net: nn.Module, mode: str, dtype: torch.dtype, inputs: tuple) -> Callable[[], Tensor]:
    labels, features, *sites = inputs
    net = copy.deepcopy(net).to(labels.device)

    def train() -> Tensor:
        net.zero_grad()
        with torch.autocast(labels.device.type, dtype, enabled=dtype != torch.float32):
            loss = nn.functional.cross_entropy(net(features, *sites), labels)
        loss.backward()
        return loss

    if mode == "train":
        return train
    net.eval().to(dtype)
    return torch.no_grad()(lambda: net(features.to(dtype), *sites))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=timing.default_device())
    parser.add_argument("--workload")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    workload, precision = ("room-12", "float16") if args.device == "cuda" else ("room-1", "float32")
    workload, dtype = args.workload or workload, getattr(torch, precision)
    coords, *grid = workloads.batch(workload)
    tensors = torch.randint(CLASSES, (len(coords),)), torch.randn(len(coords), IN_CHANNELS), coords
    inputs = *(tensor.to(args.device) for tensor in tensors), *grid
    ours = network("sparsepool", 5)
    nets = {
        "sparsepool": ours,
        "the library's blocks": like(ours, BasicBlock),
        "own blocks": like(ours, OwnBlock),
    }

    expected, *others = (step_of(net, "infer", dtype, inputs)().float().cpu() for net in nets.values())
    error = float((torch.stack(others) - expected).abs().max() / expected.abs().max())
    if not error <= TOLERANCE[precision]:
        raise SystemExit(f"The logits differ by {error:.2g}.")
    rows: list[dict[str, Any]] = [
        {"workload": workload, "sites": len(coords), "library": name, "precision": precision} for name in nets
    ]
    for mode in "train", "infer":
        for row, net in zip(rows, nets.values(), strict=True):  # For its peak memory, each is alone.
            gc.collect()
            row[mode] = timing.measure([step_of(net, mode, dtype, inputs)], args.device, 1)
        steps = [step_of(net, mode, dtype, inputs) for net in nets.values()]
        # A host's speed drifts, so they take turns.
        turns = [[timing.measure([step], args.device, 3)["ms"] for step in steps] for _ in range(args.rounds)]
        for row, times in zip(rows, zip(*turns, strict=True), strict=True):
            row[mode]["ms"] = round(statistics.median(times), 3)
        del steps
    print(*rows, sep="\n")
    timing.save("minkowski", args.device, rows)


if __name__ == "__main__":
    main()
