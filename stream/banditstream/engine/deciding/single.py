"""Decides one impression at a time, for a `Client`, as a batch of just that impression would be decided."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from banditstream.engine.deciding import rules
from banditstream.engine.deciding.decider import KEY_SEED, Decider, bucket_edges, bucket_seed
from banditstream.engine.deciding.wide import WideScorer
from banditstream.engine.deciding.wide_single import Pick, WideSingle, bound
from banditstream.errors import InputError
from banditstream.formats import text
from banditstream.formats.decisions import BUCKETS, DEPLOY
from banditstream.formats.events import Candidate, Choice, Id, RawImpression, RawRequest, Request
from banditstream.formats.lessons import USER_SEED
from banditstream.model import spec

AnyRequest = Request | RawRequest

_encode = msgspec.json.Encoder().encode
_decode_candidates = msgspec.json.Decoder(list[Id | Candidate]).decode


class _Alone:
    """Stands for a batch, where a dead letter is an error."""

    def __init__(self, event: AnyRequest) -> None:
        self.events = self.detailed = [event]

    def reject(self, causes: Mapping[int, str]) -> None:
        raise InputError(causes[0])


class _Notes(msgspec.Struct, gc=False):
    candidates: msgspec.Raw = msgspec.Raw(b"null")
    arm_features: dict[str, msgspec.Raw] | None = None


_decode_notes = msgspec.json.Decoder(_Notes).decode


class Single:
    """For one thread at a time. `kind` is what requests must be decoded as."""

    def __init__(self, decider: Decider) -> None:
        settings, scorer = decider.settings, decider.scorer
        self.decider, self._split = decider, settings.buckets.split
        self.kind: type[AnyRequest] = RawRequest if issubclass(scorer.kind, RawImpression) else Request
        self._edges, self._buckets = bucket_edges(self._split)
        seeds = np.array([KEY_SEED, bucket_seed(settings.buckets.salt), USER_SEED], np.uint64)
        self._hashes = np.zeros(3, np.uint64)
        self._hash = bound(text.hash_pair, seeds, self._hashes, then=(b"", 0))
        self._offer, self._edits, self._standing = decider.offer, -1, (0, 0, 0)
        self._asked = spec.Visits(
            np.zeros(1, np.int64), self._hashes[:1], np.ones(1, np.int64), np.zeros(1, np.bool_)
        )
        self._views: list[Any] = [
            each.data for each in (self._hashes, self._asked.buckets, self._asked.counted)
        ]
        self._wide = (
            WideSingle(scorer, self._asked, self._hashes[2:]) if isinstance(scorer, WideScorer) else None
        )

    def choose(self, request: AnyRequest, counted: bool = True) -> Choice:
        """Leaves the request, whose `id` must be text, only the candidates on offer. Raises `InputError`."""
        decider, (hashes, buckets, counts) = self.decider, self._views
        if decider.offer is not self._offer or decider.pool.edits != self._edits:
            self._prepare()
        name, user = _encode(request.id), request.user
        unit = name if user is None or user == "" else _encode(user)
        self._hash(name + unit, len(name))
        bucket = self._buckets[bisect_right(self._edges, (hashes[1] >> 11) / 2.0**53)]
        if unit is name:
            hashes[2] = 0
        buckets[0], counts[0] = bucket, counted and bucket != DEPLOY
        if request.exclude or request.pin or request.excluded_by_slot:
            pick = self._by_the_rules(request)
        else:
            pick = self._pick(request, request.slots or 1)
        arms, propensities, request.candidates, features = pick
        return Choice(
            arms,
            propensities,
            BUCKETS[bucket],  # type: ignore[arg-type]
            self._split,
            *self._standing,
            features,
            decider.policy.digest if decider.policy else None,
        )

    def _prepare(self) -> None:
        """All that requests share is done here, since each call in Python is dear beside the kernels."""
        pool = self.decider.pool
        self._offer, self._edits = self.decider.refresh(), pool.edits
        self._standing = pool.number, pool.size, self._offer.learned
        if self._wide:
            self._wide.prepare()

    def warm_up(self) -> bool:
        """Load the kernels, so that no visitor waits for that. False while the pool has nothing to choose."""
        fields: dict[str, Any] = {"id": "warm-up"}
        if self._wide:
            fields["candidates"] = [{"id": "warm-up"}]
        elif (encoder := getattr(self.decider.encoder, "raw", self.decider.encoder)).plain:
            fields["context"] = [1.0] * encoder.dim
        with suppress(InputError):
            self.choose(msgspec.json.decode(_encode(fields), type=self.kind), counted=False)
        return bool(self._wide or self.decider.pool.size)

    def _pick(self, request: AnyRequest, slots: int) -> Pick:
        if self._wide and not self.decider.policy and (pick := self._wide.pick(request, slots)):
            return pick
        decider, scorer, alone = self.decider, self.decider.scorer, _Alone(request)
        visits = scorer.visits(alone)  # type: ignore[arg-type]
        visits.reject_stranded(decider.pool)
        self._asked.slots[0] = slots
        users = text.json_column([None if request.user is None else str(request.user)])
        chosen = scorer.choose(visits, self._asked, users, decider.policy)
        notes = _decode_notes(b"{%b}" % scorer.notes(visits, chosen).data.tobytes()[1:])
        arms = [chosen.ids[at] for at in chosen.which.tolist()]
        return arms, chosen.propensities.tolist(), notes.candidates, notes.arm_features

    def _by_the_rules(self, request: AnyRequest) -> Pick:
        free = replace(request, exclude=None, pin=None, slots=rules.slots_to_choose(request))
        if request.exclude or request.pin:
            free.candidates = rules.narrowed(request, request.candidates, self.decider.pool)
        if by_slot := request.excluded_by_slot:
            pinned = (request.pin or {}).values()
            pick = self._slot_by_slot(free, [each for slot, each in enumerate(by_slot) if slot not in pinned])
        else:
            pick = self._pick(free, free.slots or 1)
        return *rules.with_pins(request, *pick[:2]), *pick[2:]

    def _slot_by_slot(self, request: AnyRequest, exclusions: list[list[Id]]) -> Pick:
        """Each slot is a choice of its own, among what it may show. The slate ends where that is nothing."""
        counted, self._asked.counted[0] = self._asked.counted.item(0), False
        written = self._pick(request, 1)[2]
        self._asked.counted[0] = counted
        listed = self.decider.pool.ids if bytes(written) == b"null" else _decode_candidates(written)
        offered = {str(getattr(each, "id", each)): each for each in listed}
        arms: list[str] = []
        propensities: list[float] = []
        features: dict[str, Any] = {}
        for slot in range(request.slots or 1):
            barred = {*arms, *map(str, exclusions[slot] if slot < len(exclusions) else ())}
            if not (left := [each for name, each in offered.items() if name not in barred]):
                break
            narrowed: Any = copy(request)  # unchecked, since a whole pool may be over the limit of a list
            narrowed.candidates = msgspec.Raw(_encode(left)) if self._wide else left
            own, chances, _, described = self._pick(narrowed, 1)
            arms, propensities, features = arms + own, propensities + chances, features | (described or {})
            self._asked.keys[:] += np.uint64(0x9E3779B97F4A7C15)
        if not arms:
            raise InputError("excluded_by_slot leaves the first slot none of the candidates")
        return arms, propensities, written, features or None
