"""Writing labelled scans."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from . import layouts, rewriting
from .atomic import atomically
from .classes import Classes
from .cloud import Cloud
from .folders import child, ends_with
from .formats import las, ply
from .formats.columns import Columns
from .formats.names import is_known, standard_names
from .predictions import CLASSES, predicted_fields
from .reading import field_names, named_in_errors

LABEL_SUFFIXES = (".ply", *las.SUFFIXES, ".label", ".txt", ".npy")
_WITH_FIELDS = (".ply", *las.SUFFIXES)
_LARGEST_SHORT = 65535


def check_writable(
    path: Path, source: Path, classes: Classes, *, field: str | None = None, extra: Collection[str] = ()
) -> None:
    """Refuse at once what `write_labels` could not do."""
    suffix = path.suffix.lower()
    if suffix not in LABEL_SUFFIXES:
        raise ValueError(f"{path}: the output must end in one of {', '.join(LABEL_SUFFIXES)}")
    if ends_with(path, layouts.COPC):
        raise ValueError(f"{path}: the copy has no COPC index, so its name must end in plain .laz")
    if suffix == ".txt" and ends_with(source, layouts.VERTICES):
        raise ValueError(
            f"{source}: VoteNet's scans are cut to random points, so they give no benchmark file"
        )
    if owner := layouts.owner_of(path):
        raise ValueError(f"{path}: a file there would be read as the truth of {owner}. Choose another folder")
    largest = _LARGEST_SHORT - 1 if suffix == ".label" else max(classes.ids)
    if suffix in las.SUFFIXES and field is None:
        with named_in_errors(source):
            largest = las.largest_class(source) if ends_with(source, *las.SUFFIXES) else 255
    if max(classes.ids) > largest:
        raise ValueError(
            f"{path}: its format holds classes up to {largest}, not {max(classes.ids)}. "
            "Write .ply, or name a field for the classes"
        )
    if names := [*([] if field is None else [field]), *extra]:
        _check_new_fields(path, source, names)


def write_labels(
    path: Path,
    source: Path,
    cloud: Cloud,
    labels: np.ndarray,
    classes: Classes,
    *,
    keep: np.ndarray | None = None,
    field: str | None = None,
    extra: Mapping[str, np.ndarray] | None = None,
    colors: np.ndarray | None = None,
) -> None:
    """Write a class id for each row of `source`, whose points are `cloud`.

    Args:
        labels: `[N]`, ids of `classes`.
        keep: bool `[N]`, the points that keep the class that they have in `source`.
        field: a new field for the ids, which leaves the source's own classes as they are.
        extra: further new fields, each `[N]`.
        colors: `[classes, 3]` from 0 to 1, to paint a PLY file whose source has no colours.
    """
    extra = dict(extra or {})
    check_writable(path, source, classes, field=field, extra=extra)
    suffix = path.suffix.lower()
    unlabelled = 0 if classes.index(np.array([0]))[0] < 0 else -1
    if keep is not None:
        labels = np.where(keep, unlabelled if cloud.labels is None else cloud.labels, labels)
    if cloud.finite is not None and suffix not in las.SUFFIXES:  # LAS has no place for a row without a point.
        labels = _spread(labels.astype(np.int32), cloud.finite, unlabelled)
        extra = {name: _spread(values, cloud.finite, 0) for name, values in extra.items()}

    with atomically(path) as partial, named_in_errors(source), partial.open("w+b") as file:
        if suffix == ".label":
            file.write((labels.astype("<u4") & _LARGEST_SHORT).data)
        elif suffix == ".txt":
            np.savetxt(file, labels, "%d")
        elif suffix == ".npy":
            # np.save would hand the file to C, which loses the cause of a failed write.
            labels = np.ascontiguousarray(labels, np.int32)
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(labels))
            file.write(labels.data)
        else:
            fits = labels.min() >= 0 and max(labels.max(), *classes.ids) <= _LARGEST_SHORT
            new = {
                CLASSES if field is None else field: labels.astype(np.uint16 if fits else np.int32),
                **extra,
            }
            if suffix == ".ply":
                rewriting.to_ply(
                    source, file, new, None if colors is None else _paint(labels, classes, colors)
                )
            else:
                rewriting.to_las(source, file, new, compress=suffix == ".laz")
                _copy_waveforms(source, path)


def write_scannet(folder: str | os.PathLike[str], name: str, cloud: Cloud) -> None:
    """Write a cloud with colours as the scan `name` of a ScanNet download in `folder`. It gets no faces."""
    if cloud.colors is None:
        raise ValueError("cloud must have colors, as ScanNet's scans do")
    if cloud.labels is not None and ((cloud.labels < 0) | (cloud.labels > _LARGEST_SHORT)).any():
        raise ValueError(
            f"cloud's labels must be from 0 to {_LARGEST_SHORT}, "
            f"got {cloud.labels.min()} to {cloud.labels.max()}"
        )
    if not ((cloud.colors >= 0) & (cloud.colors <= 1)).all():
        raise ValueError(
            f"cloud's colors must be from 0 to 1, got {cloud.colors.min()} to {cloud.colors.max()}"
        )
    columns = dict(zip("xyz", cloud.points.T.astype(np.float32), strict=True))
    columns |= rewriting.color_bytes(cloud.colors) | {"alpha": np.full(len(cloud), 255, np.uint8)}
    meshes = {layouts.MESH: columns}
    if cloud.labels is not None:
        meshes[layouts.LABELLED_MESH] = columns | {"label": cloud.labels.astype(np.uint16)}
    for ending, properties in meshes.items():
        with atomically(Path(folder, "scans", name, name + ending)) as partial, partial.open("wb") as file:
            ply.write(file, ply.Ply([ply.Element("vertex", len(cloud), {**properties})]))


def _check_new_fields(path: Path, source: Path, names: list[str]) -> None:
    if not ends_with(path, *_WITH_FIELDS):
        raise ValueError(f"{path}: this format has no room for {names[0]}. Write {', '.join(_WITH_FIELDS)}")
    with named_in_errors(source):
        taken = set(field_names(source)) - set(predicted_fields(source))
    if ends_with(path, *las.SUFFIXES) and not ends_with(source, *las.SUFFIXES):
        taken.update(las.new_field_names())
    for name in names:
        if not re.fullmatch(r"[A-Za-z]\w{0,31}", name, re.ASCII):
            raise ValueError(
                f"a field's name must be a letter and up to 31 letters, digits or _, got {name!r}"
            )
        if is_known(*standard_names([name])):
            raise ValueError(
                f"a field named {name} would be read back as the scan's own. Choose another name"
            )
        if name.lower() in taken:
            raise ValueError(f"{source}: it has a field {name} already, which {path.name} would lose")
        taken.add(name.lower())


def _copy_waveforms(source: Path, path: Path) -> None:
    """A LAS file finds waveforms that it does not hold itself in the .wdp file of its own name."""
    waveforms = child(source.parent, source.stem + ".wdp")
    if waveforms and ends_with(source, *las.SUFFIXES):
        copy = path.with_suffix(waveforms.suffix)
        if copy.resolve() != waveforms.resolve():
            with atomically(copy) as partial, waveforms.open("rb") as old, partial.open("wb") as new:
                shutil.copyfileobj(old, new)


def _paint(labels: np.ndarray, classes: Classes, colors: np.ndarray) -> Columns:
    """Each point's red, green and blue. A point in no class is grey."""
    places = classes.index(labels)
    return {name: row[places] for name, row in rewriting.color_bytes(np.vstack([colors, [0.5] * 3])).items()}


def _spread(values: np.ndarray, finite: np.ndarray, fill: float) -> np.ndarray:
    rows = np.full(len(finite), fill, values.dtype)
    rows[finite] = values
    return rows
