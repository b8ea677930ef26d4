"""The speed of each log reader, and of replaying hybrid LinUCB over R6A text, on simulated logs.

python -m benchmarks.logs
"""

import csv
import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from banditstream.offline.logs import open_log
from banditstream.offline.replay import evaluate_by_replay
from benchmarks.harness import OURS, Row, interleave, show

ALPHA = 0.3


def r6_events(path, limit):
    """R6A lines, parsed in the plain way: the article shown, the click, the user and the pool."""

    def vector(pairs):
        values = np.zeros(6)
        for pair in pairs:
            feature, value = pair.split(":")
            values[int(feature) - 1] = float(value)
        return values

    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        for line in islice(file, limit):
            (_, shown, click), user, *pool = (part.split() for part in line.split("|"))
            yield shown, int(click), vector(user[1:]), {arm: vector(pairs) for arm, *pairs in pool}


def paper_replay(path, limit):
    """Algorithms 2 and 3 in NumPy. Gives the matches and their clicks; a tie goes to the first article.

    Inverses are kept between updates, which makes this quicker than the paper's own text.
    """
    A0, b0, arms = np.eye(36), np.zeros(36), {}
    A0_inv, matches, clicks = np.eye(36), 0, 0
    for shown, r, x, pool in r6_events(path, limit):
        beta, scores = A0_inv @ b0, {}
        for arm, v in pool.items():
            if arm not in arms:
                arms[arm] = np.eye(6), np.eye(6), np.zeros((6, 36)), np.zeros(6)
            _, A_inv, B, b = arms[arm]
            z, u = np.outer(x, v).ravel(), A_inv @ x
            w = B.T @ u
            s = z @ A0_inv @ z - 2 * z @ A0_inv @ w + x @ u + w @ A0_inv @ w
            scores[arm] = z @ beta + u @ (b - B @ beta) + ALPHA * np.sqrt(s)
        if max(scores, key=scores.get) == shown:
            matches, clicks = matches + 1, clicks + r
            (A, A_inv, B, b), z = arms[shown], np.outer(x, pool[shown]).ravel()
            A0 += B.T @ A_inv @ B
            b0 += B.T @ A_inv @ b
            A += np.outer(x, x)
            B += np.outer(x, z)
            b += r * x
            A_inv[:] = np.linalg.inv(A)
            A0 += np.outer(z, z) - B.T @ A_inv @ B
            b0 += r * z - B.T @ A_inv @ b
            A0_inv = np.linalg.inv(A0)
    return matches, clicks


def our_replay(path):
    name = f"linucb-hybrid:alpha={ALPHA},ties=first"
    return evaluate_by_replay(open_log(path, "r6"), [name])[name].learn


def _read(path, log_format):
    return sum(map(len, open_log(path, log_format)))


def _plain_r6(path, limit):
    return sum(1 for _ in r6_events(path, limit))


def _plain_csv(path, limit, features):
    with path.open(newline="") as file:
        rows = islice(csv.DictReader(file), limit)
        return len(np.array([[float(row[name]) for name in features] for row in rows]))


def _plain_outcomes(path, limit):
    with path.open() as file:
        return len(np.array([json.loads(line)["context"] for line in islice(file, limit)]))


def _write_logs(folder, events):
    simulate = [
        sys.executable,
        "-m",
        "banditstream",
        "simulate",
        "--events",
        str(events),
        "--lifetime",
        "2e6",
    ]
    for name in ("log.r6", "log.r6.gz", "log.csv"):
        subprocess.run([*simulate, "--out", folder / name], check=True, capture_output=True)
    table = pl.read_csv(folder / "log.csv")
    table.write_parquet(folder / "log.parquet")
    lists = {"arms": "arm", "rewards": "reward", "propensities": "propensity", "context": r"^x\d$"}
    outcomes = {name: pl.concat_list(pl.col(column)) for name, column in lists.items()}
    table.select("user", "ts", **outcomes, pool=1, pool_size=20).write_ndjson(folder / "outcomes.jsonl")
    (folder / "obd").mkdir()
    table.select(item_id=pl.col("arm").unique(), item_feature_0=0.5).write_csv(
        folder / "obd/item_context.csv"
    )
    table.select(
        item_id="arm",
        position=1,
        click="reward",
        propensity_score="propensity",
        **{f"user_feature_{at}": "c" + (pl.col(f"x{at + 1}") * 5).floor().cast(str) for at in range(4)},
        **{f"user-item_affinity_{at}": 0.0 for at in range(20)},
    ).write_csv(folder / "obd/obd.csv")


def rows(quick: bool) -> Iterator[Row]:
    events, sample, rounds = (30_000, 500, 1) if quick else (300_000, 3000, 3)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_logs(folder, events)

        def paper():
            paper_replay(folder / "log.r6", sample)
            return sample

        contenders = {OURS: lambda: our_replay(folder / "log.r6").rows, "NumPy transcription": paper}
        work = "Replay hybrid LinUCB over R6A text, with parsing"
        yield Row(work, interleave(contenders, rounds), target=50)

        numbers = ["reward", "propensity", *(f"x{at}" for at in range(6))]
        for work, file, log_format, plain in [
            ("R6A text", "log.r6", "r6", _plain_r6),
            ("R6A gzip", "log.r6.gz", "r6", _plain_r6),
            ("CSV", "log.csv", "table", partial(_plain_csv, features=numbers)),
            ("Parquet", "log.parquet", "table", None),
            ("an Open Bandit folder", "obd", "obd", None),
            ("outcomes", "outcomes.jsonl", "outcomes", _plain_outcomes),
        ]:
            contenders = {OURS: partial(_read, folder / file, log_format)}
            if plain:
                contenders["standard library, with no checks"] = partial(plain, folder / file, 3 * sample)
            yield Row(f"Read {work}", interleave(contenders, rounds))


if __name__ == "__main__":
    show(rows(quick="--quick" in sys.argv))
