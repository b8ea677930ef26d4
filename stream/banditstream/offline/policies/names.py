"""Build a policy from text such as `linucb-hybrid` or `epsilon-greedy-seg:epsilon=0.2`."""

import difflib
import math
import re
from typing import Any

from banditstream.errors import InputError
from banditstream.model import POLICIES, ModelSpec
from banditstream.model.spec import CONTEXT_FREE_POLICIES
from banditstream.offline.logs import Log
from banditstream.offline.policies.background import Background
from banditstream.offline.policies.fixed import Omniscient, Random
from banditstream.offline.policies.interface import Policy
from banditstream.offline.policies.linear import UNTRIED, Linear
from banditstream.offline.policies.served import Served
from banditstream.offline.policies.warm import Warm

# The ε-greedy and UCB policies of each of the paper's forms.
FORMS = {
    "context-free": ("context-free-epsilon-greedy", "ucb"),
    "warm": ("epsilon-greedy-warm", "ucb-warm"),
    "seg": ("epsilon-greedy-seg", "ucb-seg"),
    "disjoint": ("epsilon-greedy-disjoint", "linucb-disjoint"),
    "hybrid": ("epsilon-greedy-hybrid", "linucb-hybrid"),
}
NEED_ARM_FEATURES = ("warm", "hybrid")
_FORM_OF = {name: form for form, names in FORMS.items() for name in names if form != "context-free"}
POLICY_NAMES = (*POLICIES, "random", "omniscient", *_FORM_OF)

_RIDGES = ("ridge", "shared_ridge")
_FORM_OPTIONS = {"disjoint": ("ridge", "ties"), "hybrid": (*_RIDGES, "ties")}
_OPTIONS = {
    "linucb": ("alpha", *_RIDGES, "ties"),
    "thompson": ("alpha", *_RIDGES),
    "epsilon-greedy": ("epsilon", *_RIDGES),
    "context-free-epsilon-greedy": ("epsilon",),
    "context-free-ucb": ("alpha",),
    "beta-thompson": ("a", "b"),
    **{
        name: ("epsilon" if name.startswith("epsilon") else "alpha", *_FORM_OPTIONS.get(form, ()))
        for name, form in _FORM_OF.items()
    },
}
_RANGES = {"epsilon": (0.0, 1.0), "alpha": (0.0, 1e15)}
_ALIASES = {"ucb": "context-free-ucb", "ucb-disjoint": "linucb-disjoint", "ucb-hybrid": "linucb-hybrid"}
_PAPER_EPSILON = 0.1


def is_policy_name(text: str) -> bool:
    return _name(text) in POLICY_NAMES


def options_of(text: str) -> tuple[str, ...]:
    """The options that this policy takes."""
    return _OPTIONS.get(_name(text), ())


def check_policy(text: str, others: str = "") -> None:
    """Raises `InputError` for a wrong name or option. `others` ends the list of names."""
    if (name := _name(text)) not in POLICY_NAMES:
        nearest = difflib.get_close_matches(name, POLICY_NAMES, 1, 0)[0]
        raise InputError(
            f"unknown policy {name!r}; did you mean {nearest}? There are {', '.join(POLICY_NAMES)}{others}"
        )
    _options(text)


def make_policy(text: str, background: Background, seed: int = 0, first_row: int = 0) -> Policy:
    """A new policy for a replay of `background.log` from `first_row` on. Raises `InputError`.

    `text` is one of POLICY_NAMES, then any options: `linucb:alpha=0.5,ties=first`.
    """
    check_policy(text)
    name, options, log = _name(text), _options(text), background.log
    if name == "linucb" and "ties" in options:  # no worker has this option, so the paper's form is meant
        name = "linucb-hybrid" if log.arm_dim else "linucb-disjoint"
    if name in POLICIES:
        return _live(name, options, log, seed)
    if name in _FORM_OF:
        return _from_paper(name, options, background, seed, first_row)
    return Random() if name == "random" else Omniscient(background.hindsight)


def _live(name: str, options: dict[str, Any], log: Log, seed: int) -> Policy:
    """The options and their defaults are those of `[model]` in the settings."""
    if options.keys() & {"a", "b"}:
        options = {"beta_prior": (options.get("a", 1.0), options.get("b", 1.0))}
    dims = (1, 0) if name in CONTEXT_FREE_POLICIES else (log.context_dim, log.arm_dim)
    spec = ModelSpec(*dims, policy=name, seed=seed, **options)
    return Linear(spec) if name in ("linucb", "epsilon-greedy") else Served(spec)


def _from_paper(
    name: str, options: dict[str, Any], background: Background, seed: int, first_row: int
) -> Policy:
    form, greedy, log = _FORM_OF[name], name.startswith("epsilon"), background.log
    if form in NEED_ARM_FEATURES and not log.arm_dim:
        raise InputError(f"{name} needs arm features, and {log.name} has none")
    epsilon = options.get("epsilon", _PAPER_EPSILON) if greedy else 0.0
    alpha = 0.0 if greedy else options.get("alpha")
    if form == "warm":
        tastes = background.tastes
        alpha = math.sqrt(tastes.ctr * (1 - tastes.ctr)) if alpha is None else alpha
        return Warm(tastes, max(0, background.warm_rows - first_row), epsilon, alpha, seed)
    policy = "epsilon-greedy" if greedy else "linucb"
    if form == "seg":
        spec = ModelSpec(len(background.centres), 0, policy, alpha, UNTRIED, epsilon=epsilon, seed=seed)
        return Linear(spec, background.centres)
    # With no option, the model tunes itself as a worker's does. With α or ε, it is the paper's.
    ridge = 1.0 if options.keys() & {"alpha", "epsilon"} else None
    spec = ModelSpec(
        log.context_dim,
        log.arm_dim if form == "hybrid" else 0,
        policy,
        alpha=alpha,
        ridge=options.get("ridge", ridge),
        shared_ridge=options.get("shared_ridge", ridge),
        epsilon=epsilon,
        seed=seed,
    )
    return Linear(spec, random_ties=bool(options.get("ties", True)))


def _name(text: str) -> str:
    name = re.sub(r"[\s_(]+", "-", text.partition(":")[0].strip().lower().rstrip(")"))
    name = re.sub(r"^(e|eps|ε)-?greedy", "epsilon-greedy", name)
    return _ALIASES.get(name, name)


def _options(text: str) -> dict[str, float]:
    options: dict[str, float] = {}
    allowed = options_of(text)
    for pair in filter(str.strip, text.lower().partition(":")[2].split(",")):
        key, _, value = map(str.strip, pair.partition("="))
        if key not in allowed:
            other = ". The policy with a Beta prior is beta-thompson" * (key in _OPTIONS["beta-thompson"])
            raise InputError(
                f"policy {text!r} has no option {key!r}; it takes {', '.join(allowed) or 'none'}{other}"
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
