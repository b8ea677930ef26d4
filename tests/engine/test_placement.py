import zlib

import pytest

from banditstream.engine.placement import Placement, murmur2
from banditstream.errors import ClusterError


def placed(partitioner, count=100):
    return [(f"e{n}", partitioner(f"e{n}".encode()) % 12) for n in range(count)]


@pytest.mark.parametrize("partitioner", [zlib.crc32, murmur2])
def test_either_partitioner_passes_when_both_topics_use_it_even_with_a_stray_record(partitioner):
    placement = Placement(12)
    placement.add("impressions", placed(partitioner))
    placement.add("clicks", [*placed(partitioner), ("stray", 0), ("stray", 1)])
    assert len(placement.fitting("clicks")) == 1


@pytest.mark.parametrize(("clicks", "cause"), [(murmur2, "Java's"), (lambda _: 3, "no key")])
def test_a_mismatch_stops_within_a_few_clicks(clicks, cause):
    placement = Placement(12)
    placement.add("impressions", placed(zlib.crc32))
    with pytest.raises(ClusterError, match=f"librdkafka's.*{cause}"):
        placement.add("clicks", placed(clicks, 5))
