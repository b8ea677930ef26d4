"""Vowpal Wabbit on the shops, with every field that banditstream gets and each candidate's place.

It runs in the peers' own Python.
"""

import math
import random
from collections import deque
from typing import Any

import numpy as np
import vowpal_wabbit_next as vw


def _text(fields: dict[str, Any]) -> str:
    words = []
    for name, value in fields.items():
        if isinstance(value, dict):
            words.append(_text(value))
        elif isinstance(value, str):
            words.append(f"{name}={value.replace(' ', '_')}")
        else:
            words.append(f"{name}:{value}")
    return " ".join(words)


class VowpalShop:
    """SquareCB. A slate is drawn from its distribution without replacement. Rewards are scaled to about 1."""

    def __init__(self, options: str, arms: list[dict[str, Any]], slots: int, seed: int) -> None:
        self._workspace = vw.Workspace(["--cb_explore_adf", "--squarecb", "-b", "22", *options.split()])
        self._parse = vw.TextFormatParser(self._workspace).parse_line
        self._arms = [f"|i {number} |a {_text(arm)} |c" for number, arm in enumerate(arms)]
        self._slots, self._random, self._unit = slots, random.Random(seed), 0.0
        self._waiting: deque[list[tuple[str, str, int]]] = deque()

    def choose(self, fields: dict[str, Any]) -> np.ndarray:
        """`fields` are those of a `Traffic`."""
        features, picks, shown = fields["features"], [], []
        self._unit = self._unit or float(fields["worths"].mean())
        line = " ".join(["%s", *(f"{name}:%g" for name in features), "place:%s"])
        places = [f"{math.log1p(at):.3f}" for at in range(fields["arms"].shape[1])]
        columns = (values.tolist() for values in (fields["arms"], *features.values()))
        for user, context, arms, *numbers in zip(fields["users"], fields["contexts"], *columns, strict=True):
            shared = f"shared |u {_text(context)} |v {user}"
            lines = [
                line % row for row in zip(map(self._arms.__getitem__, arms), *numbers, places, strict=True)
            ]
            chances = dict(self._workspace.predict_one(list(map(self._parse, [shared, *lines]))))
            for slot in range(self._slots):
                (pick,) = self._random.choices(list(chances), [chance + 1e-9 for chance in chances.values()])
                del chances[pick]
                picks.append(pick)
                shown.append((f"{shared} |s slot{slot}", lines[pick], len(lines)))
        self._waiting.append(shown)
        return np.reshape(picks, (-1, self._slots))

    def learn(self, rewards: np.ndarray) -> None:
        """SquareCB regresses on the shown candidate alone, weighted by 1 / candidates and not by its chance.

        So handing it only that one learns the same weights, in an eighth of the time.
        """
        for (shared, line, count), reward in zip(self._waiting.popleft(), rewards.flat, strict=True):
            examples = [self._parse(shared), self._parse(line)]
            examples[1].set_label(vw.CBLabel(label=(-reward / self._unit, 1.0), weight=1 / count))
            self._workspace.learn_one(examples)
