"""Choose how a log's contexts and arm features become vectors."""

from collections.abc import Sequence

from banditstream.features.encoders import Encoder, Named, Value, Vectors
from banditstream.features.schema import propose

Schema = dict[str, object]


def column_names(encoder: Encoder | None) -> Sequence[str]:
    """Empty where the columns have no names."""
    return encoder.names if isinstance(encoder, Named) else ()


def fitting_encoder(samples: Sequence[Value], side: str) -> tuple[Encoder | None, Schema | None]:
    """An encoder for values like these, if they hold anything, and the schema proposed for objects."""
    first = next((sample for sample in samples if sample), None)
    if first is None:
        return None, None
    if isinstance(first, list):
        return Vectors(len(first), side, "the first in the log has"), None
    schema = propose([sample for sample in samples if isinstance(sample, dict)])
    return Named(schema, side), schema
