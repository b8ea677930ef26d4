"""The default BanditNet network, for inference. `banditstream.banditnet.network` trains it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import ArrayLike, NDArray

from banditstream import frames
from banditstream.arrays import Floats, Ints, Mask
from banditstream.errors import InputError
from banditstream.inference.columns import columns_by_name

Singles = NDArray[np.float32]
CLIP = 6.0  # standard deviations; one wild feature must not decide alone
_FAR = 600.0
_CHUNK = 512  # rows whose activations stay in the CPU's cache
_DENSE = 30  # scores that a matrix product gives for the cost of one worked out alone


class Scaling(NamedTuple):
    mean: Floats
    scale: Floats

    @property
    def is_read(self) -> Mask:
        """For each column: an infinite scale switches it off."""
        return np.isfinite(self.scale)

    def apply(self, values: Floats) -> Singles:
        # In double precision first: a float32 cannot tell 1.7e9 from 1.7e9 + 60.
        scaled = (values - self.mean) / self.scale
        return scaled.clip(-CLIP, CLIP, out=scaled).astype(np.float32)


class Offers(NamedTuple):
    """Features that candidates have for one request, such as a score: one entry for each such pair."""

    rows: Ints  # of the contexts
    arms: Ints  # positions in the pool
    features: ArrayLike  # (entries, candidate_dim)


class CandidateWeights(NamedTuple):
    scaling: Scaling
    weights: Singles  # (candidate_dim, width + 1)


@dataclass(frozen=True)
class Origin:
    """What a policy's inputs meant in the log it came from. Each part is empty where it does not apply."""

    columns: tuple[str, ...] = ()  # a table's feature columns, in order
    context_encoding: str = ""  # the encoder's fingerprint, unless contexts were plain vectors
    arm_encoding: str = ""
    log_digest: str = ""  # of the log's first rows
    arm_columns: tuple[str, ...] = ()
    context_schema: dict[str, Any] | None = None  # what encodes named features
    arm_schema: dict[str, Any] | None = None
    candidate_schema: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class NetworkPolicy:
    """A softmax over score(x, a) = [h(x), 1] · (own[a] + v[a] @ shared + c @ candidate).

    v[a] holds the arm's features, and c those that it has for this request.
    """

    arms: list[str]
    origin: Origin
    context_scaling: Scaling
    layers: list[tuple[Singles, Singles]]  # h: each layer's (inputs, outputs) weights and its biases
    own: Singles  # (arms, width + 1)
    shared: Singles  # (arm_dim, width + 1)
    arm_scaling: Scaling
    arm_features: Floats  # (arms, arm_dim), as they last were in the log
    candidate: CandidateWeights | None = None

    def __repr__(self) -> str:
        return f"NetworkPolicy({self.digest}, {len(self.arms)} arms, {self.context_dim} context features)"

    @property
    def context_dim(self) -> int:
        return len(self.context_scaling.mean)

    @property
    def arm_dim(self) -> int:
        return len(self.shared)

    @property
    def candidate_dim(self) -> int:
        return len(self.candidate.weights) if self.candidate else 0

    @property
    def reads_context(self) -> bool:
        return bool(self.context_scaling.is_read.any())

    def only_columns(self, kept: Sequence[int]) -> NetworkPolicy:
        """For contexts with only these of `origin.columns`. The others must be ones that it ignores."""
        origin = replace(self.origin, columns=tuple(self.origin.columns[at] for at in kept))
        if not kept:
            return replace(self, origin=origin)
        at, scaling = list(kept), self.context_scaling
        policy = replace(self, origin=origin, context_scaling=Scaling(scaling.mean[at], scaling.scale[at]))
        if not self.layers:
            at.append(-1)
            candidate = self.candidate and self.candidate._replace(weights=self.candidate.weights[:, at])
            return replace(policy, own=self.own[:, at], shared=self.shared[:, at], candidate=candidate)
        (weights, biases), *deeper = self.layers
        return replace(policy, layers=[(weights[at], biases), *deeper])

    def arrays(self) -> dict[str, Floats | Singles]:
        """Every array by the name it has in the policy file."""
        named: dict[str, Floats | Singles] = {
            "context_mean": self.context_scaling.mean,
            "context_scale": self.context_scaling.scale,
            "arm_mean": self.arm_scaling.mean,
            "arm_scale": self.arm_scaling.scale,
            "arm_features": self.arm_features,
            "own": self.own,
            "shared": self.shared,
        }
        for depth, (weights, biases) in enumerate(self.layers):
            named[f"weights{depth}"], named[f"biases{depth}"] = weights, biases
        if self.candidate:
            (named["candidate_mean"], named["candidate_scale"]), named["candidate"] = self.candidate
        return named

    @cached_property
    def digest(self) -> str:
        """Names this policy in decisions and outcomes. It follows the content, not the file."""
        content = hashlib.sha256(orjson.dumps(self.arms))
        for array in self.arrays().values():
            content.update(array.tobytes())
        return content.hexdigest()[:12]

    def probabilities(self, contexts: ArrayLike) -> Floats:
        """(rows, arms), in the order of `arms`. A single context is one row. Raises `InputError`.

        Here and below, the columns of a pandas or Polars frame go by name.
        """
        return _softmax(self._scores(contexts, self._vectors))

    def pool_probabilities(
        self,
        contexts: ArrayLike,
        arm_ids: Sequence[str],
        arm_features: ArrayLike | None = None,
        offers: Offers | None = None,
    ) -> Floats:
        """(rows, len(arm_ids)): the policy over another pool of arms.

        An arm that the log lacked is scored by its features, or without any as the average arm is.
        A candidate that `offers` lacks counts as having average features for the request.
        """
        scores = self.pool_scores(contexts, arm_ids, arm_features, offers)
        return _softmax(_squeezed(scores - scores.max(axis=1, keepdims=True, initial=-np.inf)))

    def offer_weights(
        self,
        contexts: Floats,
        starts: Ints,
        arms: Ints,
        arm_ids: Sequence[str],
        arm_features: Floats | None,
        offered: Floats | None,
    ) -> Floats:
        """`pool_probabilities` up to a factor for each row, at a cost that follows the candidates listed.

        Row i lists `arms[starts[i]:starts[i + 1]]`, which are positions in `arm_ids`. `offered` has their
        features for that request.
        """
        rows, scores = np.repeat(np.arange(len(contexts)), np.diff(starts)), np.empty(len(arms))
        hidden = np.ones((len(contexts), self.own.shape[1]), np.float32)
        hidden[:, :-1] = self._hidden(contexts)
        if len(contexts) * len(arm_ids) <= _DENSE * len(arms):
            scores[:] = (hidden @ self._pool_vectors(arm_ids, arm_features).T)[rows, arms]
        else:
            for start in range(0, len(arms), 8 * _CHUNK):
                part = slice(start, start + 8 * _CHUNK)
                ids = [arm_ids[arm] for arm in arms[part].tolist()]
                vectors = self._pool_vectors(ids, None if arm_features is None else arm_features[arms[part]])
                scores[part] = np.einsum("ij,ij->i", hidden[rows[part]], vectors)
        if self.candidate and offered is not None:
            scaling, weights = self.candidate
            scores += np.einsum("ij,ij->i", scaling.apply(offered), (hidden @ weights.T)[rows])
        highest = np.full(len(contexts), -np.inf)
        np.maximum.at(highest, rows, scores)
        return np.exp(_squeezed(scores - highest[rows]))

    def pool_scores(
        self,
        contexts: ArrayLike,
        arm_ids: Sequence[str],
        arm_features: ArrayLike | None = None,
        offers: Offers | None = None,
    ) -> Floats:
        """The logits behind `pool_probabilities`."""
        vectors = self._pool_vectors(arm_ids, arm_features)
        if offers is None or self.candidate is None:
            return self._scores(contexts, vectors)
        (scaling, weights), features = self.candidate, offers.features
        if frames.is_frame(features):
            features = columns_by_name(
                features, (), self.origin.candidate_schema, scaling.is_read, "candidate"
            )
        scaled = scaling.apply(_table(features, len(weights), "candidate features"))
        scores, slopes = np.hsplit(self._scores(contexts, np.concatenate([vectors, weights])), [len(vectors)])
        rows, arms = (_places(offers[side], len(scaled), scores.shape[side]) for side in (0, 1))
        scores[rows, arms] += np.einsum("ij,ij->i", scaled, slopes[rows])
        return scores

    def _pool_vectors(self, arm_ids: Sequence[str], arm_features: ArrayLike | None) -> Singles:
        positions = np.array([self._positions.get(str(arm), -1) for arm in arm_ids], dtype=np.int64)
        known = positions >= 0
        if self.arm_dim == 0 or arm_features is None:
            return np.where(known[:, None], self._vectors[positions], self._average)
        if frames.is_frame(arm_features):
            origin = self.origin
            arm_features = columns_by_name(
                arm_features, origin.arm_columns, origin.arm_schema, self.arm_scaling.is_read, "arm"
            )
        features = _table(arm_features, self.arm_dim, "arm features")
        if len(features) != len(positions):
            raise InputError(f"there are {len(positions)} arms but {len(features)} rows of arm features")
        return self.own[positions] * known[:, None] + self.arm_scaling.apply(features) @ self.shared

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {arm: position for position, arm in enumerate(self.arms)}

    @cached_property
    def _vectors(self) -> Singles:
        return self.own + self.arm_scaling.apply(self.arm_features) @ self.shared

    @cached_property
    def _average(self) -> Singles:
        return self._vectors.mean(axis=0)

    def _scores(self, contexts: ArrayLike, vectors: Singles) -> Floats:
        if frames.is_frame(contexts):
            contexts = columns_by_name(
                contexts, self.origin.columns, self.origin.context_schema, self.context_scaling.is_read
            )
        table = _table(contexts, self.context_dim, "contexts")
        scores = np.empty((len(table), len(vectors)))
        for start in range(0, len(table), _CHUNK):
            hidden = self._hidden(table[start : start + _CHUNK])
            np.add(hidden @ vectors[:, :-1].T, vectors[:, -1], out=scores[start : start + _CHUNK])
        return scores

    def _hidden(self, contexts: Floats) -> Singles:
        hidden = self.context_scaling.apply(contexts)
        for weights, biases in self.layers:
            hidden = hidden @ weights
            hidden += biases
            np.maximum(hidden, 0, out=hidden)
        return hidden


def _squeezed(leads: Floats) -> Floats:
    """Squeeze, in order, the leads whose exp would be 0: they still rank a slate or a candidate list."""
    if (far := leads < -_FAR).any():
        leads[far] = -_FAR - np.log1p(-_FAR - leads[far])
    return leads


def _softmax(scores: Floats) -> Floats:
    scores -= scores.max(axis=1, keepdims=True, initial=-np.inf)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=1, keepdims=True)
    return scores


def _places(values: Any, count: int, limit: int) -> Ints:
    places = np.asarray(values)
    if places.shape != (count,) or (
        count and not (places.dtype.kind in "iu" and 0 <= places.min() <= places.max() < limit)
    ):
        raise InputError("each offer needs a row of the contexts and a position in the pool, counted from 0")
    return places.astype(np.int64)


def _table(values: ArrayLike, width: int, name: str) -> Floats:
    try:
        table = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be rows of {width} numbers: {error}") from None
    if table.shape == (width,):
        table = table[None]
    if table.ndim != 2 or table.shape[1] != width:
        raise InputError(f"{name} must have the shape (rows, {width}), not {table.shape}")
    if not np.isfinite(table).all():
        row, column = np.argwhere(~np.isfinite(table))[0]
        raise InputError(f"{name}[{row}][{column}] is not finite")
    return table
