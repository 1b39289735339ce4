import copy

import pytest
import torch
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp

SMALL = {"widths": (16, 24, 24, 16), "depths": (1, 2, 1, 1), "stem_kernel": 3}


def test_the_defaults_are_the_network_that_papers_report():
    convolutions = [p for p in sp.models.UNet(6, 20).parameters() if p.dim() == 5]
    sizes = [p.shape[1] for p in convolutions]
    assert [sizes.count(size) for size in (5, 3, 2, 1)] == [1, 46, 8, 4]


def test_logits_lie_on_the_input_rows_and_no_edge_site_is_lost(device):
    model = sp.models.UNet(3, 5, **SMALL).to(device).eval()
    x = random_tensor(200, 3, (7, 9, 5), device)
    y = model(x)
    assert y.features.shape == (200, 5)
    assert (y.coords is x.coords, y.spatial_shape) == (True, x.spatial_shape)
    assert torch.equal(y.features, model(sp.SparseTensor(x.features, x.coords, (64, 64, 64))).features)


def test_inference_matches_float64(device):
    model = sp.models.UNet(3, 5, **SMALL).eval()
    x = random_tensor(600, 3, (12, 12, 12))
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(x.to(torch.float64)).features
        assert_close(model.to(device)(x.to(device)).features, expected)


def train(device, steps, dtype):
    """Learn which sites have a neighbour above them, which no site can tell from its own features."""
    torch.manual_seed(0)
    model = sp.models.UNet(1, 2, **SMALL).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        x = random_tensor(500, 1, (8, 8, 8), device)
        labels = (sp.rules.submanifold(x.coords, (1, 1, 3)).neighbors[2] >= 0).long()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = model(x.with_features(torch.ones_like(x.features))).features
        optimizer.zero_grad()
        sp.nn.FocalLoss()(logits, labels).backward()
        optimizer.step()
    return model, (logits.argmax(1) == labels).float().mean()


@pytest.mark.large
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_it_learns(device, precision):
    assert train(device, 25, precision)[1] > 0.97


def test_two_trainings_give_the_same_bits(device):
    first, second = (train(device, 3, torch.bfloat16)[0].state_dict().values() for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    "shape", [{"widths": (8,), "depths": (1,)}, {"widths": (8, 8)}, {"depths": (0,) * 8}]
)
def test_a_shape_that_is_no_u_is_refused(shape):
    with pytest.raises(ValueError, match="depths"):
        sp.models.UNet(3, 5, **shape)
