"""Train a classifier of synthetic point clouds, whose head is active pooling. It takes seconds on a CPU."""

import argparse

import torch
from torch import Tensor

import sparsepool as sp

SHAPES = ("sphere", "cube", "cylinder", "torus")
VOXEL_SIZE = 0.2


def surface(shape: str, count: int) -> Tensor:
    """Points on a shape of radius 1."""
    directions = torch.randn(count, 3)
    around = directions[:, :2].norm(dim=1, keepdim=True)
    if shape == "sphere":
        return directions / directions.norm(dim=1, keepdim=True)
    if shape == "cube":
        return 0.8 * directions / directions.abs().amax(1, keepdim=True)
    if shape == "cylinder":
        return directions / torch.maximum(around / 0.6, directions[:, 2:].abs() / 1.2)
    angle = 2 * torch.pi * torch.rand(count, 1)
    return torch.cat([directions[:, :2] / around * (1 + 0.3 * angle.cos()), 0.3 * angle.sin()], dim=1)


def random_batch(samples: int, device: str) -> tuple[sp.SparseTensor, Tensor]:
    """Shapes with their own point counts, turned, scaled and shaken. Only their sites tell them apart."""
    labels, clouds = torch.randint(len(SHAPES), (samples,)), []
    for label in labels:
        turn = torch.linalg.qr(torch.randn(3, 3)).Q * torch.empty(()).uniform_(0.85, 1.15)
        points = surface(SHAPES[label], int(torch.randint(600, 1200, ()))) @ turn
        clouds.append(points + 0.02 * torch.randn_like(points) + torch.randn(3))
    batch = torch.arange(samples).repeat_interleave(torch.tensor([len(cloud) for cloud in clouds]))
    points = torch.cat(clouds).to(device)
    voxels = sp.voxelize(points, points.new_ones(len(points), 1), VOXEL_SIZE, batch.to(device))
    return voxels.tensor, labels.to(device)


def classifier() -> torch.nn.Module:
    def block(conv: torch.nn.Module) -> sp.nn.ConvBlock:
        return sp.nn.ConvBlock(conv, sp.nn.BatchNorm(conv.out_channels))

    return sp.nn.Sequential(
        block(sp.nn.SubmanifoldConv3d(1, 16, 3, bias=False)),
        block(sp.nn.Conv3d(16, 32, 2, stride=2, bias=False)),
        block(sp.nn.SubmanifoldConv3d(32, 32, 3, bias=False)),
        block(sp.nn.SubmanifoldConv3d(32, 32, 3, bias=False)),
        sp.nn.ActivePooling("mean"),
        torch.nn.Linear(32, len(SHAPES)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model, focal_loss = classifier().to(arguments.device), sp.nn.FocalLoss(alpha=1)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=arguments.steps)
    for step in range(1, arguments.steps + 1):
        x, labels = random_batch(16, arguments.device)
        loss = focal_loss(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 25 == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")

    x, labels = random_batch(400, arguments.device)
    with torch.inference_mode():
        right = (model.eval()(x).argmax(1) == labels).float()
    for label, shape in enumerate(SHAPES):
        print(f"{shape:9} {right[labels == label].mean():.3f}")
    print(f"accuracy on {len(labels)} unseen shapes: {right.mean():.3f}")


if __name__ == "__main__":
    main()
