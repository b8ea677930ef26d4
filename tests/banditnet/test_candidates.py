"""Features that a candidate has for one request, from a simulated shop's log to a served policy."""

# ruff: noqa: E402

import json

import numpy as np
import pytest
from click.testing import CliRunner

from tests import needs

torch = needs.module("torch", "banditnet")

from banditstream import load_policy
from banditstream.banditnet import Feedback, Options, train
from banditstream.cli import main
from banditstream.errors import InputError
from banditstream.inference import Offers


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def write_shop(path, first_product, events=2000):
    """Up to 4 of 100 products. Reviews and the request's score count alike. Gives the best mean reward."""
    rng, lines, best = np.random.default_rng(first_product), [], []
    reviews = rng.random(100).round(2)
    for _ in range(events):
        products = rng.choice(100, rng.integers(3, 5), replace=False)
        scores, shown = rng.random(len(products)).round(2), rng.integers(len(products))
        ctrs = (scores + reviews[products]) / 2
        best.append(ctrs.max())
        lines.append(f"shared |u hour:{rng.random():.2f}")
        for at, product in enumerate(products):
            label = f"0:{-int(rng.random() < ctrs[at])}:{1 / len(products):.6f} " * int(at == shown)
            lines.append(f"{label}p{first_product + product}|a score:{scores[at]} reviews:{reviews[product]}")
        lines.append("")
    path.write_text("\n".join(lines))
    return np.mean(best)


@pytest.mark.long
def test_a_policy_and_the_reward_model_use_them_on_products_that_came_later(tmp_path, monkeypatch):
    def run(*arguments):
        result = CliRunner().invoke(main, [*arguments, "--format", "vw", "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    write_shop(tmp_path / "log.vw", 0)
    best = write_shop(tmp_path / "later.vw", 1000)
    run("train", "log.vw", "--out", "policy", "--steps", "400", "--hidden", "16", "--lambda", "0.5")
    found = {
        each["estimator"]: each
        for each in run("evaluate", "later.vw", "--policy", "policy", "--config", "policy.features.toml")
    }
    # Random earns 0.5, and the best policy 0.69. A reward model that knew only one feature would say 0.6.
    assert 0.65 < found["dm"]["value"] < best + 0.02
    assert found["snips"]["low"] < best < found["snips"]["high"] + 0.01
    assert found["snips"]["gain_low"] > 0.12
    assert load_policy("policy").candidate_dim


def test_numpy_serves_them_as_pytorch_trained_them():
    rng, rows = np.random.default_rng(0), 3000
    contexts, offered, shown = (
        rng.normal(size=(rows, 1)),
        1e4 * rng.normal(size=(rows, 3, 1)),
        rng.integers(3, size=rows),
    )
    rewards = contexts[:, 0] * offered[np.arange(rows), shown, 0] > 0
    log = Feedback(contexts, list("abc"), shown, rewards, np.full(rows, 1 / 3), candidate_features=offered)
    result = train(log, options=Options(hidden=(8,), steps=400, translations=(0.5,)))
    offers = Offers(*np.divmod(np.arange(3 * rows), 3), offered.reshape(-1, 1))
    served = result.export().pool_probabilities(contexts, list("abc"), offers=offers)[np.arange(rows), shown]
    assert served == pytest.approx(result.chosen.policy.served_probabilities(log, np.arange(rows)), abs=1e-3)
    assert result.test.value > 0.8
    with pytest.raises(InputError, match="each offer needs"):
        result.export().pool_probabilities(contexts, list("ab"), offers=offers)
    with pytest.raises(InputError, match="only the default network"):
        train(log, torch.nn.Linear(1, 3))
