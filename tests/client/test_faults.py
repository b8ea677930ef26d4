"""Steady simulated traffic through a client, while workers are killed and the only broker restarts."""

import threading
from contextlib import contextmanager
from random import Random

import pytest

from banditstream import Client
from tests.client.shop import CONTEXT
from tests.worker.live import Site


@contextmanager
def traffic(client):
    """Gives each decision with the future of its reward, if it earned one. No `decide` may fail."""
    visits, failures, stop, random = [], [], threading.Event(), Random(0)

    def run():
        try:
            while not stop.wait(0.01):
                decision = client.decide([1.0, random.random(), *CONTEXT[2:]], user=random.randrange(500))
                body = b'{"id": "%b"}' % decision.id.encode()
                visits.append((decision, client.report_json(body) if random.random() < 0.3 else None))
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield visits
    finally:
        stop.set()
        thread.join()
    assert not failures


def audited(site, client, visits):
    """Each logged decision has one outcome as it was shown, and no acknowledged reward is lost."""
    client.close()
    site.drain()
    journal = site.stored()
    rules = journal.knowledge.rules

    def forgotten(outcome):
        return any(rule.since_ms <= outcome["ts"] < rule.until_ms for rule in rules)

    # A reward that the client gave up on may have reached Kafka all the same, and late.
    site.delayed.update(decision.id for decision, stored in visits if stored and stored.exception())
    audit = site.audit(forgotten=forgotten).check()
    audit.check_model(journal)
    outcomes = {each["id"]: each for each in site.read("outcomes")}
    assert len(visits) - client.counts["decisions_dropped"] <= len(outcomes) == audit.counts["outcomes"]
    for decision, stored in visits:
        if outcome := outcomes.get(decision.id):
            assert (outcome["arms"], outcome["propensities"]) == (decision.arms, decision.propensities)
            if stored and stored.exception():
                assert outcome.get("excluded") == "outage" or forgotten(outcome)
            else:
                assert outcome["rewards"] == [bool(stored)]
    return audit.counts


def test_killed_workers_cost_no_decision_and_no_lesson(kafka, tmp_path):
    site = Site(kafka, tmp_path, join={"window_s": 2.0, "grace_s": 2.0, "max_decision_delay_s": 1.0})
    with site, Client(site.settings) as client:
        with traffic(client) as visits:
            worker = site.ready_worker()
            site.wait(lambda: client.counts["model_outcomes"], "the client to follow the model")
            worker.kill()
            site.ready_worker()
            so_far = len(visits)
            site.wait(lambda: client.counts["model_outcomes"] > so_far, "the next worker's lessons")
        counts = audited(site, client, visits)
    assert counts["counted"] == len(visits) and counts["rewarded"] == client.counts["rewards"] > 0


@pytest.mark.long
def test_a_broker_s_restart_is_not_learned_as_visits_with_no_clicks(cluster, tmp_path):
    with (
        cluster(heap_mb=384) as broker,
        Site(broker.address, tmp_path, join={"window_s": 3.0, "grace_s": 2.0}) as site,
        Client(site.settings) as client,
    ):
        site.ready_worker()
        with traffic(client) as visits:
            site.wait(lambda: client.counts["model_outcomes"], "the client to follow the model")
            broker.kill(0, gently=True)  # a lone broker that is killed may lose a transaction's marker
            try:
                site.wait(lambda: client.counts["rewards_failed"] > 20, "rewards to fail")
                site.wait(lambda: client.counts["decisions_dropped"], "decisions to be dropped")
            finally:
                broker.start(0)
            site.wait(lambda: client.counts["outages_reported"], "the outage to be reported")
            so_far = site.learned()
            site.wait(lambda: client.counts["model_outcomes"] > so_far + 50, "learning to go on")
        counts = audited(site, client, visits)
    assert counts["outage"] > 100 and counts["counted"] > 50
