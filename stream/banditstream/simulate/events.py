"""A source's arms, visits and clicks as the JSON events that a deployment takes."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import orjson

from banditstream.arrays import Floats, Ints
from banditstream.simulate.source import Source, Visits

Record = tuple[bytes, bytes]  # key and value


class Events:
    """`contexts` has the JSON value of each user, and `arm_values` gives those of some arms.

    Both default to the source's vectors. Impression ids are `id_prefix` and the visit's number.
    """

    def __init__(
        self,
        source: Source,
        contexts: Sequence[Any] | None = None,
        arm_values: Callable[[Ints], Sequence[Any]] | None = None,
        placement: str = "",
    ) -> None:
        self.source, self.placement = source, placement
        self.contexts = source.contexts.tolist() if contexts is None else contexts
        self.id_prefix = "e"
        self._arm_values = arm_values or (lambda arms: source.arm_features(arms).tolist())
        self._place = {"placement": placement} if placement else {}
        fixed = self._place | ({"slots": source.slots} if source.slots > 1 else {})
        # Most of an impression depends only on its user, so that part is written once.
        self._tails = [
            orjson.dumps({"user": f"u{user}", "context": context, **fixed})[1:]
            for user, context in enumerate(self.contexts)
        ]

    def pool_changes(self, before: range, after: range, ts: int) -> list[Record]:
        """What turns the pool `before` into the later one, `after`: arrivals, then retirements."""
        arrivals = np.arange(max(after.start, before.stop), after.stop)
        leavers = np.arange(before.start, min(after.start, before.stop))
        return [
            # The mark lets a later run retire what this one left in the pool.
            self._arm({"id": arm, "ts": ts, "features": features, "simulated": True})
            for arm, features in zip(self.source.arm_ids(arrivals), self._arm_values(arrivals), strict=True)
        ] + [self.retirement(arm, ts) for arm in self.source.arm_ids(leavers)]

    def retirement(self, arm_id: str, ts: int) -> Record:
        return self._arm({"id": arm_id, "ts": ts, "retired": True})

    def impressions(self, visits: Visits, ts: Ints, shown: Ints | None = None) -> list[Record]:
        """With `shown` (n, slots), they say that a uniformly random system displayed those arms."""
        keys = self._keys(visits.numbers)
        tails = [self._tails[user] for user in visits.users.tolist()]
        if listed := self.source.recommended(visits):
            tails = [b'"candidates":%b,%b' % pair for pair in zip(self._lists(*listed), tails, strict=True)]
        if shown is not None:
            slots, ids = self.source.slots, self.source.arm_ids(shown.ravel())
            propensities = orjson.dumps([1 / self.source.choices] * slots)
            tails = [
                b'"shown":{"arms":%b,"propensities":%b},%b'
                % (orjson.dumps(ids[row * slots : (row + 1) * slots]), propensities, tail)
                for row, tail in enumerate(tails)
            ]
        return [
            (key, b'{"id":"%b","ts":%d,%b' % (key, time, tail))
            for key, time, tail in zip(keys, ts.tolist(), tails, strict=True)
        ]

    def clicks(self, visits: Visits, shown: Ints, ts: Ints) -> list[tuple[int, Record]]:
        """The clicks on `shown` (n, slots; -1 is an empty slot), each with its visit's entry of `ts`."""
        rows, slots = np.nonzero(self.source.clicks(visits, np.maximum(shown, 0)) & (shown >= 0))
        keys, arms = self._keys(visits.numbers[rows]), self.source.arm_ids(shown[rows, slots])
        return [
            (time, (key, b'{"id":"%b","ts":%d,"arm":%b}' % (key, time, orjson.dumps(arm))))
            for key, time, arm in zip(keys, ts[rows].tolist(), arms, strict=True)
        ]

    def _keys(self, numbers: Ints) -> list[bytes]:
        pattern = self.id_prefix.encode() + b"%d"
        return [pattern % number for number in numbers.tolist()]

    def _lists(self, arms: Ints, scores: Floats) -> list[bytes]:
        pairs = zip(self.source.arm_ids(arms.ravel()), scores.ravel().tolist(), strict=True)
        listed = ({"id": arm, "features": {"score": score}} for arm, score in pairs)
        return [orjson.dumps(row) for row in batched(listed, arms.shape[1], strict=True)]

    def _arm(self, value: dict[str, Any]) -> Record:
        key = "/".join([*self._place.values(), value["id"]])
        return key.encode(), orjson.dumps(value | self._place)
