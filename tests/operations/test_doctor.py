import time
import tomllib

import orjson
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.cli import main
from banditstream.features.choice import chosen_encoders
from banditstream.features.encoders import encoders
from banditstream.formats.records import unkeyed
from banditstream.kafka import clients
from banditstream.operations.samples import Samples, check_decisions
from banditstream.operations.terminal import printable
from banditstream.settings import parse_settings
from tests.deployment import Deployment

NOW = 1_800_000_000_000
ARMS = [{"id": "a"}, {"id": "b"}]
PLAIN = {"model": {"context_dim": 2}}


def visits(count=200, **fields):
    return [{"id": n, "user": n, "ts": NOW, "context": [1, n % 7], **fields} for n in range(count)]


def records(topic, events):
    values = [event if isinstance(event, bytes) else orjson.dumps(event) for event in events]
    return unkeyed(topic, values)._replace(
        key=lambda row: str(events[row].get("key", events[row]["id"])).encode() if topic == "arms" else None,
        timestamp=lambda _: NOW,
    )


def samples(arms=ARMS, impressions=None, clicks=({"id": 1},), tree=PLAIN):
    parsed = parse_settings(tree)
    batches = map(
        records, ("arms", "impressions", "clicks"), (arms, impressions or visits(), clicks), strict=True
    )
    return Samples(parsed, chosen_encoders(parsed), *batches, NOW)


def complaints(**changes):
    return [finding for finding in samples(**changes).findings(1) if finding.level != "ok"]


def test_good_events_draw_no_complaint():
    assert complaints() == []
    assert complaints(impressions=[v | {"context": [v["id"] % 2, 1 - v["id"] % 2]} for v in visits()]) == []
    assert complaints(arms=[{"id": "a", "expires": "soon"}, {"id": "a"}]) == []
    assert (
        complaints(impressions=visits(ts=NOW - 3_600_000, shown={"arms": ["a"]}), clicks=[{"id": "x"}]) == []
    )


@pytest.mark.parametrize(
    ("changes", "level", "words"),
    [
        ({"arms": []}, "fault", "the pool is empty"),
        ({"arms": [{"id": "a", "expires": NOW - 1}]}, "fault", "the pool is empty"),
        ({"arms": [{"id": "a", "key": "arm"}]}, "fault", "another key than their id"),
        ({"arms": [*ARMS, {"id": "c", "expires": "soon"}]}, "fault", "expires soon is neither"),
        ({"impressions": visits(context=[1, 2, 3])}, "fault", "200 of the latest 200"),
        ({"impressions": [v | {"ts": 1_800_000_000 + v["id"]} for v in visits()]}, "fault", "not seconds"),
        ({"impressions": [*visits(), b"<xml>"]}, "warning", "offset 200: the value is not JSON"),
        ({"impressions": [v | {"context": [v["id"], v["id"] % 3]} for v in visits()]}, "warning", "constant"),
        ({"impressions": visits(context=[0, 0])}, "warning", "lack a constant"),
        ({"impressions": visits(user=None)}, "warning", "stable user id"),
        ({"impressions": visits(candidates=["z"])}, "warning", "no candidate"),
        ({"impressions": visits(ts=NOW - 3_600_000)}, "fault", "typically 3,600 s old"),
        ({"impressions": visits(ts=NOW + 90_000), "clicks": [{"id": "x"}]}, "warning", "90 s ahead"),
        ({"clicks": [{"id": 1, "ts": NOW - 90_000}]}, "warning", "before their impressions"),
        ({"clicks": [{"id": 1, "reward": "yes"}]}, "fault", "reward: Expected"),
        ({"clicks": []}, "warning", "clicks is empty"),
    ],
)
def test_each_mistake_is_named_once(changes, level, words):
    (finding,) = complaints(**changes)
    assert finding.level == level and words in finding.message


def test_stale_and_foreign_decisions_are_reported():
    decision = {"id": "e", "user": None, "ts": NOW, "bucket": "learn", "arms": ["a"], "propensities": [1.0]}
    decision |= {
        "context": [1],
        "pool": 1,
        "pool_size": 1,
        "model": 0,
        "decided": NOW + 20_000,
        "seq": 0,
        "v": 1,
    }
    (stale,) = check_decisions(records("decisions", [decision | {"stale": True}]))
    assert stale.level == "warning" and "20,000 ms" in stale.message
    assert [finding.level for finding in check_decisions(records("decisions", [b"{}"]))] == ["fault"]


@pytest.mark.parametrize("context", [[1, 2.5], {"age": 3, "new": True, "odd\x1b\x9b": "x\u202e"}])
@pytest.mark.parametrize("features", [None, [1, 2, 3], {"kind": "toy"}])
def test_the_proposal_makes_the_sample_usable(context, features):
    events = {"impressions": visits(context=context), "arms": [{"id": "a", "features": features}]}
    tree = tomllib.loads("\n".join(map(printable, samples(**events, tree={}).proposal().split("\n"))))
    assert bool(encoders(parse_settings(tree))[1].dim) == bool(features)
    assert complaints(**events, tree=tree) == []
    assert samples(**events, tree=tree).proposal() is None


@settings(derandomize=True, deadline=None)
@given(st.text().filter(lambda text: not set(text) & set('"\\')))
def test_printable_text_loses_nothing(text):
    assert printable(text).isprintable()
    assert tomllib.loads(f'text = "{printable(text)}"')["text"] == text


def doctor(config):
    result = CliRunner().invoke(main, ["doctor", "--config", str(config), "--json"])
    report = orjson.loads(result.stdout)
    assert result.exit_code == (0 if report["ok"] else 1)
    return {
        level: " ".join(f["message"] for f in report["findings"] if f["level"] == level)
        for level in ("ok", "warning", "fault")
    }


def test_bad_settings_are_a_finding_and_show_no_secret(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text("[join]\nwindow = 5")
    assert "did you mean join.window_s" in doctor(config)["fault"]
    client = '{"sasl.password" = "hunter22", "security.protocol" = "hunter22"}'
    config.write_text(f'[kafka]\nbootstrap_servers = "127.0.0.1:1"\nclient = {client}\n[model]\nridge = 1')
    faults = doctor(config)["fault"]
    assert "[redacted]" in faults and "hunter22" not in faults and "context_dim" in faults


def test_a_deployment_is_followed_from_no_topics_to_lost_state(kafka, tmp_path):
    model = {"context_dim": 2, "arm_dim": 0}
    with Deployment(kafka, tmp_path, None, model=model, join={"window_s": 600.0}) as deployment:
        config, group = deployment.config, deployment.settings.kafka.group
        assert "topics create" in doctor(config)["fault"]
        CliRunner().invoke(main, ["topics", "create", "--partitions", "4", "--config", str(config)])
        deployment.produce("arms", ARMS)
        deployment.produce("impressions", visits(ts=int(time.time() * 1000)))
        deployment.produce("clicks", [{"id": n} for n in range(20)])
        found = doctor(config)
        assert not found["fault"] and "0 workers, and 200 impressions are unread" in found["warning"]
        admin = clients.admin(deployment.settings.kafka)
        groups = [each.group_id for each in admin.list_consumer_groups().result().valid]
        assert not [name for name in groups if name.startswith(group)]
        assert not list(deployment.messages("model"))

        worker = deployment.start("worker")
        deployment.read("decisions", 200)
        assert "1 workers, and 0 impressions are unread" in doctor(config)["ok"]
        worker.stop()
        assert "a worker can restore it" in doctor(config)["ok"]

        deployment.configure(model={"context_dim": 3})
        assert "the stored model has context_dim 2" in doctor(config)["fault"]
        deployment.configure(model=model, kafka={"group_id": f"{group}-renamed"})
        deployment.produce(
            "impressions", [("one user", visit) for visit in visits(ts=int(time.time() * 1000))]
        )
        found = doctor(config)
        assert "pass them on" in found["ok"] and "has no worker's offset" in found["fault"]


def test_a_schema_is_proposed_on_request_where_the_settings_name_no_features(deployment):
    deployment.configure(model={"context_dim": None, "arm_dim": None})
    deployment.produce("impressions", visits(context={"device": "phone"}, ts=int(time.time() * 1000)))
    asked, plain = (
        CliRunner().invoke(main, ["doctor", "--config", str(deployment.config), *flag])
        for flag in (["--schema"], [])
    )
    assert asked.exit_code == 0 and "device" in tomllib.loads(asked.stdout)["features"]["context"]
    assert "Proposed" not in plain.stdout
