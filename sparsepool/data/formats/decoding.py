"""From bytes to lines of text."""

from __future__ import annotations

import io
from collections.abc import Iterator

_BLOCK = 1 << 20


def decode(content: bytes) -> str:
    from charset_normalizer import from_bytes

    # By default the library rejects what looks unlike prose, and then may take numbers for UTF-16.
    return str(from_bytes(content, threshold=float("inf")).best())


def lines_of(text: str) -> Iterator[str]:
    """Lines that end in LF, CRLF or CR, a block at a time: StringIO takes four bytes a character."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _BLOCK) + 1 or len(text)
        yield from io.StringIO(text[start:end], newline=None)
        start = end
