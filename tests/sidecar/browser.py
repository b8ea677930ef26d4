"""The dashboard in headless Chromium, over a sidecar state that the caller fills."""

from contextlib import closing, contextmanager

from banditstream import web
from banditstream.sidecar import pages
from tests import needs
from tests.deployment import wait_until
from tests.sidecar.traffic import START_MS, encoded, started


@contextmanager
def chromium():
    webdriver = needs.module("selenium", "test") and needs.module("selenium.webdriver", "test")
    options = webdriver.ChromeOptions()
    options.binary_location = needs.program("chromium", "to load the dashboard")
    for argument in ("--headless", "--no-sandbox", "--disable-background-networking", "--hide-scrollbars"):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    service = webdriver.ChromeService(needs.program("chromedriver", "to drive the browser"))
    with webdriver.Chrome(options, service) as driver:
        yield Page(driver)


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1200):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.driver.get(url)

    def texts(self, selector):
        """Of the elements that show."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.driver.execute_script(
            f"{script}.map(e => e.innerText.replaceAll('\\u00a0', ' '))", selector
        )

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def wait_for(self, selector, words):
        wait_until(lambda: words in self.text(selector), lambda: f"{words!r} in {self.text('body')}", 60)

    def click(self, selector):
        self.driver.find_element("css selector", selector).click()

    def choose(self, selector, value):
        options = self.driver.find_elements("css selector", f"{selector} option")
        next(each for each in options if each.get_attribute("value") == value).click()

    def search(self, words):
        box = self.driver.find_element("id", "filter")
        box.clear()
        box.send_keys(words)


class Site:
    def __init__(self):
        self.state = started()
        self.now_ms = START_MS

    def add(self, records):
        self.now_ms = records[-1]["ts"]
        self.state.take(encoded(records), {}, self.now_ms)

    def serving(self, port=0):
        return closing(web.serve(pages.routes(self.state, lambda: self.now_ms, lambda: True), port=port))
