"""The calls that an application makes."""

import asyncio
import atexit
import os
import time
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import msgspec
import orjson
import structlog

from banditstream import log_setup
from banditstream.client import forks
from banditstream.client.desk import Decision, Desk
from banditstream.client.follower import Follower
from banditstream.client.post import Post
from banditstream.engine.deciding.single import AnyRequest
from banditstream.errors import ClusterError, InputError
from banditstream.formats.events import MAX_CANDIDATES, Click, RawRequest, decode, event_time
from banditstream.formats.worths import read_click
from banditstream.settings import Settings, load_settings

Id = str | int
Stored = Awaitable[None] | None

_CLOSED = "the client is closed"
_NAMED = len(b'{"candidates":')


class _Threads(NamedTuple):
    follower: Follower
    post: Post


class Client:
    """Decides from a local copy of the model. Share one between threads, and make it before or after a fork.

    `settings` is a file, or `Settings`. It returns with a model, and raises `SettingsError` or `ClusterError`
    if there is none to be had. With `wait=False` it returns at once and keeps trying: see `ready`.
    """

    def __init__(
        self, settings: Settings | str | os.PathLike[str] | None = None, *, wait: bool = True
    ) -> None:
        if not isinstance(settings, Settings):
            settings = load_settings(None if settings is None else os.fspath(settings))
        if not structlog.is_configured():  # it would write every debug line to the application's output
            log_setup.configure(settings.log.level)
        self.settings, self._desk = settings, Desk(settings)
        self._desk.deciders.load_policies()
        self._threads: _Threads | None = None  # a child of a fork has none until it is used
        self._inherited = self._closed = False
        forks.watch(self)
        follower = self._running().follower
        atexit.register(self.close)
        if wait:
            try:
                follower.settled.wait()
                if failure := None if follower.ready else follower.failure:
                    raise failure
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ready(self) -> bool:
        """Whether it can decide. Once true, it stays so until `close`, whatever happens to Kafka."""
        return not self._closed and (self._threads or self._running()).follower.ready

    @property
    def counts(self) -> dict[str, int]:
        """This process's totals, then the records on their way, the pool's size and the model's outcomes."""
        deciders, threads = self._desk.deciders, self._threads
        return {
            "decisions": self._desk.decisions,
            "retries": self._desk.retries,
            **(threads.post.counts if threads else Post.NOTHING),
            "buffered": threads.post.buffered if threads else 0,
            "arms": deciders.arms,
            "model_outcomes": sum(each.offer.learned for each in deciders.each.values() if each.offer),
        }

    def decide(
        self,
        context: Any = None,
        *,
        user: Id | None = None,
        candidates: Sequence[Id | Mapping[str, Any]] | None = None,
        slots: int | None = None,
        id: Id | None = None,
        placement: str | None = None,
        deferred: bool = False,
        excluded_by_slot: Sequence[Sequence[Id]] | None = None,
        slot_ids: Sequence[Id] | None = None,
        exclude: Sequence[Id] | None = None,
        pin: Mapping[Id, int] | None = None,
    ) -> Decision:
        """The arguments are an impression's fields. It never waits for Kafka. Raises `InputError`."""
        kind, fields = self._desk.kind, {"context": context, "user": user, "slots": slots, "id": id}
        if placement is not None or deferred or excluded_by_slot is not None or slot_ids is not None:
            fields |= {"placement": placement, "deferred": deferred}
            fields |= {"excluded_by_slot": excluded_by_slot, "slot_ids": slot_ids}
        if exclude is not None or pin is not None:
            fields |= {"exclude": exclude, "pin": pin}
        if kind is RawRequest and type(candidates) is list and len(candidates) <= MAX_CANDIDATES:
            request: Any = decode(kind, _json(fields))  # which then need not read through the candidates
            request.candidates = msgspec.Raw(_json({"candidates": candidates})[_NAMED:-1])
            return self._decide(request)
        return self.decide_json(_json(fields | {"candidates": candidates}))

    def decide_json(self, body: bytes) -> Decision:
        """As `decide`, for an impression whose `id` is optional."""
        return self._decide(decode(self._desk.kind, body))

    def reward(
        self,
        id: Id | None,
        reward: float | None = None,
        arm: Id | None = None,
        slot: Id | None = None,
        *,
        event: str | None = None,
        event_id: Id | None = None,
        amount: float | None = None,
        user: Id | None = None,
    ) -> Stored:
        """Returns once Kafka has it, or raises `ClusterError`. In an event loop, await the result instead.

        The arguments are a click's fields. On a slate, name the `arm`, or the `slot` as in `slot_ids`.
        """
        fields = {"id": id, "reward": reward, "arm": arm, "slot": slot}
        return self._report(fields | {"event": event, "event_id": event_id, "amount": amount, "user": user})

    def not_shown(self, id: Id, arm: Id | None = None, slot: Id | None = None) -> Stored:
        """Leave out the decision, or only the slot that is named. It waits as `reward` does."""
        return self._report({"id": id, "shown": False, "arm": arm, "slot": slot})

    def activate(self, id: Id) -> Stored:
        """Say that a deferred decision was shown. It waits as `reward` does."""
        return self._report({"id": id, "activate": True})

    def report_json(self, body: bytes) -> Future[None]:
        """Send a click record. Raises `InputError` at once, and the future holds any `ClusterError`."""
        return self._send(read_click(self.settings.rewards, body))

    def close(self) -> None:
        """Send what is buffered, which takes up to 15 s if Kafka is down. It also runs at exit."""
        with self._desk.lock:
            closed, self._closed = self._closed, True
        atexit.unregister(self.close)
        if self._threads and not closed:
            self._threads.post.close()
            self._threads.follower.close()

    def _decide(self, request: AnyRequest) -> Decision:
        follower, post = self._threads or self._running()
        if not follower.ready:
            raise ClusterError(f"the client has no model yet: {follower.failure or 'it is still reading'}")
        with self._desk.lock:
            if self._closed:
                raise ClusterError(_CLOSED)
            decision, record = self._desk.decide(request, time.time_ns() // 1_000_000)
            if record:
                post.log(decision.id, record)
        return decision

    def _report(self, fields: dict[str, Any]) -> Stored:
        for name in ("reward", "amount"):
            if fields.get(name) is not None and _json({name: fields[name]}).endswith(b":null}"):  # as NaN is
                raise InputError(f"{name} must be a finite number, not {fields[name]!r}")
        stored = self.report_json(_json(fields))
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return stored.result()
        return asyncio.wrap_future(stored, loop=loop)

    def _send(self, click: Click) -> Future[None]:
        now_ms, post = time.time_ns() // 1_000_000, self._running().post
        try:
            click.ts = now_ms if click.ts is None else event_time(click.ts, now_ms)
        except InputError as error:
            raise InputError(f"ts {error}") from None
        if click.outage or click.chosen_again is not None:
            raise InputError("outage and chosen_again are fields that only banditstream writes")
        with self._desk.lock:
            self._check_open()
            key = click.user if click.id is None else click.id
            return post.report(str(key), msgspec.json.encode(click), now_ms)

    def _running(self) -> _Threads:
        if self._threads is None:
            with self._desk.lock:
                self._check_open()
                if self._threads is None:
                    post = Post(self.settings)
                    self._threads = _Threads(Follower(self.settings, self._desk, self._inherited), post)
        return self._threads

    def _check_open(self) -> None:
        if self._closed:
            raise ClusterError(_CLOSED)

    def _before_fork(self) -> None:
        self._desk.lock.acquire()

    def _after_fork(self, in_child: bool) -> None:
        if not in_child:
            self._desk.lock.release()
            return
        if threads := self._threads:
            forks.abandon(threads)
            self._inherited = threads.follower.ready
        if not self._inherited:  # the parent's thread may have been halfway through the first model
            self._desk = Desk(self.settings)
        self._desk.renew()
        self._threads = None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def _json(fields: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(fields)  # the quicker of the two, for the plain types that it knows
    except TypeError:
        pass
    try:
        return _encode(fields)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        for name, value in fields.items() if len(fields) > 1 else ():
            _json({name: value})
        raise InputError(f"{', '.join(fields)}: {error}") from None
