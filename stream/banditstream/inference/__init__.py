"""Run a trained BanditNet policy with NumPy alone."""

from banditstream.inference.policy import CLIP, CandidateWeights, NetworkPolicy, Offers, Origin, Scaling
from banditstream.inference.policy_file import is_policy_file, load_policy, save_policy

__all__ = [
    "CLIP",
    "CandidateWeights",
    "NetworkPolicy",
    "Offers",
    "Origin",
    "Scaling",
    "is_policy_file",
    "load_policy",
    "save_policy",
]
