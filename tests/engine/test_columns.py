from contextlib import suppress
from operator import attrgetter

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.arrays import distinct
from banditstream.engine.joining.index import Index
from banditstream.errors import InputError
from banditstream.formats.events import Decoded, Impression, decode
from banditstream.formats.records import unkeyed
from banditstream.formats.text import hash_ids, json_column


def test_id_hashes_never_change_because_buckets_depend_on_them():
    hashes = hash_ids(json_column([7, "7", "a"]), 1).tolist()
    assert hashes == [17205155176617738632, 17205155176617738632, 18236437887660257206]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([0, 2**32 - 500]))
def test_the_index_behaves_like_a_dictionary(seed, head):
    rng = np.random.default_rng(seed)
    index, tails, naive = Index(), np.full(3, head), {}
    everyone = json_column(list(range(1500)))
    for _ in range(6):
        ids, partitions = rng.integers(0, 1500, 700), rng.integers(0, 3, 700)
        counters, expected = tails.tolist(), []
        for key in zip(ids.tolist(), partitions.tolist(), strict=True):
            expected.append(-1 if key in naive else naive.setdefault(key, counters[key[1]]))
            counters[key[1]] += expected[-1] >= 0
        assert index.claim(json_column(ids.tolist()), partitions, tails).tolist() == expected
        leaving = rng.integers(0, 1500, 600).tolist()
        index.release(json_column(leaving), 1)
        for id in leaving:
            naive.pop((id, 1), None)
        for partition in range(3):
            found = index.find(everyone, partition, head).tolist()
            assert found == [naive.get((id, partition), -1) for id in range(1500)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 20) | st.integers(0, 2**40)))
def test_distinct_numbers_are_those_of_numpy(numbers):
    numbers = np.array(numbers, np.int64)
    assert all(map(np.array_equal, distinct(numbers), np.unique(numbers, return_inverse=True), strict=True))


@pytest.mark.parametrize("more", [{}, {"slots": 2}, {"theirs": 1}, {"user": "u" * 257}, {"id": ""}])
def test_a_batch_is_decoded_as_its_events_are_alone(more):
    values = [orjson.dumps({"id": 1, "ts": 10**12, "context": [1.5]} | each) for each in ({}, more)]
    batch, alone = Decoded(Impression, unkeyed("", values), 10**12), []
    for value in values:
        with suppress(InputError):
            alone.append(decode(Impression, value))
    fields = attrgetter(*Impression.__struct_fields__)
    assert list(map(fields, batch.events)) == list(map(fields, alone))
    assert batch.detailed == (batch.events if more else [])
