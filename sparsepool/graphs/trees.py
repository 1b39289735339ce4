"""A call's arguments or its result, taken apart into tensors, sites and all the rest."""

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsepool.rules.sites import Sites
from sparsepool.tensor import Parts

_CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)


class Tree(NamedTuple):
    layout: Hashable
    tensors: list[Tensor]
    homes: list[int | None]  # For a sparse tensor's features, the place of its sites.
    sites: list[Sites]  # None comes twice.
    owners: list[Any]


def take_apart(value: Any, owners: Sequence[Any] = ()) -> Tree:
    """The `owners` that are given keep their places."""
    tree = Tree(None, [], [], [], list(owners))
    return Tree(_layout_of(value, tree), *tree[1:])


def _place_in(known: list[Any], item: Any) -> int:
    for place, other in enumerate(known):
        if other is item:
            return place
    known.append(item)
    return len(known) - 1


def _layout_of(value: Any, tree: Tree, home: int | None = None) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        tree.tensors.append(value)
        tree.homes.append(home)
        return Tensor, len(tree.tensors) - 1
    if isinstance(value, _CONSTANTS):
        return kind, value
    if hasattr(kind, "_parts"):
        parts: Parts = value._parts()
        places = tuple([_place_in(tree.sites, sites) for sites in parts.sites])
        owner = None if parts.owner is None else _place_in(tree.owners, parts.owner)
        features, others = _layout_of(parts.features, tree, places[0]), _layout_of(parts.others, tree)
        return kind, (features, places, parts.layout, others, owner)
    if isinstance(value, dict):
        return kind, tuple([(key, _layout_of(each, tree)) for key, each in value.items()])
    if isinstance(value, tuple | list):
        return kind, tuple([_layout_of(each, tree) for each in value])
    raise TypeError(
        f"a graphed module cannot take or return a {kind.__name__}; expected sparse tensors, tensors, "
        "numbers and strings, alone or in tuples, lists and dicts."
    )


def put_together(layout: Any, tensors: Sequence[Tensor], sites: Sequence[Sites], owners: list[Any]) -> Any:
    """An owner that `owners` lacks is made anew, and added to it."""
    kind, content = layout
    if kind is Tensor:
        return tensors[content]
    if issubclass(kind, _CONSTANTS):
        return content
    if hasattr(kind, "_parts"):
        features, places, own, others, owner = content
        is_new = owner == len(owners)
        value = kind._from_parts(
            Parts(
                tensors[features[1]],
                tuple([sites[place] for place in places]),
                own,
                put_together(others, tensors, sites, owners),
                None if owner is None or is_new else owners[owner],
            )
        )
        if is_new:
            owners.append(value._parts().owner)
        return value
    if issubclass(kind, dict):
        return kind({key: put_together(each, tensors, sites, owners) for key, each in content})
    items = [put_together(each, tensors, sites, owners) for each in content]
    return kind._make(items) if hasattr(kind, "_make") else kind(items)
