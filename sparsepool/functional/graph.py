"""What an autograd node needs when its graph is retained, or differentiated again."""

from collections.abc import Callable

import torch
from torch import Tensor

# Attributes of a `ctx` outlive backward, and would keep the tables for as long as the user keeps the loss.
# A node deletes them, unless this says that it may be run again.
graph_is_retained: Callable[[], bool] = getattr(
    torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True
)


def differentiable_gradient(twin: Callable[..., Tensor], grad: Tensor, x: Tensor, *others: object) -> Tensor:
    """For a backward pass under `create_graph`: the gradient by `x` through a kernel's portable twin."""
    return torch.autograd.grad(twin(x, *others), x, grad, create_graph=True)[0]
