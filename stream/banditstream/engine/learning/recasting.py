"""Reads lessons and statistics that were written under another schema as if under ours."""

from msgspec.structs import replace

from banditstream.features.columns import recast_between
from banditstream.formats.journal import Statistics
from banditstream.formats.lessons import Awaited, Columns, Fold, Lesson, Opened
from banditstream.formats.packing import pack_floats, unpack_floats
from banditstream.model.past import Past
from banditstream.model.statistics import row_width


def pack_past(past: Past) -> tuple[bytes, bytes, int]:
    return pack_floats(past.offset), pack_floats(past.rows), past.until_ms


def unpack_past(packed: tuple[bytes, bytes, int], width: int) -> Past:
    return Past(unpack_floats(packed[0]), unpack_floats(packed[1]).reshape(-1, width), packed[2])


def recast_windows[L: Opened](lesson: L, columns: Columns | None) -> L:
    if not (recast := recast_between(lesson.columns, columns)):
        return lesson
    return replace(
        lesson, contexts=pack_floats(recast.contexts(unpack_floats(lesson.contexts))), columns=columns
    )


def recast_features[L: Lesson](lesson: L, columns: Columns | None) -> L:
    """Only lessons that hold arms' features change."""
    if not (isinstance(lesson, Fold | Awaited) and (recast := recast_between(lesson.columns, columns))):
        return lesson
    features = recast.features(unpack_floats(lesson.features), len(lesson.arms))
    return replace(lesson, features=pack_floats(features), columns=columns)


def recast_statistics(dumped: Statistics, columns: Columns | None) -> Statistics:
    if not (recast := recast_between(dumped.columns, columns)):
        return dumped
    width = row_width(recast.context_dim)
    return replace(
        dumped,
        lessons=[recast_windows(lesson, columns) for lesson in dumped.lessons],
        rows=pack_floats(recast.rows(unpack_floats(dumped.rows))),
        archive=dumped.archive and pack_floats(recast.archive(unpack_floats(dumped.archive))),
        pasts={arm: pack_past(recast.past(unpack_past(past, width))) for arm, past in dumped.pasts.items()},
        absent=dumped.absent and pack_floats(recast.contexts(unpack_floats(dumped.absent))),
        columns=columns,
    )
