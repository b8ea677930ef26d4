"""Choose how a log's contexts and arm features become vectors."""

from collections.abc import Sequence

from banditstream.features.encoders import Encoder, Named, Value, Vectors, encoders
from banditstream.features.schema import propose
from banditstream.settings import Settings

Schema = dict[str, object]


def stated_encoders(settings: Settings | None) -> tuple[Encoder | None, Encoder | None]:
    """The encoders of contexts and of arm features, if the settings describe any."""
    if settings and (settings.features.file or settings.features.context or settings.model.context_dim):
        return encoders(settings)
    return None, None


def fitting_encoder(samples: Sequence[Value], side: str) -> tuple[Encoder | None, Schema | None]:
    """An encoder for values like these, if they hold anything, and the schema proposed for objects."""
    first = next((sample for sample in samples if sample), None)
    if first is None:
        return None, None
    if isinstance(first, list):
        return Vectors(len(first), side, "the first in the log has"), None
    schema = propose([sample for sample in samples if isinstance(sample, dict)])
    return Named(schema, side), schema
