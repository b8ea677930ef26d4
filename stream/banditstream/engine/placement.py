"""Checks that a click goes to the partition of its impression.

If it does not, no worker can join the two, and every such click would be learned as a zero.
"""

import zlib
from collections.abc import Callable, Iterable

from banditstream.errors import ClusterError

_MASK = 0xFFFFFFFF
_MEMORY = 2000  # about this many recent samples of each topic count


def murmur2(key: bytes) -> int:
    """The hash behind Java's default partitioner, made non-negative as Java makes it."""
    factor = 0x5BD1E995
    state = 0x9747B28C ^ len(key)
    whole = len(key) & ~3
    for at in range(0, whole, 4):
        word = int.from_bytes(key[at : at + 4], "little") * factor & _MASK
        state = (state * factor ^ (word ^ word >> 24) * factor) & _MASK
    if whole < len(key):
        state = (state ^ int.from_bytes(key[whole:], "little")) * factor & _MASK
    state = (state ^ state >> 13) * factor & _MASK
    return (state ^ state >> 15) & 0x7FFFFFFF


PARTITIONERS: dict[str, Callable[[bytes], int]] = {
    "CRC32 (librdkafka's partitioner)": zlib.crc32,
    "murmur2 (Java's partitioner)": murmur2,
}


class Placement:
    """Counts, for each topic and partitioner, the sampled records that are not where it would put them."""

    def __init__(self, partitions: int) -> None:
        self._partitions = partitions
        self._seen = {"impressions": 0.0, "clicks": 0.0}
        self._wrong = {topic: dict.fromkeys(PARTITIONERS, 0.0) for topic in self._seen}

    def sample_size(self, topic: str) -> int:
        """How many records of a batch to check. Impressions come in many more batches than clicks do."""
        return 3 if topic == "impressions" and self._seen[topic] > 200 else 24

    def add(self, topic: str, sample: Iterable[tuple[str, int]]) -> None:
        """Take in (id, partition) pairs. Raises `ClusterError` once no partitioner explains both topics."""
        if self._partitions == 1:
            return
        wrong = self._wrong[topic]
        for event_id, partition in sample:
            key = event_id.encode()
            self._seen[topic] += 1
            for name, partitioner in PARTITIONERS.items():
                wrong[name] += partitioner(key) % self._partitions != partition
        if not set(self.fitting("impressions")) & set(self.fitting("clicks")):
            raise ClusterError(
                f"clicks cannot be joined to impressions: {self._describe('impressions')}, and "
                f"{self._describe('clicks')}. Key both topics by the impression id, as a UTF-8 string, and "
                "use one partitioner for both (librdkafka matches Java with partitioner=murmur2_random). "
                "Then start the workers once with --accept-loss, to pass the records already written"
            )
        if self._seen[topic] > _MEMORY:
            self._seen[topic] /= 2
            self._wrong[topic] = {name: count / 2 for name, count in wrong.items()}

    def fitting(self, topic: str) -> list[str]:
        """The partitioners that explain this topic. A few stray records do not stop a deployment."""
        allowed = 2 + 0.02 * self._seen[topic]
        return [name for name, count in self._wrong[topic].items() if count <= allowed]

    def _describe(self, topic: str) -> str:
        fitting = self.fitting(topic)
        if not fitting:
            return f"{topic} have no key, another key than their id, or a mix of partitioners"
        return f"{topic} are partitioned by {' or '.join(fitting)}"
