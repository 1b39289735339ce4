import pytest
import torch
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp


def test_each_sample_is_normalised_as_torch_would(device, dtype):
    x = random_tensor(200, 5, (6, 7, 8)).to(device, dtype)
    x = x.with_features((x.features + 30).requires_grad_())
    layer, grad = sp.nn.InstanceNorm(5, device=device), torch.randn(200, 5).to(dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    leaves = [x.features, layer.weight, layer.bias]
    rows, weight, bias = exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    expected = torch.zeros_like(rows)
    for sample in range(x.batch_size):
        own = x.coords[:, 0].cpu() == sample
        expected[own] = torch.nn.functional.instance_norm(rows[own].T[None], weight=weight, bias=bias)[0].T
    out = layer(x).features
    assert x.batch_size > 1 and out.dtype == dtype
    assert_close(out, expected)
    gradients = torch.autograd.grad(out, leaves, grad.to(device)), torch.autograd.grad(expected, exact, grad)
    for actual, wanted in zip(*gradients, strict=True):
        assert_close(actual, wanted, dtype)


def test_one_row_gives_the_bias_and_an_empty_sample_does_no_harm(device):
    x = sp.SparseTensor(torch.tensor([[7.0]]), torch.tensor([[2, 0]])).to(device)
    assert sp.functional.instance_norm(x, bias=torch.tensor([3.0], device=device)).features.item() == 3


def test_other_channels_are_refused():
    with pytest.raises(ValueError, match="one for each channel"):
        sp.nn.InstanceNorm(4)(random_tensor(10, 5, (6, 7, 8)))
