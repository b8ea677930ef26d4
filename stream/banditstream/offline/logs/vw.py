"""Vowpal Wabbit's text format for bandits: one line an event (--cb), or one for each action (--cb_adf)."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from banditstream import tables
from banditstream.errors import InputError
from banditstream.offline.logs.actions import Action, ActionsLog, Event

_LABEL = re.compile(r"(\d+)(?::([^:]+)(?::([^:]+))?)?")
_SAMPLE_LINES = 5000
_UNLABELLED = "examples left out as they have no action:cost:probability"


class _Label(NamedTuple):
    action: str
    cost: float | None
    propensity: float


class _Line(NamedTuple):
    shared: bool
    labels: list[_Label]
    action: Action

    @property
    def costed(self) -> list[_Label]:
        return [each for each in self.labels if each.cost is not None]


_Numbered = tuple[int, _Line]


class VwLog(ActionsLog):
    def _events(self, path: Path, oddities: Counter[str]) -> Iterator[Event]:
        if _has_a_line_for_each_action(path):
            events = (_from_block(path, block) for block in _rejoined(_blocks(_lines(path))))
        else:
            events = (_from_line(path, number, line) for number, line in _lines(path) if line)
        for event in events:
            if event:
                yield event
            else:
                oddities[_UNLABELLED] += 1


def _has_a_line_for_each_action(path: Path) -> bool:
    blocks = [[line for _, line in block] for block in _blocks(islice(_lines(path), _SAMPLE_LINES))]
    if any(block[0].shared for block in blocks):
        return True
    costs = [sum(bool(line.costed) for line in block) for block in blocks]
    return max(map(len, blocks), default=0) > 1 and max(costs) <= 1


def _blocks(lines: Iterable[tuple[int, _Line | None]]) -> Iterator[list[_Numbered]]:
    block: list[_Numbered] = []
    for number, line in lines:
        if block and (line is None or line.shared):
            yield block
            block = []
        if line:
            block.append((number, line))
    if block:
        yield block


def _rejoined(blocks: Iterable[list[_Numbered]]) -> Iterator[list[_Numbered]]:
    """A stray blank line does not end an event with `shared`, as only a second cost would show a new one."""
    event: list[_Numbered] = []
    for block in blocks:
        if event and not (
            event[0][1].shared
            and not block[0][1].shared
            and not all(any(line.costed for _, line in part) for part in (block, event))
        ):
            yield event
            event = []
        event += block
    if event:
        yield event


def _from_line(path: Path, number: int, line: _Line) -> Event | None:
    """Where the label lists several actions, only those were offered."""
    if line.shared or len(line.costed) > 1:
        cause = (
            "`shared` comes after events of one line each" if line.shared else "several actions have a cost"
        )
        raise InputError(f"{path}, line {number}: {cause}; a bandit's event has one action:cost:probability")
    offered = list(dict.fromkeys(each.action for each in line.labels))
    for action, cost, propensity in line.costed:
        actions, reward = [Action(name, "", {}) for name in offered], 0 - (cost or 0)
        shown = offered.index(action)
        return Event(number, line.action.features, actions, shown, reward, propensity, (), len(offered) == 1)
    return None


def _from_block(path: Path, block: list[_Numbered]) -> Event | None:
    """The label's line is the action shown, whatever number the label has."""
    first, head = block[0]
    lines = block[head.shared :]
    costed = [(at, number, each) for at, (number, line) in enumerate(lines) for each in line.costed]
    if not lines:
        raise InputError(f"{path}, line {first}: no action follows `shared`")
    for _, number, _ in costed[1:2]:
        raise InputError(f"{path}, line {number}: this event has a second cost; a blank line must end each")
    for shown, number, (_, cost, propensity) in costed:
        context = head.action.features if head.shared else {}
        return Event(number, context, [line.action for _, line in lines], shown, 0 - (cost or 0), propensity)
    return None


def _lines(path: Path) -> Iterator[tuple[int, _Line | None]]:
    """None for a blank line."""
    with tables.open_lines(path) as lines:
        for number, text in enumerate(lines, 1):
            try:
                if not (text := text.strip().removeprefix("\ufeff")).startswith("#"):
                    yield number, _line(text) if text else None
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None


@lru_cache(maxsize=4096)
def _line(text: str) -> _Line:
    """An action's line comes again and again. The result is shared, and must not be changed."""
    head, *namespaces = text.split("|")
    words, tag = head.split(), None
    if words and words[0] in ("ccb", "slates", "ca"):
        raise InputError(f"`{words[0]}` labels are not read; only action:cost:probability and `shared` are")
    if shared := words[:1] == ["shared"]:
        words.pop(0)
    touches = bool(namespaces) and not head[-1:].isspace()
    if words and (words[-1].startswith("'") or (touches and not _is_cost(words[-1]))):
        tag = words.pop().removeprefix("'")
    features: dict[str, Any] = {}
    labels: list[str] = []
    for namespace in namespaces:
        _add_namespace(features, labels, namespace)
    return _Line(shared, list(map(_label, words)), Action(tag, " ".join(sorted(labels)), features))


def _is_cost(word: str) -> bool:
    return ":" in word and bool(_LABEL.fullmatch(word))


def _label(word: str) -> _Label:
    found = _LABEL.fullmatch(word)
    numbers = [None if part is None else _number(part) for part in found.groups()[1:]] if found else []
    if not found or numbers.count(None) > found.groups().count(None):
        raise InputError(f"the label {word!r:.40} is not action:cost:probability, such as 2:-1:0.25")
    return _Label(str(int(found[1])), numbers[0], math.nan if numbers[1] is None else numbers[1])


def _add_namespace(features: dict[str, Any], labels: list[str], text: str) -> None:
    """`name:2.5` is a number and `name` the number 1. `name=text` and `name:text` are a label."""
    words, scale = text.split(), 1.0
    if words and not text[0].isspace():
        name, _, factor = words.pop(0).partition(":")
        scale = 1.0 if (given := _number(factor)) is None else given
        if name and not isinstance(features := features.setdefault(name, {}), dict):
            raise InputError(f"{name!r} is both a feature and a namespace")
    for place, word in enumerate(words):
        name, colon, value = word.partition(":")
        number = _number(value) if colon else 1.0
        if not colon or number is None:
            labels.append(word)
        if number is None or ("=" in word and not colon):
            name, value = re.split("[=:]", word, maxsplit=1)
            earlier = features.get(name, [])
            features[name] = (
                [*(earlier if isinstance(earlier, list) else [earlier]), value] if earlier else value
            )
        elif isinstance(earlier := features.get(name := name or str(place), 0.0), float):
            features[name] = earlier + number * scale
        else:
            raise InputError(f"{name!r} is both a number and a label or a namespace")


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
