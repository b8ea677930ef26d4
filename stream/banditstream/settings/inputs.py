"""The section `[input]`: how a team's own events become impressions, clicks and arms. See docs/inputs.md."""

from typing import Any, Literal

from msgspec import Struct, field

INPUT_ROLES: tuple[Literal["impressions", "clicks", "arms"], ...] = ("impressions", "clicks", "arms")


class Source(Struct, frozen=True):
    format: Literal["json", "avro", "protobuf"] = "json"
    where: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)


class Input(Struct, frozen=True):
    schema_registry: str = ""
    registry_client: dict[str, Any] = field(default_factory=dict)
    impressions: Source = field(default_factory=Source)
    clicks: Source = field(default_factory=Source)
    arms: Source = field(default_factory=Source)

    @property
    def mapped(self) -> dict[str, Source]:
        """The roles whose topics are a team's own, and not in the native format."""
        return {role: source for role in INPUT_ROLES if (source := getattr(self, role)) != Source()}

    def __repr__(self) -> str:
        # The registry's address and its client's settings may hold passwords.
        return f"Input({self.mapped!r}, ...)"
