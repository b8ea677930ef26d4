"""Every setting, with its type, range and default. docs/settings.md explains each."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, force_setattr, replace

from banditstream.settings.inputs import Input
from banditstream.settings.rewards import Rewards

Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
NonNegative = Annotated[float, Meta(ge=0, le=1e15)]
Port = Annotated[int, Meta(ge=0, le=65535)]
PlacementName = Annotated[str, Meta(min_length=1, max_length=256)]

Role = Literal[
    "arms",
    "impressions",
    "clicks",
    "decisions",
    "outcomes",
    "model",
    "dead_letters",
    "sidecar",
    "relay",
    "lessons",
    "ledger",
]


class Topics(Struct, frozen=True):
    arms: str = "arms"
    impressions: str = "impressions"
    clicks: str = "clicks"
    decisions: str = "decisions"
    outcomes: str = "outcomes"
    model: str = "model"
    dead_letters: str = "dead-letters"
    sidecar: str = "sidecar"
    # Named after the model by default, so that a second model beside the first has its own.
    relay: str = ""
    lessons: str = ""
    ledger: str = ""


class Kafka(Struct, frozen=True):
    bootstrap_servers: str = ""
    topic_prefix: str = ""
    group_id: str = ""
    instance_id: str = ""
    start_at: Literal["earliest", "latest"] = "earliest"
    topics: Topics = field(default_factory=Topics)
    client: dict[str, str] = field(default_factory=dict)

    def topic(self, role: Role) -> str:
        """The full name of the topic that plays `role`."""
        return self.topic_prefix + (getattr(self.topics, role) or f"{self.topics.model}-{role}")

    @property
    def group(self) -> str:
        """The workers' consumer group. Deployments with different prefixes differ by default."""
        return self.group_id or f"{self.topic_prefix}banditstream"

    def __repr__(self) -> str:
        # `client` holds passwords.
        return f"Kafka(bootstrap_servers={self.bootstrap_servers!r}, topic_prefix={self.topic_prefix!r}, ...)"


class Model(Struct, frozen=True):
    context_dim: Annotated[int, Meta(ge=1, le=1024)] | None = None
    arm_dim: Annotated[int, Meta(ge=0, le=1024)] | None = None
    policy: str = "linucb"
    alpha: NonNegative | None = None
    ridge: Positive | None = None
    shared_ridge: Positive | None = None
    epsilon: Share = 0.05
    beta_prior: tuple[Positive, Positive] | None = None
    half_life_s: Positive | None = None
    max_memory_mb: Annotated[float, Meta(ge=0.0625, le=1024)] = 128.0
    seed: Annotated[int, Meta(ge=0)] = 0
    max_placements: Annotated[int, Meta(ge=0, le=1024)] = 64


class Features(Struct, frozen=True):
    context: dict[str, Any] = field(default_factory=dict)
    arm: dict[str, Any] = field(default_factory=dict)
    candidate: dict[str, Any] = field(default_factory=dict)
    file: str = ""


class Buckets(Struct, frozen=True):
    holdout: Share = -1.0  # not given
    deploy: Share = 0.0
    control: Share = 0.0
    salt: str = "banditstream"
    deploy_policy: str = ""

    def __post_init__(self) -> None:
        if self.holdout < 0:  # beside a control, which is then the yardstick, random arms mostly cost clicks
            force_setattr(self, "holdout", 0.02 if self.control else 0.05)
        if self.holdout + self.deploy + self.control > 1 + 1e-12:
            raise ValueError("holdout, deploy and control add up to more than 1")

    @property
    def split(self) -> tuple[float, float, float, float]:
        """The shares of holdout, learn, deploy and control."""
        learn = max(0.0, round(1 - self.holdout - self.deploy - self.control, 12))
        return self.holdout, learn, self.deploy, self.control


class Placement(Struct, frozen=True):
    """Whole sections: what a file leaves out under `[placements.NAME]` has been filled in from the top."""

    model: Model = field(default_factory=Model)
    features: Features = field(default_factory=Features)
    buckets: Buckets = field(default_factory=Buckets)
    retired: bool = False


class Join(Struct, frozen=True):
    window_s: Annotated[float, Meta(gt=0, le=90 * 86_400)] = 600.0
    grace_s: Annotated[float, Meta(ge=0, le=86_400)] = 2.0
    max_decision_delay_s: Annotated[float, Meta(gt=0)] = 10.0
    max_memory_mb: Positive = 1024.0

    @property
    def window_ms(self) -> int:
        return round(self.window_s * 1000)

    @property
    def open_ms(self) -> int:
        """How long a window stays open: its length, and then the grace."""
        return self.window_ms + round(self.grace_s * 1000)


class Worker(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Port = 9464
    ports_to_try: Annotated[int, Meta(ge=1, le=1024)] = 64
    checkpoint_s: Annotated[float, Meta(ge=0.01, le=60)] = 0.25


class Sidecar(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Port = 8080


class Serve(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Port = 8000
    key: str = ""
    processes: Annotated[int, Meta(ge=1, le=256)] = 1
    drain_s: Annotated[int, Meta(ge=0, le=600)] = 1

    def __post_init__(self) -> None:
        if not (self.key.isascii() and self.key.strip().isprintable()):
            raise ValueError("the key must be one line of ASCII, to fit in a header")

    def __repr__(self) -> str:
        return f"Serve(host={self.host!r}, port={self.port}, processes={self.processes}, ...)"


class Logging(Struct, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"


class Settings(Struct, frozen=True):
    kafka: Kafka = field(default_factory=Kafka)
    model: Model = field(default_factory=Model)
    features: Features = field(default_factory=Features)
    buckets: Buckets = field(default_factory=Buckets)
    placements: dict[PlacementName, Placement] = field(default_factory=dict)
    join: Join = field(default_factory=Join)
    rewards: Rewards = field(default_factory=Rewards)
    input: Input = field(default_factory=Input)
    worker: Worker = field(default_factory=Worker)
    sidecar: Sidecar = field(default_factory=Sidecar)
    serve: Serve = field(default_factory=Serve)
    log: Logging = field(default_factory=Logging)

    @property
    def placement(self) -> str:
        """Whose `model`, `features` and `buckets` these are. The events that name none have ""."""
        return ""

    @property
    def _general(self) -> Placement:
        return Placement(self.model, self.features, self.buckets)

    def label(self, role: Role) -> str:
        """Names an input's partitions in stored state. Mapped roles may share a topic."""
        return f"{role}:" * (role in self.input.mapped) + self.kafka.topic(role)

    def of(self, placement: str) -> Settings:
        """The same deployment, as another placement sees it."""
        own = general = self._general
        if placement:
            unlisted = replace(general, buckets=replace(general.buckets, deploy_policy=""))
            own = self.placements.get(placement, unlisted)
        placed = _Placed(**asdict(self) | dict[str, Any](name=placement, general=general))
        return replace(placed, model=own.model, features=own.features, buckets=own.buckets)


class _Placed(Settings, frozen=True):
    name: str = ""
    general: Placement = field(default_factory=Placement)

    @property
    def placement(self) -> str:
        return self.name

    @property
    def _general(self) -> Placement:
        return self.general if self.name else Placement(self.model, self.features, self.buckets)
