import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.errors import InputError
from banditstream.formats.decisions import arm_term, pool_number, sorted_pool_number
from banditstream.offline.logs import LogOptions, open_log
from banditstream.settings import parse_settings
from tests.engine.rig import Rig

T0 = 1_700_000_000_000


def outcome(arm="a", **fields):
    return {
        "id": "e",
        "ts": T0,
        "arms": [arm],
        "propensities": [0.5],
        "rewards": [0],
        "context": [1, 2],
    } | fields


def write(path, records):
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def read(folder, records, **options):
    log = open_log(write(folder / "outcomes.jsonl", records), options=LogOptions(**options))
    [batch] = log
    return log, batch


def pools(batch):
    return ["".join(batch.arm_ids[arm] for arm in batch.pools.members(pool)) for pool in batch.pool_of]


def test_a_slot_that_was_not_shown_is_no_row(tmp_path):
    slate = outcome(arms=["a", "b", "c"], propensities=[0.5] * 3, rewards=[0, 0, 1], not_shown=[1])
    _, batch = read(tmp_path, [slate, outcome()])
    assert (batch.slots.tolist(), batch.rewards.tolist()) == ([0, 2, 0], [0, 1, 0])


def test_each_slot_is_a_row_and_excluded_outcomes_are_not(tmp_path):
    slate = outcome(
        arms=["b", 7], propensities=[0.5, 0.25], rewards=[0, 1], user="u", candidates=["7", "b", "c"]
    )
    log, batch = read(tmp_path, [outcome(excluded="stale"), slate, outcome(context=[3, 4], candidates=["a"])])
    assert [batch.arm_ids[arm] for arm in batch.arms] == ["b", "7", "a"]
    assert (batch.slots.tolist(), batch.lines.tolist()) == ([0, 1, 0], [2, 2, 3])
    assert (batch.rewards.tolist(), batch.propensities.tolist()) == ([0, 1, 0], [0.5, 0.25, 0.5])
    assert batch.contexts.tolist() == [[1, 2], [1, 2], [3, 4]]
    assert batch.users[0] == batch.users[1] != batch.users[2]
    assert pools(batch) == ["7bc", "7bc", "a"]
    assert log.notes == ["outcomes left out as stale or not shown: 1"]


def test_a_recording_rebuilds_each_pool_from_its_arms(tmp_path):
    arms = [{"id": arm, "ts": T0, "features": [at]} for at, arm in enumerate("abc")]
    arms += [
        {"id": "a", "ts": T0 + 5, "retired": True},
        {"id": "d", "ts": T0 + 6, "features": [9], "expires": T0 + 8},
    ]
    arms += [{"id": "b", "ts": T0 + 7, "features": [5]}]
    write(tmp_path / "arms.jsonl.gz", arms)
    numbered = [outcome("b", pool=sorted_pool_number(pool), pool_size=len(pool)) for pool in ("abc", "bcd")]
    write(tmp_path / "outcomes.jsonl.gz", numbered + [outcome("b", ts=T0 + late) for late in (1, 7, 9)])
    [batch] = open_log(tmp_path)
    assert pools(batch) == ["abc", "bcd", "abc", "bcd", "bc"]
    assert dict(zip(batch.arm_ids, batch.arm_features[:, 0], strict=True)) == {"a": 0, "b": 1, "c": 2, "d": 9}


def test_without_arms_a_pool_is_what_was_seen_under_its_number_at_its_true_size(tmp_path):
    records = [
        outcome("a", pool=1, pool_size=5),
        outcome("c", pool=2, pool_size=1),
        outcome("b", pool=1, pool_size=5),
    ]
    log, batch = read(tmp_path, records)
    assert (pools(batch), batch.pool_sizes.tolist()) == (["ab", "c", "ab"], [5, 1, 5])
    assert "only partly known" in log.notes[0]


def test_minimal_outcomes_need_no_context_pool_or_time(tmp_path):
    _, batch = read(tmp_path, [{"arms": [arm], "propensities": [0.5], "rewards": [1]} for arm in "ab"])
    assert (pools(batch), batch.contexts.tolist(), batch.times) == (["ab", "ab"], [[1], [1]], None)
    assert batch.users[0] != batch.users[1]


def test_shadow_traffic_without_propensities_is_refused_unless_declared(tmp_path):
    records = [outcome(), outcome("b", bucket="shadow", propensities=None, would_choose=["a"])]
    with pytest.raises(InputError, match="line 2: the propensity is missing"):
        read(tmp_path, records)
    assert read(tmp_path, records, uniform=True)[1].propensities.tolist() == [0.5, 0.5]
    _, batch = read(tmp_path, records, allow_missing_propensities=True)
    assert np.isnan(batch.propensities[1])
    assert batch.would_choose.tolist() == [-1, batch.arm_ids.index("a")]


def test_an_arm_that_another_system_showed_from_outside_the_pool_is_a_candidate_on_that_row(tmp_path):
    shadow = {"bucket": "shadow", "would_choose": ["a"], "pool": 1, "pool_size": 1}
    assert pools(read(tmp_path, [outcome(arm, **shadow) for arm in "zaz"])[1]) == ["az", "a", "az"]


def test_objects_go_through_the_stated_schema_or_a_proposed_one(tmp_path):
    records = [outcome(context={"city": city, "paid": True}) for city in ("Oslo", "Lima")]
    log, batch = read(tmp_path, records)
    assert log.schema == {"city": ["Lima", "Oslo"], "paid": "boolean"}
    assert batch.contexts.tolist() == [[1, 0, 1, 1], [1, 1, 0, 1]]
    log, batch = read(
        tmp_path, records, settings=parse_settings({"features": {"context": {"city": ["Oslo"]}}})
    )
    assert (log.schema, batch.contexts.tolist()) == (None, [[1, 1], [1, 0]])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (outcome(propensities=[0]), "the propensity is 0"),
        (outcome(propensities=[1.5]), "the propensity is 1.5"),
        (outcome(propensities=[None]), "the propensity is missing"),
        (outcome(rewards=[0, 1]), "arms, propensities and rewards differ in length"),
        (outcome(context=[1]), "context has 1 numbers"),
        (outcome(ts="noon"), "the time noon"),
        (outcome(v=2), "this outcome has format version 2"),
        ({"arms": ["a"]}, "it has no `rewards`"),
        ("text", "Expected `object`"),
    ],
)
def test_a_bad_outcome_is_reported_with_file_line_and_cause(tmp_path, bad, cause):
    with pytest.raises(InputError, match=f"outcomes.jsonl, line 2: {cause}"):
        read(tmp_path, [outcome(), bad])


def test_windows_line_ends_and_blank_lines_read_the_same(tmp_path):
    line = json.dumps(outcome(rewards=[1]))
    (tmp_path / "log").write_bytes(f"\ufeff{line}\r\n\r\n{line}\r\n".encode())
    [batch] = open_log(tmp_path / "log")
    assert (batch.lines.tolist(), batch.rewards.tolist()) == ([1, 3], [1, 1])


GOOD_ARMS = [
    {"id": "a", "ts": T0, "features": [1], "retired": None},
    {"id": "b", "ts": T0, "features": [2], "expires": T0 + 5},
]


@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    "bad",
    [
        {"id": "b", "features": [1, 2]},
        {"id": "b", "features": ["1"]},
        {"id": "b", "features": [1e13]},
        {"id": "b"},
        {"id": "b", "features": [3], "expires": 1_900_000_000},
        {"id": "b", "retired": "true"},
        {"id": "", "features": [3]},
        {"id": "c", "features": [3], "padding": "x" * (5 << 20)},
        {"cause": "the value is not a JSON object"},
    ],
)
def test_an_arm_record_that_a_worker_refuses_is_skipped_and_counted(tmp_path, bad, place, stated):
    arms = [*GOOD_ARMS[:place], bad | {"ts": T0 + 1}, *GOOD_ARMS[place:]]
    rig = Rig(arms=[], model={"context_dim": 2, "arm_dim": 1})
    rig.arms(*arms)
    assert len(rig.out["dead_letters"]) == 1
    write(tmp_path / "arms.jsonl", arms)
    settings = rig.engine.settings if stated else None
    log, batch = read(tmp_path, [outcome(ts=T0 + 2), outcome(ts=T0 + 9)], settings=settings)
    assert (pools(batch), batch.arm_features.tolist()) == (["ab", "a"], [[1], [2]])
    [note] = log.notes
    assert f"arms.jsonl, line {place + 1}: " in note and note.endswith(": 1")


def test_settings_that_fit_no_arm_are_refused(tmp_path):
    write(tmp_path / "arms.jsonl", GOOD_ARMS)
    with pytest.raises(InputError, match=r"line 1: features has 1 numbers, but model\.arm_dim is 3"):
        read(tmp_path, [outcome()], settings=parse_settings({"model": {"context_dim": 2, "arm_dim": 3}}))


def test_a_stray_arm_with_features_does_not_make_the_others_unusable(tmp_path):
    write(tmp_path / "arms.jsonl", [{"id": "a", "features": [1]}, {"id": "b"}, {"id": "c"}])
    log, batch = read(tmp_path, [outcome()])
    assert (pools(batch), log.arm_dim, log.notes) == (["abc"], 0, [])


def test_a_retirement_without_a_time_follows_the_lines_above_it(tmp_path):
    write(tmp_path / "arms.jsonl", [*GOOD_ARMS, {"id": "b", "retired": True, "expires": "never"}])
    assert pools(read(tmp_path, [outcome(ts=T0 + 1)])[1]) == ["a"]


def test_a_file_of_arms_that_cannot_be_read_at_all_is_refused(tmp_path):
    (tmp_path / "arms.jsonl").write_text(json.dumps(GOOD_ARMS))
    with pytest.raises(InputError, match=r"no arm is usable: .*line 1: Expected `object`, got `array`"):
        read(tmp_path, [outcome()])


def test_each_feature_column_is_named_for_its_field_or_its_place(tmp_path):
    write(tmp_path / "arms.jsonl", [{"id": "a", "features": {"new": True}}])
    log, _ = read(tmp_path, [outcome()])
    assert (log.context_names, log.arm_names) == (["context[0]", "context[1]"], ["", "new"])


def test_nested_fields_are_used_wherever_in_the_file_they_first_occur(tmp_path, monkeypatch):
    monkeypatch.setattr("banditstream.offline.logs.files._BLOCK_BYTES", 1000)
    contexts = (
        [None] * 30 + [{"city": "Oslo"}] * 30 + [{"city": "Lima", "visitor": {"phone": True}, "v": [0.5]}]
    )
    log = open_log(write(tmp_path / "log", [outcome(context=context) for context in contexts]))
    assert log.schema == {"city": ["Lima", "Oslo"], "visitor": {"phone": "boolean"}}
    assert list(log)[-1].contexts[-1].tolist() == [1, 1, 0, 1]
    assert log.notes == ["values left out, as the proposed schema does not name their field ('v'): 1"]


def test_what_a_stated_schema_drops_is_named_for_contexts_and_arms(tmp_path):
    write(tmp_path / "arms.jsonl", [{"id": "a", "features": {"Price": 3}}])
    stated = parse_settings({"features": {"context": {"device": ["phone"]}, "arm": {"price": "number"}}})
    log, _ = read(tmp_path, [outcome(context={"device": "Phone"})] * 2, settings=stated)
    assert log.notes == [
        "values left out, as [features.arm] does not name their field ('Price'): 1",
        "fields of [features.arm] that never occur ('price'): 1",
        "labels left out, as [features.context] does not list them (device = 'Phone'): 2",
    ]


def test_a_blank_user_is_no_user_and_line_numbers_seed_nothing(tmp_path):
    records = [
        outcome(id=1),
        outcome(id=2),
        outcome(id=None),
        outcome(id=""),
        outcome(user=0),
        outcome(user=0),
    ]
    users = read(tmp_path, records)[1].users.tolist()
    assert len(set(users)) == 5
    (tmp_path / "other").write_text("\n\n".join(json.dumps({"user": ""} | each) for each in records))
    assert next(iter(open_log(tmp_path / "other"))).users.tolist() == users


def test_the_control_bucket_is_read_and_an_overflow_is_left_out(tmp_path):
    log, batch = read(tmp_path, [outcome(excluded="overflow"), outcome(bucket="control")])
    assert (batch.lines.tolist(), log.notes) == (
        [2],
        ["outcomes left out as the join had no room for them: 1"],
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("bcde"), st.booleans()), max_size=12), st.randoms())
def test_any_history_gives_each_outcome_its_pool_by_number_or_by_time(tmp_path_factory, changes, random):
    folder, live, arms, cases = tmp_path_factory.mktemp("log"), set(), [], []
    for step, (arm, retired) in enumerate([("a", False), *changes]):
        arms.append({"id": arm, "ts": T0 + step, "retired": retired})
        live = live - {arm} if retired else live | {arm}
        for number in (pool_number(sum(map(arm_term, live))), sorted_pool_number(live), None):
            record = outcome(pool=number, pool_size=len(live), ts=T0 + step * (number is None))
            cases.append((record, "".join(sorted(live))))
    random.shuffle(cases)
    write(folder / "arms.jsonl", arms)
    assert pools(read(folder, [record for record, _ in cases])[1]) == [pool for _, pool in cases]


def test_rebuilding_pools_hashes_each_arm_once_however_often_the_pool_changes(tmp_path, monkeypatch):
    hashed = []
    monkeypatch.setattr("banditstream.offline.logs.catalogue.sorted_pool_number", None)
    monkeypatch.setattr(
        "banditstream.offline.logs.catalogue.arm_term", lambda arm: hashed.append(arm) or arm_term(arm)
    )
    arms = [{"id": n % 500, "ts": T0 + n, "retired": n // 500 == 1} for n in range(1500)]
    write(tmp_path / "arms.jsonl", arms)
    _, batch = read(tmp_path, [outcome(0, pool=pool_number(sum(arm_term(str(n)) for n in range(300))))])
    assert (batch.pool_sizes.tolist(), len(hashed)) == ([300], 500)


def scored(**scores):
    return [
        arm if score is None else {"id": arm, "features": {"score": score}} for arm, score in scores.items()
    ]


def offered(batch):
    """For each row, its candidates' vectors by id."""
    starts, places = batch.entries()
    return [
        {batch.arm_ids[batch.pools.arms[at]]: batch.candidate_features[at].tolist() for at in row}
        for row in np.split(places, starts[1:-1])
    ]


def test_candidates_carry_the_features_that_they_had_for_each_request(tmp_path):
    slate = outcome(arms=["b", "a"], propensities=[0.5, 0.5], rewards=[0, 1], candidates=scored(b=1, a=-1))
    log, batch = read(
        tmp_path, [outcome(candidates=["a"]), slate, outcome(candidates=scored(a=1, b=-1, c=None))]
    )
    assert (log.candidate_names, log.notes) == (["", "score", "score"], [])
    low, high, unknown = [1, -1, 0], [1, 1, 0], [1, 0, 1]
    assert offered(batch) == [
        {"a": unknown},
        *[{"a": low, "b": high}] * 2,
        {"a": high, "b": low, "c": unknown},
    ]
    assert read(tmp_path, [outcome(candidates=["a", {"id": "b"}])])[1].candidate_features is None


def test_candidates_go_through_a_stated_schema_that_names_what_it_drops(tmp_path):
    stated = parse_settings({"features": {"candidate": {"score": {"type": "number", "missing": "center"}}}})
    candidates = [{"id": "a", "features": {"score": 3, "stock": 1}}]
    log, batch = read(tmp_path, [outcome(candidates=candidates)], settings=stated)
    assert offered(batch) == [{"a": [1, 3]}] and "'stock'" in log.notes[0]
    with pytest.raises(InputError, match=r"line 2: candidate 'b': features\.score is text"):
        read(tmp_path, [outcome(), outcome(candidates=scored(a=1, b="high"))], settings=stated)


@pytest.mark.parametrize("candidate", [{"features": {"score": 1}}, {"id": ["b"]}])
def test_a_candidate_without_a_usable_id_is_refused(tmp_path, candidate):
    with pytest.raises(InputError, match="line 2: a candidate has no id"):
        read(tmp_path, [outcome(), outcome(candidates=["a", candidate])])
