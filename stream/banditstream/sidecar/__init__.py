"""Relative CTR: the statistics, and the service that shows them. This import needs no Kafka or HTTP."""

from banditstream.sidecar.relative import RelativeCtr

__all__ = ["RelativeCtr"]
