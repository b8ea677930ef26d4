"""The dashboard in headless Chromium, over a sidecar state that the caller fills."""

from contextlib import closing, contextmanager

from banditstream import web
from banditstream.settings import parse_settings
from banditstream.sidecar import pages
from banditstream.sidecar.state import State
from tests import needs
from tests.sidecar.traffic import START_MS, encoded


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
        yield driver


class Site:
    def __init__(self, holdout=0.2):
        self.state = State(parse_settings({"buckets": {"holdout": holdout}}))
        self.state.restored = self.state.connected = True
        self.now_ms = START_MS

    def add(self, records):
        self.now_ms = records[-1]["ts"]
        self.state.take(encoded(records), {}, self.now_ms)

    def serving(self, port=0):
        routes = pages.routes(lambda: self.state.report(self.now_ms), lambda: True, lambda: True)
        return closing(web.serve(routes, port=port))
