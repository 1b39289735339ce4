"""From a function's annotations to torch's schema. A named tuple becomes one argument for each field."""

import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
}


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def declared(annotations: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, kind in annotations.items():
        if _is_record(kind):
            yield from declared(typing.get_type_hints(kind), f"{prefix}{name}_")
        else:
            yield f"{_TYPES[kind]} {prefix}{name}"


def marked_written(declarations: Iterable[str], names: Sequence[str]) -> list[str]:
    return [
        text.replace("Tensor", f"Tensor(a{place}!)") if text.split()[1] in names else text
        for place, text in enumerate(declarations)
    ]


def layout_of(kinds: Iterable[Any]) -> tuple[Any, ...]:
    """For each value, None or else its named tuple with that one's layout."""
    return tuple(
        (kind, layout_of(typing.get_type_hints(kind).values())) if _is_record(kind) else None
        for kind in kinds
    )


def flattened(values: Iterable[Any]) -> list[Any]:
    """It reads no layout, which a compiled program would check before each run."""
    flat = []
    for value in values:
        flat += flattened(value) if isinstance(value, tuple) and _is_record(value) else [value]
    return flat


def _folds(layout: tuple[Any, ...], start: int) -> Iterator[tuple[slice, type]]:
    """Where each named tuple's fields lie, once all before it and inside it have been folded into one."""
    for place, record in enumerate(layout, start):
        if record is not None:
            yield from _folds(record[1], place)
            yield slice(place, place + len(record[1])), record[0]


def nester(declarations: list[str], layout: tuple[Any, ...]) -> Callable[[Iterable[Any]], list[Any]]:
    """The way back from `flattened`. A compiled program takes it for every call, so it is worked out once."""
    lists, folds = [place for place, text in enumerate(declarations) if "[]" in text], list(_folds(layout, 0))

    def nested(flat: Iterable[Any]) -> list[Any]:
        values = list(flat)
        for place in lists:
            values[place] = tuple(values[place])
        for fields, record in folds:
            values[fields] = [tuple.__new__(record, values[fields])]
        return values

    return nested


# Torch's compilers take no optional results. No operator gives booleans, so those stand for None.
def without_none(result: Any, empty: Callable[..., Tensor]) -> Any:
    if not isinstance(result, tuple):
        return result
    return tuple([empty((0,), (1,), torch.bool) if part is None else part for part in result])


def with_none(result: Any, kind: Any) -> Any:
    if not _is_record(kind):
        return result
    return kind(*[None if part.dtype == torch.bool else part for part in result])
