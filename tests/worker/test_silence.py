from banditstream.settings import parse_settings
from banditstream.worker.silence import Silence

T0 = 1_700_000_000_000


def answers(silence, first_ms, count, step_ms=250):
    """For each answer, whether windows are held after it."""
    return [silence.answered(first_ms + n * step_ms) or silence.holding for n in range(count)]


def test_windows_wait_five_seconds_for_the_clients_after_a_start_or_a_break():
    silence = Silence(parse_settings({}))
    assert answers(silence, T0, 40) == answers(silence, T0 + 60_000, 40) == [True] * 20 + [False] * 20


def test_a_worker_that_is_always_slow_still_closes_windows():
    assert answers(Silence(parse_settings({})), T0, 44, step_ms=3000).count(False) == 4


def test_a_failed_question_is_an_outage_only_if_a_reward_could_have_been_given_up():
    silence = Silence(parse_settings({}))
    silence.answered(T0)
    silence.failed()
    assert silence.answered(T0 + 4000) is None
    silence.failed()
    assert silence.answered(T0 + 10_000) == (T0 + 4000, T0 + 10_000)
    assert silence.answered(T0 + 20_000) is None
