import math
import re
from pathlib import Path

import pytest
from confluent_kafka import Consumer

from banditstream.errors import SettingsError
from banditstream.kafka import clients
from banditstream.settings import Settings, load_settings, loading


@pytest.fixture
def load(tmp_path):
    def load(text, **environ):
        (tmp_path / "settings.toml").write_text(text)
        return load_settings(tmp_path / "settings.toml", environ)

    return load


def test_variables_override_the_file_with_one_underscore_or_two(load):
    settings = load(
        "[join]\nwindow_s = 5\ngrace_s = 1\n[kafka.client]\nsasl.username = 'me'\n'linger.ms' = 1",
        BANDITSTREAM_JOIN_WINDOW_S="7",
        BANDITSTREAM_JOIN__MAX_DECISION_DELAY_S="inf",
        BANDITSTREAM_KAFKA_CLIENT_SASL_PASSWORD="hunter2",
    )
    assert (settings.join.window_s, settings.join.grace_s, settings.join.max_decision_delay_s) == (
        7,
        1,
        math.inf,
    )
    assert settings.kafka.client == {"sasl.username": "me", "linger.ms": "1", "sasl.password": "hunter2"}
    assert "hunter2" not in repr(settings) + clients.redact(settings.kafka, "refused hunter2")


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        ("[join]\nwindows = 5", {}, "did you mean join.window_s"),
        ("holdout = 0.1", {}, "did you mean buckets.holdout"),
        ("", {"BANDITSTREAM_MODEL_ALFA": "1"}, "did you mean BANDITSTREAM_MODEL_ALPHA"),
        ("[model]\nridge = 0", {}, "model.ridge"),
        ("[join]\nwindow_s = nan", {}, "join.window_s"),
        ("[buckets]\nholdout = 0.6\ndeploy = 0.6", {}, "more than 1"),
        ("kafka = 'here'", {}, "must be a table"),
        ("[join", {}, "not valid"),
    ],
)
def test_a_wrong_setting_is_named(load, text, environ, message):
    with pytest.raises(SettingsError, match=message):
        load(text, **environ)


def test_client_settings_cannot_undo_the_guarantees(load):
    settings = load("[kafka]\nbootstrap_servers = '127.0.0.1:1'\nclient = {'isolation.level' = 'x'}")
    with pytest.raises(SettingsError, match="only committed records"):
        clients.consumer(settings.kafka)


def test_consumers_keep_the_classic_protocol_whatever_the_librarys_default(load, monkeypatch):
    address = "[kafka]\nbootstrap_servers = '127.0.0.1:1'\n"
    with pytest.raises(SettingsError, match=r"may not set group\.protocol"):
        clients.consumer(load(address + "client = {'group.protocol' = 'consumer'}").kafka)
    # The newer protocol refuses a session timeout, so this fails unless the classic one is named.
    monkeypatch.setattr(clients, "Consumer", lambda own: Consumer({"group.protocol": "consumer"} | own))
    clients.consumer(load(address).kafka).close()
    with pytest.raises(SettingsError, match=r"session\.timeout\.ms"):
        clients.consumer(load(address).kafka, {"group.protocol": "consumer"})


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    listed = set(re.findall(r"^\| `([a-z_.]+)`", page, re.MULTILINE))
    assert {".".join(path) for path in loading._leaves(Settings) if "topics" not in path} <= listed


@pytest.mark.parametrize(
    ("buckets", "holdout"),
    [("", 0.05), ("control = 0.1", 0.02), ("control = 0.1\nholdout = 0.05", 0.05), ("holdout = 0", 0)],
)
def test_the_holdout_is_smaller_beside_a_control_unless_it_is_given(load, buckets, holdout):
    assert load(f"[buckets]\n{buckets}").buckets.holdout == holdout
