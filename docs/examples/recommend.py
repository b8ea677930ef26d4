"""Asks `banditstream serve` what to show, and reports a click: python recommend.py URL"""

import json
import os
import sys
import threading
import urllib.request
import uuid

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
BUDGET_S = float(os.environ.get("BUDGET_MS", 50)) / 1000


def post(path: str, body: dict, timeout_s: float) -> bytes:
    headers = {"Authorization": f"Bearer {os.environ.get('BANDITSTREAM_SERVE_KEY', '')}"}
    request = urllib.request.Request(URL + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=timeout_s) as response:
        return response.read()


def recommend(user: str, context: dict, candidates: list[dict]) -> dict:
    """What to show. The id is None for the fallback, whose clicks must not be reported."""
    visit = {"id": uuid.uuid4().hex, "user": user, "context": context, "candidates": candidates}
    try:
        return json.loads(post("/v1/decide", visit, BUDGET_S))
    except OSError as error:
        print(f"showing our own first choice: {error}", file=sys.stderr)
        # The server may have decided all the same. Unseen, that must not be learned as disliked.
        threading.Thread(target=post, args=("/v1/reward", {"id": visit["id"], "shown": False}, 15)).start()
        return {"id": None, "arms": [candidates[0]["id"]]}


products = [{"id": "boots", "features": {"score": 0.91}}, {"id": "sandals", "features": {"score": 0.4}}]
decision = recommend("u7", {"device": "phone"}, products)
print(json.dumps(decision))
if decision["id"]:
    post("/v1/reward", {"id": decision["id"], "arm": decision["arms"][0]}, 15)
