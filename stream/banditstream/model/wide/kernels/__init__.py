"""The wide model's kernels, and the names that code outside the model needs."""

from banditstream.model.wide.kernels.layout import (
    CEILING,
    CHANGES,
    DISPERSION,
    FIELDS,
    FLOOR,
    OUTCOMES,
    THINNED,
    UNLEARNED,
    USUAL,
    WEIGHTS,
    Work,
)  # fmt: skip
from banditstream.model.wide.kernels.rewards import OUTLYING, rescreen, screen

__all__ = [
    "CEILING", "CHANGES", "DISPERSION", "FIELDS", "FLOOR", "OUTCOMES", "OUTLYING", "THINNED", "UNLEARNED",
    "USUAL", "WEIGHTS", "Work", "rescreen", "screen",
]  # fmt: skip
