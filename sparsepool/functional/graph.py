"""What an autograd node may let go of after backward."""

from collections.abc import Callable

import torch

# Attributes of a `ctx` outlive backward, and would keep the tables for as long as the user keeps the loss.
# A node deletes them, unless this says that it may be run again.
graph_is_retained: Callable[[], bool] = getattr(
    torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True
)
