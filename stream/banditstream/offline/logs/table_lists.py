"""Lists in a table's cells, as JSON, Python, NumPy, R, Spark, PostgreSQL and spreadsheets write them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from banditstream.features.values import label

_WRAPPED = re.compile(
    r"(?:(?:np\.|numpy\.)?array\(|frozenset\(|ARRAY|c(?=\()|list(?=\())?[\[({](.*?)[\])}](?:,\s*dtype=.*)?\)?",
    re.DOTALL,
)
_SCALAR = re.compile(r"np\.\w+\((.*?)\)(?=\s*(?:,|$))")
_WHOLE = re.compile(r"(\d+)\.0*")
_ITEMS = [
    re.compile(rf"""\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^{marks}]*?))\s*(?:[{marks}]|\Z)""")
    for marks in (r"|\n", r";\n", r"\t\n", r",\n", r"\s,;|")
]


def listed(cell: str, absent: Sequence[str] = ()) -> list[str]:
    """The items of a list in brackets whose text is in quotes. Bare words in `absent` are left out."""
    return _split(cell.strip()[1:-1], _ITEMS[-1], absent)


def candidates(cell: str, shown: str) -> list[str]:
    """A cell's arm ids. An id may hold spaces or commas, so the reading that has the arm `shown` is taken.

    With no such reading, the list lacks `shown`.
    """
    return next((ids for ids in _readings(cell.strip()) if shown in ids), [])


def is_abridged(cell: str) -> bool:
    """Whether NumPy or pandas printed only the ends of a long list."""
    return bool(re.search(r"[\s,]\.\.\.(?:[\s,\]]|$)", cell))


def _readings(cell: str) -> Iterator[list[str]]:
    with suppress(msgspec.DecodeError, RecursionError):
        yield [_id(label(item)) for item in msgspec.json.decode(cell, type=list[str | float | int])]
    inner = _WRAPPED.fullmatch(cell)
    for text in (_SCALAR.sub(r"\1", inner[1]), cell) if inner else (cell,):
        for pattern in _ITEMS:
            yield list(map(_id, _split(text, pattern)))
    yield [_id(cell)]


def _split(text: str, pattern: re.Pattern[str], absent: Sequence[str] = ()) -> list[str]:
    found = pattern.findall(text)
    items = (re.sub(r"""\\(["'\\])""", r"\1", a or b) or bare for a, b, bare in found if bare not in absent)
    return [item for item in items if item]


def _id(text: str) -> str:
    """As `TableFile.ids` reads the arm column."""
    whole = _WHOLE.fullmatch(text := text.strip())
    return whole[1] if whole else text
