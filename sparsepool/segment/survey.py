"""One pass over all scans before training. It finds their faults, and makes them quick to draw from."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsepool.data import Cloud, Units
from sparsepool.data.layouts import files_of, scan_name

from .failures import naming
from .fitting import Profile
from .options import Source
from .processes import progress
from .sampling import distinct
from .scans import Reader, Scan, name_of
from .tiles import tiles

_PIECE_POINTS = 2_000_000  # The most that one crop has to search.
_BYTES_AT_ONCE = 200_000_000  # A compressed file grows twenty times as it is read.
_ADVICE = "Lower --cache, or cut the scan into tiles"


class Summary(NamedTuple):
    source: Source
    reader: Reader
    title: str  # with the digest, how a resumed run knows the scan
    digest: str
    profile: Profile
    units: Units | None
    labels: Counter[int]
    pieces: list[slice]  # of a training scan's rows, each an upright tile
    kept: Scan | None

    def scan(self) -> Scan:
        if self.kept is not None:
            return self.kept
        with naming(self.profile.name, _ADVICE):
            scan = self.reader.labelled(self.source)
            return _different_points(scan) if self.pieces else scan


class Survey:
    """Reads scans. The first stay in memory, and of the rest those too slow to read again go to disk."""

    def __init__(self, threads: int, cache_bytes: float) -> None:
        self.threads, self.cache_bytes = threads, cache_bytes

    def read(self, sources: Sequence[Source], reader: Reader, *, training: bool) -> list[Summary]:
        largest = max((source.stat().st_size for source in sources if isinstance(source, Path)), default=0)
        threads, summaries = min(self.threads, 1 + _BYTES_AT_ONCE // (1 + largest)), []
        with ThreadPoolExecutor(threads) as pool, progress("reading", len(sources), "scan") as bar:
            for start in range(0, len(sources), threads):
                some = sources[start : start + threads]
                for summary in pool.map(lambda source: _summarize(source, reader, training), some):
                    summaries.append(self._stored(summary))
                    bar.update()
        return summaries

    def _stored(self, summary: Summary) -> Summary:
        scan = summary.scan()
        self.cache_bytes -= 28 * len(scan.points) + sum(values.nbytes for values in scan.inputs.values())
        if self.cache_bytes >= 0:
            return summary
        return summary._replace(kept=scan.map(_on_disk) if len(scan.points) > _PIECE_POINTS else None)


def all_labels(summaries: Sequence[Summary]) -> Counter[int]:
    total = Counter[int]()
    for summary in summaries:
        total.update(summary.labels)
    return total


def _summarize(source: Source, reader: Reader, training: bool) -> Summary:
    with naming(name_of(source), _ADVICE):
        cloud = reader.cloud(source)
        title = f"{scan_name(source) if isinstance(source, Path) else 'cloud'} ({len(cloud):,} points)"
        scan = reader.labelled(source, cloud)
        del cloud
        assert scan.labels is not None
        labels = Counter(
            dict(zip(*(each.tolist() for each in np.unique(scan.labels, return_counts=True)), strict=True))
        )
        digest, profile, pieces = _digest(source, scan), Profile.of(scan), list[slice]()
        if training:
            scan, pieces = _in_pieces(_different_points(scan), profile)
    return Summary(source, reader, title, digest, profile, scan.units, labels, pieces, scan)


def _different_points(scan: Scan) -> Scan:
    rows = distinct(scan.points)
    return scan if len(rows) == len(scan.points) else scan.take(rows)


def _in_pieces(scan: Scan, profile: Profile) -> tuple[Scan, list[slice]]:
    sizes = [len(scan.points)]
    if len(scan.points) > _PIECE_POINTS and profile.extents.max() < np.finfo(np.float32).max:
        cores = [rows[core] for rows, core in tiles(scan.points, _PIECE_POINTS, voxel_size=0)]
        scan, sizes = scan.take(np.concatenate(cores)), list(map(len, cores))
    return scan, [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0)) if start < end]


def _digest(source: Source, scan: Scan) -> str:
    digest = hashlib.sha256()
    if isinstance(source, Cloud):
        for values in (scan.points, scan.labels, *scan.inputs.values()):
            digest.update(np.ascontiguousarray(values).data)
    else:
        for path in files_of(source):
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
    return digest.hexdigest()


def _on_disk(values: np.ndarray) -> np.ndarray:
    """The file has no name, so not even a killed run leaves it behind."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(np.ascontiguousarray(values).data)
            file.flush()
            return np.asarray(np.memmap(file, values.dtype, "r", shape=values.shape))
    except OSError as error:
        advice = "Large scans are unpacked there: set TMPDIR, or raise --cache"
        raise OSError(error.errno, f"{error.strerror}. {advice}", tempfile.gettempdir()) from None
