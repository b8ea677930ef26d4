"""Real Apache Kafka on loopback, from its own jars. Needs Java 25 and, the first time, Maven.

`python tests/broker.py` prints the address when the cluster is ready, and runs until terminated.
"""

import argparse
import base64
import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KAFKA_VERSION = "4.4.0"
SLF4J_VERSION = "1.7.36"  # the slf4j-api that this Kafka depends on
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "banditstream"
JARS = CACHE / f"kafka-{KAFKA_VERSION}"
HOST = "127.0.0.1"
_BRIEF = ("-XX:TieredStopAtLevel=1",)

_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>banditstream</groupId><artifactId>test-broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>{SLF4J_VERSION}</version>
    </dependency>
  </dependencies>
</project>
"""

# Standard input is a pipe from us. It closes however we die, and the JVM is then killed too.
_TETHER = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@"'


def _run(*command):
    if shutil.which(command[0]) is None:
        raise RuntimeError(f"{command[0]} is not installed: the test broker needs Java 25 and Maven")
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-3000:]}")


def fetch_jars():
    """Fill the cache. The folder appears whole or not at all, even when two runs race."""
    if JARS.exists():
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        pom, jars = Path(work, "pom.xml"), Path(work, "jars")
        pom.write_text(_POM)
        _run("mvn", "-B", "-q", "-f", pom, "dependency:copy-dependencies", f"-DoutputDirectory={jars}")
        try:
            jars.rename(JARS)
        except OSError:
            if not JARS.exists():
                raise


def _free_ports(count):
    """Below the ephemeral range, so that no client socket takes a port while its node is down."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 32_000), 1000):
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("found no free port on loopback")


class Cluster:
    """A KRaft cluster in a temporary folder, as a context manager. Nodes are numbered from 0.

    With `secure`, it also listens with SASL_SSL at `secure_address`, and `secure_client` holds the
    librdkafka settings that reach it. `properties` override any broker property. With `brief`, Java
    does without its optimising compiler, which takes more CPU than it saves a lightly loaded broker.
    """

    def __init__(self, nodes=1, *, secure=False, properties=None, heap_mb=768, brief=False):
        self._broker_flags = _BRIEF if brief else ()
        self.nodes, self._secure, self._extra, self._heap_mb = nodes, secure, properties or {}, heap_mb
        ports = _free_ports(3 * nodes)
        self._plain_ports, self._controller_ports, self._secure_ports = ports[::3], ports[1::3], ports[2::3]
        self.address = ",".join(f"{HOST}:{port}" for port in self._plain_ports)
        self.secure_address = ",".join(f"{HOST}:{port}" for port in self._secure_ports) if secure else None
        self.password = secrets.token_hex(12)
        self._running = {}

    def __enter__(self):
        fetch_jars()
        self.folder = Path(tempfile.mkdtemp(prefix="banditstream-kafka-"))
        try:
            if self._secure:
                self._make_certificate()
            cluster_id = base64.urlsafe_b64encode(b"b" + secrets.token_bytes(15)).decode().rstrip("=")
            for node in range(self.nodes):
                lines = (f"{key}={value}\n" for key, value in self._properties(node).items())
                self._config(node).write_text("".join(lines))
                tool = self._java(*_BRIEF, "kafka.tools.StorageTool")
                _run(*tool, "format", "-t", cluster_id, "-c", self._config(node))
            self.start(*range(self.nodes))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in list(self._running):
            self.kill(node)
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def secure_client(self):
        return {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": "tester",
            "sasl.password": self.password,
            "ssl.ca.location": str(self.folder / "ca.pem"),
        }

    def start(self, *nodes, timeout_s=180):
        """Start these nodes on the data they had, and wait until each one serves."""
        java = self._java(*self._broker_flags, "kafka.Kafka")
        for node in nodes:
            with self.log(node).open("wb") as log:
                self._running[node] = subprocess.Popen(
                    ["sh", "-c", _TETHER, "sh", *java, self._config(node)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        deadline = time.monotonic() + timeout_s
        for node in nodes:
            while "Kafka Server started" not in (said := self.log(node).read_text(errors="replace")):
                if self._running[node].poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Kafka node {node} did not start:\n{said[-3000:]}")
                time.sleep(0.1)

    def kill(self, node, gently=False):
        """SIGKILL one node, or let it shut down. Its data stays."""
        process = self._running.pop(node)
        process.send_signal(signal.SIGTERM if gently else signal.SIGKILL)
        process.wait()
        process.stdin.close()

    def log(self, node):
        return self.folder / f"node-{node}.log"

    def _config(self, node):
        return self.folder / f"node-{node}.properties"

    def _java(self, *arguments):
        return [
            "java",
            f"-Xmx{self._heap_mb}m",
            "-XX:+UseSerialGC",
            "-XX:-UsePerfData",
            f"-Djava.io.tmpdir={self.folder}",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
            *("-cp", f"{JARS}/*"),
            *arguments,
        ]

    def _make_certificate(self):
        store = ("-keystore", self.folder / "broker.p12", "-storepass", self.password, "-alias", "broker")
        names = ("-dname", "CN=localhost", "-ext", f"SAN=ip:{HOST},dns:localhost")
        _run("keytool", "-genkeypair", "-keyalg", "EC", *names, *store)
        _run("keytool", "-exportcert", "-rfc", "-file", self.folder / "ca.pem", *store)

    def _properties(self, node):
        listeners = f"PLAINTEXT://{HOST}:{self._plain_ports[node]}"
        security = {}
        if self._secure:
            listeners += f",SASL_SSL://{HOST}:{self._secure_ports[node]}"
            login = "org.apache.kafka.common.security.plain.PlainLoginModule"
            security = {
                "sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",  # the second takes unsigned tokens
                "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
                    "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
                    'unsecuredLoginStringClaim_sub="broker";'
                ),
                "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                    f'{login} required user_tester="{self.password}";'
                ),
                "ssl.keystore.type": "PKCS12",
                "ssl.keystore.location": self.folder / "broker.p12",
                "ssl.keystore.password": self.password,
            }
        copies = min(self.nodes, 3)
        return {
            "process.roles": "broker,controller",
            "node.id": node,
            "controller.quorum.voters": ",".join(
                f"{voter}@{HOST}:{port}" for voter, port in enumerate(self._controller_ports)
            ),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{HOST}:{self._controller_ports[node]}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
            "log.dirs": self.folder / f"data-{node}",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "offsets.topic.num.partitions": 3,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.num.partitions": 3,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": copies // 2 + 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "log.segment.delete.delay.ms": 1000,
            **security,
            **self._extra,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, choices=(1, 3), default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a broker property")
    options = parser.parse_args()
    stops = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def stop(*_):
        for number in stops:  # a second signal must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        sys.exit(0)

    for number in stops:
        signal.signal(number, stop)
    try:
        with Cluster(options.nodes, properties=dict(p.partition("=")[::2] for p in options.set)) as cluster:
            print(cluster.address, flush=True)
            while True:
                signal.pause()
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
