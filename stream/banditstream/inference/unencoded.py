"""Serves a policy beside the wide model, where requests are JSON and the settings hold no schema."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import structlog

from banditstream.arrays import Floats, with_room
from banditstream.errors import InputError
from banditstream.features.catalogue import Joined
from banditstream.features.encoders import Encoder, Vectors, meaning
from banditstream.features.forgiving import Forgiving
from banditstream.features.sparse import Values
from banditstream.inference import NetworkPolicy

_KEPT_NUMBERS = 1 << 22  # of encoded arm records
_NOT_SERVED = np.empty(0)
_decode = msgspec.json.Decoder(float_hook=float).decode


class PolicyInputs:
    """Encodes requests as `train` encoded the log. Raises `InputError` if the policy does not say how."""

    def __init__(self, policy: NetworkPolicy) -> None:
        origin, self.policy = policy.origin, policy
        self._context = _encoder(
            "context", policy.context_dim, origin.context_schema, origin.context_encoding
        )
        self._arm = _encoder("arm", policy.arm_dim, origin.arm_schema, origin.arm_encoding)
        self._candidate = _encoder("candidate", policy.candidate_dim, origin.candidate_schema, None)
        if any((*origin.columns, *origin.arm_columns)) and not origin.context_schema:
            raise InputError("it takes a table's columns by their places, which requests do not have")
        self._warned: set[Encoder] = set()
        self._forget_records()

    def weights(self, contexts: Sequence[bytes], joined: Joined, records: Mapping[str, bytes]) -> Floats:
        """Each offer's chance, up to a factor for each request. `records` has published arms' features."""
        policy, starts = self.policy, joined.offers.starts
        _, firsts, arms = np.unique(joined.offers.arms, return_index=True, return_inverse=True)
        ids = joined.ids(firsts)
        encoded = np.zeros((len(contexts), policy.context_dim))
        if policy.reads_context:
            encoded = self._encoded(self._context, _parsed(contexts), policy.context_scaling.mean)
        offered = None
        if policy.candidate:
            offered = self._encoded(self._candidate, _own_features(joined), policy.candidate.scaling.mean)
        features = self._arm_features(list(map(records.get, ids))) if policy.arm_dim else None
        return policy.offer_weights(encoded, starts, arms, ids, features, offered)

    def _forget_records(self) -> None:
        self._rows: dict[bytes | None, int] = {None: 0}  # in a log too, an unpublished arm has zeros
        self._table = np.zeros((1, self.policy.arm_dim))

    def _arm_features(self, records: list[bytes | None]) -> Floats:
        if len(self._rows) * (self.policy.arm_dim + 16) > _KEPT_NUMBERS:
            self._forget_records()
        if new := list({record for record in records if record is not None and record not in self._rows}):
            first, last = len(self._rows), len(self._rows) + len(new)
            self._table = with_room(self._table, last)
            self._table[first:last] = self._encoded(self._arm, _parsed(new), self.policy.arm_scaling.mean)
            self._rows.update(zip(new, range(first, last), strict=True))
        return self._table[list(map(self._rows.__getitem__, records))]

    def _encoded(self, encoder: Encoder, values: list[Any], average: Floats) -> Floats:
        """The wide model refuses no such request, so the policy must not either."""
        matrix, causes = encoder.encode(values)
        matrix[list(causes)] = average
        if causes and encoder not in self._warned:
            self._warned.add(encoder)
            structlog.get_logger().warning(
                "the policy takes average features in place of those it cannot read",
                cause=next(iter(causes.values())),
            )
        return matrix


class ServedPolicy:
    """Keeps the `PolicyInputs` of the policy in use. For one thread."""

    def __init__(self) -> None:
        self._inputs: PolicyInputs | None = None

    def weights(
        self,
        policy: NetworkPolicy | None,
        contexts: Values,
        joined: Joined,
        records: Mapping[str, bytes],
        first: int = 0,
    ) -> Floats:
        """Empty without a policy. `joined` is of the requests from number `first` on."""
        if policy is None:
            self._inputs = None
            return _NOT_SERVED
        if self._inputs is None or self._inputs.policy is not policy:
            self._inputs = PolicyInputs(policy)
        rows = range(first, first + len(joined.offers.starts) - 1)
        return self._inputs.weights(list(map(contexts.row, rows)), joined, records)


def _encoder(side: str, dim: int, schema: dict[str, Any] | None, encoding: str | None) -> Encoder:
    encoder = Forgiving(schema, side) if schema else Vectors(dim, side, "the policy takes")
    if dim and (encoder.dim != dim or encoding not in (None, meaning(encoder))):
        raise InputError(f"it does not hold the schema of its {side} features")
    return encoder


def _parsed(rows: Sequence[bytes]) -> list[Any]:
    values: list[Any] = _decode(b"[%b]" % b",".join(rows))
    return values


def _own_features(joined: Joined) -> list[Any]:
    """For each offer, the features that its request gave it."""
    features: list[Any] = [None] * len(joined.lines)
    written = joined.written()
    lists = _parsed(
        [written.data[first : end - 1].tobytes() for first, end in pairwise(written.starts.tolist())]
    )
    for (first, last), listed in zip(pairwise(joined.offers.starts.tolist()), lists, strict=True):
        if listed:
            features[first:last] = [each.get("features") if type(each) is dict else None for each in listed]
    return features
