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

import sparsepool as sp
from sparsepool.functional import routes
from sparsepool.tensor import on_sites


def build_tables(coords: Tensor, spatial_shape: list[int], batch_size: int) -> None:
    """All that an inference of the U-Net may build, from the check of the coordinates on."""
    x = sp.SparseTensor(coords, coords, spatial_shape, batch_size)
    routes.submanifold_route(x, 5, 1).links.fresh_table()
    for level in range(5):
        routes.submanifold_route(x, 3, 1).links.tiles()
        if level < 4:
            links, _, sites, _ = routes.strided_route(x, 2, 2, 0, 1)
            links.tiles(False), links.tiles(True)
            x = on_sites(sites.coords, sites)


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
