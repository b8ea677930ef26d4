"""What a checkpoint takes from each part of the sidecar."""

from collections.abc import Mapping
from typing import Any, ClassVar


class Stored:
    """`STORED` names the attributes that outlive a restart: arrays, JSON values, or other `Stored` parts.

    Their names and shapes are a stored format.
    """

    STORED: ClassVar[tuple[str, ...]]

    def state(self, prefix: str = "") -> dict[str, Any]:
        """The live values by dotted name, not copies."""
        values: dict[str, Any] = {}
        for name in self.STORED:
            value = getattr(self, name)
            values |= value.state(f"{prefix}{name}.") if isinstance(value, Stored) else {prefix + name: value}
        return values

    def load(self, values: Mapping[str, Any], prefix: str = "") -> None:
        """Fill a new object. Raises `KeyError` for a missing value."""
        for name in self.STORED:
            if isinstance(part := getattr(self, name), Stored):
                part.load(values, f"{prefix}{name}.")
            else:
                setattr(self, name, values[prefix + name])
