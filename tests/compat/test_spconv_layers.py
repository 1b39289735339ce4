"""The stand-in's layers on small cases, and what frameworks do with them."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from spconv_cases import filled, line, random_indices, unit, values
from tolerance import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsepool as sp
from sparsepool.compat import spconv


def ones(kind, *args, device="cpu", **kwargs):
    return filled(kind(1, 1, *args, **kwargs), device=device)


def test_size_1_kernel_reads_its_weight_as_spconv_does(device):
    x, weight = line([[1, 10]], device=device), [1, 2, 3, 4, 5, 6]
    for layer in (
        spconv.SubMConv1d(2, 3, 1),
        spconv.SparseConv1d(2, 3, 1),
        spconv.SparseInverseConv1d(2, 3, 1, "a"),
    ):
        assert values(filled(layer, weight, device)(x)) == [41, 52, 63]
    assert values(filled(spconv.SparseConv1d(2, 3, 1, 2), weight, device)(x)) == [21, 43, 65]


def test_geometry_reaches_the_kernel(device):
    y = ones(spconv.SparseConv1d, 1, 2, device=device)(line([1, 2, 3, 4], device=device))
    assert (y.indices.tolist(), values(y), y.spatial_shape) == ([[0, 0], [0, 1]], [1, 3], [4])
    x = line([1, 2, 4], device=device)
    assert values(ones(spconv.SubMConv1d, 3, dilation=2, device=device)(x)) == [5, 2, 5]
    assert values(ones(spconv.SubMConv1d, 3, device=device)(x)) == [3, 7, 6]
    assert values(ones(spconv.SubMConv1d, 5, stride=2, padding=1, bias=None, device=device)(x)) == [7, 7, 7]


def test_max_pool_never_goes_below_0_but_the_global_one_does(device):
    x = line([-3, -5, 2, 1], device=device)
    assert values(spconv.SparseMaxPool1d(2)(x)) == [0, 2]
    assert spconv.SparseGlobalMaxPool()(line([-3, -5], device=device)).tolist() == [[-3]]


def test_global_pools_keep_channels_and_samples_apart(device):
    features = torch.tensor([[1.0, 10], [5, 5], [3, 30]], device=device)
    x = spconv.SparseConvTensor(features, torch.tensor([[0, 1], [2, 0], [0, 1]], device=device).int(), [2], 3)
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[2, 20], [0, 0], [5, 5]]
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[3, 30], [0, 0], [5, 5]]


def test_a_flat_index_does_not_overflow(device):
    indices = torch.tensor([[31, 65535, 65535]], device=device).int()
    y = spconv.SparseMaxPool2d(2)(
        spconv.SparseConvTensor(torch.full((1, 1), 7.0, device=device), indices, [65536] * 2, 32)
    )
    assert (y.indices.tolist(), values(y)) == ([[31, 32767, 32767]], [7])


def test_a_grid_without_edges_takes_negative_indices(device):
    x = line([1, 2, 5], [-3, -4, 2], cells=None, device=device)
    y = ones(spconv.SparseConv1d, 2, 2, indice_key="a", device=device)(x)
    assert (y.indices[:, 1].tolist(), values(y), y.spatial_shape) == ([-2, 1], [3, 5], None)
    assert values(ones(spconv.SparseInverseConv1d, 2, "a", device=device)(y)) == [3, 3, 5]


def test_no_sites_at_all(device):
    network = spconv.SparseSequential(
        unit(spconv, spconv.SubMConv1d(3, 5, 3)),
        spconv.SparseConv1d(5, 5, 2, 2, indice_key="a"),
        spconv.SparseInverseConv1d(5, 5, 2, "a"),
        spconv.SparseMaxPool1d(2),
        nn.Linear(5, 2),
    ).to(device)
    y = network(
        spconv.SparseConvTensor(
            torch.zeros(0, 3, device=device), torch.zeros(0, 2, device=device).int(), [8], 1
        )
    )
    assert y.features.shape == (0, 2)
    y.dense().sum().backward()
    assert not any(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sites", [[0, 1, 2, 7], [0, 1, 2, 2]])
def test_autocast_in_both_modes(device, half, sites):
    layer, x = ones(spconv.SubMConv1d, 3, device=device), line([1, 2, 3, 0], sites, device=device)
    x.features.requires_grad_()
    for training in False, True:
        with torch.autocast(device.type, half), torch.set_grad_enabled(training):
            y = layer.train(training)(x)
        assert (y.features.dtype, values(y)[:3]) == (half, [3, 6, 5])
    y.features.sum().backward()
    assert x.features.grad.dtype == layer.weight.grad.dtype == torch.float32


def test_groups_match_our_own_layers(device):
    x = sp.SparseTensor(torch.randn(60, 8, device=device), random_indices(60, [9, 9]).to(device), [9, 9], 2)
    for groups, size in (2, 1), (2, 3), (8, 3):
        block = unit(spconv, spconv.SubMConv2d(8, 8, size, groups=groups)).to(device)
        conv, norm, _ = block
        expected = norm(
            sp.functional.submanifold_conv(x, conv.weight, conv.bias, groups=groups).features
        ).relu()
        assert_close(block(spconv.SparseConvTensor(x.features, x.coords, [9, 9], 2)).features, expected)


def shifted(x):
    x.indices[:, 1] += 1
    return x


@pytest.mark.parametrize(
    "between",
    [
        spconv.SparseConv1d(1, 1, 3, 1, 1),
        spconv.SparseMaxPool1d(2),
        lambda x: x.select_by_index(torch.tensor([0])),
        lambda x: spconv.SparseConvTensor(x.features, x.indices.flip(0), [4], 1, indice_dict=x.indice_dict),
        shifted,
    ],
    ids=["grown", "pooled", "selected", "reordered", "shifted"],
)
def test_inverse_layer_refuses_other_sites_and_names_the_key(device, between):
    y = ones(spconv.SparseConv1d, 2, 2, indice_key="a", device=device)(line([1, 2, 3], device=device))
    y = (between.to(device) if isinstance(between, nn.Module) else between)(y)
    with pytest.raises(ValueError, match="indice_key 'a'"):
        ones(spconv.SparseInverseConv1d, 2, "a", device=device)(y)


SAME, DOWN = spconv.SubMConv1d(1, 1, 3, indice_key="a"), spconv.SparseConv1d(1, 1, 2, 2, indice_key="a")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([SAME, spconv.SubMConv1d(1, 1, 5, indice_key="a")], "kernel_size"),
        ([SAME, spconv.SubMConv1d(1, 1, 3, dilation=2, indice_key="a")], "dilation"),
        ([SAME, spconv.SparseMaxPool1d(2), SAME], "spatial_shape"),
        ([SAME, spconv.SparseConv1d(1, 1, 3, 1, 1), SAME], "rows"),
        ([DOWN, SAME], "submanifold"),
        ([SAME, DOWN], "taken"),
        ([DOWN, spconv.SparseMaxPool1d(2, indice_key="a")], "taken"),
        ([SAME, spconv.SparseInverseConv1d(1, 1, 3, "a")], "no earlier strided"),
        ([DOWN, spconv.SparseInverseConv1d(1, 1, 3, "a")], r"kernel_size is \[3\]; expected \[2\]"),
    ],
)
def test_key_reused_for_another_geometry(layers, message):
    with pytest.raises(ValueError, match="indice_key 'a'") as error:
        spconv.SparseSequential(*layers)(line([1, 2, 3]))
    error.match(message)


def test_keys_stay_on_their_branch_and_tell_of_their_layer():
    x = line([1, 2, 3])
    y, _ = DOWN(x), SAME(x)
    assert (x.indice_dict, x.find_indice_pair("a"), y.find_indice_pair(None)) == ({}, None, None)
    step = y.find_indice_pair("a")
    assert step.indices is x.indices
    assert step.out_indices is y.indices
    assert (step.spatial_shape, step.out_spatial_shape, step.ksize, step.stride) == ([8], [4], [2], [2])


def shift_in_place(x):
    x.indices[2, 1] = 5


def shift_behind_autograd(x):
    x.indices.data[2, 1] = 5


def shift_by_assignment(x):
    x.indices = torch.tensor([[0, 0], [0, 1], [0, 5]], device=x.features.device).int()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [shift_in_place, shift_behind_autograd, shift_by_assignment, "held"])
@pytest.mark.parametrize("whose", ["the user's", "a layer's"])
def test_edited_indices_never_meet_a_stale_table(device, mode, edit, whose):
    layer, pool = ones(spconv.SubMConv1d, 3, indice_key="a", device=device), spconv.SparseMaxPool1d(1)
    with mode():
        x = line([1, 2, 4], device=device)
        x = x if whose == "the user's" else pool(x)
        held = x.indices[:, 1]
        y = layer(x)
        assert values(layer(y)) == [10, 16, 13]
        held[2:].fill_(5) if edit == "held" else edit(y)
        assert values(layer(y)) == [10, 10, 6]
        assert pool(y).indices[:, 1].tolist() == [0, 1, 5]
        assert y.dense().flatten().tolist() == [3, 7, 0, 0, 0, 6, 0, 0]


def test_an_edit_before_backward_changes_no_gradient(device):
    x = line([1, 2, 4], device=device)
    x.features.requires_grad_()
    y = ones(spconv.SubMConv1d, 3, device=device)(x)
    y.indices[:, 1] *= 2
    y.features.sum().backward()
    assert x.features.grad.flatten().tolist() == [2, 3, 2]


def test_inverse_layer_returns_to_the_sites_as_they_were(device):
    x = line([1, 2, 4], device=device)
    y = ones(spconv.SparseConv1d, 2, 2, indice_key="a", device=device)(x)
    x.indices[:, 1] += 3
    z = ones(spconv.SparseInverseConv1d, 2, "a", device=device)(y)
    assert (z.indices[:, 1].tolist(), values(z)) == ([0, 1, 2], [3, 3, 4])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_scales_are_merged_as_voxelnext_does(device, mode):
    down, layer = ones(spconv.SparseConv1d, 2, 2, device=device), ones(spconv.SubMConv1d, 3, device=device)
    with mode():
        fine = layer(line([1, 2, 4], [0, 1, 5], device=device))
        coarse = down(fine)
        coarse.indices[:, 1:] *= 2  # Now beyond its own grid.
        with pytest.raises(ValueError, match="outside spatial_shape"):
            layer(coarse)
        merged = fine.replace_feature(torch.cat([fine.features, coarse.features]))
        with pytest.raises(ValueError, match=r"features must be \[3, channels\]"):
            layer(merged)
        merged.indices = torch.cat([merged.indices, coarse.indices])
        assert values(layer(merged)) == [6, 6, 8, 9, 8]
        assert values(layer(fine)) == [6, 6, 4]
        coarse.spatial_shape = np.array([8])
        assert values(layer(coarse)) == [6, 4]


def test_a_tensor_built_from_anothers_parts_keeps_its_keys_and_tables(device):
    down = ones(spconv.SparseConv1d, 2, 2, indice_key="down", device=device)
    same = ones(spconv.SubMConv1d, 3, indice_key="same", device=device)
    y = same(down(line([1, 2, 4], device=device)))
    rebuilt = spconv.SparseConvTensor(-y.features, y.indices, np.array(y.spatial_shape), torch.tensor(1))
    rebuilt.indice_dict, rebuilt.grid = y.indice_dict, y.grid
    z = same(rebuilt)
    assert z.find_indice_pair("same") is y.find_indice_pair("same")
    assert values(ones(spconv.SparseInverseConv1d, 2, "down", device=device)(z)) == [-14, -14, -14]


def test_loading_can_be_replaced_as_mmdetection3d_does(monkeypatch):
    def load(self, state_dict, prefix, metadata, *_):
        for name, parameter in self._parameters.items():
            saved = state_dict[prefix + name]
            parameter.data.copy_(saved if metadata.get("version") == 2 else saved.movedim(-1, 0))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = spconv.SubMConv2d(2, 4, 3)

    class SparseBlock(Block, spconv.SparseModule):
        def __init__(self):
            spconv.SparseModule.__init__(self)
            Block.__init__(self)

    monkeypatch.setattr(spconv.SparseModule, "_version", 2)
    monkeypatch.setattr(spconv.SparseModule, "_load_from_state_dict", load)
    block, other, old = SparseBlock(), SparseBlock(), torch.randn(3, 3, 2, 4)
    block.load_state_dict({"conv.weight": old, "conv.bias": torch.zeros(4)})
    other.load_state_dict(block.state_dict())
    assert torch.equal(other.conv.weight, old.movedim(-1, 0))
    assert spconv.modules.is_spconv_module(block)
    assert not spconv.modules.is_spconv_module(Block())


def test_sequential_holds_modules_as_spconvs_does():
    relu, identity = nn.ReLU(), spconv.Identity()
    network = spconv.SparseSequential(OrderedDict(first=SAME), second=relu)
    network.add(identity)
    assert [name for name, _ in network.named_children()] == ["first", "second", "2"]
    assert (len(network), network[-1], list(network)) == (3, identity, [SAME, relu, identity])
    assert [spconv.modules.is_sparse_conv(module) for module in network] == [True, False, False]
    with pytest.raises(IndexError):
        network[3]
    with pytest.raises(ValueError, match="given twice"):
        spconv.SparseSequential(OrderedDict(first=SAME), first=relu)
    network = spconv.SparseSequential(
        spconv.SparseBatchNorm(1, eps=1e-12), spconv.SparseReLU(), spconv.ToDense(), nn.Flatten(0)
    )
    assert network(line([1, 3], cells=3)).tolist() == pytest.approx([0, 1, 0])


def test_sequential_fuses_unless_a_module_is_hooked(device):
    block, x = unit(spconv, spconv.SubMConv1d(1, 4, 3)).to(device), line([1, 2, 4], device=device)
    fused = block(x).features
    assert all(node is None or "Accumulate" in node.name() for node, _ in fused.grad_fn.next_functions)
    for module in block:
        seen = []
        with module.register_forward_hook(lambda *call, seen=seen: seen.append(call[0])):
            assert_close(block(x).features, fused)
        assert seen == [module]


def test_tables_and_sums(device):
    x, other = line([1, 2], [3, 1], device=device), line([10, 20], [1, 2], device=device)
    branches = spconv.ConcatTable().add(spconv.Identity()).add(ones(spconv.SubMConv1d, 5, device=device))
    assert values(spconv.SparseSequential(branches, spconv.AddTable())(x)) == [4, 5]
    joined = spconv.SparseSequential(branches, spconv.JoinTable())(x)
    assert spconv.JoinTable()([joined, x]).features.tolist() == [[1, 3, 1], [2, 3, 2]]
    total = spconv.tables.AddTableMisaligned()([x, other])
    assert (total.indices[:, 1].tolist(), values(total)) == ([1, 2, 3], [12, 20, 1])
    assert values(x.features + (x + x.minus() + x.features)) == [2, 4]
    assert values(ones(spconv.SubMConv1d, 5, device=device)(x, add_input=x)) == [4, 5]
    for table in spconv.AddTable(), spconv.JoinTable():
        with pytest.raises(ValueError, match="equal coords"):
            table([x, other])
    with pytest.raises(ValueError, match="channel counts"):
        spconv.functional.sparse_add(x, joined)
    with pytest.raises(ValueError, match="spatial_shape"):
        spconv.functional.sparse_add(x, line([1], cells=9, device=device))


def test_a_sum_that_adds_no_site_can_still_be_inverted(device):
    y = ones(spconv.SparseConv1d, 2, 2, indice_key="a", device=device)(line([1, 2, 4], device=device))
    total = spconv.functional.sparse_add(line([10], [1], cells=4, device=device), y)
    assert values(ones(spconv.SparseInverseConv1d, 2, "a", device=device)(total)) == [3, 3, 14]
    assert not spconv.functional.sparse_add(line([10], [3], cells=4, device=device), y).indice_dict


def there_and_back(device):
    down, up = (
        spconv.SparseConv1d(1, 8, 2, 2, indice_key="a", record_voxel_count=True),
        spconv.SparseInverseConv1d(8, 8, 2, "a"),
    )
    return spconv.SparseSequential(down, up, spconv.SubMConv1d(8, 2, 3, indice_key="b")).to(device)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)
def test_layers_and_tensors_can_be_copied(device, clone):
    network, x = there_and_back(device), line([1, 2, 4, 8], [0, 1, 2, 1], device=device)
    with torch.no_grad():
        expected, (_, up, same) = network(x), clone(network)
        y = same(up(clone(network[0](x))))
    assert torch.equal(y.features, expected.features)
    assert torch.equal(y.indices, x.indices)


def test_a_checkpoint_without_the_row_count_loads():
    network = there_and_back("cpu")
    network(line([1, 2, 4]))
    assert network[0].get_max_num_voxels().tolist() == [2]
    network.load_state_dict(dict(network.named_parameters()), strict=True)


def test_activation_checkpointing(device):
    network, x = there_and_back(device), line([1, 2, 4, 8], [0, 1, 2, 1], device=device)
    outputs = network(x), checkpoint(network, x, use_reentrant=False)
    plain, recomputed = (torch.autograd.grad(y.features.sum(), list(network.parameters())) for y in outputs)
    assert all(map(torch.equal, plain, recomputed))


def test_tables_are_freed_without_the_cycle_collector(device):
    network, x = there_and_back(device), line([1, 2, 4, 8], [0, 1, 2, 1], device=device)
    gc.disable()
    try:
        y = network(x)
        step, loss = y.find_indice_pair("a"), y.features.sum()
        coords = [weakref.ref(sites.coords) for sites in (step._source, step._target)]
        loss.backward()
        del x, y, step
        assert [ref() for ref in coords] == [None, None]
    finally:
        gc.enable()


def edited(**parts):
    x = line([1, 2, 3])
    for name, value in parts.items():
        setattr(x, name, value)
    return x


@pytest.mark.parametrize(
    "layer",
    [SAME, DOWN, spconv.SparseAvgPool1d(2), spconv.SparseGlobalMaxPool(), spconv.ToDense()],
    ids=lambda layer: type(layer).__name__,
)
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (edited(spatial_shape=[2]), ValueError, "outside spatial_shape"),
        (edited(spatial_shape=[8, 8]), ValueError, "spatial_shape must be"),
        (edited(batch_size=0), ValueError, "batch_size"),
        (edited(indices=torch.tensor([[0, 0], [0, 1], [1, 2]])), ValueError, "batch indices"),
        (edited(indices=torch.tensor([[0, 0], [0, 1], [0, -1]])), ValueError, "outside spatial_shape"),
        (edited(indices=torch.tensor([[0, 0], [0, 1], [0, 2**32]])), ValueError, "fit int32"),
        (edited(indices=torch.zeros(3, 2)), TypeError, "indices is torch.float32"),
        (edited(indices=np.zeros((3, 2), np.int32)), TypeError, "indices is"),
        (edited(indices=None), TypeError, "indices is"),
        (edited().replace_feature(torch.zeros(4, 1)), ValueError, "features must be"),
    ],
)
def test_a_layer_checks_the_tensor_that_it_takes(layer, x, error, message):
    with pytest.raises(error, match=message):
        layer(x)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: SAME(torch.zeros(3, 1)), TypeError, "expected a SparseConvTensor"),
        (lambda: SAME(line([[1, 2]])), ValueError, "2 channels"),
        (lambda: spconv.SubMConv2d(1, 1, 3)(line([1])), ValueError, "1 axes"),
        (lambda: spconv.SparseMaxPool2d(2)(line([1])), ValueError, "1 axes"),
        (lambda: spconv.SparseConv1d(1, 1, 9)(line([1])), ValueError, "output grid"),
        (lambda: spconv.SubMConv1d(1, 1, 2), ValueError, "odd"),
        (lambda: spconv.SparseConv1d(1, 1, 1, padding=1), ValueError, "padding"),
        (lambda: spconv.SparseConv1d(4, 6, 3, groups=4), ValueError, "groups"),
        (lambda: spconv.SparseConv3d(1, 1, (3, 3)), ValueError, "kernel_size"),
        (lambda: spconv.conv.SparseConvolution(1, 1, 1, act_type="ReLU"), ValueError, "act_type"),
        (lambda: spconv.pool.SparseMaxPool(1, subm=True), ValueError, "subm"),
    ],
)
def test_bad_arguments(act, error, message):
    with pytest.raises(error, match=message):
        act()
