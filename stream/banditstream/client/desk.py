"""Decides one request at a time, and writes the impression that tells the workers so. It does no I/O."""

import threading
from collections import OrderedDict
from random import Random

import msgspec

from banditstream.engine.deciders import Deciders
from banditstream.engine.deciding.single import AnyRequest, Single
from banditstream.errors import InputError
from banditstream.formats.events import (
    MAX_EVENT_BYTES,
    RawImpression,
    RawRequest,
    Request,
    decode,
    event_time,
)
from banditstream.formats.records import Records
from banditstream.settings import Settings

REMEMBERED = 20_000  # ids whose retries get the first answer

_encode = msgspec.json.Encoder().encode


class Decision(msgspec.Struct, gc=False):
    """What to show, one arm a slot. Only a shadow decision may lack its propensities."""

    id: str
    arms: list[str]
    propensities: list[float] | None
    bucket: str


class _Answer(msgspec.Struct, gc=False):
    until_ms: int
    arms: tuple[str, ...]
    propensities: tuple[float, ...]
    bucket: str


class Desk:
    """Hold `lock` to decide, or to change the deciders' pools."""

    def __init__(self, settings: Settings) -> None:
        self.deciders, self._placement = Deciders(settings), settings.placement
        self.kind: type[AnyRequest] = RawRequest if self.deciders.kind is RawImpression else Request
        self._singles: dict[str, Single] = {}
        self._window_ms, self._advanced_ms = settings.join.window_ms, 0
        self._answers: OrderedDict[str, _Answer] = OrderedDict()
        self.renew()

    def renew(self) -> None:
        """Also after a fork, whose child must not repeat its parent's ids nor wait for its threads."""
        self.lock, self._random = threading.Lock(), Random().getrandbits
        self.decisions = self.retries = 0
        self.deciders.renew_locks()

    def read_arms(self, records: Records) -> None:
        self.deciders.pools.read(records)
        self._advanced_ms = 0  # an arm may have come that has expired

    def single(self, placement: str) -> Single:
        """Raises `InputError` if there is no room for the placement."""
        single = self._singles.get(placement)
        if single is None or single.decider.pool is not self.deciders.pools.of(placement):
            single = self._singles[placement] = Single(self.deciders.admit(placement))
        return single

    def warm_up(self) -> bool:
        """Load the kernels of each kind of model. False while one of them has no arms to choose among."""
        warm: dict[type, bool] = {}
        for name, decider in self.deciders.each.items():
            if not warm.get(kind := type(decider.scorer)) and self.deciders.pools.is_wanted(name):
                warm[kind] = self.single(name).warm_up()
        return all(warm.values())

    def decide(self, request: AnyRequest, now_ms: int) -> tuple[Decision, bytes | None]:
        """Fills in the request. A retry has no record to log. Raises `InputError`."""
        given = request.id is not None
        name = request.id = str(request.id) if given else self._random(128).to_bytes(16).hex()
        if given and (known := self._answers.get(name)) and now_ms <= known.until_ms:
            self.retries += 1
            return Decision(name, list(known.arms), list(known.propensities), known.bucket), None
        try:
            ts = request.ts = now_ms if request.ts is None else event_time(request.ts, now_ms)
        except InputError as error:
            raise InputError(f"ts {error}") from None
        if (clock_ms := ts if ts < now_ms else now_ms) != self._advanced_ms:
            self.deciders.advance(clock_ms)
            self._advanced_ms = clock_ms
        request.chosen, request.placement = None, request.placement or self._placement or None
        if type(request) is not (single := self.single(request.placement or "")).kind:
            request = decode(single.kind, _encode(request))
        chosen = single.choose(request, counted=not request.shown)
        if shown := request.shown:  # the workers decide what they would have chosen
            return Decision(name, list(map(str, shown.arms)), shown.propensities, "shadow"), self._record(
                request
            )
        request.chosen = chosen  # type: ignore[assignment]
        record = self._record(request)
        if given:
            until_ms = now_ms + self._window_ms
            self._answers[name] = _Answer(until_ms, (*chosen.arms,), (*chosen.propensities,), chosen.bucket)
            if len(self._answers) > REMEMBERED:
                self._answers.popitem(last=False)
        return Decision(name, chosen.arms, chosen.propensities, chosen.bucket), record

    def _record(self, request: AnyRequest) -> bytes:
        if len(record := _encode(request)) > MAX_EVENT_BYTES:
            raise InputError(
                f"the request is too large: {len(record):,} bytes with its decision, and the limit is "
                f"{MAX_EVENT_BYTES:,}"
            )
        self.decisions += 1
        return record
