"""A worker as a process: the member, its connection to Kafka and its HTTP endpoints."""

import threading
import time
from collections.abc import Callable
from contextlib import closing

import structlog

from banditstream import web
from banditstream.features.encoders import model_spec
from banditstream.inference.deployed import PolicyFile
from banditstream.kafka.link import KafkaLink
from banditstream.settings import Settings
from banditstream.worker.member import Member
from banditstream.worker.warm_up import warm_up


def run_worker(
    settings: Settings,
    stop: threading.Event,
    *,
    accept_loss: bool = False,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Run until `stop` is set. Raises `SettingsError` or `ClusterError` when an operator is needed."""
    model_spec(settings)  # wrong settings are named before any wait for Kafka
    policy = PolicyFile(settings) if settings.buckets.deploy_policy else lambda: None
    listen = settings.worker
    with closing(KafkaLink(settings.kafka, stop.is_set)) as link:
        member = Member(settings, link, time, accept_loss=accept_loss, stopping=stop.is_set, policy=policy)
        with closing(
            web.serve(member.status.routes(), listen.host, listen.port, listen.ports_to_try)
        ) as server:
            structlog.get_logger().info("worker starting", url=server.url, group=settings.kafka.group)
            warm_up(settings)
            while not stop.is_set():
                member.step()
                if on_ready and member.status.serving:
                    on_ready()
                    on_ready = None
    structlog.get_logger().info("worker stopped", **member.status.counts)
