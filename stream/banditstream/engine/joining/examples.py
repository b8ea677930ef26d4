"""What the wide model learns from, read back from decisions' own JSON.

So a window that was restored, followed in a replay or decided elsewhere teaches just as its record says.
"""

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.engine.decisions import Decisions
from banditstream.engine.descriptions import Descriptions
from banditstream.engine.names import Names
from banditstream.features import walk
from banditstream.features.catalogue import merged
from banditstream.features.choice import Fields
from banditstream.features.sparse import END, Values, features_at, hash_arms
from banditstream.formats.lessons import Examples
from banditstream.formats.packing import pack_ints
from banditstream.formats.text import Text, from_rows
from banditstream.model.wide.rows import Sparse

_BACKSLASH, _NULL = ord("\\"), b"null\t" + END
_decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Examiner:
    def __init__(self, fields: Fields, descriptions: Descriptions) -> None:
        self._fields, self._descriptions = fields, descriptions

    def examples(self, table: Decisions, names: Names) -> Examples:
        """An arm whose record was too large to log has the features that it has now."""
        data, starts = _in_one_spelling(table.notes)
        null, arms = starts[-1], [names.ids[arm] for arm in table.arms.tolist()]
        contexts, found = np.full(table.size, -1), np.full((3, len(arms)), -1)
        walk.find_shown(data, starts, table.starts, hash_arms(arms), contexts, found)
        places, own, records = found
        if unlogged := np.flatnonzero(records < 0).tolist():
            current = Values.of([self._descriptions.live.get(arms[slot], b"null") for slot in unlogged])
            records[unlogged], data = len(data) + current.starts[:-1], np.concatenate([data, current.data])

        def features(root: np.uint64, at: Ints) -> Sparse:
            return features_at(data, np.where(at < 0, null, at), root, len(data) // 2)[0]

        shown = self._fields.of_arms(merged(features(walk.ITEM, own), features(walk.ITEM, records)))
        both = Sparse.concat([self._fields.of_contexts(features(walk.CONTEXT, contexts)), shown])
        sizes, keys = pack_ints(np.diff(both.starts), 2), both.keys.astype("<u8").tobytes()
        return Examples(pack_ints(places.clip(0), 4), sizes, keys, both.values.astype("<f8").tobytes())


def _in_one_spelling(notes: Text) -> Text:
    """With a null after the last row. A `Client` logs a request's escapes as they were sent."""
    if _BACKSLASH in (lines := bytearray().join([notes.data.data, _NULL])):
        rows = bytes(lines).split(b"\n")[:-1]
        notes = from_rows([_respelled(row) if _BACKSLASH in row else row for row in rows])
        lines = bytearray().join([notes.data.data, _NULL])
    return Text(np.frombuffer(lines, np.uint8), notes.starts)


def _respelled(row: bytes) -> bytes:
    fields = _decode(b"{%b}" % row[1:])
    values = map(msgspec.Raw, Values.of(list(fields.values())).rows())
    return b"," + msgspec.json.encode(dict(zip(fields, values, strict=True)))[1:-1]
