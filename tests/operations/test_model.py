import time

import numpy as np
import orjson
import pytest
from click.testing import CliRunner
from confluent_kafka import KafkaException

from banditstream import LinUCB
from banditstream.cli import main
from banditstream.errors import InputError
from banditstream.kafka import clients
from banditstream.model.statistics import COUNT, OPEN
from banditstream.offline.logs import LogOptions, open_log
from banditstream.operations import live
from banditstream.operations.warm_start import WarmStart
from banditstream.settings import parse_settings
from tests.deployment import Deployment

NASTY = "[bold]\x1b[2J\x9b31m\u202e/x"
ARMS = {"a": [1.0, 0.0], "b": [0.0, 1.0], NASTY: [1.0, 1.0]}
MODEL = {"context_dim": 3, "arm_dim": 2, "alpha": 0.2, "ridge": 1.0, "shared_ridge": 1.0}
PROBES = np.random.default_rng(1).normal(size=(5, 3))


@pytest.fixture
def fresh(kafka, tmp_path):
    join = {"window_s": 0.5, "grace_s": 0.1, "max_decision_delay_s": 600}
    with Deployment(kafka, tmp_path, 2, model=MODEL, buckets={"holdout": 0.0}, join=join) as deployment:
        yield deployment


def cli(deployment, *arguments):
    return CliRunner().invoke(main, ["--config", str(deployment.config), *map(str, arguments)])


def history(count=900):
    """Only arm b is ever clicked."""
    rng = np.random.default_rng(0)
    contexts = np.column_stack([np.ones(count), rng.normal(size=(count, 2))])
    arms = rng.choice(list(ARMS), count)
    return contexts, arms, ((arms == "b") & (rng.random(count) < 0.8)).astype(float)


def trained():
    model = LinUCB(**MODEL)
    for arm in sorted(ARMS):
        model.add_arm(arm, ARMS[arm])
    model.learn_batch(*history())
    return model


def publish(deployment):
    deployment.produce("arms", [{"id": arm, "features": features} for arm, features in ARMS.items()])


def assert_same(found, expected):
    assert found.arms == expected.arms
    np.testing.assert_allclose(found.score(PROBES), expected.score(PROBES), atol=1e-9)


@pytest.mark.long
def test_an_imported_model_serves_and_survives_restarts(fresh, tmp_path):
    model = trained()
    for number in range(40):  # enough retired arms to fill the archive too
        model.add_arm(f"old{number}", [0.5, number / 40])
        model.learn([1.0, 0.0, 0.0], f"old{number}", 0.0)
        model.retire_arm(f"old{number}")
    assert model.totals().archive.any()
    model.save(tmp_path / "model")
    assert "not in the pool" in cli(fresh, "model", "import", tmp_path / "model").output
    again = cli(fresh, "model", "import", tmp_path / "model")
    assert again.exit_code == 1 and "already holds a model" in again.output

    for run in range(2):
        worker = fresh.start("worker")
        worker.wait_for("worker ready")
        if not run:
            publish(fresh)  # only after the first checkpoints, which must not fold the waiting arms
        fresh.produce("impressions", [{"id": f"{run}-{n}", "context": [1, 0, 0]} for n in range(20)])
        outcomes = fresh.read("outcomes", 20 * (run + 1))
        worker.stop()
        assert {outcome["arms"][0] for outcome in outcomes} == {"b"}

    model.learn_batch([[1, 0, 0]] * 40, ["b"] * 40, [0.0] * 40)
    assert cli(fresh, "model", "export", tmp_path / "exported").exit_code == 0
    assert_same(LinUCB.load(tmp_path / "exported"), model)
    assert orjson.loads(cli(fresh, "model", "show", "--json").stdout)["learned"] == 40


def test_a_log_without_propensities_imports_as_the_library_would_learn_it(fresh, tmp_path):
    rows = zip(*(column.tolist() for column in history()), strict=True)
    outcomes = [{"context": x, "arms": [arm], "rewards": [reward]} for x, arm, reward in rows]
    (tmp_path / "outcomes.jsonl").write_bytes(b"\n".join(map(orjson.dumps, outcomes)))
    assert "arms.jsonl beside it" in cli(fresh, "model", "import", tmp_path).output
    arms = [{"id": arm, "features": features} for arm, features in ARMS.items()]
    (tmp_path / "arms.jsonl").write_bytes(b"\n".join(map(orjson.dumps, arms)))
    publish(fresh)
    written = orjson.loads(cli(fresh, "model", "import", tmp_path, "--json").stdout)
    assert written == {"arms": 3, "in_pool": 3, "outcomes": 900}
    assert_same(live.read_model(fresh.settings).model(), trained())

    contexts, shown, rewards = history()
    listed = {arm["id"]: arm for arm in orjson.loads(cli(fresh, "model", "show", "--json").stdout)["arms"]}
    assert listed["b"]["outcomes"] == (shown == "b").sum() and listed["b"]["reward"] == rewards.sum()
    means, _ = trained().score(contexts.mean(axis=0))
    assert [listed[arm]["estimate"] for arm in sorted(ARMS)] == pytest.approx(means[0])
    text = cli(fresh, "model", "show").stdout
    assert "[bold]\\u001b[2J\\u009b31m\\u202e/x" in text
    assert text.replace("\n", "").isprintable()


def test_an_import_fences_an_earlier_one_that_has_not_committed(fresh, tmp_path):
    kafka = fresh.settings.kafka
    earlier = clients.producer(kafka, {"transactional.id": f"{kafka.group}.model-import"})
    earlier.init_transactions(30)
    earlier.begin_transaction()
    earlier.produce(fresh.topic("model"), b"half of an import", b"archive")
    earlier.flush(30)
    trained().save(tmp_path / "model")
    assert cli(fresh, "model", "import", tmp_path / "model").exit_code == 0
    with pytest.raises(KafkaException):
        earlier.commit_transaction(30)
    assert live.read_model(fresh.settings).knowledge.cells.rows[:, COUNT].sum() == 900


def test_an_export_is_refused_under_other_features_of_the_same_width(tmp_path):
    first, second = (parse_settings({"features": {"context": {name: "boolean"}}}) for name in "xy")
    live.Journal(first).model().save(tmp_path / "model")
    assert WarmStart(first).from_model(tmp_path / "model").arms == []
    with pytest.raises(InputError, match=r"other \[features\]"):
        WarmStart(second).from_model(tmp_path / "model")


@pytest.mark.parametrize("change", [{"context_dim": 4}, {"arm_dim": 0}, {"arm_dim": 3}])
def test_a_model_of_other_dimensions_is_refused(tmp_path, change):
    trained().save(tmp_path / "model")
    with pytest.raises(InputError, match="has 3 context and 2 arm features, but the settings give"):
        WarmStart(parse_settings({"model": MODEL | change})).from_model(tmp_path / "model")


def test_an_old_model_fades_and_leaves_its_open_windows_behind(tmp_path):
    model = LinUCB(1, half_life_s=1e6)
    model.add_arm("a")
    model.advance(time.time() - 2e6)
    model.learn_batch([[1]] * 8, ["a"] * 8, [1] * 8)
    model.expect([[1]], ["a"])
    model.save(tmp_path / "model")
    warm = WarmStart(parse_settings({"model": {"context_dim": 1, "half_life_s": 1e6}}))
    assert warm.from_model(tmp_path / "model").rows[0, [COUNT, OPEN]] == pytest.approx([2, 0], abs=0.01)


def test_a_log_keeps_its_slots_apart_and_fades_by_age(tmp_path):
    ts = int(time.time() * 1000)
    outcomes = [
        {"ts": ts, "context": [1], "arms": ["a", "b"], "rewards": [1, 0]},
        {"ts": ts - 10**9, "context": [1], "arms": ["b", "a"], "rewards": [0, 0]},
    ]
    (tmp_path / "outcomes.jsonl").write_bytes(b"\n".join(map(orjson.dumps, outcomes)))
    settings = parse_settings({"model": {"context_dim": 1, "half_life_s": 1e6}})
    log = open_log(tmp_path, options=LogOptions(settings=settings, allow_missing_propensities=True))
    totals = WarmStart(settings).from_log(log)
    cells = zip(totals.row_arm, totals.row_slot.tolist(), totals.rows[:, COUNT], strict=True)
    assert {(totals.arms[arm], slot): count for arm, slot, count in cells} == pytest.approx(
        {("a", 0): 1, ("b", 1): 1, ("b", 0): 0.5, ("a", 1): 0.5}, abs=0.01
    )


def test_a_model_that_has_learned_nothing_is_not_imported(tmp_path):
    LinUCB(**MODEL).save(tmp_path / "model")
    warm = WarmStart(parse_settings({"model": MODEL}))
    with pytest.raises(InputError, match="nothing to import"):
        warm.write(warm.from_model(tmp_path / "model"))
