"""The library in one page: from points to a loss, and back to the points' features."""

import numpy as np
import torch

import sparsepool as sp

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# Two samples of 2D points, each point with a colour.
points = np.array(
    [[0.1, 0.2], [0.3, 0.4], [1.2, 0.1], [2.5, 0.6], [2.4, 1.7], [-0.5, 0.5], [0.6, 0.2], [0.9, 1.8]]
)
batch = np.array([0, 0, 0, 0, 0, 1, 1, 1])
colours = torch.rand(len(points), 3, device=device, requires_grad=True)

voxels = sp.voxelize(points, colours, voxel_size=1.0, batch=batch)
x = voxels.tensor
coords = x.coords.cpu().numpy()
print(f"{len(points)} points fall on {len(coords)} sites, as (sample, x, y):\n{coords}")
print(f"The row of each point: {voxels.inverse.tolist()}")

# Layers build and cache their own tables. These are the same ones, from NumPy to NumPy.
table = sp.rules.active_pooling_table(coords)
print(f"\nThe pooling table, as a count and then row numbers:\n{table}")
print(
    f"Each sample's mean colour, by that table:\n{sp.functional.active_pooling(x.features.detach(), table)}"
)
rulebook = sp.rules.submanifold(coords, kernel_size=3)
print(f"\nFor each site, the input row under each offset of a 3x3 kernel, or -1:\n{rulebook.neighbors.T}\n")

layers = [
    sp.nn.SubmanifoldConv2d(3, 8, kernel_size=3),
    sp.nn.MaxPool2d(2),
    sp.nn.LocalResponseNorm(size=5),
    sp.nn.SyncBatchNorm(8),
    sp.nn.ActivePooling("mean"),
    torch.nn.Linear(8, 2),
]
for layer in layers:
    x = layer.to(device)(x)
    print(f"{type(layer).__name__:18} -> {x if isinstance(x, sp.SparseTensor) else list(x.shape)}")

loss = sp.nn.FocalLoss()(x, torch.tensor([0, 1], device=device))
loss.backward()
print(f"\nFocal loss: {loss.item():.4f}")
print(f"Norm of its gradient by the points' colours: {colours.grad.norm().item():.4f}")
