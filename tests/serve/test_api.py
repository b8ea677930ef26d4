import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from banditstream.formats.events import MAX_CANDIDATES, MAX_EVENT_BYTES
from tests import needs
from tests.serve.calls import KEY, scored

DOCS = Path(__file__).parents[2] / "docs"
VISIT = {"user": "u7", "context": {"geo": {"city": "Oslo"}}, "candidates": scored("a", "b", "c")}


def test_a_decision_and_its_click_become_an_outcome(shop):
    answer = shop.post("/v1/decide", VISIT | {"slots": 2})
    decision = answer.json
    assert answer.status == 200 and list(decision) == ["id", "arms", "propensities", "bucket"]
    assert (
        shop.post("/v1/reward", {"id": decision["id"], "arm": decision["arms"][1], "reward": 3}).status == 204
    )
    (outcome,) = shop.outcomes(decision["id"])
    assert outcome.items() >= (decision | {"rewards": [0, 3], "user": "u7"}).items()


def test_a_request_names_its_placement_and_excludes_and_pins_arms(shop):
    ruled = VISIT | {"placement": "cart", "slots": 3, "exclude": ["a"], "pin": {"ad": 1}}
    decision = shop.post("/v1/decide", ruled).json
    assert decision["arms"] in (["b", "ad", "c"], ["c", "ad", "b"]) and decision["propensities"][1] == 1
    (outcome,) = shop.outcomes(decision["id"])
    assert outcome.items() >= (decision | {"placement": "cart", "pin": {"ad": 1}}).items()
    assert outcome["candidates"] == VISIT["candidates"][1:]


def test_a_body_may_come_in_pieces_or_from_a_file_with_a_byte_order_mark(shop):
    body = json.dumps(VISIT | {"id": "pieces"}, indent=2).encode("utf-8-sig")
    assert shop.call("POST", "/v1/decide", iter([body[:2], body[2:40], body[40:]])).json["id"] == "pieces"


def nested(levels):
    return b'{"candidates":[{"id":"a"}],"context":' + b'{"a":' * levels + b"1" + b"}" * (levels + 1)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/decide", b"", "empty"),
        ("/v1/decide", b"user=u7", "not JSON"),
        ("/v1/decide", VISIT | {"slots": 0}, "slots"),
        ("/v1/decide", VISIT | {"user": ["u"]}, "user"),
        ("/v1/decide", VISIT | {"candidates": [{"features": {}}]}, "candidates[0]"),
        ("/v1/decide", VISIT | {"candidates": ["unknown"]}, "candidates"),
        ("/v1/decide", VISIT | {"candidates": [{"id": 1}] * (MAX_CANDIDATES + 1)}, str(MAX_CANDIDATES)),
        ("/v1/decide", VISIT | {"exclude": list("abc")}, "exclude leaves none"),
        ("/v1/decide", VISIT | {"pin": {"a": 1}}, "pin names slot 1"),
        ("/v1/decide", b'{"context": {"price": NaN}}', "price"),
        ("/v1/decide", nested(40), "nested too deeply"),
        ("/v1/decide", nested(100_000), "nested too deeply"),
        ("/v1/reward", {"arm": "a"}, "`id`"),
        ("/v1/reward", {"id": "e", "reward": "much"}, "reward"),
        ("/v1/reward", {"id": "e", "amount": "much"}, "amount"),
        ("/v1/reward", {"id": "e", "ts": 1_700_000_000}, "ts"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_which_field(shop, path, body, words):
    answer = shop.post(path, body)
    assert answer.status == 400 and words in answer.message.replace(",", "")


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_arrives(shop):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Length": str(10**10)}
    assert shop.call("POST", "/v1/decide", headers=headers).status == 413
    assert shop.call("POST", "/v1/decide", iter([b" " * MAX_EVENT_BYTES, b"{}"])).status == 413


def test_a_wrong_route_or_method_is_named(shop):
    assert "/openapi.json" in shop.post("/decide").message
    answer = shop.get("/v1/decide")
    assert (answer.status, answer.headers["Allow"], shop.post("/metrics").status) == (405, "POST", 405)


@pytest.mark.parametrize("path", ["/v1/decide", "/v1/reward", "/personalizer/v1.0/rank"])
def test_only_the_key_opens_a_route(shop, path):
    for wrong in ({}, {"Authorization": "Bearer "}, {"Ocp-Apim-Subscription-Key": KEY + "x"}):
        answer = shop.post(f"{path}?key={KEY}", VISIT, wrong)
        assert answer.status == 401 and KEY not in answer.message
    assert shop.post(path, b"", {"Ocp-Apim-Subscription-Key": KEY}).status == 400


def test_probes_need_no_key_and_no_caller_can_add_a_label(shop):
    shop.post('/x"}{')
    assert shop.get("/healthz").body == shop.get("/readyz").body == b"ok\n"
    assert (
        shop.metric("requests_total", route="other", status="404") and b'x"}' not in shop.get("/metrics").body
    )


def test_every_metric_is_explained(shop):
    page, lines = (DOCS / "service.md").read_text(), shop.get("/metrics").body.decode().splitlines()
    names = [
        line.split()[2].removeprefix("banditstream_serve_") for line in lines if line.startswith("# TYPE")
    ]
    assert names and not [name for name in names if f"`{name.removesuffix('_total')}`" not in page]


@pytest.mark.parametrize("example", ["recommend.py", "recommend.mjs"])
def test_an_example_earns_a_reward_and_falls_back_when_it_is_refused(shop, example):
    program = sys.executable if example.endswith(".py") else needs.program("node", "by an example")

    def run(key):
        env = os.environ | {"BANDITSTREAM_SERVE_KEY": key, "BUDGET_MS": "30000"}
        command = [program, DOCS / "examples" / example, shop.url]
        return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)

    decision = run(KEY)
    assert run("wrong") == {"id": None, "arms": ["boots"]}
    assert shop.outcomes(decision["id"])[0]["rewards"] == [1]
