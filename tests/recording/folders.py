"""Hand-written recordings, and the results of replaying them."""

import json
from types import SimpleNamespace

import numpy as np

from banditstream import LinUCB
from banditstream.recording.folder import open_recording
from banditstream.recording.replay import replay
from banditstream.settings import parse_settings

T0 = 1_700_000_000_000
ARMS = [{"id": "a"}, {"id": "b"}]
FILES = ("decisions.jsonl", "outcomes.jsonl", "dead-letters.jsonl", "report.json", "model.npz")


def at(seconds):
    return T0 + round(seconds * 1000)


def visit(name, seconds, **fields):
    return {"id": name, "ts": at(seconds), "context": [1.0, 0.5], **fields}


def click(name, seconds, **fields):
    return {"id": name, "ts": at(seconds), **fields}


def write(folder, **files):
    """A line is a dict, or bytes that go in as they are."""
    folder.mkdir(exist_ok=True)
    for name, lines in ({"arms": ARMS} | files).items():
        encoded = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
        (folder / f"{name}.jsonl").write_bytes(b"".join(line + b"\n" for line in encoded))
    return folder


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def settings_of(**sections):
    return parse_settings(sections | {"model": {"context_dim": 2, **sections.get("model", {})}})


def run(folder, **sections):
    settings, out = settings_of(**sections), folder.with_name(f"{folder.name}-out")
    with open_recording(folder, settings.join) as recording:
        report = replay(recording, settings, out)
    outcomes = read(out / "outcomes.jsonl")
    return SimpleNamespace(
        out=out,
        report=report,
        counts=report["counts"],
        decisions=read(out / "decisions.jsonl"),
        outcomes=outcomes,
        rewards={outcome["id"]: outcome["rewards"] for outcome in outcomes if "corrects" not in outcome},
        letters=read(out / "dead-letters.jsonl"),
        model=LinUCB.load(out / "model.npz"),
        bytes={name: (out / name).read_bytes() for name in FILES},
    )


def traffic(count, every_s, seed=0):
    """Three arms, of which `c` earns 60% and the others 10%. A click names the arm that it would be on."""
    rng = np.random.default_rng(seed)
    visits = [visit(f"e{n}", n * every_s, user=f"u{n}", context=[1.0, rng.random()]) for n in range(count)]
    clicks = [
        click(f"e{n}", n * every_s + 3, arm=arm)
        for n in range(count)
        for arm, rate in zip("abc", (0.1, 0.1, 0.6), strict=True)
        if rng.random() < rate
    ]
    return {"arms": [{"id": arm} for arm in "abc"], "impressions": visits, "clicks": clicks}
