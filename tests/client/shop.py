"""A small simulated shop, for the deployments of `tests.deployment`."""

ARMS = [f"a{number}" for number in range(6)]
CONTEXT = [1.0, 0.5, 0.0, 0.0, 0.25, 1.0]


def arm(name):
    return {"id": name, "features": [(hash_of := sum(name.encode())) % 3 / 3, hash_of % 5 / 5, 0, 0, 0, 1]}


def stocked(deployment):
    deployment.produce("arms", map(arm, ARMS))
    return deployment
