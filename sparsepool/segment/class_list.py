"""From `--classes` and the training scans' labels to a model's classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsepool.data import Classes
from sparsepool.data.classes import BENCHMARKS, LARGEST_ID
from sparsepool.data.folders import ends_with
from sparsepool.data.formats import las
from sparsepool.data.layouts import usual_classes

from .options import Source

_IGNORE = "ignore"
_LAS_NAMES = {
    1: "other", 2: "ground", 3: "low vegetation", 4: "medium vegetation", 5: "high vegetation",
    6: "building", 7: "low noise", 9: "water", 10: "rail", 11: "road", 17: "bridge", 18: "high noise",
}  # fmt: skip
_MOST_CLASSES = 256  # more are likely to be instance numbers
_MOST_LEFT_OUT, _MOST_LEFT_OUT_BY_BENCHMARK = 0.2, 0.5  # shares of the labelled points


class ClassList(NamedTuple):
    """What `--classes` says, before the scans have been read."""

    text: str
    named: Classes
    ignored: tuple[int, ...] = ()
    rest: str | None = None  # the name after `*=`
    is_benchmark: bool = False


def usual_list(sources: Sequence[Source]) -> str | None:
    """The name of the benchmark that all scans are from."""
    found = {usual_classes(source) if isinstance(source, Path) else None for source in sources}
    return next((name for name, classes in BENCHMARKS.items() if found == {classes}), None)


def list_from_labels(labels: Counter[int]) -> str:
    ids = sorted(number for number in labels if 0 <= number <= LARGEST_ID)
    if not 2 <= len(ids) <= _MOST_CLASSES:
        raise ValueError(
            f"expected 2 to {_MOST_CLASSES} classes in the training scans, found {len(ids)}. "
            "Check their labels, or name the classes with --classes"
        )
    return ",".join(map(str, ids))


def parse_list(text: str, sources: Sequence[Source]) -> ClassList:
    """A benchmark's name, or entries such as `6` and `3+4+5=vegetation`. Either may have a `*=NAME`."""
    entries = [tuple(word.strip() for word in entry.partition("=")[::2]) for entry in text.split(",")]
    rests = [name for ids, name in entries if ids == "*"]
    entries = [entry for entry in entries if entry[0] != "*"]
    is_benchmark = len(entries) == 1 and entries[0][0].lower() in BENCHMARKS and not entries[0][1]
    is_ids = all(word.strip().isdecimal() for ids, _ in entries for word in ids.split("+"))
    if not (is_benchmark or is_ids) or len(rests) > 1 or "" in rests:
        raise ValueError(
            f"--classes must be {', '.join(BENCHMARKS)} or ids such as 2=ground,3+4+5=vegetation, "
            f"with at most one *=NAME or *=ignore; got {text!r}"
        )
    rest = rests[0] if rests else None
    if is_benchmark:
        return ClassList(text, BENCHMARKS[entries[0][0].lower()], rest=rest, is_benchmark=True)

    groups: dict[str, list[int]] = {}
    for ids, name in entries:
        numbers = [int(word) for word in ids.split("+")]
        groups.setdefault(name or _name(numbers[0], sources), []).extend(numbers)
    counts = Counter(number for numbers in groups.values() for number in numbers)
    if repeated := [number for number, count in counts.items() if count > 1]:
        raise ValueError(f"the ids in --classes must be different, but {repeated[0]} is there twice")
    ignored = tuple(groups.pop(_IGNORE, ()))
    if not groups:
        raise ValueError(f"--classes must give at least one class its id, got {text!r}")
    merged = tuple((further, main) for main, *others in groups.values() for further in others)
    return ClassList(
        text, Classes(tuple(ids[0] for ids in groups.values()), tuple(groups), merged), ignored, rest
    )


def settle(wanted: ClassList, labels: Counter[int]) -> Classes:
    """Give `*` its ids. Without it, refuse to leave out so much that the scores would mislead."""
    named = wanted.named
    count_classes(labels, named, "training")
    seen = np.array(sorted(number for number in labels if 0 <= number <= LARGEST_ID), np.int64)
    unnamed = [int(number) for number in seen[named.index(seen) < 0] if number not in wanted.ignored]
    if wanted.rest is None:
        share = sum(labels[number] for number in unnamed) / sum(labels[number] for number in seen)
        if share > (_MOST_LEFT_OUT_BY_BENCHMARK if wanted.is_benchmark else _MOST_LEFT_OUT):
            raise ValueError(
                f"--classes {wanted.text} leaves out {share:.0%} of the labelled points, with the ids "
                f"{_listed(unnamed)}. They would be written as other classes and never scored. "
                "End the list with *=other to learn them as one class, or with *=ignore"
            )
    if wanted.rest in (None, _IGNORE) or not (unnamed or wanted.rest in named.names):
        return named
    if wanted.rest not in named.names:
        named = Classes((*named.ids, unnamed.pop(0)), (*named.names, wanted.rest), named.merged)
    main = named.ids[named.names.index(wanted.rest)]
    if wanted.ignored:  # `rest` would take these too.
        return replace(named, merged=(*named.merged, *((number, main) for number in unnamed)))
    return replace(named, rest=main)


def count_classes(labels: Counter[int], classes: Classes, role: str) -> np.ndarray:
    """The points of each class. There must be some."""
    places = classes.index(np.array(list(labels), np.int64))
    counts = np.bincount(places + 1, list(labels.values()), len(classes) + 1)[1:]
    if not counts.any():
        raise ValueError(
            f"no point of the {role} scans is in one of the classes {_listed(classes.ids)}; "
            f"their labels are {_listed(sorted(labels))}. See --classes"
        )
    return counts


def _name(number: int, sources: Sequence[Source]) -> str:
    is_las = all(isinstance(source, Path) and ends_with(source, *las.SUFFIXES) for source in sources)
    return _LAS_NAMES[number] if is_las and number in _LAS_NAMES else f"class {number}"


def _listed(ids: Sequence[int]) -> str:
    return ",".join(map(str, ids[:24])) + (",..." if len(ids) > 24 else "")
