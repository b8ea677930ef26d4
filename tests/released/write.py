"""Wrote the files in this folder, from simulated traffic. It runs in a checkout of 0.1.0 (3f1d7ba):

PYTHONPATH=stream:. python THIS_FILE BROKER_ADDRESS
"""

import gzip
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import orjson
from banditstream.serving import save_policy
from tests.serving.policies import random_policy

from banditstream import LinUCB
from banditstream.features.conjoint import Conjoint, load_conjoint
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.topics import ROLES
from tests.worker.live import Site, metrics

HERE = Path(__file__).parent
JOIN = {"window_s": 25.0, "grace_s": 2.0, "max_decision_delay_s": float("inf")}


def run(site):
    """Ends with folded, sealed and live arms, open windows with clicks, held clicks and unread input."""
    site.partitioners = dict.fromkeys(site.partitioners, "murmur2_random")
    worker, sidecar = site.ready_worker(), site.start("sidecar")
    sidecar.wait_for('"url"')
    site.visit(200)
    site.drain()
    site.replace_arm()
    site.wait(lambda: len(site.stored().ledger.archive), "a fold")
    site.visit(100)
    site._write("clicks", [{"id": "early", "ts": (ts := site.read("decisions", 300)[-1]["ts"])}])
    site.read("decisions", 300)
    site.replace_arm()
    site._write("arms", [{"id": "a0", "retired": True}, {"id": "bad", "features": [1]}])
    site.wait(lambda: metrics(worker)["held_clicks"] and metrics(worker)["dead_letters"], "a tick")
    worker.stop()
    sidecar.stop()
    assert len(site.read("outcomes")) == 200
    site.visit(50)
    site._write("impressions", [{"id": "early", "ts": ts, "context": [1.0] * 6}])


def write_deployment(site):
    topics = {
        role: [(m.partition(), m.offset(), m.key(), m.value()) for m in site.messages(role)] for role in ROLES
    }
    with closing(KafkaLink(site.settings.kafka)) as link:
        commits = [
            each for role in ("impressions", "clicks") for each in link.committed(role, [0, 1], True).values()
        ]
    stored = {"topics": topics, "commits": commits, "prefix": site.settings.kafka.topic_prefix}
    (HERE / "deployment.msgpack.gz").write_bytes(gzip.compress(msgspec.msgpack.encode(stored)))


def write_files(site):
    site.run("record", HERE / "recording", "--gzip").finish()
    site.run("model", "export", HERE / "export.npz").finish()
    save_policy(policy := random_policy(context_dim=6, arm_dim=2), HERE / "policy.npz")
    site.run("simulate", "--events", 3000, "--out", site.folder / "log.r6").finish()
    site.run(
        "features", "fit", site.folder / "log.r6", "--out", HERE / "features.npz", "--clusters", 2
    ).finish()
    features: Conjoint = load_conjoint(HERE / "features.npz")
    probe = np.linspace(0.1, 1, 6)[None]
    answers = {
        "model": LinUCB.load(HERE / "export.npz").score(probe),
        "policy": policy.probabilities(probe),
        "features": features.users.transform(probe),
    }
    (HERE / "answers.json").write_bytes(
        orjson.dumps({name: np.ravel(each).tolist() for name, each in answers.items()})
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Site(sys.argv[1], folder, 2, join=JOIN) as site:
        run(site)
        write_deployment(site)
        write_files(site)
