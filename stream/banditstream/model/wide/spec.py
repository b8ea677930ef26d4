"""What defines a wide model."""

from dataclasses import dataclass

from banditstream.errors import SettingsError
from banditstream.model.spec import LINEAR_POLICIES, Checked


@dataclass(frozen=True)
class WideSpec(Checked):
    """`ordered` means that candidates come in the site's own order, which the model then starts from."""

    ordered: bool = False
    policy: str = "linucb"
    alpha: float | None = None
    epsilon: float = 0.05
    half_life_s: float | None = None
    max_memory_mb: float = 128.0
    seed: int = 0

    context_dim = arm_dim = 0  # it has no dense columns

    def __post_init__(self) -> None:
        if self.policy not in LINEAR_POLICIES:
            raise SettingsError(
                f"the wide model has no policy {self.policy!r}; choose from {', '.join(LINEAR_POLICIES)}, "
                "or set model.context_dim"
            )
        self._whole("seed", 0, 2**64 - 1)
        self._number("epsilon", 0, 1)
        self._number("max_memory_mb", 0.0625, 1024)
        for name, least in (("alpha", 0), ("half_life_s", 1e-12)):
            if getattr(self, name) is not None:
                self._number(name, least, 1e15)
