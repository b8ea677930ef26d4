"""The files in docker/, checked without a container engine: by parsing, and as plain processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from confluent_kafka.admin import AclBinding, AdminClient
from numba.core.caching import UserProvidedCacheLocator

import banditstream
from banditstream.features.encoders import model_spec
from banditstream.operations.doctor import Doctor
from banditstream.settings import load_settings
from tests import broker
from tests.deployment import Deployment, wait_until

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
IMAGE_ENV = dict(pair.split("=") for pair in shlex.split(re.search(r"^ENV (.*)", DOCKERFILE, re.M)[1]))
SERVICES = yaml.safe_load((ROOT / "docker/compose.yml").read_text())["services"]
KAFKA = SERVICES.pop("kafka")
OBJECTS = list(yaml.safe_load_all((ROOT / "docker/kubernetes.yml").read_text()))
SETTINGS_TOML = OBJECTS[0]["data"]["settings.toml"]
PODS = {
    pod["containers"][0]["name"]: pod
    for each in OBJECTS
    if (pod := each.get("spec", {}).get("template", {}).get("spec"))
}


def test_the_image_is_not_root_and_copies_only_what_the_context_holds():
    assert int(re.findall(r"^USER (\d+)", DOCKERFILE, re.M)[-1]) > 0
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] == "!"}
    copies = [line.split()[1:-1] for line in re.findall(r"^COPY (?!--from).*", DOCKERFILE, re.M)]
    sources = {word for words in copies for word in words if not word.startswith("--")}
    assert sources == allowed and all((ROOT / source).exists() for source in sources)
    assert f" {json.loads(re.search('^ENTRYPOINT (.*)', DOCKERFILE, re.M)[1])[0]}\n" in DOCKERFILE


def test_compose_publishes_on_loopback_and_its_addresses_agree():
    assert KAFKA["image"] == f"apache/kafka:{broker.KAFKA_VERSION}"
    ports = [port for service in (KAFKA, *SERVICES.values()) for port in service.get("ports", [])]
    assert len(ports) == 4 and all(port.startswith("127.0.0.1:") for port in ports)
    advertised = re.findall(r"://([^,]+)", KAFKA["environment"]["KAFKA_ADVERTISED_LISTENERS"])
    assert KAFKA["ports"][0].rpartition(":")[0] in advertised
    for name, service in SERVICES.items():
        assert service["read_only"] and service["tmpfs"] == [str(Path(IMAGE_ENV["NUMBA_CACHE_DIR"]).parent)]
        settings = load_settings(None, IMAGE_ENV | service["environment"])
        assert settings.kafka.bootstrap_servers in advertised
        if "ports" in service:
            port = getattr(settings, name).port
            assert (
                service["ports"][0].endswith(f":{port}") and f":{port}/" in service["healthcheck"]["test"][-1]
            )


def test_the_pods_are_locked_down_and_fit_their_settings(tmp_path):
    (tmp_path / "settings.toml").write_text(SETTINGS_TOML)
    settings = load_settings(tmp_path / "settings.toml", IMAGE_ENV)
    assert model_spec(settings).context_dim and set(PODS) == {"topics", "worker", "serve", "sidecar"}
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    for name, pod in PODS.items():
        (container,) = pod["containers"]
        assert container["image"] == f"banditstream:{version}"
        assert pod["enableServiceLinks"] is False and pod["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert all("secretKeyRef" in variable["valueFrom"] for variable in container["env"])
        mounts = {Path(mount["mountPath"]) for mount in container["volumeMounts"]}
        assert mounts == {Path(container["args"][-1]).parent, Path(IMAGE_ENV["NUMBA_CACHE_DIR"]).parent}
        if name != "topics":
            assert container["ports"][0]["containerPort"] == getattr(settings, name).port
    limit = PODS["worker"]["containers"][0]["resources"]["limits"]["memory"]
    assert int(limit.removesuffix("Gi")) * 1024 >= settings.join.max_memory_mb + 1024


def move_kernels(cache, package, new_cache, new_package):
    """Copy what was compiled for a package, for its copy elsewhere. numba files kernels by their path."""
    named = UserProvidedCacheLocator.get_suitable_cache_subpath
    for module in package.rglob("__init__.py"):
        if (kernels := cache / named(module)).exists():
            moved = new_cache / named(new_package / module.relative_to(package))
            shutil.copytree(kernels, moved, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def image(request):
    """The image's /opt/banditstream, unwritable. It is kept between runs, to compile only what changed."""
    if sys.platform != "linux":
        pytest.skip("the entrypoint is written for Linux")
    folder = request.config.cache.mkdir("image")
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)
    package = folder / "lib/banditstream"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(Path(banditstream.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "bin").mkdir(exist_ok=True)
    shutil.copy(ROOT / "docker/entrypoint.sh", folder / "bin/entrypoint")
    (folder / "bin/banditstream").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m banditstream "$@"\n')
    if built := os.environ.get("TEST_IMAGE_KERNELS"):
        move_kernels(Path(built), Path(banditstream.__file__).parent, folder / "kernels", package)
    build = [sys.executable, "-B", ROOT / "docker/compile_kernels.py", folder / "kernels"]
    subprocess.run(build, check=True, env=os.environ | {"PYTHONPATH": str(package.parent)})
    subprocess.run(["chmod", "-R", "a+rx,a-w", folder], check=True)
    yield folder
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)


class Container(subprocess.Popen):
    """The entrypoint with the image's variables, and one writable folder in place of /tmp."""

    def __init__(self, image, scratch, arguments, env):
        scratch.mkdir(exist_ok=True)
        self.log, self.kernels = scratch.with_suffix(".log"), scratch / "kernels"
        here = {
            "PATH": f"{image}/bin:{os.defpath}",
            "PYTHONPATH": str(image / "lib"),
            "HOME": str(image),
            "NUMBA_CACHE_DIR": str(self.kernels),
            "NUMBA_DEBUG_CACHE": "1",
            "PYTHONUNBUFFERED": "1",
        }
        for server in ("WORKER", "SERVE", "SIDECAR"):
            here |= {f"BANDITSTREAM_{server}_HOST": "127.0.0.1", f"BANDITSTREAM_{server}_PORT": "0"}
        # Without its capabilities, root obeys file modes too.
        confined = [shutil.which("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)
        with self.log.open("w") as log:
            command = [*confined, image / "bin/entrypoint", *arguments]
            super().__init__(command, env=IMAGE_ENV | env | here, cwd=image, stdout=log, stderr=log)

    def __exit__(self, *_):
        self.kill()
        self.wait()

    @property
    def url(self):
        found = re.search(r'"url": "(.*?)"', self.log.read_text())
        return found and found[1]

    def get(self, path):
        """The body, or None while the server is not up or not ready."""
        assert self.poll() is None, self.log.read_text()[-3000:]
        try:
            with urllib.request.urlopen(self.url + path, timeout=30) as response:
                return response.read()
        except TypeError, OSError:
            return None

    def succeeds(self, stop=False):
        if stop:
            self.terminate()
        assert self.wait(120) == 0, self.log.read_text()[-3000:]


def test_the_entrypoint_names_the_fix_when_nothing_is_writable(image, tmp_path):
    (tmp_path / "root").mkdir(mode=0o555)
    with Container(image, tmp_path / "root", ["worker"], {}) as container:
        assert container.wait(60) == 1 and "mount a tmpfs at /tmp" in container.log.read_text()


def test_the_compose_services_run_without_compiling(image, kafka, tmp_path):
    with Deployment(kafka, tmp_path, None) as deployment, ExitStack() as stack:
        ours = {
            "BANDITSTREAM_KAFKA_BOOTSTRAP_SERVERS": kafka,
            "BANDITSTREAM_KAFKA_TOPIC_PREFIX": deployment.settings.kafka.topic_prefix,
            "BANDITSTREAM_SERVE_KEY": "what compose takes from the shell",
        }

        def up(name, replica=0, url=""):
            command = [word.replace("http://serve:8000", url) for word in SERVICES[name]["command"]]
            env = SERVICES[name]["environment"] | ours
            return stack.enter_context(Container(image, tmp_path / f"{name}{replica}", command, env))

        up("topics").succeeds()
        workers = [up("worker", replica) for replica in range(SERVICES["worker"]["deploy"]["replicas"])]
        server, sidecar = up("serve"), up("sidecar")
        services = server, *workers, sidecar
        wait_until(lambda: all(each.get("/readyz") for each in services), "healthy services")
        readers = up("readers", url=server.url)
        wait_until(
            lambda: json.loads(sidecar.get("/report"))["buckets"].get("learn", {}).get("clicks"),
            "clicks in the report",
        )
        for container in (readers, *services):
            container.succeeds(stop=True)
        for container in services:
            log = container.log.read_text()
            assert "data loaded from" in log and not re.findall("data saved to.*", log)
        assert not list(image.rglob("__pycache__"))


def grant_the_documented_acls(address, user):
    page = (ROOT / "docs/operations.md").read_text()
    rows = re.findall(r"^\| (Topic|Group|Transactional id) \| (.*?) \| (.*?) \|", page, re.M)
    acls = [
        AclBinding(
            kind.upper().replace(" ", "_"),
            name.removesuffix("*"),
            "PREFIXED" if name.endswith("*") else "LITERAL",
            f"User:{user}",
            "*",
            operation.upper().replace("CONFIGS", "_CONFIGS"),
            "ALLOW",
        )
        for kind, names, operations in rows
        for name in re.findall("`(.*?)`", names)
        for operation in operations.split(", ")
    ]
    admin = AdminClient({"bootstrap.servers": address})
    for future in admin.create_acls(acls).values():
        future.result()


@pytest.mark.long
def test_the_pods_run_over_sasl_with_the_documented_acls(image, cluster, tmp_path):
    authorizer = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with cluster(secure=True, properties=authorizer, heap_mb=384) as running, ExitStack() as stack:
        (tmp_path / "settings.toml").write_text(SETTINGS_TOML)
        secret = {key: running.secure_client[f"sasl.{key}"] for key in ("username", "password")}
        grant_the_documented_acls(running.address, secret["username"])
        ours = {
            "BANDITSTREAM_KAFKA_BOOTSTRAP_SERVERS": running.secure_address,
            "BANDITSTREAM_KAFKA_CLIENT_SSL_CA_LOCATION": running.secure_client["ssl.ca.location"],
        }

        def up(name):
            (spec,) = PODS[name]["containers"]
            secrets = secret | {"key": "a random key"}
            env = {each["name"]: secrets[each["valueFrom"]["secretKeyRef"]["key"]] for each in spec["env"]}
            arguments = [word.replace("/etc/banditstream", str(tmp_path)) for word in spec["args"]]
            return spec, stack.enter_context(Container(image, tmp_path / name, arguments, env | ours))

        up("topics")[1].succeeds()
        for spec, container in [up("worker"), up("serve"), up("sidecar")]:
            paths = [
                spec[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")
            ]
            wait_until(lambda: all(map(container.get, paths)), "the probes")  # noqa: B023
            container.succeeds(stop=True)
            assert secret["password"] not in container.log.read_text()
        client = {f"BANDITSTREAM_KAFKA_CLIENT_SASL_{key.upper()}": value for key, value in secret.items()}
        findings = list(Doctor(load_settings(tmp_path / "settings.toml", ours | client)).findings())
        assert findings[-1][:2] == ("model", "ok") and "fault" not in {each.level for each in findings}
