"""What an arm's record means for the pool."""

from collections.abc import Sequence
from typing import NamedTuple

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder
from banditstream.formats.events import Arm, parse_time


class Listing(NamedTuple):
    features: Floats
    expires_ms: int | None


def listings_of(arms: Sequence[Arm], encoder: Encoder) -> list[Listing | InputError | None]:
    """What each record puts in the pool: None for a retirement, and the error for one that is unusable."""
    listed = [at for at, arm in enumerate(arms) if not arm.retired]
    listings: list[Listing | InputError | None] = [None] * len(arms)
    if not listed:
        return listings
    features, causes = encoder.encode([arms[at].features for at in listed])
    for row, at in enumerate(listed):
        try:
            expires_ms = None if (expires := arms[at].expires) is None else parse_time(expires)
            listings[at] = InputError(causes[row]) if row in causes else Listing(features[row], expires_ms)
        except InputError as error:
            listings[at] = InputError(f"expires {error}")
    return listings


def listing_of(arm: Arm, encoder: Encoder) -> Listing | None:
    """As `listings_of`, for one record. Raises `InputError` if it is unusable."""
    (listing,) = listings_of([arm], encoder)
    if isinstance(listing, InputError):
        raise listing
    return listing
