"""Contextual bandits that decide and learn on Kafka, exactly once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from banditstream.client import Client
    from banditstream.inference import load_policy
    from banditstream.inference.wide_bandit import Visit, WideBandit
    from banditstream.model import LinUCB
    from banditstream.sidecar import RelativeCtr

__all__ = ["Client", "LinUCB", "RelativeCtr", "Visit", "WideBandit", "load_policy"]

# Importing numba takes longer than `banditstream --help` may, so each name loads on first use.
_HOMES = {
    "Client": "client",
    "LinUCB": "model",
    "RelativeCtr": "sidecar",
    "load_policy": "inference",
    "Visit": "inference.wide_bandit",
    "WideBandit": "inference.wide_bandit",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'banditstream' has no attribute {name!r}")
    return getattr(import_module(f"banditstream.{_HOMES[name]}"), name)
