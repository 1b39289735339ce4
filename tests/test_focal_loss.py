import math

import pytest
import torch
import torch.nn.functional as F
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.functional import sigmoid_focal_loss, softmax_focal_loss

reductions = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


def softmax_reference(
    logits, target, gamma=2.0, alpha=0.25, weight=None, reduction="mean", ignore_index=-100
):
    target = target.cpu().where(target.cpu() >= 0, ignore_index)
    entropy = F.cross_entropy(logits, target, reduction="none", ignore_index=ignore_index)
    counted = target != ignore_index
    losses = alpha * (1 - (-entropy).exp()).where(counted, 1) ** gamma * entropy
    if weight is not None:
        losses = losses * weight.cpu().double()[target * counted]
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum().clamp_min(1)}[reduction]


def sigmoid_reference(logits, targets, alpha, gamma, reduction):
    targets, p = targets.cpu().double(), logits.sigmoid()
    hit = p * targets + (1 - p) * (1 - targets)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (1 - hit) ** gamma
    if alpha >= 0:
        losses = losses * (alpha * targets + (1 - alpha) * (1 - targets))
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(losses.numel(), 1)}[reduction]


def assert_matches(function, reference, logits, *arguments, **options):
    exact = logits.detach().cpu().double().requires_grad_()
    loss, expected = function(logits, *arguments, **options), reference(exact, *arguments, **options)
    grad = torch.randn_like(loss)
    assert loss.dtype == torch.float32
    assert_close(loss, expected)
    (actual_grad,) = torch.autograd.grad(loss, logits, grad * 100)  # Out of float16's subnormal range.
    assert_close(actual_grad, torch.autograd.grad(expected, exact, grad.cpu().double() * 100)[0])


def random_logits(shape, device, dtype=torch.float32):
    return (2 * torch.randn(shape)).to(device, dtype).requires_grad_()


@reductions
@pytest.mark.parametrize(("rows", "classes"), [(0, 3), (1, 2), (129, 3), (700, 20), (129, 200), (9, 1501)])
def test_softmax_matches_cross_entropy(device, dtype, reduction, rows, classes):
    logits = random_logits((rows, classes), device, dtype)
    target = torch.randint(-1, classes, (rows,)).to(device)
    assert_matches(softmax_focal_loss, softmax_reference, logits, target, reduction=reduction)


@pytest.mark.parametrize("gamma", [0, 0.5, 1, 3.5])
@pytest.mark.parametrize("ignore_index", [2, 255])
def test_softmax_options(device, gamma, ignore_index):
    target = torch.tensor([0, 1, 2, 3, 4, -3, ignore_index]).repeat(20).to(device)
    options = gamma, 0.7, torch.rand(5).to(device), "mean", ignore_index
    assert_matches(softmax_focal_loss, softmax_reference, random_logits((140, 5), device), target, *options)


def test_softmax_of_over_a_million_rows_is_accurate_and_reproducible(device):
    logits, target = random_logits((1_100_000, 2), device), torch.randint(2, (1_100_000,)).to(device)
    assert_matches(softmax_focal_loss, softmax_reference, logits, target)
    assert torch.equal(softmax_focal_loss(logits, target), softmax_focal_loss(logits, target))


@reductions
def test_softmax_over_maps_and_unaligned_or_strided_rows(device, reduction):
    storage, target = random_logits(1 + 24 * 8, device)[1:], torch.randint(8, (48,)).to(device)[::2]
    for logits in storage.view(24, 8), storage.view(8, 24).T, storage.view(2, 8, 3, 4):
        labels = target.view(logits[:, 0].shape)
        assert_matches(softmax_focal_loss, softmax_reference, logits, labels, reduction=reduction)


def test_module_takes_a_sparse_tensor_and_any_integer_labels(device):
    x, target, weight = random_tensor(30, 4, (8, 8), device), torch.randint(4, (30,)), torch.rand(4)
    loss = sp.nn.FocalLoss(1.5, 0.5, weight, "sum", 3).to(device)(x, target.to(device, torch.uint8))
    assert_close(loss, softmax_reference(x.features.cpu().double(), target, 1.5, 0.5, weight, "sum", 3))


@pytest.mark.parametrize("ignored_logit", [0, math.nan, math.inf])
def test_ignored_label_gives_no_loss_and_no_gradient(device, ignored_logit):
    logits = torch.tensor([[0.0, 0], [0, ignored_logit]], device=device, requires_grad=True)
    loss = softmax_focal_loss(logits, torch.tensor([0, -1], device=device), reduction="none")
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.043322, 0], abs=1e-6)
    assert logits.grad[1].tolist() == [0, 0]


def test_mean_of_no_counted_rows_is_zero(device):
    logits = random_logits((3, 4), device)
    loss = softmax_focal_loss(logits, torch.full((3,), -100, device=device))
    loss.backward()
    assert loss.item() == 0 and not logits.grad.any()


@pytest.mark.parametrize("gamma", [0, 0.01, 0.5, 2])
def test_certain_rows_have_exact_losses_and_finite_gradients(device, dtype, gamma):
    logits = torch.tensor([[1024, -1024, 0], [1024, -1024, 0], [0, -math.inf, -math.inf]])
    logits = logits.to(device, dtype).requires_grad_()
    loss = softmax_focal_loss(logits, torch.tensor([0, 1, 0], device=device), gamma, 1, reduction="none")
    loss.sum().backward()
    assert_close(loss, torch.tensor([0, 2048, 0]))
    assert_close(logits.grad, torch.tensor([[0, 0, 0], [1, -1, 0], [0, 0, 0]]))


def test_one_class_has_no_loss(device):
    logits = random_logits((4, 1), device)
    loss = softmax_focal_loss(logits, torch.zeros(4, dtype=torch.long, device=device), gamma=0.5)
    loss.backward()
    assert loss.item() == 0 and not logits.grad.any()


@pytest.mark.parametrize("column", [0, 1])
def test_nan_logit_reaches_its_rows_loss_alone(device, column):
    logits = torch.zeros(2, 3, device=device)
    logits[0, column] = math.nan
    loss = softmax_focal_loss(logits, torch.tensor([0, 0], device=device), reduction="none")
    assert loss.isnan().tolist() == [True, False]


@pytest.mark.parametrize("label", [3, 2**32])
def test_label_past_the_last_class(device, label):
    logits, target = random_logits((3, 3), device), torch.tensor([0, label, 1], device=device)
    with pytest.raises(ValueError, match=f"label {label} at row 1"):
        sp.nn.FocalLoss()(logits, target)
    assert sp.nn.FocalLoss(check=False)(logits, target).isnan()
    unchecked = softmax_focal_loss(logits, target, weight=logits.new_ones(3), reduction="none", check=False)
    assert unchecked.isnan().tolist() == [False, True, False]


def test_second_derivatives(device):
    def slope(loss):
        return lambda x, *arguments: torch.autograd.grad(loss(x, *arguments), x, create_graph=True)[0]

    logits, target = random_logits((9, 4), device), torch.randint(-1, 4, (9,)).to(device)
    assert_matches(slope(softmax_focal_loss), slope(softmax_reference), logits, target)
    options = torch.rand(9, 4).to(device), 0.25, 2, "mean"
    assert_matches(slope(sigmoid_focal_loss), slope(sigmoid_reference), logits, *options)


def test_kernels_keep_no_softmax_for_backward():
    logits, saved = random_logits((1000, 200), "cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        softmax_focal_loss(logits, torch.randint(200, (1000,)))
    assert sum(part.nbytes for part in saved if part.data_ptr() != logits.data_ptr()) < logits.nbytes / 10


@reductions
@pytest.mark.parametrize("shape", [(0, 4), (), (129, 3), (2, 5, 512)])
@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2), (-1, 0), (1, 0.5)])
def test_sigmoid_matches_binary_cross_entropy(device, dtype, reduction, shape, alpha, gamma):
    targets = torch.tensor([1, 0, 0.3, 0.9])[torch.randint(4, shape)].to(
        device, dtype if gamma else torch.float32
    )
    logits = random_logits(shape, device, dtype)
    assert_matches(sigmoid_focal_loss, sigmoid_reference, logits, targets, alpha, gamma, reduction)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_sigmoid_of_certain_logits(device, gamma):
    logits = torch.tensor([0, 200.0, 200, -200, -200], device=device)[1:].requires_grad_()
    loss = sigmoid_focal_loss(logits, torch.tensor([True, False, True, False], device=device), -1, gamma)
    loss.sum().backward()
    assert_close(loss, torch.tensor([0, 200, 200, 0]))
    assert_close(logits.grad, torch.tensor([0, 1, -1, 0]))


def test_gradients_reach_class_weights_and_soft_targets(device):
    logits, weight = torch.zeros(1, 2, device=device), torch.ones(2, device=device, requires_grad=True)
    softmax_focal_loss(logits, torch.tensor([1], device=device), 0, 1, weight).backward()
    assert_close(weight.grad, torch.tensor([0, math.log(2)]))
    targets = torch.full((1, 2), 0.5, device=device, requires_grad=True)
    sigmoid_focal_loss(logits + 3, targets, -1, 0, "sum").backward()
    assert_close(targets.grad, torch.full((1, 2), -3))


@reductions
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_gradcheck(reduction, gamma):
    logits, target = random_logits((6, 4), "cpu", torch.float64), torch.tensor([0, 1, 2, 3, -1, 1])
    weight, targets = torch.rand(4), torch.rand(6, 4)
    assert torch.autograd.gradcheck(
        lambda x: softmax_focal_loss(x, target, gamma, 0.5, weight, reduction), logits
    )
    assert torch.autograd.gradcheck(lambda x: sigmoid_focal_loss(x, targets, 0.25, gamma, reduction), logits)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"logits": torch.zeros(3)}, ValueError),
        ({"logits": torch.zeros(3, 0)}, ValueError),
        ({"logits": torch.zeros(3, 2).long()}, TypeError),
        ({"target": torch.zeros(3)}, TypeError),
        ({"target": [0, 1, 0]}, TypeError),
        ({"target": torch.zeros(4).long()}, ValueError),
        ({"target": torch.zeros(3, device="meta").long()}, ValueError),
        ({"weight": torch.ones(3)}, ValueError),
        ({"gamma": -1}, ValueError),
        ({"alpha": math.nan}, ValueError),
        ({"reduction": "average"}, ValueError),
        ({"ignore_index": None}, TypeError),
    ],
)
def test_softmax_names_the_bad_argument(change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        softmax_focal_loss(**{"logits": torch.zeros(3, 2), "target": torch.zeros(3).long()} | change)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"targets": torch.zeros(3)}, ValueError),
        ({"targets": torch.zeros(3, 2, dtype=torch.complex64)}, TypeError),
        ({"alpha": 2}, ValueError),
        ({"gamma": -1}, ValueError),
    ],
)
def test_sigmoid_names_the_bad_argument(change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        sigmoid_focal_loss(**{"inputs": torch.zeros(3, 2), "targets": torch.zeros(3, 2)} | change)
