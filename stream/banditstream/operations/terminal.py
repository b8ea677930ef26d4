"""Show users' text on a terminal."""


def printable(text: str) -> str:
    """With every control or invisible character spelled out, in escapes that TOML also reads."""
    return "".join(each if each.isprintable() else _escape(ord(each)) for each in text)


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
