"""Train a sparse U-Net of your own on ScanNet: first with `sparsepool.segment`, then in a plain PyTorch loop.

python demos/segment_scannet.py                   # on synthetic rooms, written in ScanNet's layout
python demos/segment_scannet.py /data/scannet --voxel-size 0.02 --steps 50000
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

import sparsepool as sp
from sparsepool import segment
from sparsepool.data import SCANNET20, find_scans, read, synthetic_room, write_scannet

Sample = tuple[sp.SparseTensor, torch.Tensor]


def with_segment(folder: Path, run: Path, **options: float) -> None:
    """The library reads, augments, trains, saves and scores. Only the network is yours."""
    train, val = folder / "scannetv2_train.txt", folder / "scannetv2_val.txt"
    metrics = segment.train(train, val, run, model=network, lr=0.01, overwrite=True, **options)
    print(f"segment.train: mIoU over validation points {metrics['miou']:.3f}")

    model, cloud = segment.load(run, model=network), read(find_scans(val)[0])
    print(
        f"{(model.predict(cloud) == cloud.labels).mean():.0%} of the first validation scan's labels are right"
    )


def network(in_channels: int, classes: int) -> torch.nn.Module:
    return sp.nn.Sequential(
        block(sp.nn.SubmanifoldConv3d(in_channels, 32, 3, bias=False), 32),
        Level(32, 48, 64, 96),
        torch.nn.Linear(32, classes),
    )


def block(conv: torch.nn.Module, width: int) -> sp.nn.Sequential:
    """A convolution that changes the sites or the width, then one that keeps both."""
    return sp.nn.Sequential(
        sp.nn.ConvBlock(conv, sp.nn.BatchNorm(width)),
        sp.nn.ConvBlock(sp.nn.SubmanifoldConv3d(width, width, 3, bias=False), sp.nn.BatchNorm(width)),
    )


class Level(sp.nn.SparseModule):
    """Down to a grid half as fine, through the coarser levels, and back up onto the same sites."""

    def __init__(self, width: int, coarse: int, *coarser: int) -> None:
        super().__init__()
        self.down = block(sp.nn.Conv3d(width, coarse, 2, stride=2, bias=False), coarse)
        self.inner = Level(coarse, *coarser) if coarser else torch.nn.Identity()
        self.up = block(sp.nn.InverseConv3d(coarse, width, 2, bias=False), width)

    def forward(self, x: sp.SparseTensor) -> sp.SparseTensor:
        return x + self.up(self.inner(self.down(x)))


class Rooms(Dataset):
    """Each scan as voxels of colour and height, and each voxel's class: 0 to 19, or -1 to ignore it."""

    def __init__(self, scans: list[Path], voxel_size: float, augment: bool) -> None:
        self.scans, self.voxel_size, self.augment = scans, voxel_size, augment

    def __len__(self) -> int:
        return len(self.scans)

    def __getitem__(self, index: int) -> Sample:
        cloud = read(self.scans[index])
        points = torch.from_numpy(cloud.points - cloud.points.min(0)).float()
        if self.augment:
            angle = 2 * math.pi * torch.rand(()).item()
            cos, sin = math.cos(angle), math.sin(angle)
            points = points @ torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        features = torch.cat([torch.from_numpy(cloud.colors) * 2 - 1, points[:, 2:]], dim=1)
        voxels = sp.voxelize(points, features, self.voxel_size, labels=SCANNET20.index(cloud.labels))
        return voxels.tensor, voxels.labels


def collate(samples: list[Sample]) -> Sample:
    tensors, labels = zip(*samples, strict=True)
    return sp.collate(tensors), torch.cat(labels)


def in_a_plain_loop(folder: Path, voxel_size: float, steps: int, batch_size: int) -> None:
    """The same with nothing hidden. Copy it and make it yours."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    train = Rooms(find_scans(folder / "scannetv2_train.txt"), voxel_size, augment=True)
    val = Rooms(find_scans(folder / "scannetv2_val.txt"), voxel_size, augment=False)
    loading = {"batch_size": batch_size, "collate_fn": collate, "num_workers": 4 if on_gpu else 0}

    classes = len(SCANNET20)
    model = network(4, classes).to(device)
    criterion = sp.nn.FocalLoss(gamma=2.0, alpha=1.0)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for x, labels in DataLoader(
        train, sampler=RandomSampler(train, num_samples=steps * batch_size), **loading
    ):
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = criterion(model(x.to(device)).features, labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    model.eval()
    confusion = torch.zeros(classes, classes)
    with torch.no_grad():
        for x, labels in DataLoader(val, **loading):
            predicted = model(x.to(device)).features.argmax(1).cpu()
            pairs = (labels * classes + predicted)[labels >= 0]
            confusion += pairs.bincount(minlength=classes**2).view(classes, classes)
    iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    print(f"plain loop: mIoU over validation voxels {iou.nanmean():.3f}")


def write_synthetic_rooms(folder: Path) -> None:
    for split, seeds in {"train": range(12), "val": range(12, 14)}.items():
        names = [f"scene{seed:04}_00" for seed in seeds]
        for name, seed in zip(names, seeds, strict=True):
            write_scannet(folder, name, synthetic_room(seed))
        (folder / f"scannetv2_{split}.txt").write_text("\n".join(names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="with scannetv2_train.txt and scannetv2_val.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/segment_scannet"), help="replaces a run there")
    parser.add_argument("--voxel-size", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--batch-size", type=int, default=2)
    options = vars(parser.parse_args())
    folder, run = options.pop("folder"), options.pop("out")
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            print("No folder given: training on synthetic rooms")
            write_synthetic_rooms(folder := Path(scratch))
        with_segment(folder, run, **options)
        torch.manual_seed(0)
        in_a_plain_loop(folder, **options)
