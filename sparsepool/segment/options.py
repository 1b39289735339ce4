"""How an option is declared: once, as a dataclass's field, for keywords, the command line and TOML files.

A field's `parse` takes the command line's text or a value of Python's, and refuses what does not fit.
"""

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, field, fields
from pathlib import Path
from typing import Any, TypeVar

from sparsepool.data import Cloud

T = TypeVar("T")
Parse = Callable[[Any], Any]
Source = Path | Cloud  # a scan


class Expected(ValueError):
    """Raised by a parser, with what it would have taken."""


def option(default: Any, parse: Parse, summary: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"parse": parse, "summary": summary, "metavar": metavar})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_value(declared: Field, value: Any) -> Any:
    try:
        return declared.metadata["parse"](value)
    except Expected as expected:
        raise ValueError(f"expected {expected}, got {value!r}") from None


def parse_options(groups: Sequence[type], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, over those in the file `config`. None counts as not given."""
    declared = {each.name: each for group in groups for each in fields(group)}
    if unknown := given.keys() - declared.keys() - {"config"}:
        raise TypeError(f"there is no option {min(unknown)!r}; the options are {', '.join(declared)}")
    values = {} if given.get("config") is None else _read_config(Path(given["config"]), declared)
    for name, value in given.items():
        if name != "config" and value is not None:
            try:
                values[name] = parse_value(declared[name], value)
            except ValueError as error:
                raise ValueError(f"{flag(name)}: {error}") from None
    return values


def chosen(group: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: values[each.name] for each in fields(group) if each.name in values}


def build(group: type[T], values: Mapping[str, Any]) -> T:
    return group(**chosen(group, values))


def _read_config(file: Path, declared: Mapping[str, Field]) -> dict[str, Any]:
    """Its paths start from its own folder."""
    import tomlkit

    try:
        table = tomlkit.parse(file.read_text(encoding="utf-8-sig")).unwrap()
    except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise ValueError(f"{file}: it is no TOML file: {error}") from None
    values = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in declared:
            raise ValueError(f"{file}: there is no option {key!r}. See --help")
        try:
            value = parse_value(declared[name], value)
        except ValueError as error:
            raise ValueError(f"{file}: {key}: {error}") from None
        if declared[name].metadata["parse"] is sources:
            value = tuple(file.parent / each for each in value)
        values[name] = file.parent / value if isinstance(value, Path) else value
    return values


def as_toml(values: Mapping[str, Any]) -> str:
    """What `config` reads. Scans that were given in memory have no such form, and are left out."""
    import tomlkit

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(each) for each in value if not isinstance(each, Cloud)]
        return os.path.abspath(value) if isinstance(value, Path) else value

    return tomlkit.dumps({name: plain(value) for name, value in values.items() if value is not None})


def number(kind: type, expected: str, fits: Callable[[float], bool]) -> Parse:
    def parse(value: Any) -> Any:
        takes = (str, numbers.Integral if kind is int else numbers.Real)
        try:
            if isinstance(value, takes) and not isinstance(value, bool) and fits(kind(value)):
                return kind(value)
        except ValueError:
            pass
        raise Expected(expected)

    return parse


COUNT = number(int, "a whole number from 1 up", lambda value: 1 <= value < 2**31)
WHOLE = number(int, "a whole number from 0 up", lambda value: 0 <= value < 2**63)
POSITIVE = number(float, "a number above 0", lambda value: 0 < value < math.inf)
AMOUNT = number(float, "a number from 0 up", lambda value: 0 <= value < math.inf)
SHARE = number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def one_of(*choices: str) -> Parse:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise Expected(f"one of {', '.join(choices)}")
        return value

    return parse


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise Expected("true or false")
    return value


def text(value: Any) -> str:
    """A list becomes its entries, with commas between them."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise Expected("a path")
    return Path(value)


def sources(value: Any) -> tuple[Source, ...]:
    """A path or a Cloud, or several."""
    several = hasattr(value, "__iter__") and not isinstance(value, str)
    return tuple(each if isinstance(each, Cloud) else path(each) for each in (value if several else [value]))


def parse_scans(value: Any) -> tuple[Source, ...]:
    try:
        return sources(value)
    except Expected:
        raise TypeError(
            f"scans is a {type(value).__name__}; expected paths or sparsepool.data.Clouds"
        ) from None
