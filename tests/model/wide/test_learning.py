"""What the wide model wins on a simulated site, with clean data and with bad."""

import numpy as np
import pytest

from banditstream.model.wide.kernels import layout as k
from banditstream.model.wide.rows import Showings, Sparse
from tests.model.wide.site import ARMS, BATCH, play


@pytest.fixture(scope="module")
def clean():
    return play()


def assert_unharmed(lifts, clean, since=15):
    assert lifts[since:].mean() > 0.98 * clean[0][since:].mean() > 1.6


@pytest.mark.parametrize("unit", [1e-6, 1e9])
def test_units_do_not_matter(clean, unit):
    assert play(10, unit=unit)[0].mean() == pytest.approx(clean[0][:10].mean(), rel=0.02)


def test_ids_timestamps_and_titles_cost_neither_clicks_nor_memory(clean):
    def junk(visit, fields):
        stamps = {"at": 1_800_000_000_000 + 37 * visit, "when": f"2027-01-04T{visit // 50}", "n": visit}
        return (
            fields | stamps | {"request": f"r{visit}", "seen": {f"page{visit}": 1}, "title": f"A {visit} b"}
        )

    lifts, weights = play(context=junk)
    assert_unharmed(lifts, clean, since=0)
    assert weights.books[k.WEIGHTS] < 1.1 * clean[1].books[k.WEIGHTS]


def test_a_field_that_is_added_or_dropped_keeps_what_was_learned(clean):
    def changing(visit, fields):
        return fields if visit < 15 * BATCH else {"group": fields["group"], "device": f"d{visit % 3}"}

    assert_unharmed(play(context=changing)[0], clean)


@pytest.mark.parametrize("when", [1, 15])
def test_one_huge_reward_does_no_harm(clean, when):
    def spoil(at, shown, rewards):
        return shown, np.r_[99_999, rewards[1:]] if at == when else rewards

    assert_unharmed(play(spoil=spoil)[0], clean)


@pytest.mark.parametrize("when", [0, 15 * BATCH])
def test_one_huge_context_does_no_harm(clean, when):
    huge = {"group": "g0", "of": {"age": 1e12, "heat": -1e300}}
    assert_unharmed(play(context=lambda visit, fields: huge if visit == when else fields)[0], clean)


def test_one_user_who_sends_12000_clicks_does_no_harm(clean):
    def spoil(at, shown, rewards):
        if at != 15:
            return shown, rewards
        own = shown.take(
            np.full(12_000, np.argmax(shown.arms == min(shown.arms[:50], key=list(shown.arms).count)))
        )
        both = (
            Sparse.concat(pair) if isinstance(pair[0], Sparse) else np.concatenate(pair)
            for pair in zip(own, shown, strict=True)
        )
        return Showings(*both), np.r_[np.ones(12_000), rewards]

    lifts, weights = play(spoil=spoil)
    assert_unharmed(lifts[:19], (clean[0][:19],))
    assert weights.books[k.THINNED] > 11_980 and not clean[1].books[k.THINNED]


def test_a_silence_that_cannot_be_is_not_learned(clean):
    lifts, weights = play(spoil=lambda at, shown, rewards: (shown, rewards * (not 15 <= at < 27)))
    assert_unharmed(lifts, clean)
    assert weights.books[k.UNLEARNED] > 11_800 and not clean[1].books[k.UNLEARNED]


def test_tastes_that_change_for_good_are_followed_and_steady_ones_are_kept():
    lifts, weights = play(90, tastes=lambda at: 1 if at < 60 else 0)
    assert lifts[60] < 1.6 and lifts[80:].mean() > 0.95 * play(60)[0][50:].mean()
    assert weights.books[k.CHANGES] and not play(90)[1].books[k.CHANGES]


@pytest.mark.parametrize("scale", [0.01, 1000.0])
def test_long_tailed_revenue_is_learned_in_any_currency(scale):
    """The last arm earns ten times as much a click, so most of the gain is in showing it."""
    assert play(worth=[scale] * (ARMS - 1) + [10 * scale])[0][15:].mean() > 3.5


def test_lower_slots_are_not_held_against_their_arms(clean):
    assert_unharmed(play(slots=3)[0], clean)


def test_a_full_table_stays_in_its_bound_and_keeps_what_matters(clean):
    lifts, weights = play(max_memory_mb=1 / 16)
    assert weights.table.nbytes == 1 << 16 < 16 * clean[1].books[k.WEIGHTS]
    assert_unharmed(lifts, clean)
