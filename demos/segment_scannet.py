"""Train a small sparse U-Net on ScanNet, in a plain PyTorch loop. Copy this file and make it yours.

python demos/segment_scannet.py                   # on synthetic rooms, written in ScanNet's layout
python demos/segment_scannet.py /data/scannet --voxel-size 0.02 --epochs 100
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import sparsepool as sp
from sparsepool.data import SCANNET20, find_scans, read, synthetic_room, write_scannet

Sample = tuple[sp.SparseTensor, torch.Tensor]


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


def train(folder: Path, voxel_size: float, epochs: int, batch_size: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    train_loader, val_loader = (
        DataLoader(
            Rooms(find_scans(folder / f"scannetv2_{split}.txt"), voxel_size, augment=split == "train"),
            batch_size,
            shuffle=split == "train",
            collate_fn=collate,
            num_workers=4 if on_gpu else 0,
        )
        for split in ("train", "val")
    )
    classes = len(SCANNET20)
    model = sp.nn.Sequential(
        block(sp.nn.SubmanifoldConv3d(4, 32, 3, bias=False), 32),
        Level(32, 48, 64, 96),
        torch.nn.Linear(32, classes),
    ).to(device)
    criterion = sp.nn.FocalLoss(gamma=2.0, alpha=1.0)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(train_loader))

    for epoch in range(epochs):
        model.train()
        for x, labels in train_loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss = criterion(model(x.to(device)).features, labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

        model.eval()
        confusion = torch.zeros(classes, classes)
        with torch.no_grad():
            for x, labels in val_loader:
                predicted = model(x.to(device)).features.argmax(1).cpu()
                pairs = (labels * classes + predicted)[labels >= 0]
                confusion += pairs.bincount(minlength=classes**2).view(classes, classes)
        iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}, mIoU over validation voxels {iou.nanmean():.3f}")


def write_synthetic_rooms(folder: Path) -> None:
    for split, seeds in {"train": range(12), "val": range(12, 14)}.items():
        names = [f"scene{seed:04}_00" for seed in seeds]
        for name, seed in zip(names, seeds, strict=True):
            write_scannet(folder, name, synthetic_room(seed))
        (folder / f"scannetv2_{split}.txt").write_text("\n".join(names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="with scannetv2_train.txt and scannetv2_val.txt")
    parser.add_argument("--voxel-size", type=float, default=0.1)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            print("No folder given: training on synthetic rooms")
            write_synthetic_rooms(Path(scratch))
        train(args.folder or Path(scratch), args.voxel_size, args.epochs, args.batch_size)
