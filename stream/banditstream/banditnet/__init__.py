"""Train a policy from logged bandit feedback. Needs PyTorch; docs/banditnet.md explains the method."""

from banditstream.banditnet.feedback import Feedback
from banditstream.banditnet.training import Options, Result, Trial, train

__all__ = ["Feedback", "Options", "Result", "Trial", "train"]
