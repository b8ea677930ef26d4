import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import urlsplit
from urllib.request import urlopen

import numpy as np
import pytest

from banditstream.sidecar import service
from tests.deployment import wait_until
from tests.sidecar.browser import Site, chromium
from tests.sidecar.traffic import outcomes

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"
ARTICLE = (
    "https://news.example/2031/politics/europe/elections/analysis/what-{}-means/?utm_source=" + "home" * 9
)


@pytest.fixture(scope="module")
def page():
    with chromium() as opened:
        yield opened


def test_the_page_updates_by_itself_and_shows_markup_as_text(page):
    site = Site()
    records = [each | {"arms": [MARKUP]} if each["arms"] == ["a0"] else each for each in outcomes(20_000)]
    with site.serving() as server:
        page.open(server.url)
        page.wait_for("#verdict", "No outcomes")
        site.add(records[:20])
        page.wait_for("#verdict", "Too little data")
        assert "×" not in page.text("#buckets")
        site.add([*records[20:], records[-1] | {"id": MARKUP, "rewards": [9999]}])
        page.wait_for("#verdict", "more reward than random")
        assert MARKUP in page.text("#arms")
        assert MARKUP in page.text("#capped")
        assert "<img" in page.text("#share-chart .legend")
        assert (len(page.texts("canvas")), page.texts("img, #arms b")) == (2, [])
        assert page.driver.get_log("browser") == []

    page.wait_for("#status", "Disconnected")
    assert "impressions" in page.text("#buckets")


class Shop:
    """Sends a worker impressions whose windows are over, with their clicks."""

    def __init__(self, deployment, arms):
        self.deployment, self.arms, self.sent = deployment, arms, 0
        self.rng = np.random.default_rng(0)

    def visits(self, count, rate=0.2, click=lambda visit: {}, visit=dict):
        now = time.time_ns() // 1_000_000
        rows, self.sent = range(self.sent, self.sent + count), self.sent + count
        made = [
            {"id": f"e{row}", "user": f"u{row}", "ts": now, "context": [1, 0.5]} | visit() for row in rows
        ]
        clicks = [
            {"id": each["id"], "ts": each["ts"]} | click(each) for each in made if self.rng.random() < rate
        ]
        self.deployment.produce("clicks", clicks)
        self.deployment.produce("impressions", made)

    def any_arm(self):
        return self.arms[self.rng.integers(len(self.arms))]


def test_from_worker_to_browser(page, deployment, monkeypatch):
    deployment.configure(
        model={"context_dim": 2, "arm_dim": 0},
        buckets={"holdout": 0.3, "control": 0.3},
        join={"window_s": 1.0, "max_decision_delay_s": 600},
        placements={"banner": {"features": {"context": {"sky": ["sun", "rain"]}}}},
    )
    arms = [ARTICLE.format("the-vote"), ARTICLE.format("the-veto"), "Apple pie", "Café"]
    deployment.produce(
        "arms",
        [{"id": arm, "features": {"brand": "x"}} for arm in arms + [f"a{number}" for number in range(700)]],
    )
    worker = deployment.start("worker")
    sidecar, shop = deployment.start("sidecar"), Shop(deployment, arms)
    url = sidecar.wait_for("sidecar listening")["url"]
    worker.wait_for("worker ready", timeout_s=600)
    page.open(f"{url}/#range=hour", width=320)

    def impressions():
        return [int(line.split()[0].replace(",", "")) for line in page.texts(".totals")]

    shown = lambda: {"candidates": arms, "shown": {"arms": [shop.any_arm()], "propensities": [0.25]}}  # noqa: E731
    shop.visits(2000, visit=shown)
    page.wait_for("#buckets", "2,000 impressions")
    assert "would get an estimated" in page.text("#verdict")

    shop.visits(2000, 0.4, lambda _: {"arm": shop.any_arm()}, lambda: {"candidates": arms, "slots": 4})
    shop.visits(700, 0.5, visit=lambda: {"candidates": [f"a{shop.rng.integers(700)}"]})
    wait_until(lambda: sum(impressions()) == 4700, "the slates")
    assert "the site's own ranking" in page.text("#verdict")
    slates = [each["bucket"] for each in deployment.read("outcomes") if len(each["arms"]) == 4]
    assert page.texts("#arms td:nth-child(2)")[:4] == [f"{2000 - slates.count('control'):,}"] * 4
    assert "CTR a slot" in page.text("#buckets") and "clicks a visit" in page.text("#buckets")
    assert set(page.texts("#arms td:first-child")[:4]) == set(arms)
    assert page.driver.execute_script("return document.documentElement.scrollWidth") == 320
    page.wait_for("#features", "context[1]")
    assert "'brand'" in page.text("#unused")
    page.click("#next")
    page.wait_for("#found", "21–40 of")
    page.click("[data-sort=base]")
    page.wait_for("#found", "under 100 showings come last")
    wait_until(lambda: set(page.texts("#arms td:first-child")[:4]) == set(arms), "the well-known arms first")
    assert page.texts("#arms td:nth-child(3)")[4].startswith("100")

    for words, found in (("apple ", "Apple pie"), ("cafe", "Café"), (arms[1], arms[1])):
        page.search(words)
        wait_until(lambda found=found: page.texts("#arms td:first-child") == [found], found)
    page.search("pear")
    page.wait_for("#found", "No arm matches “pear”")
    page.driver.refresh()
    page.wait_for("#found", "No arm matches “pear”")
    assert page.texts("[aria-pressed=true]") == ["Hour"]

    shop.visits(1, 1, visit=lambda: {"ts": time.time_ns() // 1_000_000 + 7_200_000})
    wait_until(
        lambda: sum(impressions()) == 4701, "the impression that is dated ahead, and the hour's others"
    )
    shop.visits(500, 0, visit=lambda: {"candidates": arms})
    page.wait_for("#alarms", "Clicks have stopped")

    shop.visits(1000, 0.04, lambda _: {"reward": 19.99}, lambda: {"candidates": arms, "user": ""})
    shop.visits(1, 1, lambda _: {"reward": 99_999})
    shop.visits(1000, 0, visit=lambda: {"user": "crawler", "candidates": arms})
    page.wait_for("#capped", "crawlers")
    page.wait_for("#capped", "99,999 (e6201")
    assert "95% interval" in page.text("#verdict")
    assert "of visits rewarded" in page.text("#buckets")
    assert "CTR" not in page.text("main") and "clicks" not in page.text("main")
    page.click("[data-range=all]")
    legend = [label for label in page.texts("#share-chart .legend span") if "what-the" in label]
    assert len(set(legend)) == 2

    assert page.text("#status") == "Live"
    shop.visits(1000, 0.95, lambda _: {"shown": False})
    page.wait_for("#alarms", '"shown": false')
    assert page.text("#status") == "Not counting"
    shop.visits(1000, 0, visit=lambda: {"ts": time.time_ns() // 1_000_000 - 3_600_000})
    page.wait_for("#alarms", "decided too late")

    def counted():
        with urlopen(f"{url}/metrics", timeout=60) as response:
            return re.findall(r"impressions_total\S+ (\S+)", response.read().decode())

    before, counters = impressions(), counted()
    sidecar.kill()
    page.wait_for("#status", "Disconnected")
    deployment.start("sidecar", "--port", urlsplit(url).port)

    def is_back():
        assert all(now >= then for now, then in zip(impressions(), before, strict=True))
        return not page.texts("#offline")

    wait_until(is_back, "the sidecar", every_s=0.02)
    assert counters and counted() == counters

    # In the banner the site's first candidate is the one to show, and in the other placement it seldom is.
    for own, liked in (
        ({"placement": "banner", "context": {"sky": "sun", "wind": 3}}, [0.7, 0.1, 0.1, 0.1]),
        ({"placement": MARKUP}, [0.04, 0.32, 0.32, 0.32]),
    ):
        shop.visits(
            2000,
            0.9,
            lambda visit, liked=liked: {"arm": visit["candidates"][shop.rng.choice(4, p=liked)]},
            lambda own=own: own | {"candidates": shop.rng.permutation(arms).tolist()},
        )
    wait_until(lambda: set(page.text("#placement").split("\n")) >= {"banner", MARKUP}, "the placements")
    page.choose("#placement", MARKUP)
    page.wait_for(".verdict.lift", "Better than your own ranking")
    page.choose("#placement", "banner")
    page.wait_for(".verdict.loss", "fewer clicks than the site's own ranking")
    assert page.texts('a[href="report?placement=banner"]') == ["JSON"]
    page.wait_for("#unused", "'wind'")
    assert "sky" in page.text("#features") and "context[1]" not in page.text("#features")
    page.driver.refresh()
    page.wait_for("#alarms", "Clear loss")
    assert "Against random choice it is " in page.text("#verdict")

    # Silence takes minutes to count, so this sidecar runs here, on a clock that can be put forward.
    worker.stop()
    ahead_ms, stop, address = [0], threading.Event(), Future()
    monkeypatch.setattr(service, "_now_ms", lambda: time.time_ns() // 1_000_000 + ahead_ms[0])
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(
            service.run_sidecar, deployment.settings.of("banner"), stop, on_ready=address.set_result
        )
        try:
            page.open(address.result(60))
            page.wait_for("#alarms", "Clear loss")
            assert page.text("#status") == "Live"
            page.choose("#placement", "")
            page.wait_for("#status", "Not counting")
            page.choose("#placement", MARKUP)
            page.wait_for("#status", "Live")
            ahead_ms[0] = 3_600_000
            page.wait_for("#alarms", "Outcomes have stopped")
            assert page.text("#status") == "No outcomes"
        finally:
            stop.set()
        running.result()
