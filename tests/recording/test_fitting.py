"""`replay` with settings that do not describe the features."""

import numpy as np
import pytest
from click.testing import CliRunner
from structlog.testing import capture_logs

from banditstream.cli import main
from tests.recording.folders import click, read, run, visit, write


@pytest.mark.parametrize("exact", [False, True])
def test_a_nested_field_that_first_occurs_late_reaches_the_model(tmp_path, monkeypatch, exact):
    if exact:
        monkeypatch.setenv("BANDITSTREAM_MODEL_RIDGE", "1")
    monkeypatch.setattr("banditstream.log_setup.configure", lambda level: None)
    monkeypatch.setattr("banditstream.recording.lines._BLOCK_BYTES", 4096)
    phones = np.random.default_rng(0).integers(2, size=600).astype(bool).tolist()
    contexts = [{"visitor": {"phone": phone}} if n >= 150 else {} for n, phone in enumerate(phones)]
    folder = write(
        tmp_path / "recording",
        arms=[{"id": "a", "features": {"new": True}}, {"id": "b", "features": {"new": False}}],
        impressions=[b"not JSON", *(visit(n, 60 * n, context=context) for n, context in enumerate(contexts))],
        clicks=[click(n, 60 * n + 1, arm="ab"[phone]) for n, phone in enumerate(phones)],
    )
    result = CliRunner().invoke(main, ["replay", str(folder), "--out", str(tmp_path / "out")])
    assert ('visitor.phone = "boolean"\n\n[features.arm]\nnew = "boolean"' in result.stderr) == exact
    assert np.mean([each["rewards"][0] for each in read(tmp_path / "out/outcomes.jsonl")[-200:]]) > 0.9


def test_the_engine_names_what_a_stated_schema_drops(tmp_path):
    visits = [visit(n, n, context={"device": "Phone", "age": 3}) for n in range(150)]
    schema = {"device": ["phone"], "plan": "hashed"}
    with capture_logs() as logged:
        run(
            write(tmp_path / "recording", impressions=visits),
            features={"context": schema},
            model={"context_dim": None},
        )
    named = sorted(f"{each['field']} {each.get('label', '')}".strip() for each in logged)
    assert named == ["age", "device Phone", "plan"]
