"""`MinkowskiFunctional`: torch's functions, applied to a tensor's features."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from sparsepool.compat.minkowski._rows import check_rows


def _on_rows(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda input, *args, **kwargs: check_rows(input)._like(function(input._F, *args, **kwargs))


def relu(input: Any, inplace: bool = False) -> Any:
    return check_rows(input)._rectified(inplace)


def _loss(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, *args, **kwargs: function(check_rows(input)._F, *args, **kwargs)


alpha_dropout = _on_rows(functional.alpha_dropout)
batch_norm = _on_rows(functional.batch_norm)
celu = _on_rows(functional.celu)
dropout = _on_rows(functional.dropout)
elu = _on_rows(functional.elu)
gelu = _on_rows(functional.gelu)
glu = _on_rows(functional.glu)
gumbel_softmax = _on_rows(functional.gumbel_softmax)
hardshrink = _on_rows(functional.hardshrink)
hardsigmoid = _on_rows(functional.hardsigmoid)
hardswish = _on_rows(functional.hardswish)
hardtanh = _on_rows(functional.hardtanh)
leaky_relu = _on_rows(functional.leaky_relu)
linear = _on_rows(functional.linear)
log_softmax = _on_rows(functional.log_softmax)
logsigmoid = _on_rows(functional.logsigmoid)
normalize = _on_rows(functional.normalize)
prelu = _on_rows(functional.prelu)
relu6 = _on_rows(functional.relu6)
rrelu = _on_rows(functional.rrelu)
selu = _on_rows(functional.selu)
sigmoid = _on_rows(functional.sigmoid)
silu = _on_rows(functional.silu)
softmax = _on_rows(functional.softmax)
softmin = _on_rows(functional.softmin)
softplus = _on_rows(functional.softplus)
softshrink = _on_rows(functional.softshrink)
softsign = _on_rows(functional.softsign)
tanh = _on_rows(functional.tanh)
tanhshrink = _on_rows(functional.tanhshrink)
threshold = _on_rows(functional.threshold)

binary_cross_entropy = _loss(functional.binary_cross_entropy)
binary_cross_entropy_with_logits = _loss(functional.binary_cross_entropy_with_logits)
cross_entropy = _loss(functional.cross_entropy)
hinge_embedding_loss = _loss(functional.hinge_embedding_loss)
kl_div = _loss(functional.kl_div)
l1_loss = _loss(functional.l1_loss)
mse_loss = _loss(functional.mse_loss)
multi_margin_loss = _loss(functional.multi_margin_loss)
multilabel_margin_loss = _loss(functional.multilabel_margin_loss)
multilabel_soft_margin_loss = _loss(functional.multilabel_soft_margin_loss)
nll_loss = _loss(functional.nll_loss)
poisson_nll_loss = _loss(functional.poisson_nll_loss)
smooth_l1_loss = _loss(functional.smooth_l1_loss)
soft_margin_loss = _loss(functional.soft_margin_loss)
