"""What the wide model learns from, read back from decisions' own JSON.

So a window that was restored, followed in a replay or decided elsewhere teaches just as its record says.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from banditstream.engine.decisions import Decisions
from banditstream.engine.descriptions import Descriptions
from banditstream.engine.names import Names
from banditstream.features.catalogue import shown_features
from banditstream.features.choice import Fields
from banditstream.features.sparse import (
    Json,
    Values,
    encode_arms,
    encode_candidates,
    encode_contexts,
    hash_arms,
)
from banditstream.formats.lessons import Examples
from banditstream.formats.packing import pack_ints
from banditstream.model.wide.rows import Sparse

_NULL = msgspec.Raw(b"null")


class _Notes(msgspec.Struct, gc=False):
    context: msgspec.Raw = _NULL
    candidates: msgspec.Raw = _NULL
    arm_features: dict[str, msgspec.Raw] = {}


_decode = msgspec.json.Decoder(_Notes).decode


class Examiner:
    def __init__(self, fields: Fields, descriptions: Descriptions) -> None:
        self._fields, self._descriptions = fields, descriptions

    def examples(self, table: Decisions, names: Names) -> Examples:
        """An arm whose record was too large to log has the features that it has now."""
        lines = table.notes.data.tobytes().split(b"\n")[:-1]
        notes = [_decode(b"{%b}" % line[1:]) for line in lines]
        rows, arms = table.slot_rows, [names.ids[arm] for arm in table.arms.tolist()]
        current = self._descriptions.live
        records: Sequence[Json] = [
            notes[row].arm_features.get(arm) or current.get(arm, b"null")
            for row, arm in zip(rows.tolist(), arms, strict=True)
        ]
        listed = encode_candidates(Values.of([each.candidates for each in notes]))[0]
        contexts = encode_contexts(Values.of([each.context for each in notes]))[0]
        places, features = shown_features(listed, rows, hash_arms(arms), encode_arms(Values.of(records))[0])
        both = Sparse.concat([self._fields.of_contexts(contexts), self._fields.of_arms(features)])
        sizes, keys = pack_ints(np.diff(both.starts), 2), both.keys.astype("<u8").tobytes()
        return Examples(pack_ints(places, 4), sizes, keys, both.values.astype("<f8").tobytes())
