"""Where each scan's labels go."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from sparsepool.data.folders import ends_with
from sparsepool.data.formats import las
from sparsepool.data.layouts import VERTICES, is_scannet, scan_name
from sparsepool.data.writing import LABEL_SUFFIXES


def output_paths(
    scans: Sequence[Path], out: Path, suffix: str | None, *, with_fields: bool = False
) -> list[Path]:
    """`out` is the file for a single scan, or else a folder. In a folder the files end in `suffix`."""
    is_file = out.suffix.lower() in LABEL_SUFFIXES or (out.suffix and len(scans) == 1 and suffix is None)
    if is_file and not out.is_dir():
        if len(scans) > 1:
            raise ValueError(f"{out}: there are {len(scans)} scans, so --out must be a folder; see --format")
        if suffix not in (None, out.suffix.lower()):
            raise ValueError(f"{out}: --format is {suffix}, so --out must end in that or be a folder")
        return [out]
    scans = [Path(os.path.abspath(scan)) for scan in scans]
    names = [_name(scan, suffix or _usual_suffix(scan, with_fields)) for scan in scans]
    if len(set(names)) < len(names):  # Equal names in different folders keep their folders.
        root = os.path.commonpath([scan.parent for scan in scans])
        names = [scan.parent.relative_to(root) / name for scan, name in zip(scans, names, strict=True)]
    owners: dict[Path, Path] = {}
    for scan, name in zip(scans, names, strict=True):
        if owners.setdefault(name, scan) != scan:
            raise ValueError(f"{owners[name]} and {scan} would both be written to {out / name}")
    return [out / name for name in names]


def check_free(outputs: Iterable[Path], inputs: Iterable[Path], *, overwrite: bool) -> None:
    """Refuse at once a path that cannot be written, or whose file would be lost."""
    kept = {path.resolve() for path in inputs}
    for out in outputs:
        if blocking := next(filter(Path.is_file, out.parents), None):
            raise ValueError(f"{blocking}: expected a folder to write {out.name} into, but this is a file")
        if out.resolve() in kept:
            raise ValueError(f"{out}: this is an input, or holds an input's own labels. Choose another --out")
        if out.exists() and not overwrite:
            raise ValueError(f"{out}: it is there already. Add --overwrite, or choose another name")


def _usual_suffix(scan: Path, with_fields: bool) -> str:
    if ends_with(scan, *las.SUFFIXES):
        return scan.suffix.lower()
    if with_fields:
        return ".ply"
    if is_scannet(scan) and not ends_with(scan, VERTICES):
        return ".txt"
    return ".label" if ends_with(scan, ".bin") else ".ply"


def _name(scan: Path, suffix: str) -> Path:
    name = scan_name(scan) + suffix
    if suffix == ".label" and scan.match("sequences/*/velodyne/*"):  # as SemanticKITTI's benchmark takes them
        return Path("sequences", scan.parts[-3], "predictions", name)
    return Path(name)
