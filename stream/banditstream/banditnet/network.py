"""The default network. `banditstream.inference.NetworkPolicy` computes the same scores with NumPy.

score(x, a) = [h(x), 1] · (e[a] + W v[a] + U c), where h is a ReLU network on the standardised context,
e[a] is learned for each arm, v[a] holds the arm's standardised features, and c those that it has for
this request.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from banditstream.arrays import Floats, Ints
from banditstream.banditnet.feedback import Feedback
from banditstream.errors import InputError
from banditstream.inference import CLIP, CandidateWeights, NetworkPolicy, Origin, Scaling

HIDDEN = (256, 256)
_JITTER = 0.3  # standard deviations; it spreads a rare reward to similar contexts
_CHUNK = 4096
_SCALED_ROWS = 20_000  # whose candidates set the scale of their features


class Network(nn.Module):
    mean: Tensor
    factor: Tensor
    arm_features: Tensor
    owners: Tensor

    def __init__(self, feedback: Feedback, rows: Ints, hidden: Sequence[int] = HIDDEN) -> None:
        """A fresh network for this log, with contexts standardised over `rows`."""
        super().__init__()
        self.arms, versions = list(feedback.latest), len(feedback.arms)
        self.context_scaling = _scaling(feedback.contexts, rows, "row")
        features = np.zeros((versions, 0)) if feedback.arm_features is None else feedback.arm_features
        features = np.asarray(features, dtype=np.float64)
        self.latest_features = features[list(feedback.latest.values())]
        self.arm_scaling = _scaling(features, np.arange(versions), "arm")
        places = {arm: at for at, arm in enumerate(self.arms)}
        self.register_buffer("owners", torch.tensor([places[arm] for arm in feedback.arms]))
        self.register_buffer("mean", torch.tensor(self.context_scaling.mean))
        self.register_buffer("factor", torch.tensor(1 / self.context_scaling.scale))
        self.register_buffer("arm_features", torch.tensor(self.arm_scaling.apply(features)))

        sizes = [len(self.mean), *hidden]
        self.layers = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(sizes))
        self.own = nn.Parameter(torch.zeros(len(self.arms), sizes[-1] + 1))
        self.shared = nn.Parameter(torch.zeros(features.shape[1], sizes[-1] + 1))
        self.candidate_scaling = _candidate_scaling(feedback, rows)
        self.candidate = nn.Parameter(torch.zeros(len(self.candidate_scaling.mean), sizes[-1] + 1))

    def forward(
        self, contexts: Tensor, candidates: Tensor | None = None, offered: Floats | None = None
    ) -> Tensor:
        """Scores for all of the feedback's arms, or in the layout of `candidates`, which are positions there.

        `offered` has the candidates' features, in the same layout.
        """
        hidden = ((contexts - self.mean) * self.factor).float().clamp_(-CLIP, CLIP)
        if self.training:
            hidden += torch.empty_like(hidden).uniform_(-_JITTER, _JITTER)
        for layer in self.layers:
            hidden = layer(hidden).relu_()
        # Only the arms in play are scored, however many have retired.
        chosen, columns = (
            (slice(None), None) if candidates is None else torch.unique(candidates, return_inverse=True)
        )
        vectors, features = self.own[self.owners[chosen]], self.arm_features[chosen]
        if features.shape[1]:
            if self.training:
                # An arm that arrives later has only its features, so the network practises that case.
                vectors = vectors * (torch.rand_like(vectors[:, :1]) < 0.5)
            vectors = vectors + features @ self.shared
        scores = torch.addmm(vectors[:, -1], hidden, vectors[:, :-1].T)
        if columns is not None:
            scores = scores.gather(1, columns)
        if offered is None:
            return scores
        slopes = torch.addmm(self.candidate[:, -1], hidden, self.candidate[:, :-1].T)
        scaled = torch.as_tensor(self.candidate_scaling.apply(offered), device=slopes.device)
        return scores + (scaled * slopes[:, None]).sum(dim=2)

    def export(self, sharpness: float, origin: Origin) -> NetworkPolicy:
        """The softmax of `sharpness` times the scores, as a policy that runs without PyTorch."""
        return NetworkPolicy(
            arms=self.arms,
            origin=origin,
            context_scaling=self.context_scaling,
            layers=[(_array(layer.weight).T, _array(layer.bias)) for layer in self.layers],
            own=_array(self.own * sharpness),
            shared=_array(self.shared * sharpness),
            arm_scaling=self.arm_scaling,
            arm_features=self.latest_features,
            candidate=CandidateWeights(self.candidate_scaling, _array(self.candidate * sharpness))
            if len(self.candidate)
            else None,
        )


def _array(tensor: Any) -> Any:
    return tensor.detach().cpu().numpy().copy()


def _candidate_scaling(feedback: Feedback, rows: Ints) -> Scaling:
    if feedback.candidate_features is None:
        return Scaling(np.zeros(0), np.zeros(0))
    rows = rows[:: len(rows) // _SCALED_ROWS + 1]
    candidates, features = feedback.candidates(rows)[0], feedback.candidate_features[rows]
    table = features.reshape(-1, features.shape[2]) if candidates is None else features[candidates >= 0]
    return _scaling(table, np.arange(len(table)), "candidate")


def _scaling(table: Any, rows: Ints, kind: str) -> Scaling:
    """Each column's mean and standard deviation, without a second copy of the table."""

    def chunk(start: int) -> Floats:
        values = np.asarray(table[rows[start : start + _CHUNK]], dtype=np.float64)
        if values.ndim != 2:
            raise InputError("the default network takes a table of numbers; pass your own for other shapes")
        for row, column in np.argwhere(~(np.abs(values) < 1e100))[:1]:
            raise InputError(f"{kind} {rows[start + row] + 1}: feature [{column}] is too large or not finite")
        return values

    starts = range(0, len(rows), _CHUNK)
    mean = np.sum([chunk(start).sum(axis=0) for start in starts], axis=0) / len(rows)
    squares = np.sum([np.square(chunk(start) - mean).sum(axis=0) for start in starts], axis=0)
    deviation = np.sqrt(squares / len(rows))
    # Nothing is learned about a constant column, so an infinite scale has the network ignore it.
    return Scaling(mean, np.where(deviation > 1e-12 * np.abs(mean), deviation, np.inf))
