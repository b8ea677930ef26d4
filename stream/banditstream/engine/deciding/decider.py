"""Turns a batch of impressions into decisions."""

import hashlib
from itertools import chain
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints, Mask, starts_of
from banditstream.engine.codec import Codec, notes_column
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.decisions import (
    BUCKET,
    COLUMNS,
    FLAGS,
    MODEL,
    POOL,
    POOL_SIZE,
    SPLIT,
    STALE,
    TS,
    Decisions,
)
from banditstream.engine.pool import Pool
from banditstream.features.encoders import encoders, model_spec
from banditstream.formats import text
from banditstream.formats.decisions import DEPLOY, SHADOW
from banditstream.formats.events import Impression
from banditstream.formats.text import Text
from banditstream.inference import NetworkPolicy
from banditstream.model import Choices, Chooser, Requests
from banditstream.model.solved import Solved
from banditstream.settings import Settings

_SERVED_SCORES = 2_000_000  # arms × events


class Offer(NamedTuple):
    """A solved model, with the `stamps` of the lineup that it was solved for and the outcomes behind it."""

    solved: Solved
    stamps: Ints
    learned: int


def assign_buckets(users: Text, salt: str, shares: tuple[float, float, float]) -> Ints:
    """Each user's bucket. Holdout and deploy take the two ends, so resizing one leaves the other alone."""
    seed = int.from_bytes(hashlib.blake2b(salt.encode(), digest_size=8).digest())
    places = (text.hash_ids(users, seed) >> np.uint64(11)) / 2.0**53
    buckets: Ints = (places >= shares[0]).astype(np.int64) + (places >= 1 - shares[2])
    return buckets


class Decider:
    """Holds nothing that a failed transaction could spoil, so it lasts as long as its process.

    Another thread may set `offer` and `heard_ms`. The next batch takes the offer, and places in it only the
    arms that have changed since it was solved.
    """

    def __init__(self, settings: Settings) -> None:
        self.encoder, self.arm_encoder = encoders(settings)
        self.pool, self.codec = Pool(self.arm_encoder), Codec(self.encoder)
        self.policy: NetworkPolicy | None = None  # takes over the deploy bucket
        self.offer: Offer | None = None
        self.clock_ms = self.heard_ms = 0  # the latest event time: here, and in the whole group
        self._settings = settings
        self._chooser = Chooser(model_spec(settings), settings.buckets.shares)
        self._split = self.codec.split_number(settings.buckets.split)
        self._taken: Offer | None = None
        self._stamps: Ints = np.zeros(0, np.int64)  # of the arms as the chooser has them
        self._edits = -1

    @property
    def batch_limit(self) -> int:
        """The most impressions to decide together. A served policy holds all their scores at once."""
        return max(1, _SERVED_SCORES // (self.pool.size + 1 if self.policy else 1))

    def advance(self, clock_ms: int) -> None:
        """Move event time on, which may expire arms."""
        self.clock_ms = max(self.clock_ms, self.heard_ms, clock_ms)
        self.pool.expire(self.clock_ms)

    def refresh(self) -> Offer:
        """Bring the chooser up to the latest offer and the present pool. There must have been an offer."""
        offer, pool = self.offer, self.pool
        assert offer is not None
        if offer is not self._taken:
            self._chooser.use(offer.solved)
            self._taken, self._stamps, self._edits = offer, offer.stamps, -1
        if self._edits != pool.edits:
            common = min(len(self._stamps), pool.size)
            changed = np.r_[np.flatnonzero(self._stamps[:common] != pool.stamps[:common]), common : pool.size]
            ids = [pool.ids[position] for position in changed.tolist()]
            self._chooser.place(pool.size, changed, ids, pool.features[changed])
            self._stamps, self._edits = pool.stamps.copy(), pool.edits
        return offer

    def decide(self, visits: Visits, ids: Text, stale: Mask) -> Decisions:
        """The visits' candidates must have been found in the present pool. DECIDED and SEQ are left 0."""
        events, pool = visits.batch.events, self.pool
        numbers = np.zeros((len(events), COLUMNS), np.int64)
        numbers[:, [MODEL, POOL, POOL_SIZE, SPLIT]] = (
            self.refresh().learned,
            pool.number,
            pool.size,
            self._split,
        )
        users, buckets = self._users_and_buckets(events)
        slots = np.ones(len(events), np.int64)
        shadows = []
        for at in [at for at, event in enumerate(events) if event.slots or event.shown]:
            event = events[at]
            slots[at] = event.slots or len(event.shown.arms if event.shown else ())
            if event.shown:
                shadows.append(at)
        buckets[shadows], stale = SHADOW, stale.copy()
        stale[shadows] = False
        numbers[:, TS], numbers[:, BUCKET], numbers[:, FLAGS] = visits.batch.ts, buckets, stale * STALE

        choices = self._chooser.decide(
            self._requests(visits, ids, buckets, slots, (buckets < DEPLOY) & ~stale)
        )
        notes = self._notes(visits, choices, shadows)
        distinct, which = np.unique(choices.arms, return_inverse=True)
        arms = self.codec.names.number([pool.ids[position] for position in distinct.tolist()])[which]
        starts, propensities = choices.starts, choices.propensities
        if shadows:
            starts, arms, propensities = self._as_shown(events, starts, arms, propensities)
        unclicked = np.full(len(arms), np.nan)
        return Decisions(numbers, visits.contexts, ids, users, notes, starts, arms, propensities, unclicked)

    def _users_and_buckets(self, events: list[Impression]) -> tuple[Text, Ints]:
        names = [event.user for event in events]
        if set(map(type, names)) != {str}:
            names = [None if name is None else str(name) for name in names]
        users = units = text.json_column(names)
        if not all(names):
            units = text.json_column([name or event.id for name, event in zip(names, events, strict=True)])
        return users, assign_buckets(units, self._settings.buckets.salt, self._settings.buckets.shares)

    def _requests(self, visits: Visits, ids: Text, buckets: Ints, slots: Ints, counted: Mask) -> Requests:
        listed = np.zeros(len(slots), np.int64)
        listed[list(visits.candidates)] = list(map(len, visits.candidates.values()))
        served = None
        if self.policy is not None:
            served = self.policy.pool_probabilities(visits.contexts, self.pool.ids, self.pool.features)
        return Requests(
            contexts=visits.contexts,
            buckets=buckets,
            keys=text.hash_ids(ids, 0x3D5),
            slots=np.minimum(slots, np.where(listed > 0, listed, self.pool.size)),
            counted=counted,
            candidate_starts=starts_of(listed),
            candidates=np.fromiter(chain.from_iterable(visits.candidates.values()), np.int64),
            deploy_probabilities=served,
        )

    def _notes(self, visits: Visits, choices: Choices, shadows: list[int]) -> Text:
        events, plain = visits.batch.events, self.encoder.plain
        if plain and not (visits.candidates or shadows or self.policy):
            return text.blank(len(events))
        notes: list[dict[str, object]] = [{} if plain else {"context": event.context} for event in events]
        name = self.pool.ids.__getitem__
        for at, known in visits.candidates.items():
            notes[at]["candidates"] = list(map(name, known))
        chosen, starts = choices.arms.tolist(), choices.starts.tolist()
        for at in shadows:
            notes[at]["would_choose"] = list(map(name, chosen[starts[at] : starts[at + 1]]))
        if self.policy is not None:
            for note in notes:
                note["policy"] = self.policy.digest
        return notes_column(notes)

    def _as_shown(
        self, events: list[Impression], starts: Ints, arms: Ints, propensities: Floats
    ) -> tuple[Ints, Ints, Floats]:
        """The same slots, but with what the other system showed wherever an impression says."""
        names = self.codec.names
        ours, our_odds, bounds = (
            [names.ids[arm] for arm in arms.tolist()],
            propensities.tolist(),
            starts.tolist(),
        )
        new_starts, new_arms, new_odds = [0], [], []
        for event, first, last in zip(events, bounds, bounds[1:], strict=False):
            if event.shown:
                new_arms += list(map(str, event.shown.arms))
                new_odds += event.shown.propensities or [np.nan] * len(event.shown.arms)
            else:
                new_arms += ours[first:last]
                new_odds += our_odds[first:last]
            new_starts.append(len(new_arms))
        return np.array(new_starts), names.number(new_arms), np.array(new_odds)
