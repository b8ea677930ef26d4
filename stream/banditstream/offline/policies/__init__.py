"""A worker's policies and those of Li et al. (2010), by name. docs/paper.md describes each."""

from banditstream.offline.policies.background import Background
from banditstream.offline.policies.interface import Chances, EventPolicy, Policy, Stepwise
from banditstream.offline.policies.names import (
    POLICY_NAMES,
    check_policy,
    is_policy_name,
    make_policy,
    options_of,
)

__all__ = [
    "POLICY_NAMES",
    "Background",
    "Chances",
    "EventPolicy",
    "Policy",
    "Stepwise",
    "check_policy",
    "is_policy_name",
    "make_policy",
    "options_of",
]
