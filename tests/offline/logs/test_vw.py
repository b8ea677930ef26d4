"""Vowpal Wabbit's dsjson and text format. All events here are invented, but for the public sample's."""

import gzip
import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.cli import main
from banditstream.errors import InputError
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import LogOptions, open_log
from banditstream.settings import parse_settings
from tests import needs
from tests.deployment import Deployment

TEA, JUICE, COLA = (
    {"_tag": name, "i": {"constant": 1, "id": name}, "j": [{"hot": hot}, {"_note": "x"}]}
    for name, hot in (("tea", True), ("juice", False), ("cola", False))
)


def event(ranking=(2, 1), cost=-1, chance=0.25, actions=(TEA, JUICE), weather="sun", **fields):
    label = {"_label_cost": cost, "_label_probability": chance, "_labelIndex": ranking[0] - 1}
    context = {"Env": [{"weather": weather}, {"_ua": "x"}], "_multi": actions}
    return label | {"Timestamp": "2024-01-01T00:00:01.2460000Z", "a": ranking, "c": context} | fields


def opened(folder, content, name="log", **options):
    text = content if isinstance(content, str) else "".join(json.dumps(each) + "\n" for each in content)
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return open_log(folder / name, options=LogOptions(**options))


def rows(log):
    return [
        (batch.arm_ids[arm], reward, chance, [batch.arm_ids[each] for each in batch.pools.members(pool)])
        for batch in log
        for arm, reward, chance, pool in zip(
            batch.arms, batch.rewards, batch.propensities, batch.pool_of, strict=True
        )
    ]


def test_dsjson_gives_the_action_shown_its_candidates_and_both_sides_features(tmp_path):
    log = opened(tmp_path, [event(), event((3, 2), 0, 0.5, (JUICE, COLA, TEA), "rain")])
    assert rows(log) == [("juice", 1, 0.25, ["juice", "tea"]), ("tea", 0, 0.5, ["cola", "tea"])]
    assert (log.schema, log.arm_schema) == ({"Env": {"weather": ["rain", "sun"]}}, {"j": {"hot": "boolean"}})
    [batch] = log
    assert batch.contexts.tolist() == [[1, 0, 1], [1, 1, 0]]
    assert batch.arm_features[batch.arms].tolist() == [[1, -1], [1, 1]]
    assert (batch.times.tolist(), log.notes) == ([1704067201246] * 2, [])


def test_dsjson_goes_through_a_stated_schema(tmp_path):
    stated = parse_settings(
        {"features": {"context": {"Env": {"weather": ["sun"]}}, "arm": {"j": {"hot": "boolean"}}}}
    )
    log = opened(tmp_path, [event(), event(weather="Sun")], settings=stated)
    [batch] = log
    assert (batch.contexts.tolist(), log.arm_names) == ([[1, 1], [1, 0]], ["", "j.hot"])
    assert "Env.weather = 'Sun'" in log.notes[0]


def test_lines_that_are_no_outcome_are_counted_and_a_multi_slot_event_gives_its_first_slot(tmp_path):
    slots = [{"_label_cost": -2, "_a": [0, 1], "_p": [0.8, 0.2]}, {"_label_cost": 0, "_a": [1], "_p": [1]}]
    lines = [
        {"RewardValue": 1, "EventId": "e"},
        event(_skipLearn=True),
        {"c": event()["c"], "_outcomes": slots},
    ]
    log = opened(tmp_path, lines)
    assert rows(log) == [("tea", 2, 0.8, ["juice", "tea"])]
    assert [note.split()[0] + note[-3:] for note in log.notes] == ["lines: 1", "events: 1", "slots: 1"]


def test_events_that_were_logged_less_often_count_for_more(tmp_path):
    log = opened(tmp_path, [event(cost=-1)] * 1000 + [event(cost=0, pdrop=0.75)] * 250)
    assert evaluate(log, "logging")[0].value == pytest.approx(0.5, abs=0.04)


def test_actions_without_ids_go_by_number_unless_they_move(tmp_path):
    news, sport = ({"about": {"topic": topic}} for topic in ("news", "sport"))
    assert rows(opened(tmp_path, [event(actions=(news, sport))] * 2))[0] == ("2", 1, 0.25, ["1", "2"])
    log = opened(tmp_path, [event(actions=(news, sport)), event(actions=(sport, news))])
    assert [row[0] for row in rows(log)] == ["topic=sport", "topic=news"]
    assert rows(opened(tmp_path, [event(actions=(TEA, TEA))]))[0][3] == ["tea 1", "tea 2"]


def test_an_actions_features_follow_the_log_and_never_run_ahead_of_it(tmp_path):
    cheap, dear = ({"_tag": "tea", "price": price} for price in (1, 3))
    stated = parse_settings({"features": {"context": {"x": "number"}, "arm": {"price": "number"}}})
    log = opened(
        tmp_path, [event((1,), actions=[cheap])] * 2000 + [event((1,), actions=[dear])] * 100, settings=stated
    )
    assert [batch.arm_features[0, 1] for batch in [*log, *log]] == [1, 3, 1, 3]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (event(chance=0), "the propensity is 0"),
        (event(chance=None), "the propensity is missing"),
        (event(ranking=(3, 1)), "it ranks actions 1 to 3, but _multi has 2"),
        (event(_labelIndex=5), "the action shown, 6, is not among"),
        (event(cost="high"), "Expected `float | null`.*_label_cost"),
        (event(actions=(1, 2)), "Expected `object`"),
        (event(actions=({"_slot_id": 0}, {})), "it is a slate"),
        ({"_label_ca": {"cost": 0}}, "the action is continuous"),
    ],
)
def test_a_bad_dsjson_line_is_named(tmp_path, bad, cause):
    with pytest.raises(InputError, match=f"log, line 2: ({cause})"):
        rows(opened(tmp_path, [event(), bad]))


@pytest.mark.parametrize("text", [json.dumps([event()]), json.dumps(event(), indent=2)])
def test_json_that_is_not_in_lines_gets_advice(tmp_path, text):
    with pytest.raises(InputError, match=r"line 1: .*one whole object"):
        opened(tmp_path, text)


def check_against_vw_estimators(path, arm):
    ips, snips = (needs.module(f"estimators.bandits.{name}", "test") for name in ("ips", "snips"))
    theirs = {
        (policy, kind): kind.Estimator() for policy in ("random", f"arm:{arm}") for kind in (ips, snips)
    }
    for each in map(json.loads, path.read_text().splitlines()):
        is_arm = each["c"]["_multi"][each["a"][0] - 1]["_tag"] == arm
        for (policy, _), estimator in theirs.items():
            chance = 1 / len(each["a"]) if policy == "random" else is_arm
            estimator.add_example(each["_label_probability"], -each["_label_cost"], chance)
    ours = evaluate(open_log(path), ["random", f"arm:{arm}"], ["ips", "snips"])
    assert [each.value for each in ours] == pytest.approx([each.get() for each in theirs.values()], rel=1e-12)


def test_ips_and_snips_equal_vw_estimators(tmp_path):
    rng, events = np.random.default_rng(0), []
    for _ in range(500):
        chances = rng.dirichlet([3] * rng.integers(2, 4))
        ranking = (1 + rng.choice(len(chances), len(chances), False, chances)).tolist()
        events.append(event(ranking, -rng.random(), chances[ranking[0] - 1], (TEA, JUICE, COLA)))
    check_against_vw_estimators(opened(tmp_path, events).paths[0], "tea")


def test_ips_and_snips_equal_vw_estimators_on_its_public_sample():
    check_against_vw_estimators(needs.data("vw/dsjson_cb.json"), "Cappucino")


def test_what_actions_share_is_learned_for_actions_never_seen_before(tmp_path):
    rng, events = np.random.default_rng(0), []
    for number, (shown, rainy) in enumerate(rng.integers(2, size=(600, 2)).tolist()):
        actions = [{"_tag": f"{number // 2} {hot}", "hot": hot} for hot in (False, True)]
        events.append(event((shown + 1, 2 - shown), -(shown == rainy), 0.5, actions, ["sun", "rain"][rainy]))
    assert evaluate(opened(tmp_path, events), "linucb")[0].value > 0.9


CB = "2:-1:0.25 |user age:3 city=Oslo | new\n| unlabelled\n1 3:0.5:0.5 'tag|user:2 age:3 city:Lima\n"
ADF = "shared |user new\n'tea |about hot\n0:-1:0.25 juice|about cold\n\n0:2:1 'tea |about hot\n"


def test_a_text_line_gives_its_label_and_its_namespaces(tmp_path):
    fields = {
        "user": {"age": {"type": "number", "missing": "center"}, "city": ["Lima", "Oslo"]},
        "new": "boolean",
    }
    log = opened(tmp_path, CB, settings=parse_settings({"features": {"context": fields}}))
    assert rows(log) == [("2", 1, 0.25, ["1", "2", "3"]), ("3", -0.5, 0.5, ["1", "3"])]
    assert next(iter(log)).contexts.tolist() == [[1, 1, 3, 0, 1], [1, 0, 6, 1, 0]]
    assert log.notes == ["examples left out as they have no action:cost:probability: 1"]


def test_a_block_of_text_lines_gives_each_action_its_features(tmp_path):
    log = opened(tmp_path, ADF)
    assert rows(log) == [("juice", 1, 0.25, ["juice", "tea"]), ("tea", -2, 1, ["tea"])]
    assert rows(opened(tmp_path, ADF.replace("\n", "\n\n"), "spaced")) == rows(log)
    [batch] = log
    assert (log.arm_names, batch.arm_features.tolist()) == (
        ["", "about.cold", "about.hot"],
        [[1, 1, 0], [1, 0, 1]],
    )
    assert batch.contexts.tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize("text", [CB, ADF, f"{json.dumps(event())}\n" * 2], ids=["cb", "adf", "dsjson"])
def test_a_file_as_people_save_it_reads_the_same(tmp_path, text):
    expected = rows(opened(tmp_path, text))
    for saved in (
        "\ufeff" + text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        f"\n\n{text}".replace("\n", " \n"),
        text.strip(),
    ):
        assert rows(opened(tmp_path, saved)) == expected
    assert rows(opened(tmp_path, f"\ufeff{text}\n" * 2, "log.gz")) == 2 * expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CB + "1:0,5:0.5 | a", "line 4: the label '1:0,5:0.5' is not"),
        (CB + "1:0:0.5 2:1:0.5 | a", "line 4: several actions have a cost"),
        (CB + "1:0 | a", "line 4: the propensity is missing"),
        (CB + "1:0:0.5 | user |user a", "line 4: 'user' is both"),
        (ADF + "0:1:0.5 | a", "line 6: this event has a second cost"),
        ("shared | a\n" + ADF, "line 1: no action follows"),
        ("ccb shared | a", "line 1: `ccb` labels are not read"),
    ],
)
def test_a_bad_text_line_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        rows(opened(tmp_path, text))


def test_a_table_with_bars_and_times_of_day_is_not_taken_for_text(tmp_path):
    needs.module("polars", "offline")
    assert rows(opened(tmp_path, "at|arm|reward|propensity\n12:30:01|a|1|1\n")) == [("a", 1, 1, ["a"])]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(["|", " ", "\n", ":", "=", "a", "b", "1", "nan", "'", "shared", "1:0:1"])))
def test_any_text_is_read_or_refused_with_a_cause(tmp_path_factory, words):
    try:
        assert rows(opened(tmp_path_factory.mktemp("vw"), "1:0:1 | " + "".join(words), "log.vw"))
    except InputError as error:
        assert "log.vw" in str(error)


def test_a_title_above_json_lines_is_named_as_the_fault(tmp_path):
    with pytest.raises(InputError, match="line 1: JSON is malformed"):
        opened(tmp_path, f"# May\n{json.dumps(event())}\n")


def test_fields_that_differ_for_one_action_are_the_candidates_features_for_that_request(tmp_path):
    assert next(iter(opened(tmp_path, [event()] * 2))).candidate_features is None
    scores = [(-1, 1), (1, -1), (1, 1), (-1, -1)]
    log = opened(
        tmp_path, [event(actions=(TEA | {"score": tea}, JUICE | {"score": juice})) for tea, juice in scores]
    )
    batch = next(iter(log)).take(slice(1, 3))
    starts, places = batch.entries()
    assert (log.candidate_names, starts.tolist()) == (["", "score"], [0, 2, 4])
    assert [batch.arm_ids[arm] for arm in batch.pools.arms[places]] == ["juice", "tea"] * 2
    assert batch.candidate_features[places, 1].tolist() == [-1, 1, 1, 1]


def test_dsjson_is_imported_into_a_deployment(kafka, tmp_path):
    path = opened(tmp_path, [event(), event((1, 2), 0, weather="rain")]).paths[0]
    features = {"context": {"Env": {"weather": ["sun", "rain"]}}, "arm": {"j": {"hot": "boolean"}}}
    with Deployment(
        kafka, tmp_path, 1, features=features, model={"context_dim": 3, "arm_dim": 2}
    ) as deployment:
        command = [
            "--config",
            str(deployment.config),
            "model",
            "import",
            str(path),
            "--format",
            "dsjson",
            "--json",
        ]
        result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
    written = json.loads(result.stdout)
    assert (written["arms"], written["outcomes"]) == (2, 2)
