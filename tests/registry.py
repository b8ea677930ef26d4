"""Schema Registries on loopback, and serializers that write under them. Needs no pytest.

`apicurio()` is the real Apicurio Registry, from Maven Central. `StandIn` speaks as much of Confluent's
protocol as its clients need. It starts at once, can go down, and serves compiled Protobuf descriptors.
"""

import base64
import json
import re
import subprocess
import tarfile
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from tests import broker
from tests.deployment import wait_until

APICURIO_VERSION = "2.3.1.Final"  # the last that Maven Central has as a program


@contextmanager
def apicurio():
    """The address of its Confluent-compatible API. It keeps its schemas in memory."""
    home = broker.CACHE / f"apicurio-{APICURIO_VERSION}"
    if not home.exists():
        broker.CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=broker.CACHE) as work:
            artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO_VERSION}:tar.gz:all"
            broker._run("mvn", "-B", "-q", "dependency:copy", artifact, f"-DoutputDirectory={work}")
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                archive.extractall(Path(work, "app"), filter="data")
            with suppress(OSError):  # another run was first
                Path(work, "app").rename(home)
    (port,), jar = broker._free_ports(1), next(home.glob("*runner.jar"))
    listen = f"-Dquarkus.http.host={broker.HOST}", f"-Dquarkus.http.port={port}"
    url = f"http://{broker.HOST}:{port}/apis/ccompat/v6"

    def answers():
        assert process.poll() is None, "Apicurio has ended"
        with suppress(OSError), urlopen(f"{url}/subjects", timeout=30):
            return True

    command = ["java", "-XX:TieredStopAtLevel=1", "-Xmx400m", *listen, "-jar", jar]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(answers, "Apicurio", every_s=0.3)
            yield url
        finally:
            process.kill()


class StandIn:
    """A context manager. While `status` is set, it is the answer to all. `login` is "user:password"."""

    def __init__(self, login=None):
        self.status, self.asked = None, 0
        self._schemas, self._subjects = [], {}
        expected = login and f"Basic {base64.b64encode(login.encode()).decode()}"
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                registry.asked += 1
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if status := registry.status or (401 if self.headers["Authorization"] != expected else None):
                    answer = {"error_code": status, "message": "not now"}
                else:
                    status, answer = registry._answer(urlsplit(self.path).path, body and json.loads(body))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((broker.HOST, 0), Handler)
        self.url = f"http://{f'{login}@' if login else ''}{broker.HOST}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, posted):
        if found := re.fullmatch(r"/schemas/ids/(\d+)", path):
            if 0 < int(found[1]) <= len(self._schemas):
                return 200, self._schemas[int(found[1]) - 1]
            return 404, {"error_code": 40403, "message": "Schema not found"}
        if found := re.fullmatch(r"/subjects/([^/]+)(?:/versions(?:/(\d+))?)?", path):
            versions = self._subjects.setdefault(subject := unquote(found[1]), [])
            if posted and posted not in versions:
                self._schemas.append(posted)
                versions.append(posted)
            schema = posted or versions[int(found[2]) - 1]
            place = {"id": self._schemas.index(schema) + 1, "version": versions.index(schema) + 1}
            return 200, schema | place | {"subject": subject}
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


def client(url):
    from confluent_kafka.schema_registry import SchemaRegistryClient

    return SchemaRegistryClient({"url": url})


def _writer(serializer, subject):
    from confluent_kafka.serialization import MessageField, SerializationContext

    return lambda event: serializer(event, SerializationContext(subject, MessageField.VALUE))


def avro_writer(url, schema, subject="events"):
    """Turns dicts into framed Avro, for `Deployment.produce`. `schema` is a dict or a `Schema`."""
    from confluent_kafka.schema_registry.avro import AvroSerializer

    schema = json.dumps(schema) if isinstance(schema, dict) else schema
    options = {"subject.name.strategy.type": "TOPIC"}
    return _writer(AvroSerializer(client(url), schema, conf=options), subject)


def protobuf_writer(url, kind, subject="events"):
    """Turns messages of this class into framed Protobuf."""
    from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

    return _writer(ProtobufSerializer(kind, client(url), {"subject.name.strategy.type": "TOPIC"}), subject)


def record(name, **fields):
    """An Avro record whose fields are all optional."""
    listed = [{"name": key, "type": ["null", kind], "default": None} for key, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def message_classes(sources):
    """The top-level messages of some .proto texts, given by file name, as classes by full name."""
    import grpc_tools
    from google.protobuf import descriptor_pb2, message_factory
    from grpc_tools import protoc

    with tempfile.TemporaryDirectory() as work:
        for name, text in sources.items():
            Path(work, name).write_text(text)
        includes = f"-I{work}", f"-I{Path(grpc_tools.__file__).parent / '_proto'}"
        assert not protoc.main(["protoc", *includes, f"-o{work}/set", "--include_imports", *sources])
        files = descriptor_pb2.FileDescriptorSet.FromString(Path(work, "set").read_bytes()).file
    return message_factory.GetMessages(files)
