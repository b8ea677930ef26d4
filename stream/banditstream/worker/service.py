"""A worker as a process: the member, its connection to Kafka and its HTTP endpoints."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import structlog

from banditstream import web
from banditstream.engine.deciders import Deciders
from banditstream.following.thread import keeping
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.topics import ROLES, check_for_worker, create_topics
from banditstream.settings import Settings
from banditstream.worker.member import Member
from banditstream.worker.warm_up import warm_up

_OWN = {"relay", "lessons", "ledger"}  # topics that only workers use, and that one makes if it may
_SHARED = [role for role in ROLES if role not in _OWN]


def run_worker(
    settings: Settings,
    stop: threading.Event,
    *,
    accept_loss: bool = False,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Run until `stop` is set. Raises `SettingsError` or `ClusterError` when an operator is needed."""
    deciders = Deciders(settings)  # wrong settings are named before any wait for Kafka
    deciders.load_policies()
    listen = settings.worker
    with ExitStack() as stack:
        link = stack.enter_context(closing(KafkaLink(settings, stop.is_set, needed=_SHARED, waits=True)))
        if stop.is_set():
            return
        if not link.partition_counts().keys() >= _OWN:
            create_topics(settings)
        record_bytes = check_for_worker(settings)
        second = KafkaLink(settings, stop.is_set, "learner", waits=True)
        member = Member(
            settings,
            (link, second),
            time,
            accept_loss=accept_loss,
            record_bytes=record_bytes,
            stopping=stop.is_set,
            deciders=deciders,
        )
        server = web.serve(member.status.routes(), listen.host, listen.port, listen.ports_to_try)
        stack.callback(server.close)
        structlog.get_logger().info("worker starting", url=server.url, group=settings.kafka.group)
        warm_up(settings)
        check = stack.enter_context(keeping(member.keeper, second.close))
        while not stop.is_set():
            check()
            member.step()
            if on_ready and member.status.serving:
                on_ready()
                on_ready = None
    structlog.get_logger().info("worker stopped", **member.status.totals)
