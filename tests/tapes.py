"""CUDA graphs, imitated on the CPU: a tape replays the same calls on the same memory, without the model."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsepool.graphs import replayer
from sparsepool.kernels import backends
from sparsepool.kernels.internals import dispatch_modes, mode_at
from sparsepool.kernels.padding import Onlooker


def memory_of(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


def spoil(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 77)


class Tape(Onlooker):
    """As in a capture, no kernel runs and nothing is written in place. A replay spoils new memory first."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        call = functools.partial(func, *memory_of(args), **memory_of(kwargs))
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            self.calls.append(call)
            return kwargs.get("out", args[0]) if func._schema.returns else None
        result = func(*args, **kwargs)
        if "empty" in func.__name__:
            self.calls.append(functools.partial(spoil, result.data.zero_()))
        elif not (func.is_view or func._schema.is_mutable):
            self.calls.append(functools.partial(self.redo, call, memory_of(result)))
        return result

    @staticmethod
    def redo(call, results):
        for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for call in self.calls:
                call()


class Tapes:
    """What sparsepool.graphs.cuda.CudaGraphs is on a GPU."""

    are_in_use = staticmethod(bool)
    follow_last_call = staticmethod(bool)
    rehearsing = contextlib.nullcontext

    def __init__(self, device):
        pass

    def read_later(self, counts):
        return counts.tolist

    def capture(self, work):
        with torch.random.fork_rng([]), Tape() as tape:
            work()
        return tape.replay


def taped(kernel, **fields):
    if dispatch_modes() and isinstance(tape := mode_at(0), Tape):
        tape.calls.append(functools.partial(kernel, **fields))
    else:
        kernel(**fields)


def install(monkeypatch):
    bind = backends._bind

    def bind_taped(*target):
        exports = vars(bind(*target)).items()
        is_kernel = lambda name, each: callable(each) and name != "empty"  # noqa: E731
        return backends.Kernels(
            **{
                name: functools.partial(taped, each) if is_kernel(name, each) else each
                for name, each in exports
            }
        )

    monkeypatch.setattr(backends, "_bind", functools.cache(bind_taped))
    monkeypatch.setitem(replayer.GRAPHS, "cpu", Tapes)
