"""The exact model in a deployment, when arms' features, tastes or the schema change."""

import numpy as np
import orjson
import pytest
from msgspec import convert

from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.journal import Journal
from banditstream.engine.learning.learners import Learners
from banditstream.engine.learning.teacher import Teacher
from banditstream.errors import SettingsError
from banditstream.features.encoders import Named
from banditstream.formats import lessons
from banditstream.formats.decisions import Decision
from banditstream.formats.records import unkeyed
from banditstream.model import LinUCB, ModelSpec
from banditstream.model.statistics import COUNT, OPEN, REWARD
from banditstream.settings import parse_settings
from tests.engine.lessons import closed
from tests.engine.rig import Rig, impression

CONTEXT, ARM = {"age": "number", "device": ["phone", "tv"]}, {"price": "number"}
PRICES = {f"p{n}": 10 + n for n in range(8)}
VISITORS = [{"age": 20, "device": "phone", "new": True}, {"age": 60, "device": "tv", "new": False}]


class Shop(Rig):
    """Uniform traffic. Each change goes to the model topic, which is `records`."""

    def __init__(self, context=CONTEXT, arm=ARM):
        super().__init__((), model={}, buckets={"holdout": 1}, features={"context": context, "arm": arm})
        self.records, self.taught, self._rng = [], [], np.random.default_rng(0)
        self.alone.journal.models.forget_changes = lambda: None
        read = self.alone._learners.read
        self.alone._learners.read = lambda taught, *rest: (self.taught.extend(taught), read(taught, *rest))
        self.arms(*({"id": arm, "features": {"price": price, "stock": 3}} for arm, price in PRICES.items()))

    def visit(self, count, close=True):
        visits = [impression(f"{self.now}-{n}", self.now, context=VISITORS[n % 2]) for n in range(count)]
        shown = self.decide(*visits)
        clicked = [
            each for each in shown if self._rng.random() < 1.5 - 0.08 * PRICES.get(each["arms"][0], 10)
        ]
        self.tick(*({"id": each["id"], "ts": self.now} for each in clicked))
        self.tick(after_s=700 if close else 1)
        self.store()

    def store(self):
        self.records += self.alone.journal.write(snapshot=not self.records, position=0)

    def follower(self, context=CONTEXT, arm=ARM):
        journal = Journal(parse_settings({"features": {"context": context, "arm": arm}}))
        keys, values = zip(*self.records, strict=True)
        journal.read(unkeyed("model", values)._replace(key=keys.__getitem__))
        return journal


def scores(journal, context=CONTEXT):
    return journal.model().score(Named(context).encode(VISITORS)[0])[0]


def test_a_new_price_moves_the_score_and_open_windows_keep_the_old_one():
    shop = Shop()
    shop.visit(2000)
    shop.visit(40, close=False)
    before = scores(shop.alone.journal)
    shop.arms({"id": "p7", "features": {"price": 11}})
    shop.store()
    shop.tick(after_s=700)
    shop.store()
    after, past = scores(shop.alone.journal), shop.knowledge.cells.past["p7"]
    assert after[:, 7] - before[:, 7] == pytest.approx([0.48, 0.48], abs=0.15)  # six times 0.08, shrunk
    assert past.rows[0, COUNT] == shop.model().totals().rows[7, COUNT]
    np.testing.assert_allclose(scores(shop.follower()), after, rtol=1e-9)
    again = Cells(shop.knowledge.cells.spec, shop.knowledge.columns)  # as `model forget` does
    again.move_as(shop.knowledge.cells)
    for _, lesson in shop.taught:
        Teacher([], shop.knowledge.features_of).teach(again, lesson, {})
    np.testing.assert_allclose(again.past["p7"].rows, past.rows)


def test_a_follower_forgets_with_the_learner_when_tastes_change():
    rng, cells, follower = np.random.default_rng(0), Cells(ModelSpec(1)), Cells(ModelSpec(1))
    teacher, arms = Teacher([], lambda _: np.zeros(0)), np.arange(1000) % 4
    for step in range(40):
        rewards = 1.0 * (rng.random(1000) < 0.1 + 0.1 * (arms if step < 30 else 3 - arms))
        teacher.teach(cells, closed(arms, np.ones((1000, 1)), rewards, 1 + step), {})
        follower.load(cells.delta())
        cells.forget_changes()
    np.testing.assert_allclose(follower.rows, cells.rows, rtol=1e-12)
    assert cells.rows[:, REWARD] / cells.rows[:, COUNT] == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=0.05)


@pytest.mark.parametrize(
    ("context", "arm"),
    [
        (CONTEXT | {"new": "boolean"}, ARM),
        (CONTEXT | {"device": ["laptop", "phone", "tv"]}, ARM),
        ({"device": CONTEXT["device"]}, ARM),
        (CONTEXT, ARM | {"stock": "number"}),
        (CONTEXT, {}),
    ],
    ids=["context added", "label added", "context dropped", "arm added", "arm dropped"],
)
def test_a_field_that_is_added_or_dropped_keeps_what_was_learned(context, arm):
    old, new = Shop(), Shop(context, arm)
    for shop in (old, new):
        shop.arms({"id": "gone", "features": {"price": 10}})
        shop.visit(2000)
        shop.arms({"id": "gone", "retired": True})
        for _ in range(2):
            shop.visit(2)
        shop.taught.clear()
    assert old.knowledge.cells.archive.any()
    old.visit(100, close=False)
    journal = old.follower(context, arm)
    np.testing.assert_allclose(scores(journal, context), scores(old.alone.journal), atol=0.04)

    # It becomes the learner, and takes lessons from workers of either schema.
    learners, cells = Learners(journal.models), journal.knowledge.cells
    assert learners.needs_snapshot and not cells.rows[:, OPEN].any()
    assert bool(journal.knowledge.pool.offsets) == ("stock" not in arm)
    old.taught.clear()
    for shop in (old, new):
        shop.visit(200)
        learners.read(lessons.decode_addressed(unkeyed("", lessons.addressed(shop.taught).values)), {}, 0)
    assert cells.standing.learned == 2004 + 500 and not cells.rows[:, OPEN].any()
    assert np.abs(scores(journal, context) - scores(old.alone.journal)).mean() < 0.1
    old.records = journal.write(snapshot=True, position=0)  # and a worker of the old schema follows it
    np.testing.assert_allclose(scores(old.follower()), scores(old.alone.journal), atol=0.06)


def test_a_raw_number_that_is_added_after_a_long_run_unsettles_no_estimate(tmp_path):
    rng, context = np.random.default_rng(0), CONTEXT | {"income": {"type": "number", "missing": "center"}}
    (old := Shop()).visit(2000)
    old.knowledge.cells.rows[...] *= 1000
    old.records.clear()
    old.store()
    journal, x = old.follower(context), Named(context).encode([VISITORS[0] | {"income": 50_000}])[0]
    lesson = closed(np.arange(80) % 8, np.tile(x, (80, 1)), 1.0 * (rng.random(80) < 0.4), old.now)
    lesson.cells, lesson.columns = [(arm, 0) for arm in PRICES], journal.knowledge.columns
    journal.knowledge.cells.learn(lesson)
    journal.model().save(tmp_path / "model.npz")
    means = LinUCB.load(tmp_path / "model.npz").score(x)[0]
    np.testing.assert_allclose(means[0], scores(old.alone.journal)[0], atol=0.08)


def test_arm_records_that_are_read_again_give_a_new_field_as_if_it_had_always_been_there():
    (shop := Shop()).visit(500)
    journal = shop.follower(arm=ARM | {"stock": "number"})
    values = [orjson.dumps({"id": arm, "features": {"price": PRICES[arm], "stock": 3}}) for arm in PRICES]
    Learners(journal.models).read_arms(unkeyed("arms", values))
    assert (journal.knowledge.pool.features[:, 3] == 3).all() and not journal.knowledge.cells.past


@pytest.mark.parametrize("age", [{"type": "number", "scale": 10}, "hashed"])
def test_a_field_that_changes_its_meaning_is_refused(age):
    (shop := Shop()).visit(2)
    with pytest.raises(SettingsError, match="Put the settings back"):
        shop.follower(CONTEXT | {"age": age})


def test_a_window_that_the_new_schema_refuses_is_restored_all_the_same():
    old, new = Shop(), Shop(CONTEXT | {"income": {"type": "number", "missing": "refuse"}})
    (decision,) = old.decide(impression(1, context=VISITORS[0]))
    assert new.alone.deciders.table([convert(decision, Decision)]).size == 1
