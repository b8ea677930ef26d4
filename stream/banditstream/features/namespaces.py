"""Features as Vowpal Wabbit and Personalizer write them in JSON, turned into one plain object."""

from typing import Any


def from_namespaces(fields: dict[str, Any]) -> dict[str, Any]:
    """A name from _ on is no feature, and a list of objects is one namespace."""
    features: dict[str, Any] = {}
    for key, value in fields.items():
        if key == "_text" and isinstance(value, str):
            features |= dict.fromkeys(value.split(), 1)
        elif not key.startswith("_"):
            if isinstance(value, list) and not all(isinstance(item, str) for item in value):
                value = merged(value)
            if (value := from_namespaces(value) if isinstance(value, dict) else value) not in ({}, [], None):
                features[key] = value
    return features


def merged(items: list[Any]) -> dict[str, Any]:
    """The objects' fields together, and other items, such as a vector's numbers, by their places."""
    together: dict[str, Any] = {}
    for place, item in enumerate(items):
        for key, value in item.items() if isinstance(item, dict) else [(str(place), item)]:
            earlier = together.get(key)
            if isinstance(value, dict) and isinstance(earlier, dict):
                value = merged([earlier, value])
            elif isinstance(value, str) and isinstance(earlier, str | list):
                value = [*earlier, value] if isinstance(earlier, list) else [earlier, value]
            together[key] = value
    return together
