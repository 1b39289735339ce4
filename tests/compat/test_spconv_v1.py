"""What the layers at the top of `spconv` add for programs written for release 1.x."""

import pytest
import torch
from sites import random_tensor
from tolerance import assert_close

from sparsepool.compat import spconv
from sparsepool.compat.spconv import v1


def tensor(device="cpu"):
    x = random_tensor(200, 4, (6, 7, 8)).to(device, torch.float32)
    return spconv.SparseConvTensor(x.features, x.coords, x.spatial_shape, x.batch_size)


def dense_conv(x, weight):
    """For a weight `[*kernel, in, out]`, on the sites of `x`."""
    out = torch.conv3d(x.dense().cpu().double(), weight.double().permute(4, 3, 0, 1, 2), padding="same")
    return out.movedim(1, -1)[x.indices.cpu().long().unbind(1)]


@pytest.mark.parametrize("size", [(1, 1, 1), (3, 1, 3)])
def test_both_releases_checkpoints_load(size):
    x, weight, layer = (
        tensor(),
        torch.randn(*size, 4, 5),
        v1.SubMConv3d(4, 5, size, bias=False, use_hash=True),
    )
    layer.load_state_dict({"weight": weight})
    assert_close(layer(x).features, dense_conv(x, weight))
    newer = spconv.SubMConv3d(4, 5, size, bias=False)
    layer.load_state_dict(newer.state_dict())
    assert torch.equal(layer(x).features, newer(x).features)


@pytest.mark.parametrize("size", [(3, 1, 3), (3, 3, 3)])
def test_a_keys_first_layer_fixes_the_window(device, size):
    x = v1.SubMConv3d(4, 4, (1, 3, 3), indice_key="a").to(device)(tensor(device))
    weight, layer = torch.randn(*size, 4, 5), v1.SubMConv3d(4, 5, size, bias=False, indice_key="a")
    layer.load_state_dict({"weight": weight})
    assert_close(layer.to(device)(x).features, dense_conv(x, weight.flatten(0, 2)[:9].view(1, 3, 3, 4, 5)))


def test_what_has_no_one_meaning_is_refused():
    x = v1.SubMConv3d(4, 4, 3, indice_key="a")(tensor())
    with pytest.raises(ValueError, match="too few weights"):
        v1.SubMConv3d(4, 4, (1, 3, 3), indice_key="a")(x)
    with pytest.raises(ValueError, match="ignores the stride"):
        v1.SparseConv3d(4, 4, 1, 2)
    layer = v1.SubMConv3d(3, 3, 3, bias=False)
    layer.load_state_dict(layer.state_dict())
    with pytest.raises(ValueError, match="in different orders"):
        layer.load_state_dict({"weight": torch.randn(3, 3, 3, 3, 3)})


def test_features_can_be_assigned():
    x = tensor()
    y, before = x.shadow_copy(), x.dense()
    y.features = y.features.relu()
    assert torch.equal(y.dense(), before.relu()) and torch.equal(x.dense(), before)
