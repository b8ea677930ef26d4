import dataclasses

import pytest

from banditstream.errors import SettingsError
from banditstream.features.encoders import Named
from banditstream.inference import Origin, save_policy
from banditstream.inference.deployed import PolicyFile
from banditstream.settings import parse_settings
from tests.inference.policies import random_policy


def test_a_policy_is_served_only_under_the_schema_that_it_was_trained_on(tmp_path):
    def served(schema):
        buckets = {"deploy": 0.5, "deploy_policy": str(tmp_path / "policy")}
        return PolicyFile(parse_settings({"features": {"context": schema}, "buckets": buckets}))()

    schema = {"age": "number"}
    policy = random_policy(context_dim=3, arm_dim=0)
    save_policy(
        dataclasses.replace(policy, origin=Origin(context_encoding=Named(schema).fingerprint)),
        tmp_path / "policy",
    )
    assert served(schema).arms == policy.arms
    with pytest.raises(SettingsError, match="encoded differently"):
        served({"height": "number"})


@pytest.mark.parametrize(
    ("origin", "cause"),
    [
        (Origin(context_encoding="conjoint:1"), "does not hold the schema of its context"),
        (Origin(columns=("age", "height")), "a table's columns"),
    ],
)
def test_the_wide_model_refuses_a_policy_whose_inputs_it_cannot_make(tmp_path, origin, cause):
    save_policy(random_policy(origin=origin), tmp_path / "policy")
    with pytest.raises(SettingsError, match=cause):
        PolicyFile(parse_settings({"buckets": {"deploy": 0.5, "deploy_policy": str(tmp_path / "policy")}}))
