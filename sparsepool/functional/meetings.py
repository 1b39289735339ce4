"""Where two gradients of one tensor meet, the convolution that computes the second adds the first to it.

In a residual block, autograd would take a pass of its own for that sum. The norm that adds the residual sees
both ways back to the block's input, so it arranges the meeting.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsepool.kernels.internals import current_stream_handle, final_pass_id, is_compilers_note
from sparsepool.kernels.tracing import between_graphs

Edge = tuple[Any, int]  # A node, and which of its results.

# A convolution's node has one: for each backward pass, the first gradient once it has come.
Meetings = dict[int, list[Tensor]]

_MOST_NODES = 4  # on either way back: two convolutions and their norms


def _stream_of(tensor: Tensor) -> int:
    return current_stream_handle(tensor.get_device()) if type(tensor) is Tensor and tensor.is_cuda else 0


def _register_hook(node: Any, hook: Callable) -> Any:
    """A hook must see the node's own gradients, so the node takes no part."""
    if not is_compilers_note(hook):
        node.stream = None
    return super(type(node), node).register_hook(hook)


def admit(node: Any, features: Tensor, *_: object) -> None:
    """For the node of a norm, whose first input is `features`."""
    node.stream = _stream_of(features)
    if type(node).register_hook is not _register_hook:
        type(node).register_hook = _register_hook


def admit_conv(node: Any, features: Tensor, *_: object) -> None:
    admit(node, features)
    node.meetings = {}


def _this_pass() -> int:
    """Negative if the node is differentiated or traced. In a retained graph, gradients could pile up."""
    return -1 if torch.is_grad_enabled() or is_dynamo_compiling() else final_pass_id()


def _convolutions(node: Any, key: int, stream: int) -> Iterator[tuple[Meetings, Edge]]:
    """Those that are free to meet, from `node` back along the first inputs, each with what it reads."""
    for _ in range(_MOST_NODES):
        if node is None or not (edges := node.next_functions) or edges[0][0] is None:
            return
        meetings = getattr(node, "meetings", None)
        if meetings is not None and node.stream == stream and key not in meetings:
            yield meetings, edges[0]
        node = edges[0][0]


def hand_on(node: Any, place: int, grad: Tensor | None) -> Tensor | None:
    """The gradient of the residual, which is the node's tensor at `place`. None if a convolution takes it."""
    if grad is None or (key := _this_pass()) < 0 or node.stream is None:
        return grad
    residual, stream, readers = node.next_functions[place], node.stream, {}
    for meetings, edge in _convolutions(node, key, stream):
        if edge == residual:
            meetings[key] = [grad]
            return None
        readers[edge] = meetings
    for meetings, edge in _convolutions(residual[0], key, stream):  # of a shortcut
        if readers.get(edge, meetings) is not meetings:
            meetings[key] = readers[edge][key] = []
            break
    return grad


def meet(node: Any, gradient: Callable[[Tensor | None], Tensor]) -> Tensor | None:
    """What a convolution's node returns for its features. `gradient(added)` computes that, plus `added`."""
    if not getattr(node, "meetings", None):
        return gradient(None)
    if is_dynamo_compiling():  # It may have passed over the node that arranged one.
        return between_graphs(meet, node, gradient)
    if (meeting := node.meetings.pop(final_pass_id(), None)) is None:
        return gradient(None)
    if meeting:
        return gradient(meeting.pop())
    meeting.append(gradient(None))
    return None
