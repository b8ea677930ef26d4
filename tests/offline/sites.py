"""Simulated tables whose true values are known."""

import numpy as np
import polars as pl


def choices(rng, chances):
    """An arm for each row of `chances`, and its propensity."""
    shown = (rng.random((len(chances), 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return shown, chances[np.arange(len(shown)), shown]


def spending(rows=10_000, wins=(0.3, 0.1), seed=0):
    """A uniform log in which `spend` is above 0 only after a win, and `age` is honest."""
    rng = np.random.default_rng(seed)
    shown = rng.integers(len(wins), size=rows)
    won = rng.random(rows) < np.array(wins)[shown]
    columns = {"arm": shown, "reward": won.astype(int), "propensity": 1 / len(wins)}
    return pl.DataFrame(
        columns | {"age": rng.uniform(20, 80, rows), "spend": won * rng.lognormal(3, 1, rows)}
    )


def saved(frame, folder, name="log.csv"):
    frame.write_csv(folder / name)
    return folder / name


def as_pandas(frame):
    """With an index that is neither in order nor unique."""
    import pandas as pd

    return pd.DataFrame(frame.to_dict(as_series=False), index=np.arange(len(frame))[::-1] // 2)
