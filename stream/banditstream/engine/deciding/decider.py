"""Turns a batch of impressions into decisions."""

import hashlib
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from banditstream.arrays import Ints, Mask
from banditstream.engine.codec import Codec, notes_column
from banditstream.engine.deciding import rules
from banditstream.engine.deciding.exact import ExactScorer
from banditstream.engine.deciding.scorer import Chosen, Offer, Scorer
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.deciding.wide import WideScorer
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
from banditstream.engine.names import Names
from banditstream.engine.pool import Pool
from banditstream.features.choice import chosen_encoders, chosen_spec
from banditstream.formats import text
from banditstream.formats.decisions import CONTROL, DEPLOY, HOLDOUT, LEARN, SHADOW
from banditstream.formats.events import Impression
from banditstream.formats.text import Text
from banditstream.formats.weave import weave
from banditstream.inference import NetworkPolicy
from banditstream.model import Chooser, ModelSpec, spec
from banditstream.model.wide.chooser import WideChooser
from banditstream.settings import Settings

KEY_SEED = 0x3D5  # of the hash of an id from which its decision draws
_SERVED_SCORES = 2_000_000  # arms × events


def bucket_seed(salt: str) -> int:
    return int.from_bytes(hashlib.blake2b(salt.encode(), digest_size=8).digest())


def bucket_edges(split: tuple[float, float, float, float]) -> tuple[list[float], list[int]]:
    """Where buckets meet between 0 and 1, and each stretch's bucket. Holdout and deploy take the two ends
    and control the middle, so that resizing one leaves the others alone unless they meet.
    """
    holdout, _, deploy, control = split
    first = min(max(0.5 - control / 2, holdout), 1 - deploy - control)
    return sorted([holdout, first, first + control, 1 - deploy]), [HOLDOUT, LEARN, CONTROL, LEARN, DEPLOY]


def assign_buckets(users: Text, salt: str, split: tuple[float, float, float, float]) -> Ints:
    edges, buckets = bucket_edges(split)
    places = (text.hash_ids(users, bucket_seed(salt)) >> np.uint64(11)) / 2.0**53
    return np.array(buckets)[np.searchsorted(edges, places, "right")]


class Decider:
    """For one placement. Another thread may set `offer`, which the next batch takes."""

    def __init__(self, settings: Settings, pool: Pool, names: Names) -> None:
        model, split = chosen_spec(settings), settings.buckets.split
        self.settings, self.encoder = settings, chosen_encoders(settings)[0]
        self.pool, self.codec = pool, Codec(self.encoder, names, settings.placement)
        self.scorer: Scorer = (
            ExactScorer(Chooser(model, split), self.encoder, self.pool)
            if isinstance(model, ModelSpec)
            else WideScorer(WideChooser(model, split), self.pool)
        )
        self.policy: NetworkPolicy | None = None  # takes over the deploy bucket
        self.offer: Offer | None = None
        self._split = self.codec.split_number(split)

    @property
    def batch_limit(self) -> int:
        """The most impressions to decide together. Beside the exact model, a policy scores all arms."""
        scores_all = self.policy and isinstance(self.scorer, ExactScorer)
        return max(1, _SERVED_SCORES // (self.pool.size + 1 if scores_all else 1))

    def take_over(self, other: Decider) -> None:
        """Go on from this placement's decider for another pool, in which no arm stands where it did."""
        self.codec, self._split, self.policy = other.codec, other._split, other.policy
        if other.offer:
            self.offer = other.offer._replace(stamps=np.full_like(other.offer.stamps, -1))

    def refresh(self) -> Offer:
        """Bring the scorer up to the latest offer and the present pool. There must have been an offer."""
        offer = self.offer
        assert offer is not None
        self.scorer.use(offer)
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
        for at in [at for at, event in enumerate(visits.batch.detailed) if event.slots or event.shown]:
            event = events[at]
            slots[at] = (
                rules.slots_to_choose(event) if event.slots or not event.shown else len(event.shown.arms)
            )
            if event.shown:
                shadows.append(at)
        buckets[shadows], stale = SHADOW, stale.copy()
        stale[shadows] = False
        numbers[:, TS], numbers[:, BUCKET], numbers[:, FLAGS] = visits.batch.ts, buckets, stale * STALE

        counted = (buckets != DEPLOY) & (buckets != SHADOW) & ~stale
        asked = spec.Visits(buckets, text.hash_ids(ids, KEY_SEED), slots, counted)
        shown = chosen = self.scorer.choose(visits, asked, users, self.policy)
        if visits.ruled:
            shown = chosen = _revised(events, chosen, rules.with_pins)
        if shadows:
            shown = _revised(events, chosen, _as_shown)
        notes = self.scorer.notes(visits, shown)
        if shadows or self.policy:
            notes = text.from_rows(weave([notes, self._remarks(chosen, shadows)]))
        arms = self.codec.names.number(shown.ids)[shown.which]
        unclicked = np.full(len(arms), np.nan)
        return Decisions(
            numbers, visits.contexts, ids, users, notes, shown.starts, arms, shown.propensities, unclicked
        )

    def _users_and_buckets(self, events: list[Impression]) -> tuple[Text, Ints]:
        names = [event.user for event in events]
        if set(map(type, names)) != {str}:
            names = [None if name is None else str(name) for name in names]
        users = units = text.json_column(names)
        if not all(names):
            units = text.json_column([name or event.id for name, event in zip(names, events, strict=True)])
        return users, assign_buckets(units, self.settings.buckets.salt, self.settings.buckets.split)

    def _remarks(self, chosen: Chosen, shadows: list[int]) -> Text:
        remarks: list[dict[str, object]] = [{} for _ in chosen.starts[1:]]
        for at in shadows:
            own = chosen.which[chosen.starts[at] : chosen.starts[at + 1]]
            remarks[at]["would_choose"] = [chosen.ids[arm] for arm in own.tolist()]
        if self.policy is not None:
            for remark in remarks:
                remark["policy"] = self.policy.digest
        return notes_column(remarks)


_Slate = tuple[list[str], list[float]]


def _as_shown(event: Impression, arms: list[str], odds: list[float]) -> _Slate:
    """What the other system showed, if the impression says."""
    if not (shown := event.shown):
        return arms, odds
    return list(map(str, shown.arms)), shown.propensities or [np.nan] * len(shown.arms)


def _revised(
    events: list[Impression], chosen: Chosen, revise: Callable[[Impression, list[str], list[float]], _Slate]
) -> Chosen:
    ours, our_odds = [chosen.ids[arm] for arm in chosen.which.tolist()], chosen.propensities.tolist()
    starts, arms, odds = [0], [], []
    for event, (first, last) in zip(events, pairwise(chosen.starts.tolist()), strict=True):
        own, chances = revise(event, ours[first:last], our_odds[first:last])
        arms += own
        odds += chances
        starts.append(len(arms))
    return Chosen(np.array(starts), arms, np.arange(len(arms)), np.array(odds))
