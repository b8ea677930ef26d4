"""The bandit: `LinUCB` for library use, and `Learner` for the engine. Both solve the same statistics."""

from banditstream.model.kernels import Replayed
from banditstream.model.learner import Learner
from banditstream.model.linucb import LinUCB
from banditstream.model.spec import (
    BUCKETS,
    DEPLOY,
    HOLDOUT,
    LEARN,
    POLICIES,
    SHADOW,
    Choices,
    ModelSpec,
    Requests,
    Totals,
)

__all__ = [
    "BUCKETS",
    "DEPLOY",
    "HOLDOUT",
    "LEARN",
    "POLICIES",
    "SHADOW",
    "Choices",
    "Learner",
    "LinUCB",
    "ModelSpec",
    "Replayed",
    "Requests",
    "Totals",
]
