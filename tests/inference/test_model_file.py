"""A model is used only on the features that it was learned with."""

import zlib

import pytest
from structlog.testing import capture_logs

from banditstream import LinUCB
from banditstream.errors import InputError, SettingsError
from banditstream.features.encoders import Ignored, Vectors, checksum
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import LogOptions, open_log
from banditstream.operations.warm_start import WarmStart
from banditstream.recording.folder import open_recording
from banditstream.recording.replay import replay
from banditstream.settings import parse_settings
from tests.recording.folders import click, visit, write

FLAGS = {"x": True, "y": False}


def named(context="x", arm="x"):
    return parse_settings({"features": {"context": {context: "boolean"}, "arm": {arm: "boolean"}}})


def replayed(folder, settings, values):
    arms = [{"id": arm, "features": values} for arm in "ab"]
    visits = [visit(f"e{n}", n, context=values) for n in range(40)]
    write(folder / "in", arms=arms, impressions=visits, clicks=[click("e1", 2)])
    with open_recording(folder / "in", settings.join) as recording:
        replay(recording, settings, folder)
    (folder / "arms.jsonl").write_bytes((folder / "in" / "arms.jsonl").read_bytes())
    return folder / "model.npz"


def judge(model, settings=None):
    log = open_log(model.parent, options=LogOptions(settings=settings))
    return evaluate(log, [str(model)], ["ips"])[0].rows


def load(model, settings):
    return WarmStart(settings).from_model(model).arms


@pytest.mark.parametrize("use", [judge, load])
@pytest.mark.parametrize("other", [named(context="y"), named(arm="y")], ids=["context", "arm"])
def test_a_model_is_refused_under_another_schema_of_the_same_width(tmp_path, use, other):
    model = replayed(tmp_path, named(), FLAGS)
    assert use(model, named())
    with pytest.raises(InputError, match=r"model\.npz was learned with other \[features\]"):
        use(model, other)


def test_a_proposed_schema_must_be_the_models_own_too(tmp_path):
    assert judge(replayed(tmp_path, named(), {"x": True})) == 40
    with pytest.raises(InputError, match="give --config"):
        judge(replayed(tmp_path, named(), {"y": True}))


@pytest.mark.parametrize("arm_dim", [0, 2])
def test_a_model_of_plain_vectors_needs_no_settings(tmp_path, arm_dim):
    settings = parse_settings({"model": {"context_dim": 2, "arm_dim": arm_dim}})
    model = replayed(tmp_path, settings, [1.0, 0.5])
    assert judge(model) == 40
    (tmp_path / "arms.jsonl").unlink()
    assert judge(model) == 40


@pytest.mark.parametrize("use", [judge, load])
def test_a_model_from_the_library_is_used_with_a_warning(tmp_path, use):
    model = replayed(tmp_path, named(), FLAGS)
    plain = LinUCB(2, 2)
    plain.add_arm("a", [1, 1])
    plain.save(model)
    with capture_logs() as logged:
        assert use(model, named())
    assert ["cannot be checked" in line["event"] for line in logged] == [True]


def test_the_checksum_that_stored_models_hold_does_not_change():
    assert checksum(Vectors(3), Ignored()) == zlib.crc32(b"vector:3 none")


def test_the_library_keeps_what_a_model_was_learned_with(tmp_path):
    path = replayed(tmp_path, named(), FLAGS)
    (tmp_path / "other").mkdir()
    model, other = LinUCB(2, 2), LinUCB.load(replayed(tmp_path / "other", named(arm="y"), FLAGS))
    model.merge(LinUCB.load(path))
    model.save(path)
    with pytest.raises(InputError, match="other"):
        load(path, named(arm="y"))
    with pytest.raises(InputError, match="the model was learned with other"):
        evaluate(open_log(tmp_path, options=LogOptions(settings=named())), {"m": other})
    with pytest.raises(SettingsError, match="cannot merge"):
        model.merge(other)
