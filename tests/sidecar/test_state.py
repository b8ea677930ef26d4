import re
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from banditstream.errors import ClusterError, InputError
from banditstream.settings import parse_settings
from banditstream.sidecar.metrics import ALARMS, ReportMetrics
from banditstream.sidecar.state import State
from banditstream.worker.metrics import Status
from tests.sidecar.traffic import START_MS, alarms, encoded, outcomes, recount, started, totals

NOW = START_MS + 100_000


@pytest.fixture
def state():
    state = started()
    state.take(encoded(outcomes(4000)), {0: 4000}, NOW)
    return state


def test_a_restored_sidecar_goes_on_exactly_as_the_first(state):
    restored = started(state.checkpoint())
    assert restored.progress.offsets == {0: 4000}
    for each in (state, restored):
        each.take(encoded(outcomes(500, start_ms=NOW, seed=1)), {0: 4500}, NOW)
    assert restored.report(NOW) == state.report(NOW)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda stored: stored.replace(b'{"v":2', b'{"v":3', 1), "format 3.*upgrade"),
        (lambda stored: stored[:-500], "damaged"),
        (lambda stored: b"hello", "damaged"),
        (lambda stored: stored.replace(b'"outcomes"', b'"others"', 1), "counts others, not outcomes"),
    ],
)
def test_an_unusable_checkpoint_is_refused_with_the_way_on(state, spoil, cause):
    with pytest.raises(ClusterError, match=f"{cause}.*kafka.topics.sidecar"):
        started(spoil(state.checkpoint()))


def test_no_figure_is_given_out_until_the_reading_has_passed_what_was_shown_before(state):
    stored, later = state.checkpoint(), encoded(outcomes(500, seed=1))
    state.take(later, {0: 4500}, NOW)
    again = State(parse_settings({"buckets": {"holdout": 0.2}}))
    again.restore(stored, True, NOW)
    again.align({0: (0, 4500)}, NOW, refused=False)
    again.take(later[:499], {0: 4499}, NOW)
    assert not again.report(NOW)["sidecar"]["restored"]
    assert not any("impressions" in name for name, *_ in samples(again))
    again.take(later[499:], {0: 4500}, NOW)
    assert again.report(NOW)["buckets"] == state.report(NOW)["buckets"]


def test_each_placement_has_its_own_checkpointed_report_metrics_and_silence(state):
    state.take(encoded([each | {"placement": 'top "bar"'} for each in outcomes(300)]), {0: 4300}, NOW)
    state.take(encoded(outcomes(10)), {0: 4310}, NOW + 200_000)
    state = started(state.checkpoint())
    assert alarms(state.report(NOW + 200_000)) == []
    report = state.report(NOW + 200_000, 'top "bar"')
    assert (totals(report), alarms(report)) == (recount(outcomes(300)), ["outcomes_stopped"])
    assert (
        samples(state)["banditstream_sidecar_impressions_total", "learn", 'top "bar"']
        == totals(report)["learn"][0]
    )


def test_new_shares_start_the_sample_ratio_test_again(state):
    changed = started(state.checkpoint(), holdout=0.5)
    assert alarms(changed.report(NOW)) == []
    changed.take(encoded(outcomes(4000, start_ms=NOW, seed=1)), {0: 8000}, NOW)
    assert alarms(changed.report(NOW)) == ["sample_ratio"]


def test_silence_is_judged_by_the_usual_pace(state):
    assert alarms(state.report(NOW + 100_000)) == []
    assert alarms(state.report(NOW + 200_000)) == ["outcomes_stopped"]
    quiet = started()
    quiet.take(encoded(outcomes(100, start_ms=NOW - 6_000_000, step_ms=60_000)), {0: 100}, NOW)
    assert alarms(quiet.report(NOW + 600_000)) == []


def test_a_first_start_on_an_old_topic_is_no_gap():
    state = started()
    state.align({0: (500, 900)}, NOW, refused=False)
    assert (state.progress.offsets, alarms(state.report(NOW))) == ({0: 500}, [])


def test_offsets_go_back_only_when_the_broker_has_refused_them(state):
    state.align({0: (0, 10)}, NOW, refused=False)
    assert state.progress.offsets == {0: 4000}
    state.align({0: (0, 10)}, NOW, refused=True)
    assert (state.progress.offsets, alarms(state.report(NOW))) == ({0: 10}, ["outcomes_missed"])


def test_a_deleted_checkpoint_is_an_alarm():
    state = State(parse_settings({}))
    state.restore(None, True, NOW)
    assert alarms(state.report(NOW)) == ["outcomes_missed"]


def samples(state):
    names = dict.fromkeys(["", *state.report(NOW)["placements"]])
    text = generate_latest(ReportMetrics([state.report(NOW, name) for name in names])).decode()
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_metrics_carry_the_report_and_omit_what_is_unknown(state):
    learn = state.report(NOW)["buckets"]["learn"]
    assert samples(state)["banditstream_sidecar_impressions_total", "learn"] == learn["impressions"]
    assert samples(state)["banditstream_sidecar_relative_ctr_low", "learn", "all"] == learn["low"]
    assert not any("relative_ctr" in name for name, *_ in samples(started()))


def test_the_example_alert_rules_cover_every_alarm_and_use_real_metrics(state):
    root = Path(__file__).parents[2]
    rules = (root / "docker" / "alerts.yml").read_text()
    state.lag = 0
    assert set(re.findall(r"banditstream_sidecar_\w+", rules)) <= {name for name, *_ in samples(state)}
    worker_metrics = (
        Status(time.monotonic, SimpleNamespace(counts=Counter())).routes()["/metrics"]().body.decode().split()
    )
    assert set(re.findall(r"banditstream_worker_\w+", rules)) <= set(worker_metrics)
    assert set(re.findall(r'name="(\w+)"', rules)) == set(ALARMS)
    assert "job=" not in rules  # scraping by the manifest's annotations gives the jobs other names


def test_the_settings_give_the_default_placement_and_how_many_are_counted_apart():
    settings = parse_settings({"model": {"max_placements": 40}, "placements": {"p59": {}}})
    state = State(settings.of("p3"))
    assert state.report(NOW)["placement"] == "p3"
    state.restore(None, False, NOW)
    state.align({}, NOW, refused=False)
    assert state.report(NOW)["verdict"]["state"] == "empty"
    state.take(encoded([each | {"placement": f"p{at}"} for at, each in enumerate(outcomes(60))]), {}, NOW)
    report = state.report(NOW)
    assert (report["placement"], len(report["placements"])) == ("p3", 40 + len(["p3", "p59", "(others)"]))
    assert (state.meant(None), state.meant(""), state.meant("p59")) == ("p3", "", "p59")
    with pytest.raises(InputError, match="placement 'p58'"):
        state.meant("p58")
