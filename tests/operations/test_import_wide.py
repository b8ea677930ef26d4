"""`model import` of a log, under the wide model. The shop is simulated."""

import numpy as np
import orjson
import pytest
from click.testing import CliRunner

from banditstream import Visit, WideBandit
from banditstream.cli import main
from banditstream.errors import InputError
from banditstream.offline.logs import LogOptions, open_log
from banditstream.operations import live
from banditstream.operations.warm_start import learn_wide
from banditstream.settings import parse_settings
from tests.engine.rig import T0, Rig

ARMS = {f"p{at}": {"brand": f"b{at % 3}", "price": 10.5 + at} for at in range(8)}


def learned(paths, tree=None, **options):
    settings = parse_settings(tree or {})
    return learn_wide(settings, open_log(paths, options=LogOptions(settings=settings, **options)))


def assert_same(ours, theirs):
    assert ours.outcomes == theirs.outcomes > 0
    np.testing.assert_array_equal(ours.table, theirs.table)


def taught(rows, **options):
    """The library's weights after these (visit, arm, reward)."""
    bandit = WideBandit(**options)
    bandit.add_arms(ARMS)
    for visit, arm, reward in rows:
        bandit.learn(bandit.shown(visit, [arm]), [reward])
    return bandit._weights


def write(path, records):
    path.write_bytes(b"\n".join(map(orjson.dumps, records)))
    return path


@pytest.mark.parametrize(
    "features", [{}, {"candidate": {"score": "number"}, "context": {"geo.city": ["c0"]}}]
)
@pytest.mark.parametrize("logged", [True, False], ids=["records in the outcomes", "records in arms.jsonl"])
def test_a_recording_teaches_what_its_deployment_learned(tmp_path, features, logged):
    rng, tree = np.random.default_rng(0), {"model": {}, "features": features, "buckets": {"control": 0.2}}
    rig, arms = Rig((), **tree), [{"id": arm, "ts": T0, "features": each} for arm, each in ARMS.items()]
    rig.arms(*arms)
    for turn in range(4):
        visits = [
            {
                "id": f"e{turn}-{at}",
                "user": ["", None, 7, f"u{at}"][at % 4],
                "ts": rig.now,
                "slots": 2,
                "context": {"geo": {"city": f"c{at % 3}"}, "member": at % 2 == 0, "hour": at % 24},
                "candidates": [
                    {"id": arm, "features": {"score": rng.random()}} if place else arm
                    for place, arm in enumerate(rng.permutation(list(ARMS))[:5].tolist())
                ],
            }
            for at in range(50)
        ]
        rig.tick(*({"id": each["id"], "arm": each["arms"][1]} for each in rig.decide(*visits)[::3]))
        rig.rewards()
        arms.append({"id": "p0", "ts": rig.now, "features": {"brand": "b1", "price": turn}})
        rig.arms(arms[-1])
    write(tmp_path / "arms.jsonl", arms)
    dropped = {} if logged else {"arm_features": None}
    write(tmp_path / "outcomes.jsonl", (each | dropped for each in rig.out["outcomes"]))
    assert_same(learned(tmp_path, tree), rig.knowledge.cells.weights)


def test_a_table_teaches_as_events_with_its_values_would(tmp_path):
    rows = [(f"p{at % 8}", at % 3 == 0, f"c{at % 5}", at % 7 or None, at % 2 == 0) for at in range(100)]
    (tmp_path / "log.csv").write_text(
        "arm,reward,user,geo.city,age,member\n"
        + "".join(
            f"{arm},{int(won)},u{city},{city},{age or ''},{member}\n" for arm, won, city, age, member in rows
        )
    )
    (tmp_path / "arms.csv").write_text(
        "arm,brand,price\n"
        + "".join(f"{arm},{each['brand']},{each['price']}\n" for arm, each in ARMS.items())
    )
    events = (
        (Visit({"geo": {"city": city}, "age": age, "member": member}, [arm], f"u{city}"), arm, float(won))
        for arm, won, city, age, member in rows
    )
    assert_same(learned(tmp_path / "log.csv", arms_table=tmp_path / "arms.csv"), taught(events))


def test_dsjson_keeps_the_sites_order(tmp_path):
    actions = [{"_tag": f"x{at}", "item": {"score": at / 4}} for at in range(3)]
    lines = [
        {"_label_cost": -(at % 2), "_labelIndex": at % 3, "a": [3, 1, 2], "p": [0.4, 0.3, 0.3]}
        | {"c": {"env": {"sky": f"s{at % 4}"}, "_multi": actions}}
        for at in range(60)
    ]
    listed = [{"id": each["_tag"], "features": {"item": each["item"]}} for each in actions]
    events = ((Visit({"env": {"sky": f"s{at % 4}"}}, listed), f"x{at % 3}", at % 2) for at in range(60))
    ours = learned(write(tmp_path / "log.json", lines), {"buckets": {"control": 0.1}})
    assert_same(ours, taught(events, ordered=True))


def test_a_row_that_no_worker_would_take_is_named(tmp_path):
    rows = [{"arms": ["a"], "rewards": [1], "context": {"tags": ["x"] * count}} for count in (1, 5000)]
    with pytest.raises(InputError, match=r"line 2: context has more than 4,096 values"):
        learned(write(tmp_path / "outcomes.jsonl", rows))


def test_the_command_gives_a_new_deployment_the_model(deployment, tmp_path):
    deployment.configure(model={"context_dim": None, "arm_dim": None})
    (log := tmp_path / "log.csv").write_text(
        "arm,reward,sky\n" + "a,1,sun\nb,0,sun\na,0,rain\nb,1,rain\n" * 100
    )
    command = ["--config", str(deployment.config), "model", "import", str(log)]
    assert "Imported 400 outcomes" in CliRunner().invoke(main, command).output
    model = live.read_model(deployment.settings).model()
    listed = [{"id": "a"}, {"id": "b"}]
    assert [model.choose({"sky": sky}, listed, explore=False).arms for sky in ("sun", "rain")] == [
        ["a"],
        ["b"],
    ]
    assert "already holds a model" in CliRunner().invoke(main, command).output
