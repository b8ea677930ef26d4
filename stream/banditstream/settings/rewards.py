"""The section `[rewards]`: what each kind of event is worth."""

from typing import Annotated

from msgspec import Meta, Struct, field

MAX_WORTH = 1e12
_TAKEN = ("id", "ts", "arm", "slot", "user", "event", "event_id", "shown", "activate")  # by a click record


class Rewards(Struct, frozen=True):
    """A worth is a number, or the field that holds it. A minus before the field makes it count negatively."""

    events: dict[str, float | str] = field(default_factory=dict)
    attribution_s: Annotated[float, Meta(ge=0, le=90 * 86_400)] = 0.0
    max_memory_mb: Annotated[float, Meta(gt=0, le=1e15)] = 1024.0

    def __post_init__(self) -> None:
        if self.attribution_s and not self.events:
            raise ValueError("attribution_s needs events, such as events = { click = 1, purchase = 20 }")
        for event, worth in self.events.items():
            if not isinstance(worth, str) and not abs(worth) <= MAX_WORTH:
                raise ValueError(f"events.{event} must be finite, and at most {MAX_WORTH:g} in size")
            if isinstance(worth, str) and (
                worth.lstrip("-") in ("", *_TAKEN) or worth.lstrip("-")[0].isdigit()
            ):
                raise ValueError(f"events.{event} must be a number without quotes, or the field of an amount")

    @property
    def amount_fields(self) -> tuple[str, ...]:
        """The fields of a click record that hold the worth of some event."""
        return tuple(
            dict.fromkeys(each.lstrip("-") for each in self.events.values() if isinstance(each, str))
        )

    @property
    def attribution_ms(self) -> int:
        return round(self.attribution_s * 1000)
