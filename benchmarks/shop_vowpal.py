"""Vowpal Wabbit on the shops, with every field that banditstream gets and each candidate's place."""

import math
import random
from collections import deque
from typing import Any

import numpy as np
import vowpal_wabbit_next as vw

from banditstream.arrays import Floats, Ints
from benchmarks.shop_sites import Traffic


def _text(fields: dict[str, Any]) -> str:
    words = []
    for name, value in fields.items():
        if isinstance(value, dict):
            words.append(_text(value))
        elif isinstance(value, str | list):
            words += [f"{name}={label.replace(' ', '_')}" for label in np.atleast_1d(value)]
        else:
            words.append(f"{name}:{value}")
    return " ".join(words)


class VowpalShop:
    """A slate is drawn from its distribution without replacement. Rewards are scaled to about 1."""

    def __init__(self, options: str, arms: list[dict[str, Any]], slots: int, seed: int) -> None:
        self._workspace = vw.Workspace(["--cb_explore_adf", "-b", "22", *options.split()])
        self._parse = vw.TextFormatParser(self._workspace).parse_line
        self._arms = [f"|a id={number} {_text(arm)} |c" for number, arm in enumerate(arms)]
        self._slots, self._random, self._unit = slots, random.Random(seed), 0.0
        self._waiting: deque[list[tuple[str, list[str], float]]] = deque()

    def choose(self, traffic: Traffic) -> Ints:
        self._unit = self._unit or float(traffic.worths.mean())
        line = " ".join(["{}", *(f"{name}:{{}}" for name in traffic.features), "place:{:.3f}"]).format
        values, picks, shown = np.stack(list(traffic.features.values()), -1).tolist(), [], []
        for user, context, arms, rows in zip(*traffic[:2], traffic.arms.tolist(), values, strict=True):
            shared = f"shared |u {_text(context)} |v {user}"
            lines = [line(self._arms[arm], *rows[at], math.log1p(at)) for at, arm in enumerate(arms)]
            chances = dict(self._workspace.predict_one(list(map(self._parse, [shared, *lines]))))
            for slot in range(self._slots):
                (pick,) = self._random.choices(list(chances), [chance + 1e-9 for chance in chances.values()])
                chance = (chances[pick] + 1e-9) / (sum(chances.values()) + 1e-9)
                del chances[pick]
                picks.append(pick)
                shown.append((f"{shared} |s slot{slot}", lines, pick, min(chance, 1.0)))
        self._waiting.append(shown)
        return np.reshape(picks, (-1, self._slots))

    def learn(self, rewards: Floats) -> None:
        for (shared, lines, pick, chance), reward in zip(self._waiting.popleft(), rewards.flat, strict=True):
            examples = list(map(self._parse, [shared, *lines]))
            examples[1 + pick].set_label(vw.CBLabel(label=(-reward / self._unit, chance)))
            self._workspace.learn_one(examples)
