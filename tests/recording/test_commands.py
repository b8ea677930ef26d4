import json
import shutil

import pytest
from click.testing import CliRunner

from banditstream.cli import main
from tests.recording.folders import read, traffic, write


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("banditstream.log_setup.configure", lambda level: None)
    write(tmp_path / "recording", **traffic(200, every_s=10))
    runner = CliRunner(env={"BANDITSTREAM_MODEL_CONTEXT_DIM": "2"})
    assert runner.invoke(main, ["replay", "recording", "--out", "expected"]).exit_code == 0
    return lambda *arguments: runner.invoke(main, ["replay", *arguments])


def test_check_passes_on_the_same_results_and_writes_nothing(replay, tmp_path):
    for path in (tmp_path / "expected").glob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    result = replay("recording", "--check", "expected", "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout) == json.loads((tmp_path / "expected/report.json").read_text()) | {
        "differences": []
    }
    assert {path.name for path in tmp_path.iterdir()} == {"recording", "expected"}


def test_check_shows_the_first_differences_and_fails(replay, tmp_path):
    result = replay("recording", "--check", "expected", "--seed", "3")
    assert result.exit_code == 1
    assert result.stdout.count("decisions.jsonl, line") == 10

    outcomes = read(tmp_path / "expected/outcomes.jsonl")
    outcomes[4]["rewards"] = [7.0]
    write(tmp_path / "expected", outcomes=outcomes[:-1])
    result = replay("recording", "--check", "expected")
    assert result.exit_code == 1
    assert 'outcomes.jsonl, line 5 (id "e4"): rewards[0] expected 7.0, got' in result.stdout
    assert "outcomes.jsonl, line 200: expected nothing" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("recording", "give --out"),
        ("recording --out recording", "would overwrite"),
        ("recording --out expected --check expected", "would overwrite"),
        ("recording --check recording", "lacks decisions.jsonl"),
        ("expected --out new", "has no impressions.jsonl"),
        ("recording --out new --speed 2", "need --to-kafka"),
        ("recording --to-kafka", "no broker address"),
    ],
)
def test_mistakes_are_named_and_change_nothing(replay, tmp_path, arguments, cause):
    before = {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")}
    result = replay(*arguments.split())
    assert result.exit_code and cause in result.stderr
    assert {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_truncated_gzip_file_is_named(replay, tmp_path):
    shutil.move(tmp_path / "recording/clicks.jsonl", tmp_path / "recording/clicks.jsonl.gz")
    result = replay("recording", "--out", "new")
    assert result.exit_code == 1 and "clicks.jsonl.gz is not a complete gzip file" in result.stderr


def test_without_settings_the_context_length_comes_from_the_recording(replay, tmp_path):
    result = CliRunner().invoke(main, ["replay", "recording", "--check", "expected"])
    assert result.exit_code == 0 and "the recording's: 2" in result.stderr

    write(tmp_path / "recording", impressions=[{"id": "e1", "context": {}}])
    result = CliRunner().invoke(main, ["replay", "recording", "--out", "new"])
    assert result.exit_code == 0 and "Note" not in result.stderr  # the wide model needs no context
