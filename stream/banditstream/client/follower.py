"""Keeps a desk's model, pool and served policy up to date, on a thread of its own."""

import threading
import time
from contextlib import closing

import structlog
from msgspec.structs import replace

from banditstream.client.crowd import Crowd
from banditstream.client.desk import Desk
from banditstream.errors import BanditStreamError
from banditstream.following.keeper import Keeper
from banditstream.following.replica import ArmsFeed
from banditstream.formats.records import Records
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.places import own_topics
from banditstream.kafka.ports import Interrupted
from banditstream.kafka.waiting import Waiter
from banditstream.settings import Settings
from banditstream.settings.sections import Role

_NEEDED: tuple[Role, ...] = ("arms", "impressions", "clicks", "model", "lessons")
_ARMS_AT_ONCE = 200  # while requests wait
_RETRY_S, _PATIENCE_S = 2.0, 5.0


class Follower:
    """It never gives up: after any failure the desk keeps its last model, and `failure` holds the cause."""

    def __init__(self, settings: Settings, desk: Desk, ready: bool) -> None:
        """`ready` says that the desk has a model already."""
        settings = own_topics(
            settings, ("impressions", "clicks")
        )  # of a team's topics it reads only the arms
        # With an instance id, a keeper would end the transactions of the worker that has the same.
        self._settings = replace(settings, kafka=replace(settings.kafka, instance_id=""))
        self._desk = desk
        self.ready = ready
        self.failure: Exception | None = None
        self.settled = threading.Event()  # ready, or failed once
        self._link: KafkaLink | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="banditstream-model", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_PATIENCE_S)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._link = KafkaLink(self._settings, self._stop.is_set, needed=_NEEDED)
                with closing(self._link):
                    self._follow(self._link)
            except Interrupted as error:
                if not self._stop.wait(0.2):
                    structlog.get_logger().warning("reading the arms again after a failure", cause=str(error))
            except Exception as error:
                self.failure = error
                self.settled.set()
                unforeseen = not isinstance(error, BanditStreamError)
                structlog.get_logger().error("cannot follow the model", cause=str(error), exc_info=unforeseen)
                self._stop.wait(_RETRY_S)

    def _follow(self, link: KafkaLink) -> None:
        deciders = self._desk.deciders
        keeper = Keeper(self._settings, link, time, deciders)
        keeper.stopping, keeper.patient = self._stop.is_set, False
        while not deciders.ready:
            self._breathe()
            if (pause_s := keeper.step()) and not deciders.ready:
                self._stop.wait(pause_s)
                link.partition_counts()  # raises if Kafka has gone, so that a caller does not wait for ever
        arms = ArmsFeed(Waiter(link, self._breathe, time.sleep), deciders.main.pool, self._take)
        if not self.ready:
            arms.sync()
        crowd, warm = Crowd(link), self.ready and bool(deciders.arms)
        while True:
            deciders.load_policies()
            pause_s = keeper.step()
            share = crowd.estimate(self._desk.decisions, time.monotonic())
            for decider in deciders.each.values():
                decider.scorer.weigh(share)
            if not warm:
                with self._desk.lock:
                    warm = self._desk.warm_up()
            self.ready, self.failure = True, None
            self.settled.set()
            passed = deciders.main.pool.passed
            arms.poll(_ARMS_AT_ONCE)
            self._stop.wait(pause_s if deciders.main.pool.passed == passed else 0.001)
            self._breathe()

    def _take(self, records: Records) -> None:
        with self._desk.lock:
            self._desk.read_arms(records)

    def _breathe(self) -> None:
        if self._stop.is_set():
            raise Interrupted("stopping")
