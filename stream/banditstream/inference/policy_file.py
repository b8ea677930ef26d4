"""The policy file: a NumPy .npz archive of plain arrays and a JSON header. Nothing in it is executed."""

import io
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from banditstream.errors import InputError
from banditstream.files import archive_kind, open_arrays, write_atomically
from banditstream.inference.policy import CandidateWeights, NetworkPolicy, Origin, Scaling

VERSION = 2  # adds candidate features; a policy without them is still written as version 1
MAX_BYTES = 2 << 30
_HEADER = "banditnet"


class _Version(msgspec.Struct):
    version: int


class _Header(_Version):
    arms: list[str]
    origin: Origin
    layers: int


def save_policy(policy: NetworkPolicy, path: str | os.PathLike[str]) -> None:
    """Replace `path` in one step, so that a worker never reads half a policy."""
    header = msgspec.json.encode(
        _Header(VERSION if policy.candidate else 1, policy.arms, policy.origin, len(policy.layers))
    )
    arrays: dict[str, Any] = {_HEADER: np.frombuffer(header, np.uint8), **policy.arrays()}
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    write_atomically(Path(path), archive.getvalue())


def is_policy_file(path: Path) -> bool:
    """Whether `path` claims to be a policy file, of any version."""
    return archive_kind(path) == "policy"


def load_policy(path: str | os.PathLike[str]) -> NetworkPolicy:
    """What `banditstream train` wrote. Raises InputError if the file is anything else, or damaged."""
    with open_arrays(Path(path), "policy", MAX_BYTES) as archive:
        header = archive[_HEADER].tobytes()
        version = msgspec.json.decode(header, type=_Version).version
        if version > VERSION:
            raise InputError(
                f"it is a version {version} policy, and this release reads up to "
                f"version {VERSION}. Upgrade banditstream"
            )
        return _policy(msgspec.json.decode(header, type=_Header), archive)


def _policy(header: _Header, archive: Any) -> NetworkPolicy:
    def read(name: str, dtype: Any, *shape: int | None) -> Any:
        array = archive[name]
        fits = array.ndim == len(shape) and all(
            size in (None, found) for size, found in zip(shape, array.shape, strict=True)
        )
        if array.dtype != dtype or not fits:
            raise ValueError(f"`{name}` has the wrong shape or type")
        # An infinite scale switches a feature off.
        if not ((array > 0) if name.endswith("_scale") else np.isfinite(array)).all():
            raise ValueError(f"`{name}` holds unusable numbers")
        return array

    def scaling(prefix: str) -> Scaling:
        mean = read(f"{prefix}_mean", np.float64, None)
        return Scaling(mean, read(f"{prefix}_scale", np.float64, len(mean)))

    if not header.arms or len(set(header.arms)) < len(header.arms):
        raise ValueError("its arms are missing or repeated")
    context_scaling, arm_scaling = scaling("context"), scaling("arm")
    width, arms, arm_dim = len(context_scaling.mean), len(header.arms), len(arm_scaling.mean)
    layers = []
    for depth in range(header.layers):
        weights = read(f"weights{depth}", np.float32, width, None)
        width = weights.shape[1]
        layers.append((weights, read(f"biases{depth}", np.float32, width)))
    candidate = None
    if header.version >= 2:
        scales = scaling("candidate")
        candidate = CandidateWeights(scales, read("candidate", np.float32, len(scales.mean), width + 1))
    return NetworkPolicy(
        arms=header.arms,
        origin=header.origin,
        context_scaling=context_scaling,
        layers=layers,
        own=read("own", np.float32, arms, width + 1),
        shared=read("shared", np.float32, arm_dim, width + 1),
        arm_scaling=arm_scaling,
        arm_features=read("arm_features", np.float64, arms, arm_dim),
        candidate=candidate,
    )
