"""Ctrl-C and SIGTERM, which must not land in the middle of a step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)
_GRACE = 30  # seconds for which a loading worker outlives SIGTERM


@contextmanager
def handled(numbers: tuple[signal.Signals, ...], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread may set handlers. A signal that is ignored, as in a background job, stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = [
        number for number in numbers if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    before = {number: signal.signal(number, handler) for number in ours}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Gather the signals in a list, and deliver the first on leaving. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    try:
        with handled(_STOPS, note):
            yield received
    except KeyboardInterrupt:
        if received:
            signal.raise_signal(received[0])
        raise


def outlive_signals(_: int) -> None:
    """For a loading worker. Signals reach the whole job, and a worker's death would break off the step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE))
