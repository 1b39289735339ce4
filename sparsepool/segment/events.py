"""A run's curves in TensorBoard's format."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


class Events:
    """The first `write` starts the file afresh, so that steps lost to a kill do not appear twice.

    Torch's SummaryWriter writes from a thread, whose failure on a full disk would reach no one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written: set[tuple[str, int]] = set()

    def write(self, losses: Sequence[float], validations: Mapping[int, float]) -> None:
        curves = {"train/loss": dict(enumerate(losses, 1)), "val/miou": validations}
        events = [] if self.written else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        mode = "ab" if self.written else "wb"
        for tag, curve in curves.items():
            for step, value in curve.items():
                if (tag, step) not in self.written:
                    events.append(Event(wall_time=time.time(), step=step))
                    events[-1].summary.value.add(tag=tag, simple_value=value)
                    self.written.add((tag, step))
        try:
            with self.path.open(mode) as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
