import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.deployment import wait_until

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "service.py"


def test_the_example_falls_back_without_a_worker_and_earns_a_reward_with_one(deployment):
    deployment.configure(join={"window_s": 3.0, "grace_s": 0.1, "max_decision_delay_s": 600.0})
    deployment.produce("arms", [{"id": "hat", "features": [1] * 6}])
    kafka = deployment.settings.kafka
    options = ["--broker", kafka.bootstrap_servers, "--prefix", kafka.topic_prefix, "--port", "0"]
    with subprocess.Popen([sys.executable, EXAMPLE, *options], stdout=subprocess.PIPE, text=True) as service:
        try:
            url = service.stdout.readline().strip()
            answers = []

            def post(path, **body):
                with urllib.request.urlopen(url + path, json.dumps(body).encode(), timeout=30) as response:
                    return json.load(response)

            def recommend():
                answers.append(post("/recommend", user="u", context=[1] * 6))
                return answers[-1]["id"]

            recommend()
            assert answers == [{"id": None, "arms": ["bestseller"]}]
            post("/click", id=None, arm="bestseller")
            deployment.start("worker").wait_for("worker ready")
            visit = wait_until(recommend, "a decision in time")
            assert answers[-1]["arms"] == ["hat"]
            post("/click", id=visit, arm="hat")
            with pytest.raises(urllib.error.HTTPError, match="400"):
                post("/recommend", user="u")
            outcomes = {outcome["id"]: outcome for outcome in deployment.read("outcomes", len(answers))}
        finally:
            service.kill()
    clicked = outcomes.pop(visit)
    assert clicked["rewards"] == [1.0] and "excluded" not in clicked
    assert {outcome["excluded"] for outcome in outcomes.values()} == {"not_shown"}
    assert len(deployment.read("clicks")) == len(answers)
