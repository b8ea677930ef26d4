"""Policies made without training."""

import numpy as np

from banditstream.inference import NetworkPolicy, Origin, Scaling


def random_policy(arms=("a", "b", "c"), context_dim=2, arm_dim=0, hidden=(8,), seed=0, origin=None):
    rng = np.random.default_rng(seed)
    sizes = [context_dim, *hidden]

    def draw(*shape):
        return rng.normal(scale=shape[0] ** -0.5 if shape[0] else 1, size=shape).astype(np.float32)

    return NetworkPolicy(
        arms=list(arms),
        origin=origin or Origin(),
        context_scaling=Scaling(np.zeros(context_dim), np.ones(context_dim)),
        layers=[(draw(sizes[depth], size), draw(size)) for depth, size in enumerate(hidden)],
        own=draw(len(arms), sizes[-1] + 1),
        shared=draw(arm_dim, sizes[-1] + 1),
        arm_scaling=Scaling(np.zeros(arm_dim), np.ones(arm_dim)),
        arm_features=rng.normal(size=(len(arms), arm_dim)),
    )
