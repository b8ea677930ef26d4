"""Vowpal Wabbit as a contextual bandit: the user crossed with each arm's features and its id."""

import json
import random
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import vowpal_wabbit_next as vw


class Shown(NamedTuple):
    examples: list[Any]  # the user, then the arms
    position: int
    probability: float


def _numbers(values: Sequence[float]) -> str:
    return " ".join([f"f{i}:{value:.6g}" for i, value in enumerate(values) if value])


class Vowpal:
    """Arms are parsed once, and a visit's examples are kept for learning, so each line is parsed once."""

    def __init__(self, options: str = "", seed: int = 0) -> None:
        self._workspace = vw.Workspace(["--cb_explore_adf", "-q", "ua", *options.split()])
        self._parse = vw.TextFormatParser(self._workspace).parse_line
        self._random = random.Random(seed).random
        self._unlabelled = vw.CBLabel()

    def arm(self, name: object, features: Sequence[float]) -> Any:
        return self._parse(f"|a id{name} {_numbers(features)}")

    def choose(self, context: Sequence[float], arms: list[Any]) -> Shown:
        return self._choose([self._parse(f"shared |u {_numbers(context)}"), *arms])

    def _choose(self, examples: list[Any]) -> Shown:
        draw = self._random()
        for position, probability in self._workspace.predict_one(examples):
            draw -= probability
            if probability > 0:
                shown = position, probability
            if draw < 0:
                break
        return Shown(examples, *shown)

    def learn(self, shown: Shown, reward: float) -> None:
        arm = shown.examples[1 + shown.position]
        arm.set_label(vw.CBLabel(label=(-reward, shown.probability)))
        self._workspace.learn_one(shown.examples)
        arm.set_label(self._unlabelled)


class VowpalLines(Vowpal):
    """For the simulated shop, whose candidates have new features in each request. It gets every field."""

    def __init__(self, products: dict[str, dict[str, str]]) -> None:
        super().__init__("--quiet")
        self._products = {
            name: f"|a {name} " + " ".join(f"{key}={label.replace(' ', '_')}" for key, label in own.items())
            for name, own in products.items()
        }

    def lines(self, request: dict[str, Any]) -> list[str]:
        context, products = request["context"], self._products
        visitor = f"{request['user']} {context['device']} {context['geo']['country']} age:{context['age']}"
        line = "{} score:{score} price:{price} discount:{discount}".format
        listed = [line(products[each["id"]], **each["features"]) for each in request["candidates"]]
        return [f"shared |u {visitor}", *listed]

    def choose_lines(self, lines: list[str]) -> Shown:
        return self._choose(list(map(self._parse, lines)))


def shop_rounds(products: dict[str, dict[str, str]], bodies: list[bytes]) -> Callable[[], int]:
    """A round chooses and learns for each request. Its lines are written beforehand, and parsed in it."""
    model = VowpalLines(products)
    written = [model.lines(json.loads(body)) for body in bodies]

    def run() -> int:
        for number, lines in enumerate(written):
            model.learn(model.choose_lines(lines), float(number % 25 == 0))
        return len(written)

    return run


def choosing_rounds(visits: list[tuple[Any, str, Any]], count: int) -> Callable[[], int]:
    """A round only chooses, so many times: it writes a visit as text, parses and scores that, and draws."""
    model = VowpalLines({})

    def choose(context: dict[str, Any], _: str, candidates: list[dict[str, Any]]) -> Shown:
        lines = [f"|a {each['id']} score:{each['features']['score']}" for each in candidates]
        shared = f"shared |u {context['device']} {context['city']} hour:{context['hour']}"
        return model.choose_lines([shared, *lines])

    def run() -> int:
        for visit in islice(cycle(visits), count):
            choose(*visit)
        return count

    for number, visit in enumerate(visits):
        model.learn(choose(*visit), float(number % 10 == 0))
    return run
