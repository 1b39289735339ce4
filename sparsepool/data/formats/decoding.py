"""From bytes to lines of text."""

from __future__ import annotations

import io
from collections.abc import Iterator

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]  # Other code pages have the same digits.
_BLOCK = 1 << 20


def decode(content: bytes) -> str:
    from charset_normalizer import from_bytes

    # The library judges by prose. Left to itself it rejects some tables, or takes their digits for Chinese.
    return str(from_bytes(content, threshold=float("inf"), cp_isolation=_ENCODINGS).best())


def lines_of(text: str) -> Iterator[str]:
    """Lines that end in LF, CRLF or CR, a block at a time: StringIO takes four bytes a character."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _BLOCK) + 1 or len(text)
        yield from io.StringIO(text[start:end], newline=None)
        start = end
