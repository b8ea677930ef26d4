"""Paired intervals: they cover the true lift, and a lead is found where it is real and not by chance."""

from dataclasses import replace

import numpy as np
import pytest

from banditstream.offline.compare import compare
from banditstream.offline.compare.leads import Paired
from banditstream.offline.compare.results import BASELINE, Standing
from banditstream.offline.estimators import Accumulator
from benchmarks.false_leads import SITES, Site, study, table

CLICKS = table(Site(ctr=0.3), 0, shuffled=False)


def two_policies(rng, rows, ctrs, agree):
    """On a uniform log of three arms, one shows arm 0. The other does so on some rows, or else arm 1."""
    arms = rng.integers(3, size=rows)
    rewards, runs = rng.random(rows) < np.array(ctrs)[arms], []
    for picks in (rng.random(rows) >= agree, 0):
        runs.append(evidence := Accumulator())
        evidence.add(rewards, np.full(rows, 1 / 3), arms == picks)
    return [Paired.of(evidence, 0.999) for evidence in runs]


@pytest.mark.parametrize(("ctr", "agree"), [(0.2, 0.0), (0.2, 0.9), (0.01, 0.0), (0.01, 0.7)])
def test_a_lifts_interval_covers_the_truth_and_is_not_idly_wide(ctr, agree):
    rng, truth, inside = np.random.default_rng(0), 50 * (1 - agree), 0
    for _ in range(200):
        mine, other = two_policies(rng, 3000, (ctr, 1.5 * ctr, 0), agree)
        low, high = mine.lift_interval(other) or (-100, None)
        inside += low <= truth <= (np.inf if high is None else high)
    assert 184 <= inside <= (197 if ctr > 0.1 else 200)


def test_pairing_finds_a_lead_that_separate_intervals_would_miss():
    mine, other = two_policies(np.random.default_rng(0), 30_000, (0.3, 0.9, 0), agree=0.97)
    assert mine.value - mine.strict.down < other.value + other.strict.up
    assert mine.leads(other) and not other.leads(mine) and not mine.leads(mine)


@pytest.mark.parametrize(("seed", "site"), list(enumerate(SITES)))
def test_shuffled_rewards_show_no_lead(seed, site):
    assert study(SITES[site]._replace(rows=3000), range(seed, seed + 1)) == (0, 0)


@pytest.fixture(scope="module")
def comparison():
    return compare(CLICKS)


@pytest.mark.long
def test_the_rewards_unit_does_not_handicap_the_ucb_policies(comparison):
    in_cents = compare(CLICKS.with_columns(reward=CLICKS["reward"] * 6400))
    for policy in ("ucb", "linucb-disjoint"):
        clicks, cents = (each.select(stage="tuning", policy=policy) for each in (comparison, in_cents))
        assert [cell.relative_ctr for cell in cents] == pytest.approx(
            [cell.relative_ctr for cell in clicks], rel=0.05
        )


def test_a_real_lead_is_named_and_a_tie_is_not_called_a_win(comparison):
    leaders = {cell.policy for cell in comparison.select(data_pct=100, bucket="deploy", leads=True)}
    assert {"linucb-disjoint", "ucb-seg"} <= leaders and not {BASELINE, "ucb", "omniscient"} & leaders
    assert comparison.winner is None
    assert comparison.conclusion.startswith(f"No single winner. {len(leaders)} policies clearly beat")
    assert set(comparison.standing.rivals) <= leaders

    alone = replace(comparison, standing=Standing(comparison.standing.highest, []))
    assert alone.conclusion.startswith(f"{alone.winner} is clearly the best")
    plain = replace(comparison, cells=[replace(cell, leads=False) for cell in comparison.cells])
    assert "Learning helps, but no policy clearly beats" in plain.conclusion
