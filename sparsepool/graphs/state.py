"""All that a model's modules hold. A graph is valid for as long as none of it is replaced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.kernels.internals import hook_tables, member_tables, writes_to
from sparsepool.kernels.padding import refuse


class State:
    """Every call compares it with the model, so it keeps flat lists that `map` can walk without Python."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        modules = list(model.modules())
        self._tables = [table for module in modules for table in member_tables(module)]
        self._hooks, self._values = hook_tables(modules), self._present_values()
        places = [
            (table, name) for table in self._tables for name in table if isinstance(table[name], Tensor)
        ]
        self._homes, self._names = [table for table, _ in places], [name for _, name in places]
        self._placed: list[Tensor] = [table[name] for table, name in places]
        self.tensors = list({id(tensor): tensor for tensor in self._placed}.values())
        # `Module.to` gives a parameter other memory. These hold the old, so the address must change.
        self.aliases = [tensor.detach() for tensor in self.tensors]
        # A graph holds the values of those on the host, and not their addresses.
        self._on_host = [each for each in self.tensors if each.device != device and not each.is_inference()]
        self._facts = self._present_facts()

    def _present_values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _present_facts(self) -> list[Any]:
        return [
            *map(Tensor.data_ptr, self.tensors),
            *map(attrgetter("requires_grad"), self.tensors),
            *map(writes_to, self._on_host),
        ]

    def has_hooks(self) -> bool:
        return any(self._hooks)

    def holds(self) -> bool:
        if not all(map(is_, map(dict.get, self._homes, self._names), self._placed)):
            return False
        try:
            return self._present_values() == self._values and self._present_facts() == self._facts
        except (ValueError, RuntimeError):  # An array has taken the place of another value.
            return False

    @contextmanager
    def substituted(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The model holds these in the place of its own, as new leaves, and afterwards is as it was.

        With leaves of its own, a capture meets no hook on a parameter, and no node of another stream.
        """
        leaves = {}
        for own, new in zip(self.tensors, tensors, strict=True):
            leaf = nn.Parameter(new, requires_grad=False) if isinstance(own, nn.Parameter) else new.detach()
            leaves[id(own)] = leaf.requires_grad_() if own.requires_grad and torch.is_grad_enabled() else leaf
        before = [dict(table) for table in self._tables]
        for table, name, own in zip(self._homes, self._names, self._placed, strict=True):
            table[name] = leaves[id(own)]
        during = [dict(table) for table in self._tables]
        try:
            yield list(leaves.values())
            for table, expected in zip(self._tables, during, strict=True):
                for name in table.keys() | expected.keys():
                    if table.get(name) is not expected.get(name):
                        refuse(
                            f"its forward sets the attribute {name!r}, which a replay would not",
                            "Return the value, or update a buffer in place. If it is set only once, call the "
                            "model itself first",
                        )
        finally:
            for table, own_values in zip(self._tables, before, strict=True):
                for name in table.keys() - own_values.keys():
                    del table[name]
                table.update(own_values)
