"""Decides in the caller's own process, with Kafka behind it. See docs/client.md."""

from banditstream.client.client import Client
from banditstream.client.desk import Decision

__all__ = ["Client", "Decision"]
