"""The policies of Li et al. (2010), UCB1 and Thompson sampling, by name. docs/paper.md describes each."""

from banditstream.offline.policies.background import Background
from banditstream.offline.policies.interface import Chances, EventPolicy, Policy, Stepwise
from banditstream.offline.policies.names import POLICY_NAMES, is_policy_name, make_policy

__all__ = [
    "POLICY_NAMES",
    "Background",
    "Chances",
    "EventPolicy",
    "Policy",
    "Stepwise",
    "is_policy_name",
    "make_policy",
]
