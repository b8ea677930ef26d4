"""The JSON values of named features, and the paths that lead to them in nested objects."""

FieldPath = tuple[str, ...]

_KINDS = {
    str: "text",
    list: "a list",
    dict: "an object",
    float: "a number",
    int: "a number",
    bool: "a boolean",
}


def label(value: object) -> str:
    """A category as text: 7, 7.0 and "7" are one label."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def kind_of(value: object) -> str:
    """A JSON value's type, in words."""
    return _KINDS.get(type(value), "null")


def dotted(path: FieldPath) -> str:
    return ".".join(map(str, path))
