"""The kernel that merges slots, against the formulas of docs/mathematics.md on dense arrays."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.model import ModelSpec, Totals, statistics
from banditstream.model.archive import Archive
from banditstream.model.slots import merge_slots
from banditstream.model.statistics import COUNT, REWARD, SQUARES, columns, unpack


def naive(totals, dim, archive):
    depth, at = len(archive.slot_rewards), columns(dim)
    cells = np.zeros((depth, len(totals.arms), totals.rows.shape[1]))
    np.add.at(cells, (totals.row_slot, totals.row_arm), totals.rows)
    count, reward, squares = (cells.sum(axis=(0, 1)) + archive.row)[[COUNT, REWARD, SQUARES]]
    sums = cells[..., REWARD]
    cancelled = reward**2 < 100 * squares and abs(sums.sum()) < 0.8 * abs(sums).sum()
    typical = (squares / count) ** 0.5 if cancelled else squares / abs(reward) if reward else 1
    merged, effects, parts = cells[0].copy(), np.ones(depth), np.zeros((len(totals.arms), depth, 2))
    for slot in range(1, depth):
        for arm, (above, here) in enumerate(zip(merged, cells[slot], strict=True)):
            if cancelled:
                crossed = np.array([above[COUNT] * here[SQUARES], here[COUNT] * above[SQUARES]])
                parts[arm, slot] = crossed / ((above[COUNT] + here[COUNT]) or 1) / squares**0.5
            else:
                gram = unpack(above + here, dim)[0]
                gram += np.diag(1e-9 * gram.diagonal() + (gram.diagonal() == 0))
                for side, (left, right) in enumerate([(above, here), (here, above)]):
                    parts[arm, slot, side] = left[at.x] @ np.linalg.solve(gram, right[at.b]) * np.sign(reward)
        prior = 2 * typical * np.array([effects[slot - 1], 1])
        earned, expected = parts[:, slot].sum(axis=0) + archive.slot_rewards[slot] + prior
        effects[slot] = np.clip(earned / expected, 0.01, 100)
        factors = np.full(merged.shape[1], effects[slot] ** 2)
        factors[[REWARD, SQUARES]] = factors[at.b] = effects[slot]
        merged += cells[slot] * factors
    return merged, effects, parts


def scattered(rng, arms, dim, rows, depth, events, rewards=lambda rng, count: rng.random(count) < 0.3):
    """Rows in any order, some repeated and some empty, of contexts that are collinear and badly scaled."""
    contexts = np.c_[np.ones(events), np.eye(3)[rng.integers(2, size=events)], rng.normal(size=(events, dim))]
    contexts = contexts[:, :dim] * 10.0 ** rng.integers(-3, 7, dim)
    sums, index = np.zeros((rows, statistics.row_width(dim))), rng.integers(max(rows, 1), size=events)
    statistics.add_outcomes(sums, index, contexts, rewards(rng, events).astype(float), rng.random(events))
    statistics.add_open(sums, index[::2][::-1].copy(), contexts[::2].copy(), 1.0)
    names, places = [str(arm) for arm in range(arms)], rng.integers([[arms], [depth]], size=(2, rows))
    return Totals(names, np.empty((arms, 0)), arms, sums, *places, np.empty(0))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    arms=st.integers(1, 6),
    dim=st.integers(1, 9),
    rows=st.integers(0, 30),
    depth=st.integers(1, 5),
    events_a_row=st.sampled_from([0, 1, 30]),
    rewards=st.sampled_from(
        [
            lambda rng, count: rng.random(count) < 0.3,
            lambda rng, count: rng.normal(size=count),
            lambda rng, count: -50 * rng.random(count),
        ]
    ),
    archived=st.booleans(),
)
def test_the_kernel_equals_its_naive_twin(seed, arms, dim, rows, depth, events_a_row, rewards, archived):
    rng = np.random.default_rng(seed)
    totals = scattered(rng, arms, dim, rows, depth, rows * events_a_row, rewards)
    archive = Archive(ModelSpec(dim), np.empty(0), depth + 3 * archived)
    if archived:
        archive.row[[COUNT, REWARD, SQUARES]] = 40, 6, 7
        archive.slot_rewards[1:] = rng.random((depth + 2, 2))
    before, some = totals.rows.copy(), np.flatnonzero(rng.random(arms) < 0.5)
    merged, effects, parts = merge_slots(totals, dim, archive)
    right = naive(totals, dim, archive)
    np.testing.assert_allclose(effects, right[1], rtol=1e-6)
    assert (abs(merged - right[0]) <= 1e-6 * abs(right[0]).max(axis=0)).all()
    np.testing.assert_allclose(parts.of(some), right[2][some].sum(axis=0), rtol=1e-6, atol=1e-6)
    assert (totals.rows == before).all() and not np.shares_memory(merged, totals.rows)


@pytest.mark.parametrize(("arms", "dim", "rows"), [(100_000, 2, 300), (8, 257, 24)])
def test_memory_is_one_row_an_arm_however_many_slots_there_are(arms, dim, rows):
    totals = scattered(np.random.default_rng(0), arms, dim, rows, 100, 2 * rows)
    archive = Archive(ModelSpec(dim), np.empty(0), 100)
    merge_slots(totals, dim, archive)  # compiles
    tracemalloc.start()
    merged = merge_slots(totals, dim, archive)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < merged.nbytes + 2 * merged[0].nbytes + 200 * rows
