"""Turns a batch of impressions into decisions."""

import hashlib
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Protocol

import numpy as np
from msgspec import UNSET

from banditstream.arrays import Floats, Ints, Mask
from banditstream.engine.decisions import (
    BUCKET,
    DECIDED,
    FLAGS,
    MODEL,
    POOL,
    POOL_SIZE,
    SEQ,
    STALE,
    TS,
    Decisions,
    Notes,
    notes_column,
    starts_of,
)
from banditstream.engine.pool import Lineup, Pool
from banditstream.features.encoders import Encoder
from banditstream.formats import text
from banditstream.formats.decisions import DEPLOY, SHADOW
from banditstream.formats.events import Decoded, Impression
from banditstream.formats.text import Text
from banditstream.model import Choices, Chooser, Requests
from banditstream.settings import Settings


class ServedPolicy(Protocol):
    """A trained policy that takes over the deploy bucket."""

    @property
    def digest(self) -> str: ...

    def pool_probabilities(self, contexts: Floats, arm_ids: list[str], arm_features: Floats) -> Floats: ...


def assign_buckets(users: Text, salt: str, shares: tuple[float, float, float]) -> Ints:
    """Each user's bucket. Holdout and deploy take the two ends, so resizing one leaves the other alone."""
    seed = int.from_bytes(hashlib.blake2b(salt.encode(), digest_size=8).digest())
    places = (text.hash_ids(users, seed) >> np.uint64(11)) / 2.0**53
    buckets: Ints = (places >= shares[0]).astype(np.int64) + (places >= 1 - shares[2])
    return buckets


class Visits:
    """The impressions of a batch that can be decided, as columns."""

    def __init__(self, batch: Decoded[Impression], encoder: Encoder) -> None:
        self.batch = batch
        self.contexts, causes = encoder.encode([event.context for event in batch.events])
        self.candidates: dict[int, list[int]] = {}  # positions in the pool, for the rows that list some
        self.unknown = 0
        if causes:
            self.contexts = self.contexts[batch.reject(causes)]

    def find_candidates(self, lineup: Lineup) -> None:
        self.candidates, self.unknown = {}, 0
        for at in [at for at, event in enumerate(self.batch.events) if event.candidates is not None]:
            found = list(map(lineup.positions.get, self.batch.events[at].candidates or ()))
            self.unknown += found.count(None)
            self.candidates[at] = [position for position in dict.fromkeys(found) if position is not None]

    def reject_those_without_arms(self, lineup: Lineup) -> None:
        if lineup.ids:
            cause = "none of the candidates is in the pool"
            causes = {at: cause for at, known in self.candidates.items() if not known}
        else:
            cause = "the pool is empty: publish arms to the arms topic first"
            causes = dict.fromkeys(range(len(self.contexts)), cause)
        if causes:
            self.narrow(self.batch.reject(causes))

    def narrow(self, kept: Ints) -> None:
        """Follow the batch, which has kept only these positions."""
        self.contexts = self.contexts[kept]
        listed = self.candidates
        self.candidates = {new: listed[old] for new, old in enumerate(kept.tolist()) if old in listed}


class Decider:
    def __init__(self, settings: Settings, encoder: Encoder, pool: Pool, learner: Chooser) -> None:
        self.policy: ServedPolicy | None = None
        self._settings, self._encoder, self._pool, self._learner = settings, encoder, pool, learner

    def prepare(
        self, batch: Decoded[Impression], sync_arms: Callable[[], None], counts: Counter[str]
    ) -> Visits:
        """Check contexts and candidates. An arm counts as missing only after `sync_arms` has run."""
        visits = Visits(batch, self._encoder)
        lineup = self._pool.lineup
        visits.find_candidates(lineup)
        if visits.unknown or not lineup.ids:
            sync_arms()
            if self._pool.lineup is not lineup:
                visits.find_candidates(self._pool.lineup)
        counts["unknown_candidates"] += visits.unknown
        visits.reject_those_without_arms(self._pool.lineup)
        return visits

    def decide(self, visits: Visits, ids: Text, seqs: Ints, model_version: int, now_ms: int) -> Decisions:
        """The learner must already hold the current pool."""
        events, lineup = visits.batch.events, self._pool.lineup
        numbers = np.empty((len(events), 8), np.int64)
        numbers[:, TS], numbers[:, SEQ], numbers[:, DECIDED] = visits.batch.ts, seqs, now_ms
        numbers[:, MODEL], numbers[:, POOL], numbers[:, POOL_SIZE] = (
            model_version,
            lineup.version,
            len(lineup.ids),
        )
        users, buckets = self._users_and_buckets(events)
        stale = now_ms - visits.batch.ts > self._settings.join.max_decision_delay_s * 1000
        slots = np.ones(len(events), np.int64)
        shadows = []
        for at in [at for at, event in enumerate(events) if event.slots or event.shown]:
            event = events[at]
            slots[at] = event.slots or len(event.shown.arms if event.shown else ())
            if event.shown:
                shadows.append(at)
        buckets[shadows], stale[shadows] = SHADOW, False
        numbers[:, BUCKET], numbers[:, FLAGS] = buckets, stale * STALE

        choices = self._learner.decide(
            self._requests(visits, ids, buckets, slots, (buckets < DEPLOY) & ~stale)
        )
        notes = self._notes(visits, choices, shadows)
        starts, arms, propensities = choices.starts, lineup.numbers[choices.arms], choices.propensities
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
        lineup = self._pool.lineup
        listed = np.zeros(len(slots), np.int64)
        listed[list(visits.candidates)] = list(map(len, visits.candidates.values()))
        served = None
        if self.policy is not None:
            features = self._pool.arms.features[lineup.numbers]
            served = self.policy.pool_probabilities(visits.contexts, lineup.ids, features)
        return Requests(
            contexts=visits.contexts,
            buckets=buckets,
            keys=text.hash_ids(ids, 0x3D5),
            slots=np.minimum(slots, np.where(listed > 0, listed, len(lineup.ids))),
            counted=counted,
            candidate_starts=starts_of(listed),
            candidates=np.fromiter(chain.from_iterable(visits.candidates.values()), np.int64),
            deploy_probabilities=served,
        )

    def _notes(self, visits: Visits, choices: Choices, shadows: list[int]) -> Text:
        events, plain = visits.batch.events, self._encoder.plain
        if plain and not (visits.candidates or shadows or self.policy):
            return text.blank(len(events))
        digest = None if self.policy is None else self.policy.digest
        notes = [Notes(UNSET if plain else event.context, None, None, digest) for event in events]
        name = self._pool.lineup.ids.__getitem__
        for at, known in visits.candidates.items():
            notes[at].candidates = list(map(name, known))
        chosen, starts = choices.arms.tolist(), choices.starts.tolist()
        for at in shadows:
            notes[at].would_choose = list(map(name, chosen[starts[at] : starts[at + 1]]))
        return notes_column(notes)

    def _as_shown(
        self, events: list[Impression], starts: Ints, arms: Ints, propensities: Floats
    ) -> tuple[Ints, Ints, Floats]:
        """The same slots, but with what the other system showed wherever an impression says."""
        ours, our_odds, bounds = arms.tolist(), propensities.tolist(), starts.tolist()
        new_starts, new_arms, new_odds = [0], [], []
        for event, first, last in zip(events, bounds, bounds[1:], strict=False):
            if event.shown:
                new_arms += [self._pool.arms.number(str(arm)) for arm in event.shown.arms]
                new_odds += event.shown.propensities or [np.nan] * len(event.shown.arms)
            else:
                new_arms += ours[first:last]
                new_odds += our_odds[first:last]
            new_starts.append(len(new_arms))
        return np.array(new_starts), np.array(new_arms), np.array(new_odds)
