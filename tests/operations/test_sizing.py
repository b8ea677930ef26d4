import orjson

from banditstream.kafka import clients


def test_bench_measures_in_its_own_topics_and_removes_only_those(deployment):
    def names():
        everything = clients.admin(deployment.settings.kafka).list_topics(timeout=30).topics
        return {name for name in everything if name.startswith(deployment.settings.kafka.topic_prefix)}

    deployment.produce("impressions", [{"id": "mine"}])
    before = names()
    bench = deployment.start(
        *"bench --events 5000 --rate 100 --partitions 2 --arms 7 --json".split(),  # noqa: SIM905
        env={"BANDITSTREAM_KAFKA__TOPIC_PREFIX": deployment.settings.kafka.topic_prefix},
    )
    found = orjson.loads(bench.finish())
    assert (found["events"], found["arms"], found["context_dim"]) == (5000, 7, 6)
    assert found["events_per_s"] > 0 and 0 < found["latency_p50_ms"] <= found["latency_p99_ms"]
    assert 100 < found["bytes_per_open_window"] < 1000
    assert names() == before
    assert deployment.read("impressions") == [{"id": "mine"}]
    assert deployment.read("decisions") == []
