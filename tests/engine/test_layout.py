import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.routing.clocks import Recent
from banditstream.engine.routing.layout import Layout
from banditstream.formats.text import json_column


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.text(min_size=1, max_size=9), min_size=1, max_size=5))
def test_crc32_places_any_id_as_librdkafka_places_its_key(ids):
    assert Layout(997, "crc32").homes(json_column(ids)).tolist() == [
        zlib.crc32(each.encode()) % 997 for each in ids
    ]


def test_murmur2_gives_the_hashes_of_javas_own_tests():
    known = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536, "abc": 479470107}
    assert Layout(2**31, "murmur2").homes(json_column(list(known))).tolist() == [
        h & 0x7FFFFFFF for h in known.values()
    ]


@pytest.mark.parametrize("partitioner", ["crc32", "murmur2"])
def test_even_a_single_id_never_votes_for_the_wrong_partitioner(partitioner):
    truth, ids = Layout(4, partitioner), [json_column([f"e{n}"]) for n in range(100)]
    assert {Layout(4).vote(each, truth.homes(each)) for each in ids} == {None, truth}
    assert truth.vote(ids[0], np.zeros(1, np.int64)) is None


def test_a_few_stray_times_do_not_move_a_partitions_clock():
    recent, times = Recent(), np.r_[np.full(20, 1000), np.full(7, 5000)]
    recent.saw(np.full(27, 2), times, 9000)
    assert [each.tolist() for each in recent.medians(np.array([0, 2]))] == [[0, 1000], [0, 8000]]
