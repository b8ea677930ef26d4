import time

import numpy as np
import orjson
import pytest
from click.testing import CliRunner

from banditstream import LinUCB
from banditstream.cli import main
from banditstream.features.encoders import Named, Vectors
from banditstream.operations import live
from banditstream.operations.influence import Influence, features_of
from tests.deployment import Deployment, wait_until

CONTEXT = {"device": ["desktop", "phone"], "age": "number"}
ARM = {"colour": ["blue", "red"], "new": "boolean"}


@pytest.mark.parametrize("arm_dim", [0, 2])
@pytest.mark.parametrize("priors", [{}, {"ridge": 1.0, "shared_ridge": 2.0, "alpha": 0.3}])
def test_the_figures_are_the_models_own_and_the_effects_add_up(arm_dim, priors):
    rng, model, arms = np.random.default_rng(0), LinUCB(3, arm_dim, **priors), list(range(6))
    for arm in arms:
        model.add_arm(f"a{arm}", rng.normal(size=arm_dim) if arm_dim else None)
    contexts, shown = np.c_[np.ones(600), rng.normal(size=(600, 2))], rng.integers(5, size=600)
    model.learn_batch(contexts, [f"a{arm}" for arm in shown], 1.0 * (contexts[:, 2] * (shown - 2) > 0))
    influence = Influence(model.spec, model.totals(), Vectors(3), Vectors(arm_dim))
    theta, estimates, bonuses = influence.scores(contexts[0], arms)
    means, widths = model.score(contexts[0])
    np.testing.assert_allclose([estimates, bonuses], [means[0], model.alpha * widths[0]], atol=1e-8)
    sums = [sum(parts.values()) for parts in influence.effects(contexts[0], arms, theta, arms)]
    np.testing.assert_allclose(sums, estimates - estimates.mean(), atol=1e-12)
    ranked = [each["name"] for each in influence.importance() if each["of"] == "context"]
    assert ranked == ["context[2]", "context[1]", "context[0]"]


def test_a_feature_is_named_with_its_value():
    price = {"type": "number", "log": True, "center": 2, "scale": 3}
    encoder = Named(
        {"price": price, "size": "number", "tags": ["a", "b", "c"], "new": "boolean", "city": "hashed"}
    )
    vector = encoder.encode([{"price": 19.99, "tags": ["c", "a"], "new": False, "city": "Oslo"}])[0][0]
    names = [each.with_value(vector) for each in features_of(encoder, "context")]
    assert names == ["city", "new=false", "price=19.99", "size=none", "tags=a,c"]


@pytest.mark.long
def test_explain_and_show_name_what_the_model_has_learned(kafka, tmp_path):
    """Phones click on red arms, and desktops on blue ones."""
    rng = np.random.default_rng(0)
    colours = {f"p{number}": ("blue", "red")[number % 2] for number in range(40)}
    with Deployment(
        kafka,
        tmp_path,
        2,
        model={"context_dim": None, "arm_dim": None},
        features={"context": CONTEXT, "arm": ARM},
        buckets={"holdout": 0.0},
        join={"window_s": 0.5, "grace_s": 0.1, "max_decision_delay_s": 600},
    ) as shop:

        def cli(*arguments):
            return CliRunner().invoke(main, ["--config", str(shop.config), *arguments])

        def explain(impression):
            return orjson.loads(cli("explain", impression, "--json").stdout)

        features = [
            {"colour": colour, "new": row < 20, "brand": "x"} for row, colour in enumerate(colours.values())
        ]
        shop.produce(
            "arms", [{"id": arm, "features": own} for arm, own in zip(colours, features, strict=True)]
        )
        visits = [
            {
                "id": row,
                "context": {"device": device, "age": rng.normal(), "referrer": "mail"},
                "shown": {"arms": [f"p{rng.integers(40)}"]},
            }
            for row, device in enumerate(["phone", "desktop"] * 400)
        ]
        liked = [v for v in visits if (colours[v["shown"]["arms"][0]] == "red") == (v["id"] % 2 == 0)]
        now = time.time_ns() // 1_000_000
        shop.produce("clicks", [{"id": each["id"], "ts": now} for each in liked])
        shop.produce("impressions", [each | {"ts": now} for each in visits])
        worker = shop.start("worker")
        wait_until(
            lambda: live.read_model(shop.settings).knowledge.cells.standing.learned == 800, "the model"
        )
        worker.stop()

        shop.configure(join={"window_s": 600})
        shop.start("worker").wait_for("worker ready")
        asked = {
            "id": 'e"1\x1b',
            "context": {"device": "phone", "age": 0.5},
            "candidates": ["p0", "p1", "p2"],
        }
        shop.produce("impressions", [asked])
        shop.read("decisions", 801)
        found = explain(asked["id"])
        best, *others = found["candidates"]
        assert (found["arms"], best["id"], best["slot"], len(others)) == (["p1"], "p1", 1, 2)
        assert best["estimate"] == pytest.approx(1, abs=0.05) and best["bonus"] > 0
        assert best["features"][0]["name"] == "device=phone × colour=red"
        assert found["model"] == {"decided_with": 800, "explained_with": 800, "later": False}
        text = cli("explain", asked["id"]).output
        assert "device=phone × colour=red" in text and "\x1b" not in text

        shop.produce("arms", [{"id": "p2", "retired": True}])
        assert explain(asked["id"])["candidates"][-1] == {
            "id": "p2", "slot": None, "estimate": None, "bonus": None, "features": []
        }  # fmt: skip
        assert "a later model" in cli("explain", "7").output
        assert explain("7")["pool_changed"] and explain("7")["candidates_total"] >= 39
        missing = cli("explain", "nobody")
        assert missing.exit_code == 1 and "no decision for 'nobody'" in missing.output

        model = orjson.loads(cli("model", "show", "--json").stdout)
        effects = {each["name"]: each["effect"] for each in model["features"]}
        assert min(effects["device"], effects["colour"]) > 10 * max(effects["age"], effects["new"])
        shown = cli("model", "show").output
        assert "'referrer'" in shown and "'brand'" in shown
