"""Arms' features as the JSON that they came in, which is how the wide model takes them."""

from collections.abc import Mapping
from itertools import islice

from banditstream.features.catalogue import Catalogue
from banditstream.features.sparse import Values, encode_arms

MAX_RETIRED = 100_000  # the latest so many retired arms are skipped even when a request describes them


class Descriptions:
    """`edited` holds the arms that have changed, until whoever follows the changes clears it."""

    def __init__(self) -> None:
        self.live: dict[str, bytes] = {}
        self.retired: dict[str, None] = {}
        self.edited: dict[str, None] = {}
        self._catalogue = Catalogue()
        self._entered = 0

    def note(self, arm: str, features: bytes | None) -> None:
        """None retires the arm."""
        self.edited[arm] = None
        if features is not None:
            self.retired.pop(arm, None)
            self.live[arm] = features
            return
        self.live.pop(arm, None)
        self.retired[arm] = None
        if len(self.retired) > 2 * MAX_RETIRED:
            self.retired = dict.fromkeys(islice(self.retired, MAX_RETIRED, None))

    def update(self, changes: Mapping[str, bytes | None]) -> None:
        for arm, features in changes.items():
            self.note(arm, features)

    def changes(self, whole: bool) -> dict[str, bytes | None]:
        return self.retired | self.live if whole else {arm: self.live.get(arm) for arm in self.edited}

    def catalogue(self) -> Catalogue:
        """Up to date. It is the follower of `edited`, so only a decider's pool may call this."""
        if self.edited:
            self._entered += len(self.edited)
            if anew := self._entered > 4 * (len(self.live) + len(self.retired)) + 1000:
                self._catalogue, self._entered = Catalogue(), 0  # rid of the arms that are forgotten
            enter(self._catalogue, self.changes(anew))
            self.edited = {}
        return self._catalogue


def enter(catalogue: Catalogue, changes: Mapping[str, bytes | None]) -> None:
    live = {arm: features for arm, features in changes.items() if features is not None}
    catalogue.publish(list(live), encode_arms(Values.of(list(live.values())))[0])
    catalogue.retire(arm for arm in changes if arm not in live)
