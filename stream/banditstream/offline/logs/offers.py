"""Give a batch the features that its candidates had for one request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from banditstream.arrays import Ints
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder
from banditstream.offline.logs.batch import Batch, Pools


def with_offers(
    batch: Batch, request_of: Ints, offers: Sequence[Mapping[str, Any]], encoder: Encoder
) -> Batch:
    """`offers[request_of[row]]` has the features of that row's candidates, by arm id.

    A request with any gets a pool of its own, and the others go on sharing theirs.
    """
    owners = np.where(np.array(list(map(bool, offers)))[request_of], request_of + 1, 0)
    keys = owners * len(batch.pools.starts) + batch.pool_of
    _, firsts, pool_of = np.unique(keys, return_index=True, return_inverse=True)
    pools = Pools(*batch.take(firsts).candidates())
    rows = np.repeat(firsts, pools.sizes())
    ids = [batch.arm_ids[arm] for arm in pools.arms.tolist()]
    values = [offers[request].get(arm) for request, arm in zip(request_of[rows].tolist(), ids, strict=True)]
    features, refused = encoder.encode(values)
    for at, cause in sorted(refused.items(), key=lambda fault: rows[fault[0]])[:1]:
        raise InputError(f"{batch.where(rows[at])}: candidate {ids[at]!r}: {cause}")
    return replace(batch, pools=pools, pool_of=pool_of, candidate_features=features)
