import pytest

from tests.deployment import wait_until
from tests.sidecar.browser import Site, chromium
from tests.sidecar.traffic import outcomes

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


def text(browser, selector):
    return browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)


def wait_for(browser, selector, words):
    wait_until(lambda: words in text(browser, selector), lambda: f"{words!r} in {text(browser, 'body')}", 30)


def test_the_page_updates_by_itself_and_shows_markup_as_text(browser):
    site = Site()
    records = [each | {"arms": [MARKUP]} if each["arms"] == ["a0"] else each for each in outcomes(20_000)]
    with site.serving() as server:
        browser.get(server.url)
        wait_for(browser, "#verdict", "No outcomes")
        site.add(records[:20])
        wait_for(browser, "#verdict", "Too little data")
        assert "×" not in text(browser, "#buckets")
        site.add(records[20:])
        wait_for(browser, "#verdict", "more clicks than random")
        assert MARKUP in text(browser, "#arms")
        assert MARKUP in text(browser, "#share-chart .legend")
        assert len(browser.find_elements("css selector", "canvas")) == 2
        assert browser.find_elements("css selector", "img, #arms b") == []

        browser.find_element("id", "filter").send_keys("a3")
        assert len(browser.find_elements("css selector", "#arms tr")) == 1
        site.add(outcomes(1000, ctr=0, start_ms=site.now_ms + 7_200_000))
        wait_for(browser, "#alarms", "Clicks have stopped")
        browser.find_element("css selector", "[data-range=hour]").click()
        assert "Too little data" in text(browser, "#verdict")
        assert browser.get_log("browser") == []

    wait_for(browser, "#status", "Disconnected")
    assert "impressions" in text(browser, "#buckets")
    with site.serving(server.server_address[1]):
        wait_for(browser, "#status", "Live")


def test_the_page_fits_a_phone(browser):
    site = Site()
    site.add([each | {"arms": [each["arms"][0] * 100]} for each in outcomes(5000)])
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    with site.serving() as server:
        browser.get(server.url)
        wait_for(browser, "#arms", "a1a1")
        assert browser.execute_script("return document.documentElement.scrollWidth") == 360
