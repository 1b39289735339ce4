"""Networks that use every layer and function between them, from plain tensors to a plain tensor."""

import torch
from sites import random_coords

import sparsepool as sp
import sparsepool.functional as SF
from sparsepool.compat import spconv


class Layers(sp.nn.SparseModule):
    """Every kind of convolution, pool and norm. It takes a SparseTensor and gives one."""

    def __init__(self):
        super().__init__()
        self.stem = sp.nn.Sequential(
            sp.nn.SubmanifoldConv2d(3, 8, 3, bias=False), torch.nn.BatchNorm1d(8), torch.nn.ReLU()
        )
        self.block = sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(8, 8, 3, bias=False), sp.nn.BatchNorm(8))
        self.down, self.up = sp.nn.Conv2d(8, 8, 3, 2, 1, groups=2), sp.nn.ConvTranspose2d(8, 8, 3, 2, 1)
        self.bottom = sp.nn.Sequential(
            sp.nn.MaxPool2d(2),
            sp.nn.SubmanifoldConv2d(8, 8, 3, groups=8),
            sp.nn.Unpool2d(),
            sp.nn.LocalResponseNorm(3),
            sp.nn.AvgPool2d(2),
            sp.nn.InverseConv2d(8, 8, 2),
        )
        self.pool, self.head = sp.nn.ActivePooling(), torch.nn.Linear(16, 4)

    def forward(self, x):
        skip = self.stem(x)
        skip = self.block(skip, skip)
        y = self.up(self.bottom(self.down(skip)), target=skip)
        y = sp.cat([y + SF.broadcast(self.pool(y), y), skip])
        return y.with_features(self.head(y.features.tanh()))


def sites(rows, device="cpu", channels=3, dtype=torch.float32):
    return torch.randn(rows, channels).to(device, dtype), random_coords(rows, (16, 16)).to(device)


class FromSites(torch.nn.Module):
    """Builds its tensor, with no grid and no batch size, and has torch's own norm on new sites."""

    inputs = staticmethod(sites)

    def __init__(self):
        super().__init__()
        self.layers, self.grow = Layers(), sp.nn.ConvTranspose2d(4, 4, 2, 2, bias=False)
        self.norm, self.pool = torch.nn.BatchNorm1d(4), sp.nn.SumPool2d(2)

    def forward(self, features, coords):
        y = self.grow(self.layers(sp.SparseTensor(features, coords)))
        return self.pool(y.with_features(self.norm(y.features).tanh())).features


class FromPoints(torch.nn.Module):
    """From points and labels to each point's values, with both losses added to them."""

    @staticmethod
    def inputs(rows, device="cpu"):
        tensors = (
            torch.randn(rows, 3),
            4 * torch.randn(rows, 2),
            torch.arange(rows) % 2,
            torch.randint(-1, 4, (rows,)),
        )
        return tuple(tensor.to(device) for tensor in tensors)

    def __init__(self):
        super().__init__()
        self.conv, self.loss = sp.nn.SubmanifoldConv2d(9, 4, 2), sp.nn.FocalLoss()

    def forward(self, features, points, batch, labels):
        voxels = sp.voxelize(points, features, 1.5, batch, labels)
        others = [sp.voxelize(points, features, 1.5, batch, reduce=how).tensor for how in ("max", "last")]
        y = self.conv(sp.cat([voxels.tensor, *others]))
        y = SF.union(y, SF.prune(y, y.coords[:, 1] > 0))
        loss = self.loss(y, voxels.labels) + SF.sigmoid_focal_loss(y, torch.ones_like(y.features)).mean()
        return SF.interpolate(y, points / 1.5, batch) + y.features[voxels.inverse] + loss


class ToDense(torch.nn.Module):
    """The operators on plain tensors, after a dense grid."""

    inputs = staticmethod(sites)

    def __init__(self):
        super().__init__()
        self.conv, self.norm = sp.nn.Conv2d(3, 9, 4, 4, bias=False), sp.nn.BatchNorm(9)
        self.masks = torch.nn.ModuleList(sp.nn.PSAMask(mode, 3) for mode in ("collect", "distribute"))

    def forward(self, features, coords):
        x = sp.coalesce(features, coords // torch.tensor([1, 1, 2]).to(coords), "sum", (16, 16), 2)
        dense = SF.local_response_norm(self.norm(self.conv(x).dense()), 4)
        pooled = SF.active_pooling(features, sp.rules.active_pooling_table(coords, 2), "max")
        back = sp.SparseTensor.from_dense(self.masks[0](dense) + self.masks[1](dense))
        return torch.cat([SF.active_pooling(sp.collate([back, back]), "sum")[2:], pooled], dim=1)


class StandIn(torch.nn.Module):
    """As spconv's clients write it, with some rows on one site."""

    @staticmethod
    def inputs(rows, device="cpu"):
        features, coords = sites(rows, device)
        return features, torch.cat([coords[5:], coords[-5:]])

    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(
            spconv.SubMConv2d(3, 8, 3, bias=False, indice_key="same"),
            torch.nn.BatchNorm1d(8),
            torch.nn.ReLU(),
        )
        self.down = spconv.SparseConv2d(8, 8, 2, 2, bias=False, indice_key="down")
        self.up = spconv.SparseInverseConv2d(8, 8, 2, "down")
        self.norm, self.mix = torch.nn.BatchNorm1d(8), spconv.SubMConv2d(16, 8, 1)
        self.last, self.pool = spconv.SubMConv2d(8, 4, 3, indice_key="same"), spconv.SparseAvgPool2d(2)

    def forward(self, features, coords):
        x = self.stem(spconv.SparseConvTensor(features, coords, [16, 16], 2))
        y = self.down(x)
        y = self.up(y.replace_feature(self.norm(y.features).relu()))
        y = self.last(self.mix(y.replace_feature(torch.cat([y.features, x.features], 1))))
        return torch.cat([y.features, self.pool(y).dense().flatten(2).sum(2)])


NETWORKS = [FromSites, FromPoints, ToDense, StandIn]


def trained(kind, device="cpu"):
    """With running statistics that are not the first ones."""
    network = kind().to(device)
    with torch.no_grad():
        network(*kind.inputs(100, device))
    return network


def results(network, run, inputs):
    """The output of `run`, and the gradients of the first input and of the network's parameters."""
    first = inputs[0].detach().requires_grad_()
    out = run(first, *inputs[1:])
    return out.detach(), *torch.autograd.grad(out.sin().sum(), [first, *network.parameters()])
