"""Seeded programs over the public interfaces of MinkowskiEngine and SparseConvNet.

Each takes the library, real or stand-in, and gives a dict of tensors that does not depend on the order of
rows. With the real libraries installed for the CPU, this records what the tests expect:

    python tests/compat/chains.py [--seeds 300 --folder DIR]
"""

import argparse
import importlib
import random
from pathlib import Path

import numpy as np
import torch

RECORDED = Path(__file__).with_name("recorded")


def values(rng, *shape):
    """From Python's generator, whose `random()` gives the same numbers in every release."""
    return torch.tensor([2 * rng.random() - 1 for _ in range(int(np.prod(shape)))]).view(shape)


def pick(rng, *choices):
    return choices[int(rng.random() * len(choices))]


def filled(rng, layer, device):
    for name, tensor in sorted(layer.state_dict().items()):
        if tensor.is_floating_point():
            centre = 1.5 if name.endswith("running_var") else 0
            tensor.copy_(values(rng, *tensor.shape) + centre)
    return layer.to(device)


def cloud(rng, rows, dims, extent, samples=2):
    """Points in `[0, extent)`, with the batch index first."""
    batch = (torch.arange(rows) % samples)[:, None]
    return torch.cat([batch, (values(rng, rows, dims) + 1) * extent / 2], dim=1)


def ascending(coords):
    return torch.from_numpy(np.lexsort(coords.cpu().numpy().T[::-1]).copy())


def results(rng, coords, out, features, layers):
    order = ascending(coords).to(out.device)
    out = out[order]
    (out * values(rng, 37, out.shape[1]).repeat(len(out) // 37 + 1, 1)[: len(out)].to(out)).sum().backward()
    found = {"coords": coords.to(out.device)[order].short(), "out": out, "input gradient": features.grad}
    # In one tensor each, since a gradient that is 0 but for rounding has no scale of its own.
    model = torch.nn.ModuleList(layers)
    gradients = [each.grad for _, each in sorted(model.named_parameters()) if each.grad is not None]
    statistics = [each for name, each in sorted(model.state_dict().items()) if "running" in name]
    for name, parts in ("gradients", gradients), ("statistics", statistics):
        if parts:
            found[name] = torch.cat([part.flatten() for part in parts])
    return found


def minkowski_chain(ME, seed, device="cpu"):
    rng = random.Random(seed)
    dims = pick(rng, 2, 2, 3, 3, 4)
    points = cloud(rng, 40, dims, {2: 9, 3: 5, 4: 3}[dims]) - torch.tensor([0] + [2] * dims)
    features = values(rng, 40, 2).to(device).requires_grad_()
    mode = getattr(
        ME.SparseTensorQuantizationMode, pick(rng, "RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM")
    )
    x = ME.SparseTensor(features, points.floor().int().to(device), quantization_mode=mode)
    layers, strides, has_pruned = [], [], False

    def run(layer, *inputs):
        layers.append(filled(rng, layer, device))
        return layer(*inputs)

    def kernel(stride):
        sizes = [pick(rng, 1, 2, 3) for _ in range(dims)]
        cross = pick(rng, False, False, False, True)
        size = pick(rng, 3, [5] + [3] * (dims - 1)) if cross else pick(rng, 2, 3 if dims < 4 else 2, sizes, 1)
        region = ME.RegionType.HYPER_CROSS if cross else ME.RegionType.HYPER_CUBE
        shape = ME.KernelGenerator(size, stride, pick(rng, 1, 1, 2), region_type=region, dimension=dims)
        return {"kernel_generator": shape, "dimension": dims, "bias": pick(rng, False, True)}

    for _ in range(5):
        kinds = ["level", "down", "down", "pool", "norm", "channelwise", "union", "excite", "expand"]
        kind = pick(rng, *kinds, *["up", "up", "generate", "unpool"] * 2 * bool(strides))
        if kind == "level":
            y = run(
                pick(rng, ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose)(2, 2, **kernel(1)), x
            )
            x = y + x
        elif kind == "down":
            strides.append(pick(rng, 2, 2, 3, [2] + [1] * (dims - 1)))
            y = run(ME.MinkowskiConvolution(2, 2, **kernel(strides[-1])), x)
            y += run(ME.MinkowskiConvolution(2, 2, 1, strides[-1], dimension=dims), x)
            x = y
        elif kind == "pool":
            size, stride = pick(rng, (2, 2), (3, 3), (3, 2), (3, 1), (2, 1))
            strides += [stride] * (stride > 1)
            x = pick(rng, ME.MinkowskiAvgPooling, ME.MinkowskiSumPooling)(size, stride, dimension=dims)(x)
        elif kind == "norm" and len(x) > 12:
            x = ME.MinkowskiELU()(run(pick(rng, ME.MinkowskiBatchNorm, ME.MinkowskiInstanceNorm)(2), x))
        elif kind == "channelwise":
            x = run(ME.MinkowskiChannelwiseConvolution(2, pick(rng, 2, 3), bias=True, dimension=dims), x)
        elif kind == "union" and not has_pruned and len(x) > 12:
            has_pruned, keep = True, x.C.sum(1) % 5 > 0
            y = ME.MinkowskiPruning()(run(ME.MinkowskiLinear(2, 2), x), keep)
            x = pick(rng, lambda x, y: x + y, lambda x, y: y - x, lambda x, y: x * y, lambda x, y: y)(x, y)
        elif kind == "excite" and len(x) > 12:
            pooled = pick(rng, ME.MinkowskiGlobalAvgPooling, ME.MinkowskiGlobalMaxPooling)()(x)
            spread = pick(rng, ME.MinkowskiBroadcastMultiplication, ME.MinkowskiBroadcastAddition)()
            x = spread(x, ME.MinkowskiSigmoid()(pooled))
        elif kind == "expand" and len(x) < 50 and dims < 4 and x.tensor_stride[0] % 3:
            # At a stride that is no power of 2, MinkowskiEngine drops the new sites below 0.
            x = run(ME.MinkowskiConvolution(2, 2, expand_coordinates=True, **kernel(1)), x)
        elif kind == "up":
            x = run(ME.MinkowskiConvolutionTranspose(2, 2, **kernel(strides.pop())), x)
        elif kind == "generate" and len(x) < 50:
            x = run(ME.MinkowskiGenerativeConvolutionTranspose(2, 2, **kernel(strides.pop())), x)
        elif kind == "unpool":
            stride = strides.pop()
            x = ME.MinkowskiPoolingTranspose(pick(rng, stride, 3), stride, dimension=dims)(x)
    return results(rng, x.C, x.F, features, layers)


def minkowski_points(ME, seed, device="cpu"):
    """Fields, interpolation, dense arrays, maps and the utilities."""
    rng = random.Random(seed)
    points = (cloud(rng, 30, 2, 6) - torch.tensor([0, 2, 2])).to(device)
    features, labels = values(rng, 30, 2).to(device), (values(rng, 30) > 0).int()
    field = ME.TensorField(features, points)
    x = field.sparse()
    y = ME.MinkowskiMaxPooling(2, 2, dimension=2)(x)
    given = ME.SparseTensor(features, points.floor().int())
    splat = ME.TensorField(features, points).splat()
    found = {
        "sites": x.C,
        "means": x.F,
        "slice": x.slice(field).F,
        "cat_slice": x.cat_slice(field).F,
        "interpolated": y.features_at_coordinates(points),
        "dense": y.dense(min_coordinate=torch.tensor([-4, -2], dtype=torch.int32))[0],
        "unique_index": given.unique_index,
        "inverse_mapping": given.inverse_mapping,
        "sample 1": x.decomposed_coordinates[1][ascending(x.decomposed_coordinates[1])],
        "splat": splat.F[ascending(splat.C)],
        "hash": torch.from_numpy(ME.utils.fnv_hash_vec(x.C.abs().cpu().numpy()).view(np.int64)),
    }
    for name, options in {
        "cube": {},
        "cross": {"region_type": ME.RegionType.HYPER_CROSS},
        "cell": {"kernel_size": 2, "is_pool": True},
    }.items():
        maps = x.coordinate_manager.kernel_map(x.coordinate_map_key, y.coordinate_map_key, 2, **options)
        pairs = [(k, x.C[ins.long()], y.C[outs.long()]) for k, (ins, outs) in maps.items()]
        rows = torch.cat([torch.cat([ins[:, :1] * 0 + k, ins, outs], 1) for k, ins, outs in pairs])
        found[f"{name} map"] = rows[ascending(rows)].short()
    cells = points[:, 1:].cpu().contiguous()
    quantized = ME.utils.sparse_quantize(
        cells.numpy(), features.cpu().numpy(), return_index=True, return_inverse=True, quantization_size=1.5
    )
    batch = ME.utils.sparse_collate(
        [cells[:9], cells[9:].numpy()], features.split([9, 21]), labels.split([9, 21])
    )
    return found | {f"utility {i}": torch.as_tensor(part) for i, part in enumerate([*quantized, *batch])}


def sparseconvnet_chain(scn, seed, device="cpu"):
    rng = random.Random(seed)
    dims = pick(rng, 2, 2, 3)
    size, stride = pick(rng, (2, 2), (3, 2))
    makers = [
        lambda: scn.SubmanifoldConvolution(dims, 2, 2, pick(rng, 2, 3, [3] + [4] * (dims - 1)), True),
        lambda: scn.SubmanifoldConvolution(dims, 2, 2, 3, False, 2),
        lambda: scn.NetworkInNetwork(2, 2, True),
        lambda: pick(rng, scn.BatchNormReLU, scn.BatchNormLeakyReLU, scn.BatchNormalization)(2),
        lambda: pick(rng, scn.Tanh, scn.LeakyReLU, scn.ELU, scn.Sigmoid)(),
        lambda: scn.Sequential(
            pick(rng, scn.MaxPooling, scn.AveragePooling)(dims, size, stride),
            scn.UnPooling(dims, size, stride),
        ),
        lambda: scn.Sequential(
            scn.Convolution(dims, 2, 4, size, stride, True, pick(rng, 1, 2)),
            scn.Deconvolution(dims, 4, 2, size, stride, True),
        ),
    ]
    residual = pick(rng, False, True)
    builders = [
        lambda: scn.UNet(2, 1, [2, 3], residual, [size, stride], pick(rng, 0, 0.2)),
        lambda: scn.FullyConvolutionalNet(2, 2, [2, 1, 2], residual, [size, stride]),
        lambda: scn.SparseResNet(2, 2, [["basic", 3, 1, 1], ["basic", 2, 2, size - 1]]),
        lambda: scn.SparseVggNet(
            2, 2, [["C", 2, 1, 2], ["C3/2", 2], "MP"] if size == 3 else [["C", 2], ["MP", 2, 2]]
        ),
    ]
    layers = [pick(rng, *makers)() for _ in range(3)] + [builders[seed % 4]() for _ in range(dims == 2)]
    net = filled(rng, scn.Sequential(*layers), device)
    features = values(rng, 40, 2).to(device).requires_grad_()
    coords = cloud(rng, 40, dims, 11 if dims == 2 else 5).long().roll(-1, 1)
    scn.forward_pass_multiplyAdd_count = scn.forward_pass_hidden_states = 0
    mode = pick(rng, 1, 2, 3, 4)
    x = scn.InputLayer(dims, 16 if size == 2 else 15, mode)([coords, features, 3])
    y = net(x)
    found = results(rng, y.get_spatial_locations(), y.features, features, [net])
    found["counters"] = torch.tensor(
        [scn.forward_pass_multiplyAdd_count, scn.forward_pass_hidden_states]
    ).long()
    found["input sites"] = x.get_spatial_locations().short()
    found["dense"] = scn.SparseToDense(dims, y.features.shape[1])(y).flatten(3).sum(3)
    found["evaluated"] = net.eval()(x).features[ascending(y.get_spatial_locations())]
    found["points"] = scn.OutputLayer(dims)(x)
    return found


# For each library: its programs, and how many seeds of each are kept with the tests.
PROGRAMS = {
    "MinkowskiEngine": {minkowski_chain: 24, minkowski_points: 2},
    "sparseconvnet": {sparseconvnet_chain: 12},
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--folder", type=Path, default=RECORDED)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    for name, programs in PROGRAMS.items():
        library = importlib.import_module(name)
        if library.__name__ != name:
            raise SystemExit(f"The stand-in hides {name}; disable it to record.")
        for program, seeds in programs.items():
            arrays = {
                f"{seed} {key}": value.detach().numpy()
                for seed in range(args.seeds or seeds)
                for key, value in program(library, seed).items()
            }
            np.savez_compressed(args.folder / f"{program.__name__}.npz", **arrays)


if __name__ == "__main__":
    main()
