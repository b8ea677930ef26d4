"""Build a policy from text such as `linucb-hybrid` or `epsilon-greedy-seg:epsilon=0.2`."""

import difflib
import math
import re

import numpy as np

from banditstream.errors import InputError
from banditstream.model import ModelSpec
from banditstream.offline.policies.background import Background
from banditstream.offline.policies.counting import Counting, Rule
from banditstream.offline.policies.fixed import Omniscient, Random
from banditstream.offline.policies.interface import Policy
from banditstream.offline.policies.linear import UNTRIED, Linear

# Each form's ε-greedy and UCB policies.
FORMS = {
    "context-free": ("epsilon-greedy", "ucb"),
    "warm": ("epsilon-greedy-warm", "ucb-warm"),
    "seg": ("epsilon-greedy-seg", "ucb-seg"),
    "disjoint": ("epsilon-greedy-disjoint", "linucb-disjoint"),
    "hybrid": ("epsilon-greedy-hybrid", "linucb-hybrid"),
}
NEED_ARM_FEATURES = ("warm", "hybrid")
_FORM_OF = {name: form for form, names in FORMS.items() for name in names}
POLICY_NAMES = ("random", "omniscient", *_FORM_OF, "linucb", "ucb1", "thompson")

_FORM_OPTIONS = {"disjoint": ("ridge", "ties"), "hybrid": ("ridge", "shared_ridge", "ties")}
_RANGES = {"epsilon": (0.0, 1.0), "alpha": (0.0, 1e15)}
_ALIASES = {"ucb-disjoint": "linucb-disjoint", "ucb-hybrid": "linucb-hybrid"}
_DEFAULT_EPSILON = 0.1


def is_policy_name(text: str) -> bool:
    return _name(text) in POLICY_NAMES


def make_policy(text: str, background: Background, seed: int = 0, first_row: int = 0) -> Policy:
    """A new policy for a replay of `background.log` from `first_row` on. Raises `InputError`.

    `text` is one of POLICY_NAMES, then any options: `linucb:alpha=0.5,ties=first`.
    """
    name, log = _name(text), background.log
    if name not in POLICY_NAMES:
        nearest = difflib.get_close_matches(name, POLICY_NAMES, 1, 0)[0]
        raise InputError(
            f"unknown policy {name!r}; did you mean {nearest}? There are {', '.join(POLICY_NAMES)}"
        )
    if name == "linucb":
        name = "linucb-hybrid" if log.arm_dim else "linucb-disjoint"
    if name == "thompson":
        prior = _options(text, ("a", "b"))
        return Counting(
            Rule(thompson=True, prior_clicks=prior.get("a", 1.0), prior_misses=prior.get("b", 1.0)), seed
        )
    if name not in _FORM_OF:
        _options(text, ())
        if name == "ucb1":
            return Counting(Rule(ucb1=True), seed)
        return Random() if name == "random" else Omniscient(background.hindsight)

    form, greedy = _FORM_OF[name], name.startswith("epsilon")
    options = _options(text, ("epsilon" if greedy else "alpha", *_FORM_OPTIONS.get(form, ())))
    if form in NEED_ARM_FEATURES and not log.arm_dim:
        raise InputError(f"{name} needs arm features, and {log.name} has none")
    epsilon = options.get("epsilon", _DEFAULT_EPSILON) if greedy else None
    alpha = 0.0 if greedy else options.get("alpha")
    if form == "warm":
        tastes = background.tastes
        rule = Rule(epsilon or 0.0, math.sqrt(tastes.ctr * (1 - tastes.ctr)) if alpha is None else alpha)
        return Counting(rule, seed, tastes, max(0, background.warm_rows - first_row))
    if form in ("context-free", "seg"):
        centres = background.centres if form == "seg" else np.zeros((1, log.context_dim))
        return Linear(ModelSpec(len(centres), alpha=alpha, ridge=UNTRIED, seed=seed), epsilon, centres)
    # With no option, the model tunes itself as a worker's does. With α or ε, it is the paper's.
    ridge = 1.0 if options.keys() & {"alpha", "epsilon"} else None
    spec = ModelSpec(
        log.context_dim,
        log.arm_dim if form == "hybrid" else 0,
        alpha=alpha,
        ridge=options.get("ridge", ridge),
        shared_ridge=options.get("shared_ridge", ridge),
        seed=seed,
    )
    return Linear(spec, epsilon, random_ties=bool(options.get("ties", True)))


def _name(text: str) -> str:
    name = re.sub(r"[\s_(]+", "-", text.partition(":")[0].strip().lower().rstrip(")"))
    name = re.sub(r"^(e|eps|ε)-?greedy", "epsilon-greedy", name)
    return _ALIASES.get(name, name)


def _options(text: str, allowed: tuple[str, ...]) -> dict[str, float]:
    options: dict[str, float] = {}
    for pair in filter(str.strip, text.lower().partition(":")[2].split(",")):
        key, _, value = map(str.strip, pair.partition("="))
        if key not in allowed:
            raise InputError(
                f"policy {text!r} has no option {key!r}; it takes {', '.join(allowed) or 'none'}"
            )
        low, high = _RANGES.get(key, (1e-6, 1e12))
        try:
            options[key] = ["first", "random"].index(value) if key == "ties" else float(value)
        except ValueError:
            options[key] = math.nan
        if math.isnan(options[key]) or not (key == "ties" or low <= options[key] <= high):
            wanted = "first or random" if key == "ties" else f"a number from {low:g} to {high:g}"
            raise InputError(f"policy {text!r}: {key} must be {wanted}")
    return options
