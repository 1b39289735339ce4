import pytest
import torch

import sparsepool as sp
from sparsepool.functional import lovasz_softmax_loss


def by_definition(logits, target):
    """The integral over all thresholds of 1 - IoU, when the rows with a greater error count as wrong."""
    losses = []
    for label in target.unique():
        truth = target == label
        errors = (truth.double() - logits.softmax(1)[:, label]).abs()
        levels = torch.cat([errors.new_zeros(1), errors.sort().values])
        wrong = errors > levels[:-1, None]
        losses.append(levels.diff() @ (wrong.sum(1).double() / (wrong | truth).sum(1)))
    return torch.stack(losses).mean()


def with_gradient(loss_of, logits, *arguments):
    logits = logits.detach().requires_grad_()
    loss = loss_of(logits, *arguments)
    return loss, torch.autograd.grad(loss, logits)[0]


def test_value_and_gradient_follow_the_definition(device):
    logits, target = 2 * torch.randn(200, 6, dtype=torch.float64), torch.randint(5, (200,))
    found = with_gradient(lovasz_softmax_loss, logits.to(device), target.to(device))
    torch.testing.assert_close(found, with_gradient(by_definition, logits, target), check_device=False)


def test_certain_predictions_give_one_minus_miou(dtype):
    target, predicted = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 2])
    x = sp.SparseTensor(200 * torch.eye(3, dtype=dtype)[predicted], torch.tensor([[0, i] for i in range(5)]))
    loss = lovasz_softmax_loss(x, target)
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(1 - (2 / 3 + 1 / 3) / 2)


def test_ignored_rows_take_no_part():
    logits, target = torch.randn(60, 4), torch.randint(-1, 4, (60,))
    kept = (target >= 0) & (target != 2)
    logits[~kept] = torch.nan
    loss, gradient = with_gradient(lovasz_softmax_loss, logits, target, 2)
    expected = with_gradient(lovasz_softmax_loss, logits[kept], target[kept])
    torch.testing.assert_close((loss, gradient[kept]), expected)
    assert not gradient[~kept].any()
    assert lovasz_softmax_loss(logits[~kept], target[~kept], 2) == 0
    assert lovasz_softmax_loss(logits[:0], target[:0]) == 0


def test_many_rows_keep_their_precision_and_their_bits(device):
    logits, target = torch.randn(100_000, 3, device=device), torch.randint(3, (100_000,), device=device)
    first, second, exact = (
        with_gradient(lovasz_softmax_loss, values, target)[1] for values in (logits, logits, logits.double())
    )
    assert torch.equal(first, second)
    assert (first - exact).norm() < 1e-4 * exact.norm()


def test_export_runs_on_another_size():
    class Loss(torch.nn.Module):
        def forward(self, logits, target):
            return lovasz_softmax_loss(logits, target)

    first, second = ((torch.randn(rows, 4), torch.randint(-1, 4, (rows,))) for rows in (9, 50))
    sizes = [{0: torch.export.Dim("rows", min=2, max=2**30)}] * 2
    exported = torch.export.export(Loss(), first, dynamic_shapes=sizes).module()
    torch.testing.assert_close(exported(*second), lovasz_softmax_loss(*second))


def test_bad_input_is_named():
    logits, target = torch.zeros(3, 2), torch.tensor([0, 1, 2])
    assert lovasz_softmax_loss(logits, target).isnan()
    with pytest.raises(ValueError, match="logits has shape"):
        lovasz_softmax_loss(logits[0], target)
    with pytest.raises(ValueError, match="target has shape"):
        lovasz_softmax_loss(logits, target[:2])
    with pytest.raises(TypeError, match="expected integer class labels"):
        lovasz_softmax_loss(logits, target.float())
