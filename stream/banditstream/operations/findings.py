"""What `doctor` reports."""

from typing import Literal, NamedTuple

Level = Literal["ok", "warning", "fault"]


class Finding(NamedTuple):
    """A fault stops a worker, loses events or teaches the model something false."""

    check: str
    level: Level
    message: str
