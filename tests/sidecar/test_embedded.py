import threading
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.request import urlopen

import orjson

from banditstream.kafka import clients
from banditstream.kafka.embedded import embedded_broker
from banditstream.settings import Settings, sections
from banditstream.sidecar.service import run_sidecar
from tests.deployment import wait_until
from tests.sidecar.traffic import encoded, outcomes, recount, totals


def test_it_runs_in_a_thread_on_the_embedded_broker():
    records, stop, url = outcomes(3000), threading.Event(), Future()

    def counted():
        with urlopen(f"{url.result(60)}/report") as response:
            return totals(orjson.loads(response.read()))

    with embedded_broker() as kafka, ThreadPoolExecutor() as threads:
        settings = Settings(kafka=kafka, sidecar=sections.Sidecar(port=0))
        running = threads.submit(run_sidecar, settings, stop, on_ready=url.set_result)
        try:
            producer = clients.producer(kafka)
            for value in encoded(records):
                producer.produce(kafka.topic("outcomes"), value)
            producer.flush(60)
            wait_until(lambda: counted() == recount(records), "the totals", 60)
        finally:
            stop.set()
        running.result()
