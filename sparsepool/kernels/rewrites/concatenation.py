"""Under Inductor, convolutions on a GPU read the two parts of a `cat` where they lie, and it is never stored.

A plain call cannot do so: it does not know who else will read the result, or write to a part. The rewrite
comes after differentiation, so these operators need no derivatives.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sparsepool.kernels import conv
from sparsepool.kernels.backends import kernels_on, serves
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.internals import REWRITES, add_call
from sparsepool.kernels.operators import Operator, operator
from sparsepool.kernels.schema import flattened
from sparsepool.kernels.search import pair_fields, reading_of
from sparsepool.kernels.tables import Links

_NO_NORM = Norm(None, None, None, None, None, 0.0, 0.0, False)


def _can_stay_apart(head: Tensor) -> bool:
    return head.is_cuda and serves(head) and head.shape[1] % conv.ROW_MULTIPLE == 0


@operator(fake=lambda head, tail, *others: conv.fake_conv_norm(head, *others))
def conv_of_parts(
    head: Tensor,
    tail: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: Norm,
    links: Links,
    relu: bool,
) -> Tensor:
    """`conv_norm` of the joined parts or, for a norm without statistics, `conv`."""
    if _can_stay_apart(head):
        table = reading_of(links)
        return conv.dense(kernels_on(head), head, weight, table, False, bias, norm, residual, relu, tail)
    if norm.running_mean is None:
        return conv.conv.run(torch.cat([head, tail], 1), weight, bias, links)
    return conv.conv_norm.run(torch.cat([head, tail], 1), weight, bias, residual, norm, links, relu)


@operator(fake=lambda head, tail, grad, like, _: like.new_empty(like.shape))
def weight_grad_of_parts(head: Tensor, tail: Tensor, grad: Tensor, like: Tensor, links: Links) -> Tensor:
    """`conv_weight_grad` of the joined parts, for one group."""
    if not (_can_stay_apart(head) and head.shape[0] and grad.shape[0]):
        return conv.conv_weight_grad.run(torch.cat([head, tail], 1), grad, like, links, 1)
    pairs, shape = pair_fields(links), tuple(like.shape)
    return conv.dense_weight_grad(kernels_on(head), head, grad, pairs, shape, like.dtype, tail)


def _in_place_of(reader: Node, joined: Node) -> tuple[Operator, list[Any]] | None:
    """The operator that does a node's work from the parts, and its arguments after them."""
    if reader.kwargs or [place for place, each in enumerate(reader.args) if each is joined] != [0]:
        return None
    if reader.target is conv.conv_norm.registered:
        return conv_of_parts, conv.conv_norm.arguments_of(reader.args)[1:]
    if reader.target is conv.conv.registered:
        _, weight, bias, links, groups, backward = conv.conv.arguments_of(reader.args)
        if groups == 1 and not backward:
            return conv_of_parts, [weight, bias, None, _NO_NORM, links, False]
    if reader.target is conv.conv_weight_grad.registered:
        _, *others, groups = conv.conv_weight_grad.arguments_of(reader.args)
        if groups == 1:
            return weight_grad_of_parts, others
    return None


def _is_own(part: Node, like: Tensor) -> bool:
    """Whether it holds some of `like`'s channels, in memory that no write to the graph's inputs can reach."""
    value = part.meta["val"]
    source: Any = part.args[0] if part.target is getitem else part
    if source.op != "call_function" or getattr(source.target, "is_view", True) or value.dim() != 2:
        return False
    return value.dtype is like.dtype and isinstance(value.shape[1], int) and value.shape[1] > 0


def leave_apart(joined: Node) -> None:
    """Take a `cat` out of its graph, if convolutions alone read it."""
    parts: Any = joined.args[0]
    if joined.args[1:] not in ((1,), (-1,)) or len(parts) != 2:
        return
    calls = {reader: _in_place_of(reader, joined) for reader in joined.users}
    if not (calls and all(calls.values()) and all(_is_own(part, joined.meta["val"]) for part in parts)):
        return
    if not _can_stay_apart(parts[0].meta["val"]):
        return
    for reader, (new, others) in calls.items():  # type: ignore[misc]
        operands = flattened((*parts, *others))
        reader.replace_all_uses_with(add_call(reader, new.registered, operands, reader.meta["val"]))
        joined.graph.erase_node(reader)
    joined.graph.erase_node(joined)


REWRITES[torch.ops.aten.cat.default] = leave_apart
