"""The features of Li et al. (2010, section 5.2): raw vectors become a few cluster memberships.

This module applies, saves and loads them, and needs only NumPy. `conjoint_fit` learns them.
"""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditstream import frames
from banditstream.arrays import Floats, Mask
from banditstream.errors import InputError
from banditstream.files import open_arrays, write_atomically

_VERSION = 1
_MAX_MB = 256


def unit_rows(raw: Floats) -> Floats:
    """Each row scaled to length 1. A row of zeros stays as it is."""
    lengths = np.sqrt(np.einsum("ij,ij->i", raw, raw))
    scaled: Floats = raw / np.where(lengths > 0, lengths, 1)[:, None]
    return scaled


@dataclass(frozen=True)
class Side:
    """The users' or the articles' half of the features."""

    kept: Mask  # (raw_dim,): the raw features with enough support
    projection: Floats  # (kept + 1, p); the last row belongs to the constant
    centres: Floats  # (clusters, p)
    width: float  # a membership is proportional to exp(−distance² / width)
    names: tuple[str, ...] = ()  # of the raw features, if they came from a table or a data frame

    def __post_init__(self) -> None:
        if not (
            self.kept.dtype == np.bool_
            and (self.kept.ndim, self.projection.ndim, self.centres.ndim) == (1, 2, 2)
            and len(self.centres)
            and self.projection.shape == (self.kept.sum() + 1, self.centres.shape[1])
            and np.isfinite(self.projection).all()
            and np.isfinite(self.centres).all()
            and self.width > 0
            and len(self.names) in (0, len(self.kept))
        ):
            raise InputError("its arrays do not fit together")

    @property
    def raw_dim(self) -> int:
        return len(self.kept)

    @property
    def dim(self) -> int:
        return len(self.centres) + 1

    def transform(self, raw: ArrayLike) -> Floats:
        """(n, raw_dim) to (n, dim): the constant 1, then memberships that sum to 1, as in Yahoo's R6A.

        A data frame's columns are taken by name, if these features have `names`.
        """
        if frames.is_frame(raw):
            raw = frames.numbers(raw, self.names or frames.names(raw))
        rows = np.asarray(raw, np.float64)
        if rows.ndim != 2 or rows.shape[1] != self.raw_dim:
            raise InputError(f"expected rows of {self.raw_dim} raw features, not the shape {rows.shape}")
        for row, column in np.argwhere(~np.isfinite(rows))[:1].tolist():
            raise InputError(
                f"row {row}: {self.names[column] if self.names else column!r} is missing or not finite"
            )
        # ‖ψ‖² is the same for every centre, so the projection itself is never formed.
        pull = self.projection @ self.centres.T
        logits = 2 * (unit_rows(rows[:, self.kept]) @ pull[:-1] + pull[-1]) - (self.centres**2).sum(axis=1)
        kernels = np.exp((logits - logits.max(axis=1, keepdims=True)) / self.width)
        return np.column_stack([np.ones(len(rows)), kernels / kernels.sum(axis=1, keepdims=True)])


@dataclass(frozen=True)
class Conjoint:
    users: Side
    articles: Side

    @property
    def digest(self) -> str:
        """Changes whenever the features do, their names aside."""
        return hashlib.sha256(b"".join(part.tobytes() for part in self._arrays().values())).hexdigest()[:16]

    def named(self, users: Sequence[str], articles: Sequence[str]) -> Conjoint:
        """With these names for the raw features."""
        return Conjoint(
            replace(self.users, names=tuple(users)), replace(self.articles, names=tuple(articles))
        )

    def save(self, path: Path | str) -> None:
        """Write a NumPy .npz archive, with no pickle, atomically."""
        archive = io.BytesIO()
        names: dict[str, Any] = {
            f"{side.name}_names": np.array(getattr(self, side.name).names, str) for side in fields(self)
        }
        np.savez(archive, conjoint_version=_VERSION, **self._arrays() | names)
        write_atomically(Path(path), archive.getvalue())

    def _arrays(self) -> dict[str, Any]:
        return {
            f"{side.name}_{field.name}": np.asarray(getattr(getattr(self, side.name), field.name))
            for side in fields(self)
            for field in fields(Side)
            if field.name != "names"
        }


def load_conjoint(path: Path | str) -> Conjoint:
    """Read what `Conjoint.save` wrote. Raises `InputError`."""
    with open_arrays(Path(path), "features", _MAX_MB << 20) as arrays:
        if (version := int(arrays["conjoint_version"])) > _VERSION:
            raise InputError(f"it has format version {version}; upgrade banditstream to read it")
        users, articles = (
            Side(
                arrays[f"{side}_kept"],
                arrays[f"{side}_projection"],
                arrays[f"{side}_centres"],
                float(arrays[f"{side}_width"]),
                tuple(map(str, arrays.get(f"{side}_names", ()))),
            )
            for side in ("users", "articles")
        )
    return Conjoint(users, articles)
