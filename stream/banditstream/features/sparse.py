"""JSON taken as it comes: contexts, arm features and candidates as hashed features. It keeps no state."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Bytes, Floats, Hashes, Ints, Mask
from banditstream.features import walk
from banditstream.formats.events import MAX_DEPTH, Candidate, Id
from banditstream.formats.lessons import user_keys
from banditstream.formats.text import Text, json_column, starts_with_separators
from banditstream.model.wide.rows import MAX_VALUES, Sparse

Json = bytes | msgspec.Raw  # one valid value, with no blank before it

# The columns of `Listed.found`: the arm's hash, and then the bounds of its id's text and of the whole
# candidate in `data`, and of its features in `keys` and `values`.
ARM, ID, ID_END, WHOLE, WHOLE_END, FEATURES, FEATURES_END = range(7)

_CAUSES = {
    walk.TOO_DEEP: f"is nested too deeply: the limit is {MAX_DEPTH} levels",
    walk.TOO_MANY: f"has more than {MAX_VALUES:,} values",
    walk.NOT_FINITE: "holds a number that is not finite",
    walk.MISSHAPEN: "must be an object or a list",
}
_BACKSLASH, _NEWLINE, _RETURN = b"\\\n\r"
END = b"]" * 8  # the kernels read eight bytes at a time


class Values(NamedTuple):
    """JSON values in one spelling. Row i is `text[starts[i]:starts[i + 1] - 1]`."""

    text: bytes
    starts: Ints
    causes: dict[int, str]  # rows that could not be read, and are null

    @classmethod
    def of(cls, rows: Sequence[Json]) -> Values:
        text, causes = b"\t".join([*rows, END]), dict[int, str]()
        if is_respelled(text):
            rows = [_respelled(bytes(row), at, causes) for at, row in enumerate(rows)]
            text = b"\t".join([*rows, END])
        return cls(text, starts_with_separators(rows), causes)

    @property
    def data(self) -> Bytes:
        return np.frombuffer(self.text, np.uint8)

    @property
    def column(self) -> Text:
        return Text(self.data[: self.starts[-1]], self.starts)

    def row(self, at: int) -> bytes:
        return self.text[self.starts[at] : self.starts[at + 1] - 1]

    def rows(self) -> list[bytes]:
        return [self.text[first : end - 1] for first, end in pairwise(self.starts.tolist())]

    def are(self, first_byte: int) -> Mask:
        found: Mask = self.data[self.starts[:-1]] == first_byte
        return found


def is_respelled(text: bytes) -> bool:
    """Whether `Values` may spell it differently."""
    return _BACKSLASH in text or _NEWLINE in text or _RETURN in text or not (text.isascii() or _is_utf8(text))


def _is_utf8(text: bytes) -> bool:
    try:
        return bool(text.decode())
    except UnicodeDecodeError:
        return False


def _respelled(row: bytes, at: int, causes: dict[int, str]) -> bytes:
    """With no line break, and each letter escaped only if it must be."""
    if b"\\" not in row and _is_utf8(row):
        return row.replace(b"\n", b" ").replace(b"\r", b" ")
    try:
        return msgspec.json.encode(msgspec.json.decode(row))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        causes[at] = f"cannot be read: {error}"
        return b"null"


class Listed(NamedTuple):
    """Request i lists the candidates `found[starts[i]:starts[i + 1]]`."""

    source: Values
    starts: Ints
    found: Ints
    keys: Hashes
    values: Floats

    def unlisted(self) -> list[int]:
        """The requests that have null in place of a list."""
        rows: list[int] = np.flatnonzero(self.source.are(ord("n"))).tolist()
        return rows

    def between(self, first: int, last: int) -> Listed:
        source, starts = (
            self.source._replace(starts=self.source.starts[first : last + 1]),
            self.starts[first : last + 1],
        )
        return self._replace(
            source=source, starts=starts - starts[0], found=self.found[starts[0] : starts[-1]]
        )


def encode_contexts(rows: Values) -> tuple[Sparse, dict[int, str]]:
    """The features of each row, and the cause for each row that has none because it is not usable."""
    return _encode(rows, walk.CONTEXT, "context")


def encode_arms(rows: Values) -> tuple[Sparse, dict[int, str]]:
    return _encode(rows, walk.ITEM, "features")


def _encode(rows: Values, root: np.uint64, name: str) -> tuple[Sparse, dict[int, str]]:
    features, faults = features_at(rows.data, rows.starts[:-1], root, _most_values(rows))
    causes = {at: _CAUSES[faults[at]] for at in faults.nonzero()[0].tolist()} | rows.causes
    return features, {at: f"{name} {cause}" for at, cause in causes.items()}


def features_at(data: Bytes, places: Ints, root: np.uint64, most: int) -> tuple[Sparse, Bytes]:
    """The features of the values at these places, which have at most so many in all, and their faults."""
    starts, faults = np.empty(len(places) + 1, np.int64), np.empty(len(places), np.uint8)
    keys, values = np.empty(most, np.uint64), np.empty(most)
    walk.walk_rows(data, places, root, starts, keys, values, faults, walk.new_stack())
    return Sparse(starts, keys[: starts[-1]], values[: starts[-1]]), faults


def _most_values(rows: Values) -> int:
    """A close bound, since fresh memory is slow: arrays of a modest size reuse that of the last batch."""
    return walk.count_commas(rows.data) + len(rows.starts)


def encode_candidates(rows: Values) -> tuple[Listed, dict[int, str]]:
    """Each row is a list of candidates, or null."""
    most, faults = _most_values(rows), np.empty(len(rows.starts) - 1, np.uint8)
    starts, found = np.empty_like(rows.starts), np.empty((most, FEATURES_END + 1), np.int64)
    keys, values, stack = np.empty(most, np.uint64), np.empty(most), walk.new_stack()
    walk.walk_candidates(rows.data, rows.starts, starts, found, keys, values, faults, stack)
    causes = {at: f"candidates {cause}" for at, cause in rows.causes.items()}
    for at in faults.nonzero()[0].tolist():
        causes[at] = _candidates_cause(rows.row(at), faults[at])
    return Listed(rows, starts, found[: starts[-1]], keys, values), causes


def _candidates_cause(row: bytes, fault: int) -> str:
    if fault == walk.MISSHAPEN:
        try:
            msgspec.json.decode(row, type=list[Id | Candidate])
        except (msgspec.DecodeError, RecursionError) as error:
            cause, _, where = str(error).partition(" - at `$")
            return f"candidates{where.rstrip('`')}: {cause}"
        return "candidates: an id is too long"
    return f"candidates: one of them {_CAUSES[fault]}"


def hash_arms(ids: Sequence[str | int]) -> Hashes:
    rows, arms = json_column([*ids, END.decode()]), np.empty(len(ids), np.uint64)
    walk.hash_arms(*rows, arms)
    return arms


def hash_users(users: Sequence[str | int | None]) -> Hashes:
    """0 where there is no user."""
    return user_keys(json_column([None if user is None else str(user) for user in users])).view(np.uint64)
