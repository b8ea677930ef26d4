"""`[rewards]` in one engine: what events add up to, where they go, and what is kept of them."""

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.joining import accounts
from banditstream.formats.ledger import Erasure, user_digest
from banditstream.model import statistics
from banditstream.sidecar.tally import Tally
from tests.audit_rewards import final_rewards
from tests.engine.rig import T0, Rig, impression

EVENTS = {"click": 1, "cart": 3, "purchase": "revenue", "refund": "-revenue"}
HOUR_S, DAY_S = 3600, 86_400
EXACT = {"context_dim": 2, "alpha": 1.0, "ridge": 1.0}


class Shop(Rig):
    def __init__(self, arms=("a",), model=EXACT, **rewards):
        super().__init__(arms, model=model, rewards={"events": EVENTS, "attribution_s": DAY_S, **rewards})
        self.ledger = self.joiner.joins[0].attribution.ledger

    def show(self, name, user="u", **fields):
        return self.decide(impression(name, self.now, user=user, **fields))[0]

    def send(self, *events, after_s=0):
        """The new outcomes and corrections, once the windows that are due have closed and the events came."""
        closed = self.tick(after_s=after_s)
        return closed + self.tick(*({"ts": self.now} | event for event in events))

    def final(self):
        self.tick(after_s=HOUR_S)
        found = {}
        for record in self.out["outcomes"]:
            found[record.get("corrects", record)["id"]] = record.get("rewards") or record["rewards_after"]
        return found

    def taught(self):
        """The model's count of outcomes, and its sums of their rewards and of their squares."""
        columns = [statistics.COUNT, statistics.REWARD, statistics.SQUARES]
        return self.knowledge.totals().rows[:, columns].sum(axis=0).tolist()


def bought(revenue, order, event="purchase", **whose):
    return (whose or {"user": "u", "arm": "a"}) | {"event": event, "event_id": order, "revenue": revenue}


def test_events_add_up_and_repeats_count_once():
    shop = Shop()
    shop.show("e")
    cart = {"id": "e", "event": "cart"}
    orders = [bought(40, 1, id="e"), bought("25.0", 2, id="e"), bought(40, "1", id="e")]
    shop.send({"id": "e"}, {"id": "e", "event": "click"}, cart, cart, *orders, {"id": "e", "event": "wish"})
    assert shop.final() == {"e": [69]} and len(shop.out["outcomes"]) == 1
    assert [shop.counts[f"clicks_{fate}"] for fate in ("joined", "repeated", "unknown_event")] == [4, 3, 1]


def test_a_late_purchase_and_its_refund_correct_the_outcome_the_model_and_the_report():
    shop = Shop()
    shop.show("e")
    shop.send({"id": "e"})
    outcome, correction = shop.send(bought(40, 1), after_s=20 * HOUR_S)
    assert correction == {
        "corrects": outcome, "revision": 1, "rewards_before": [1], "rewards_after": [41], "v": 1
    }  # fmt: skip
    assert shop.taught() == [1, 41, 41**2] and not shop.send(bought(40, 1), after_s=60)
    (refund,) = shop.send(bought(15, 1, "refund"), after_s=HOUR_S)
    assert (refund["revision"], refund["rewards_after"], shop.taught()) == (2, [26], [1, 26, 26**2])
    tally = Tally()
    assert not tally.add(list(map(orjson.dumps, shop.out["outcomes"])))
    figures = tally.report()["buckets"][outcome["bucket"]]
    assert (figures["impressions"], figures["clicks"]) == (1, 26)


def test_only_a_clicked_slot_takes_late_events_and_only_until_its_attribution_ends():
    shop = Shop(arms="ab")
    shop.show("slate", slots=2)
    shop.show("unclicked", user="other")
    shop.send({"id": "slate", "arm": "a"}, after_s=300)
    shop.send({"id": "unclicked"}, bought(7, 1, id="slate", arm="b"), bought(5, 2), after_s=DAY_S)
    shop.send(bought(9, 3), bought(9, 4, id="slate", arm="a"), after_s=0.001)
    arms = shop.out["decisions"][0]["arms"]
    assert shop.final() == {"slate": [6 * (arm == "a") for arm in arms], "unclicked": [0]}
    shop.tick(after_s=DAY_S + 3 * HOUR_S)
    assert not shop.ledger.values and not shop.ledger.nbytes


def test_a_purchase_goes_to_the_latest_click_before_it_and_its_refund_follows_it():
    shop = Shop()
    for name in ("first", "second"):
        shop.show(name)
        shop.send({"id": name}, after_s=1)
    shop.show("unclicked")
    shop.send(bought(40, 1), bought(99, 2, user="stranger", arm="a"), after_s=HOUR_S)
    shop.show("third")
    shop.send({"id": "third"}, after_s=1)
    shop.send(bought(10, 1, "refund"), bought(5, 3), after_s=HOUR_S)
    assert shop.final() == {"first": [1], "second": [31], "unclicked": [0], "third": [6]}


def test_a_correction_teaches_only_its_own_placement_s_wide_model():
    shops = Shop(model={}), Shop(model={})
    candidates = [{"id": f"p{n}", "features": {"score": n / 40}} for n in range(40)]
    for shop, purchases in zip(shops, (0, 1), strict=True):
        for placement in ("banner", "carousel"):
            (arm,) = shop.show(placement, context={}, placement=placement, candidates=candidates)["arms"]
            shop.send({"id": placement})
        shop.send(*[bought(40, 1, user="u", arm=arm)] * purchases, after_s=HOUR_S)
    for placement, moves in (("banner", False), ("carousel", True)):
        models = (shop.alone.journal.models.model(placement) for shop in shops)
        without, corrected = (model.score({}, candidates, user="u")[arm][0] for model in models)
        assert corrected > without if moves else corrected == without
    assert shops[1].out["outcomes"][-1]["corrects"] in shops[1].out["outcomes"]


def test_a_retired_arm_is_folded_only_when_its_outcomes_are_final():
    shop = Shop()
    shop.show("e")
    shop.send({"id": "e"})
    shop.arms({"id": "a", "retired": True}, {"id": "b"})
    shop.tick(after_s=HOUR_S)
    shop.send(bought(40, 1), after_s=HOUR_S)
    assert shop.taught() == [1, 41, 41**2]
    shop.show("later")
    shop.tick(after_s=2 * DAY_S)
    assert "a" not in shop.knowledge.cells.slots and shop.knowledge.cells.archive.size


def test_memory_follows_the_clicks_and_past_its_limit_the_oldest_give_way():
    shop = Shop(max_memory_mb=0.02)
    for number in range(60):
        shop.decide(*(impression(f"{number}{kind}", shop.now) for kind in "abc"))
        shop.send({"id": f"{number}a"})
        shop.tick(after_s=700)
        assert shop.ledger.nbytes <= 20_000
    shop.send(*(bought(2, 1, id=f"{number}a") for number in range(60)))
    final = shop.final()
    rewards = [final[f"{number}a"][0] for number in range(60)]
    assert rewards == sorted(rewards) and 10 < rewards.count(3) < 25 and shop.counts["ledger_overflow"]


def test_one_decision_takes_a_bounded_number_of_events(monkeypatch):
    monkeypatch.setattr(accounts, "MAX_ENTRIES", 5)
    shop = Shop()
    shop.show("e")
    shop.send(*(bought(1, order, id="e") for order in range(8)))
    assert shop.final() == {"e": [5]} and shop.counts["clicks_refused"] == 3


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"id": "e", "event": "purchase"}, "needs its amount in `revenue`"),
        ({"id": "e", "event": "purchase", "revenue": "much"}, "revenue: Expected"),
        ({"id": "e", "event": "purchase", "revenue": 1e13}, "revenue: Expected"),
        ({"user": "u", "event": "cart"}, "or else both `user` and `arm`"),
    ],
)
def test_an_unusable_event_is_one_dead_letter(event, cause):
    shop = Shop()
    shop.show("e")
    shop.send(event)
    (letter,) = shop.out["dead_letters"]
    assert shop.final() == {"e": [0]} and cause in letter["cause"]


def test_an_erased_user_leaves_the_ledger_with_the_windows_that_were_open():
    shop = Shop()
    for name, user in (("closed", "ann"), ("kept", "bob"), ("open", "ann")):
        shop.tick(after_s=HOUR_S)
        shop.show(name, user)
        shop.send({"id": name})
    shop.engine.hear(Erasure(user_digest("ann"), shop.now + 1), 0)
    shop.send(*(bought(5, 1, id=name) for name in ("closed", "kept", "open")), after_s=HOUR_S)
    assert shop.final() == {"closed": [1], "kept": [6], "open": [1]}
    held = b"".join([*shop.ledger.values, *shop.ledger.values.values()])
    assert b'"bob"' in held and b'"ann"' not in held and held.count(user_digest("ann")) == 2  # the erasure
    shop.tick(after_s=2 * DAY_S)
    assert not shop.ledger.values


_EVENT = st.fixed_dictionaries(
    {
        "whose": st.sampled_from([{"id": "e0"}, {"id": "e1"}, {"user": "u", "arm": "a"}]),
        "event": st.sampled_from(list(EVENTS)),
        "revenue": st.integers(1, 3),
        "ts": st.sampled_from([0, 1, 2, 600_000, 600_001, 900_000, 900_002]).map(T0.__add__),
    },
    optional={"event_id": st.integers(1, 2)},
)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(_EVENT, st.booleans()), max_size=10))
def test_the_order_of_arrival_changes_no_final_reward(drawn):
    """Any event but one that may click its slot can also wait until the window has closed."""
    shop, early, late = Shop(attribution_s=900), [], []
    decisions = {name: shop.show(name) | {"partition": 0} for name in ("e0", "e1")}
    for event, waits in drawn:
        event = {name: value for name, value in event.items() if name != "whose"} | event["whose"]
        clicks = "id" in event and event["ts"] <= T0 + 600_000
        (late if waits and not clicks else early).append(event)
    for events in (early, late):
        for event in events:
            shop.tick(event)
        shop.tick(after_s=700)
    owed = final_rewards(shop.engine.settings, decisions, early + late)
    assert shop.final() == {name: [owed.get((name, 0), 0)] for name in decisions}
    assert shop.taught()[1] == sum(owed.values())
