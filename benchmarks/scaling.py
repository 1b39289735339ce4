"""How the U-Net's cost grows from one million sites to ten, and what its tables take alone.

    python benchmarks/scaling.py

It needs a GPU with 70 GB, and writes benchmarks/results/scaling-cuda.json.
"""

import functools

import timing
import torch
import unet
import workloads
from torch import Tensor

from sparsepool.kernels.conv import Wanted
from sparsepool.rules.geometry import strided_geometry, submanifold_geometry
from sparsepool.rules.links import plan
from sparsepool.rules.sites import make_sites


def build_tables(coords: Tensor, spatial_shape: list[int], batch_size: int) -> None:
    """All that an inference of the U-Net may build, from the check of the coordinates on."""
    sites, tiles = make_sites(coords, spatial_shape, batch_size), Wanted("tiles")
    same, halving = submanifold_geometry(3, 3, 1), strided_geometry(3, 2, 2, 0, 1)
    plan(sites, sites, submanifold_geometry(3, 5, 1), False, Wanted("plain"))
    plan(sites, sites, same, False, tiles)
    for _ in range(4):
        fine, sites = sites, sites.reached(halving)
        plan(fine, sites, halving, False, Wanted("tiles", reverse="tiles"))
        plan(sites, sites, same, False, tiles)


def main() -> None:
    rooms, rows = workloads.batch("room-12"), []
    for copies in 1, 10:
        coords = torch.cat([rooms.coords + torch.tensor([12 * i, 0, 0, 0]).int() for i in range(copies)])
        batch = workloads.Batch(coords, rooms.spatial_shape, 12 * copies)
        row = {"sites": len(coords)}
        row["tables"] = timing.measure(
            [functools.partial(build_tables, coords.cuda(), *batch[1:])], "cuda", 9
        )
        bench = unet.Bench("sparsepool", "cuda", "float16", [batch])
        for mode in "infer", "train":
            row[mode] = timing.measure(bench.steps(unet.Variant("float16"), mode), "cuda", 5)
        rows.append(row)
        print(row, flush=True)
    timing.save("scaling", "cuda", rows)


if __name__ == "__main__":
    main()
