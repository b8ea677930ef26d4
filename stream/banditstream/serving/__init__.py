"""Run a trained BanditNet policy with NumPy alone."""

from banditstream.serving.policy import CLIP, Origin, Policy, Scaling
from banditstream.serving.policy_file import is_policy_file, load_policy, save_policy

__all__ = ["CLIP", "Origin", "Policy", "Scaling", "is_policy_file", "load_policy", "save_policy"]
