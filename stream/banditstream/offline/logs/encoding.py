"""Choose how a log's contexts and arm features become vectors."""

from collections.abc import Iterable, Sequence

from banditstream.features.encoders import Encoder, Named, Value, Vectors
from banditstream.features.forgiving import Forgiving
from banditstream.features.survey import usual_form

Schema = dict[str, object]


def column_names(encoder: Encoder | None) -> Sequence[str]:
    """Empty where the columns have no names."""
    return encoder.names if isinstance(encoder, Named) else ()


def fitting_encoder(runs: Iterable[Sequence[Value]], side: str) -> tuple[Encoder | None, Schema | None]:
    """An encoder for these values, if they hold anything, and the schema proposed for objects."""
    form = usual_form(runs)
    if isinstance(form, int):
        return Vectors(form, side, "most arms have" if side == "arm" else "most in the log have"), None
    return (None, None) if form is None else (Forgiving(form, side), form)


def start_counting(encoder: Encoder | None) -> None:
    """A log names what a schema drops in its notes, for one pass at a time."""
    if isinstance(encoder, Named):
        encoder.drops.quiet = True
        encoder.picker.restart()


def drop_notes(encoder: Encoder | None, proposed: bool) -> dict[str, int]:
    """What was dropped since `start_counting`."""
    if not isinstance(encoder, Named):
        return {}
    return encoder.drops.notes(encoder.picker.absent, "the proposed schema" * proposed)
