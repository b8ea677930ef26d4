"""A model file opens whole, or is refused with its name and the cause."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from banditstream import LinUCB
from banditstream.cli import main
from banditstream.errors import InputError

RELEASED = Path(__file__).parent / "files" / "0.1.0.npz"  # as that release wrote it
CONTENT = RELEASED.read_bytes()
MEANS = [[0.5, 0], [0, 1.5]]


def test_a_file_of_the_first_release_opens():
    model = LinUCB.load(RELEASED)
    assert (model.arms, model.context_names) == (["a", 7], None)
    np.testing.assert_allclose(model.score(np.eye(2))[0], MEANS, atol=1e-12)


def test_no_changed_byte_gives_another_model_or_a_traceback(tmp_path):
    path, rng, refused = tmp_path / "model", np.random.default_rng(0), 0
    for at in range(len(CONTENT)):
        path.write_bytes(CONTENT[:at] + bytes([CONTENT[at] ^ 1 << rng.integers(8)]) + CONTENT[at + 1 :])
        try:
            model = LinUCB.load(path)
        except InputError as error:
            refused += str(error).startswith(f"{path} is not a usable model file: it ")
        else:
            assert model.arms == ["a", 7] and np.allclose(model.score(np.eye(2))[0], MEANS)
    assert refused > 0.7 * len(CONTENT)


def test_a_changed_type_in_a_large_array_is_noticed(tmp_path):
    model = LinUCB(60)
    model.add_arm("a")
    model.save(path := tmp_path / "model")
    path.write_bytes(path.read_bytes().replace(b"<f8", b"<f4"))
    with pytest.raises(InputError, match="fails its checksum"):
        LinUCB.load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2, "ids": None}, "version 2 .* upgrade"),
        ({"format": "other"}, "its format is 'other'"),
        ({"live": 1.5}, "live"),
        ({"live": 3}, "do not fit"),
        ({"ids": ["7", 7]}, "do not fit"),
        ({"ids": [None, 1.5]}, "ids"),
        ({"draws": "many"}, "draws"),
        ({"now_s": float("nan")}, "not finite"),
        ({"spec": {"context_dim": 0}}, "context_dim must be"),
        ({"spec": {"context_dim": 2, "colour": 1}}, "colour"),
        ({"context_names": ["x", "x"]}, "names do not fit"),
        ({"header": np.frombuffer(b"[]", np.uint8)}, "Expected `object`"),
        ({"rows": np.zeros((1, 14))}, "do not fit"),
        ({"rows": np.full((2, 14), np.inf)}, "not finite"),
        ({"rows": np.zeros((2, 14), complex)}, "complex"),
        ({"rows": np.zeros((2, 14), object)}, "pickle"),
        ({"archive": np.zeros(5)}, "does not fit"),
    ],
)
def test_a_sound_archive_with_wrong_content_is_refused(tmp_path, change, cause):
    with np.load(RELEASED) as stored:
        arrays = dict(stored)
    if set(change) - set(arrays):
        header = json.loads(arrays["header"].tobytes()) | change
        change = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    np.savez(tmp_path / "model.npz", **arrays | change)
    with pytest.raises(InputError, match=f"model.npz is not a usable model file: .*{cause}"):
        LinUCB.load(tmp_path / "model.npz")


@pytest.mark.parametrize("command", ["evaluate log.csv --policy", "model import --config settings.toml"])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.npz", b"", "it is empty"),
        ("model.npz", b"<html>404</html>", "it is not a NumPy archive"),
        ("model", CONTENT[:-30], "it is cut short"),
        ("model", bytes(4) + CONTENT[4:], "it is damaged"),
        ("model", CONTENT.replace(b"linucb", b"linucc"), "header.npy fails its checksum"),
    ],
    ids=["empty", "text", "end", "start", "middle"],
)
def test_commands_name_the_damage(tmp_path, monkeypatch, command, name, content, cause):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("arm,reward,propensity,x,y\na,1,0.5,1,0\n7,0,0.5,0,1\n")
    Path("settings.toml").write_text("[model]\ncontext_dim = 2\n")
    Path(name).write_bytes(content)
    result = CliRunner().invoke(main, [*command.split(), name])
    assert result.exit_code == 1 and f"{name} is not a usable model file" in result.output
    assert cause in result.output


def test_another_kind_of_archive_is_named(tmp_path):
    np.savez(tmp_path / "policy.npz", banditnet=np.zeros(1))
    with pytest.raises(InputError, match="it is a policy file"):
        LinUCB.load(tmp_path / "policy.npz")
