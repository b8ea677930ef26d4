"""The bandit: `LinUCB` for library use, and `Chooser` for the engine. Both solve the same statistics."""

from banditstream.model.chooser import Chooser
from banditstream.model.kernels import Walked
from banditstream.model.linucb import LinUCB
from banditstream.model.spec import (
    POLICIES,
    Choices,
    ModelSpec,
    Requests,
    Totals,
)

__all__ = [
    "POLICIES",
    "Choices",
    "Chooser",
    "LinUCB",
    "ModelSpec",
    "Requests",
    "Totals",
    "Walked",
]
