"""The section `[input]`: how a team's own events become impressions, clicks and arms."""

from typing import Any, Literal

from msgspec import Struct, field


class Source(Struct, frozen=True):
    format: Literal["json", "avro", "protobuf"] = "json"
    where: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)


class Input(Struct, frozen=True):
    schema_registry: str = ""
    impressions: Source = field(default_factory=Source)
    clicks: Source = field(default_factory=Source)
    arms: Source = field(default_factory=Source)
