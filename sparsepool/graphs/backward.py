"""The autograd node that replays a backward graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsepool.graphs.cuda import CudaGraphs
from sparsepool.graphs.run import Run
from sparsepool.kernels.internals import copies_of, writes_to


class Backward:
    """A replayed forward pass whose activations wait in the graphs' memory. No replay may come first."""

    def __init__(
        self, run: Run, replay: Callable[[], None], graphs: CudaGraphs, weights: list[Tensor]
    ) -> None:
        self._held: tuple[Run, Callable[[], None], CudaGraphs] | None = run, replay, graphs
        self._weights, self._writes = weights, [*map(writes_to, weights)]

    @property
    def is_due(self) -> bool:
        return self._held is not None

    def attach(self, outputs: list[Tensor], leaves: Sequence[Tensor]) -> None:
        """Put the node behind those of the outputs that have a gradient."""
        assert self._held is not None
        run = self._held[0]
        roots = [outputs[place] for place in run.output_grads]
        attached = _Replayed.apply(self, roots, *[leaves[key] for key in run.grads])
        for place, output in zip(run.output_grads, attached, strict=True):
            outputs[place] = output

    def __call__(self, output_grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        if self._held is None or torch.is_grad_enabled():
            raise RuntimeError(
                "a graphed module takes one backward pass for each call, without create_graph, since the "
                "pass overwrites what it reads. Add the losses first, or call the model itself."
            )
        if self._writes != [*map(writes_to, self._weights)]:
            raise RuntimeError(
                "a parameter or buffer was changed in place between a graphed forward and its backward."
            )
        (run, replay, graphs), self._held = self._held, None
        graphs.follow_last_call()
        reached: set[int] = set()
        for (place, buffer), grad in zip(run.output_grads.items(), output_grads, strict=True):
            buffer.load_gradient(grad)
            reached |= set() if grad is None else run.keys_behind[place]
        replay()
        # Without a copy, `.grad` would be the graph's own memory, and could not accumulate.
        grads = zip(run.grads, copies_of([buffer.real() for buffer in run.grads.values()]), strict=True)
        # An optimiser would decay a weight whose gradient is 0, where it leaves one without any alone.
        return [grad if key in reached else None for key, grad in grads]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, outputs: list[Tensor], *leaves: Tensor) -> tuple:
        ctx.pass_back = backward
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        return None, None, *ctx.pass_back(grads)
