"""The section `[rewards]`: what each kind of event is worth."""

from typing import Annotated

from msgspec import Meta, Struct, field


class Rewards(Struct, frozen=True):
    events: dict[str, float | str] = field(default_factory=dict)
    attribution_s: Annotated[float, Meta(ge=0, le=90 * 86_400)] = 0.0
