"""`sparsepool info --check`: compares each kernel with its twin on this machine, and times the U-Net.

The twin runs in float64, on tables of its own, from the same rounded inputs and parameters.
"""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsepool import functional, nn
from sparsepool.data import synthetic_room
from sparsepool.kernels import backends
from sparsepool.models import UNet
from sparsepool.tensor import SparseTensor, collate
from sparsepool.voxels import voxelize

# The greatest error allowed, as a share of the greatest expected value: a few roundings of the type.
TOLERANCE = {"float32": 1e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1.6e-2}
_GRID = (2, 12, 12, 12)  # samples, then cells


@dataclass(frozen=True)
class Case:
    channels: int
    layer: Callable[[], torch.nn.Module]
    call: Callable[[Any, SparseTensor], SparseTensor | Tensor] = lambda layer, x: layer(x)
    training: bool = True


def _submanifold(in_channels: int, out_channels: int, size: int = 3, groups: int = 1) -> Case:
    return Case(in_channels, lambda: nn.SubmanifoldConv3d(in_channels, out_channels, size, groups=groups))


def _block() -> nn.ConvBlock:
    return nn.ConvBlock(nn.SubmanifoldConv3d(48, 48, 3, bias=False), nn.BatchNorm(48))


def _down_and_up() -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(32, 64, 3, 2, 1), nn.InverseConv3d(64, 20, 3))


def _on_planes(layer: torch.nn.Module, x: SparseTensor) -> Tensor:
    return layer(x.features[:144].T.reshape(1, -1, 12, 12).contiguous())


def _softmax_focal_loss(layer: torch.nn.Module, x: SparseTensor) -> Tensor:
    return layer(x, x.coords[:, 1].long())


def _sigmoid_focal_loss(_: torch.nn.Module, x: SparseTensor) -> Tensor:
    return functional.sigmoid_focal_loss(x, (x.coords[:, 1:] % 2).to(x.features.dtype))


CASES = {
    "stem": _submanifold(6, 32, 5),
    "convolution 32": _submanifold(32, 32),
    "convolution 64": _submanifold(64, 64),
    "convolution 96": _submanifold(96, 96),
    "convolution 128": _submanifold(128, 128),
    "convolution 1x1x1": _submanifold(200, 54, 1),
    "strided and inverse": Case(32, _down_and_up),
    "transposed": Case(16, lambda: nn.ConvTranspose3d(16, 16, 2, 2)),
    "depthwise": _submanifold(32, 32, groups=32),
    "block, training": Case(48, _block, lambda block, x: block(x, x)),
    "block, inference": Case(48, _block, lambda block, x: block(x, x), training=False),
    "batch norm": Case(54, lambda: nn.BatchNorm(54)),
    "max pool": Case(24, lambda: nn.MaxPool3d(2)),
    "average pool and unpool": Case(24, lambda: nn.Sequential(nn.AvgPool3d(3, 2, 1), nn.Unpool3d())),
    "active pooling, mean": Case(24, lambda: nn.ActivePooling("mean")),
    "active pooling, max": Case(24, lambda: nn.ActivePooling("max")),
    "response norm, rows": Case(24, lambda: nn.LocalResponseNorm(5, alpha=1)),
    "response norm, planes": Case(24, lambda: nn.LocalResponseNorm(5, alpha=1), _on_planes),
    "softmax focal loss": Case(20, lambda: nn.FocalLoss(reduction="none"), _softmax_focal_loss),
    "sigmoid focal loss": Case(3, torch.nn.Identity, _sigmoid_focal_loss),
    "PSA mask": Case(25, lambda: nn.PSAMask("collect", 5), _on_planes),
}


def _run(case: Case, layer: torch.nn.Module, features: Tensor, coords: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The output, and what it has gradients for."""
    features = features.clone().requires_grad_()
    with torch.set_grad_enabled(case.training):
        out = case.call(layer.train(case.training), SparseTensor(features, coords))
    return out.features if isinstance(out, SparseTensor) else out, [features, *layer.parameters()]


def error_of(case: Case, device: torch.device, dtype: torch.dtype) -> float:
    """The greatest error in the output and the gradients, as a share of each one's greatest value."""
    torch.manual_seed(0)
    coords = (torch.rand(_GRID) < 0.25).nonzero()
    coords = coords[torch.randperm(len(coords))].to(device)
    features, layer = (
        torch.randn(len(coords), case.channels).to(device, dtype),
        case.layer().to(device, dtype),
    )
    with backends.switched(portable=True):
        expected, exact_inputs = _run(case, copy.deepcopy(layer).double(), features.double(), coords)
    actual, inputs = _run(case, layer, features, coords)
    pairs = [(actual, expected)]
    if case.training:
        # Rounding may tip a value over a ReLU's edge, where the two gradients rightly differ. Such a value
        # gets none. The rest are mostly of one sign, so that their sums do not cancel.
        grad = (torch.randn(actual.shape) + 0.5).to(actual) * ((actual == 0) == (expected == 0))
        with backends.switched(portable=True):
            expected_grads = torch.autograd.grad(expected, exact_inputs, grad.double())
        pairs += zip(torch.autograd.grad(actual, inputs, grad), expected_grads, strict=True)
    return torch.stack([(ours - exact).abs().max() / exact.abs().max() for ours, exact in pairs]).max().item()


@contextlib.contextmanager
def _computing_in(precision: str) -> Iterator[torch.dtype]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        yield torch.float32 if precision == "tf32" else getattr(torch, precision)
    finally:
        torch.set_float32_matmul_precision(before)


def compare(device: torch.device, precision: str, say: Callable[[str], None]) -> bool:
    """Run every case, and say which differ from their twins."""
    # Planned for one multiprocessor, a small layer gets the tiles of a large one.
    plans: list[dict[str, int]] = [{}, {"multiprocessors": 1}] if device.type == "cuda" else [{}]
    tolerance, passed = TOLERANCE[precision], {}
    for name, case in CASES.items():
        try:
            errors = []
            for plan in plans:
                with _computing_in(precision) as dtype, backends.switched(**plan):
                    errors.append(error_of(case, device, dtype))
        except RuntimeError as failure:
            say(f"{device}, {precision}: FAILED {name}: {failure}")
            continue
        if wrong := [error for error in errors if not error <= tolerance]:
            say(f"{device}, {precision}: FAILED {name}: error {wrong[0]:.1e}, allowed {tolerance:.1e}")
        else:
            passed[name] = max(errors)
    greatest = f", greatest error {max(passed.values()):.1e} of {tolerance:.1e} allowed" if passed else ""
    say(f"{device}, {precision}: {len(passed)} of {len(CASES)} checks passed{greatest}")
    return len(passed) == len(CASES)


def _milliseconds(step: Callable[[], Tensor], rounds: int) -> float:
    times = []
    for _ in range(1 + rounds):
        began = time.perf_counter()
        step().flatten()[0].item()  # Waits for the device.
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[1:])


def time_unet(device: torch.device) -> str:
    """A training step and an inference, each from bare coordinates."""
    on_gpu = device.type == "cuda"
    rooms, voxel_size, precision, rounds = (2, 0.02, "float16", 5) if on_gpu else (1, 0.1, "float32", 1)
    clouds = map(synthetic_room, range(rooms))
    coords = collate([voxelize(room.points, room.points, voxel_size).tensor for room in clouds]).coords.to(
        device
    )
    features, labels = torch.randn(len(coords), 6, device=device), (coords[:, 1] % 20).long()
    net = UNet(6, 20).to(device)

    def train() -> Tensor:
        net.zero_grad()
        with torch.autocast(device.type, enabled=on_gpu):
            loss = torch.nn.functional.cross_entropy(net(SparseTensor(features, coords)).features, labels)
        loss.backward()
        return loss

    with _computing_in(precision) as dtype:
        training = _milliseconds(train, rounds)
        net.eval().to(dtype)
        with torch.no_grad():
            inference = _milliseconds(lambda: net(SparseTensor(features.to(dtype), coords)).features, rounds)
    return (
        f"{device}, U-Net on {len(coords):,} sites in {precision}: "
        f"training step {training:.1f} ms, inference {inference:.1f} ms"
    )


def check(say: Callable[[str], None]) -> bool:
    """Check and time the processor and each GPU. True if no kernel differs from its twin."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    all_passed = True
    for device in [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]:
        if not backends.serves(torch.empty(0, device=device)):
            say(f"{device}: not checked, since it has no kernels and takes the portable path")
            continue
        precisions = [name for name in TOLERANCE if name != "tf32" or device.type == "cuda"]
        # A list, so that one failure does not hide the next.
        passed = all([compare(device, precision, say) for precision in precisions])  # noqa: C419
        if passed:
            say(time_unet(device))
        all_passed &= passed
    return all_passed
