"""Across ranks, the norm is tested in test_sync_batch_norm.py."""

import math

import pytest
import torch
from tolerance import assert_close

import sparsepool as sp
from sparsepool.compat import mmcv


@pytest.mark.parametrize(("reduction", "expected"), [("none", [1, 0, 3, 0]), ("sum", 4), ("mean", 1)])
def test_focal_mean_counts_ignored_rows(device, reduction, expected):
    logits, target = torch.zeros(4, 2, device=device), torch.tensor([0, -1, 1, -1], device=device)
    loss = mmcv.SoftmaxFocalLoss(2, 0.5, torch.tensor([1.0, 3]), reduction).to(device)
    assert list(loss.state_dict()) == ["weight"]
    assert_close(loss(logits, target), torch.tensor(expected) * math.log(2) / 8)


def test_focal_mean_of_no_rows_is_zero():
    assert mmcv.softmax_focal_loss(torch.zeros(0, 3), torch.zeros(0).long()) == 0


@pytest.mark.parametrize("psa_type", ["collect", "distribute"])
def test_psa_mask(psa_type):
    x = torch.randn(2, 6, 4, 5)
    assert torch.equal(
        mmcv.PSAMask(psa_type=psa_type, mask_size=(2, 3))(x), sp.nn.PSAMask(psa_type, (2, 3))(x)
    )
    with pytest.raises(TypeError, match=r"mask_size .* None"):
        mmcv.PSAMask(psa_type)(x)


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}])
def test_norm_on_one_process_has_torchs_state_and_results(device, options):
    norm, expected = mmcv.SyncBatchNorm(5, **options), torch.nn.BatchNorm2d(5, **options).double()
    expected.load_state_dict(norm.state_dict())
    assert dict(norm.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    for training in True, True, False:
        x = torch.randn(3, 5, 4, 2)
        assert_close(norm.to(device).train(training)(x.to(device)), expected.train(training)(x.double()))


def test_norm_starts_with_uniform_weights_and_survives_torchs_conversion():
    norm = mmcv.SyncBatchNorm(1000)
    assert 0 <= norm.weight.min() < 0.1 < 0.9 < norm.weight.max() < 1
    assert torch.nn.SyncBatchNorm.convert_sync_batchnorm(norm) is norm


def test_bad_modes():
    with pytest.raises(ValueError, match="stats_mode"):
        mmcv.SyncBatchNorm(4, stats_mode="n")
    with pytest.raises(ValueError, match="psa_type"):
        mmcv.PSAMask("gather", 3)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_sigmoid_focal_loss_takes_labels_with_a_background(device, reduction):
    logits, target, weight = torch.randn(4, 3), torch.tensor([2, 3, 0, 1]), torch.tensor([2.0, 3, 5])
    p, is_class = logits.double().sigmoid(), torch.eye(4)[target, :3] > 0
    expected = -torch.where(is_class, 0.3 * (1 - p) ** 1.5 * p.log(), 0.7 * p**1.5 * (1 - p).log())
    expected = expected * torch.tensor([[5], [1], [2], [3]])
    layer = mmcv.SigmoidFocalLoss(1.5, 0.3, weight, reduction).to(device)
    reduced = {"none": expected, "sum": expected.sum(), "mean": expected.sum() / 4}[reduction]
    assert_close(layer(logits.to(device), target.to(device)), reduced)
