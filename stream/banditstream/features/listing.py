"""What an arm's record means for the pool."""

from typing import NamedTuple

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder
from banditstream.formats.events import Arm, parse_time


class Listing(NamedTuple):
    features: Floats
    expires_ms: int | None


def listing_of(arm: Arm, encoder: Encoder) -> Listing | None:
    """What a record puts in the pool, or None for a retirement. Raises `InputError` if it is unusable."""
    if arm.retired:
        return None
    try:
        expires_ms = None if arm.expires is None else parse_time(arm.expires)
    except InputError as error:
        raise InputError(f"expires {error}") from None
    features, causes = encoder.encode([arm.features])
    if causes:
        raise InputError(causes[0])
    return Listing(features[0], expires_ms)
