"""Avro and Protobuf values as JSON, through confluent-kafka's deserializers. Needs the `registry` extra.

Each value is read with the schema that it was written with, so a mapping sees fields come and go as they do
in JSON. Once made, a decoder never uses the network.
"""

import base64
import io
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from banditstream.errors import InputError

Decoder = tuple[Callable[[bytes], bytes], str]  # with text that holds the symbols of its enums
_MAIN = "schema.proto"
_IMPORT = re.compile(r"""(?:^|(?<=;))\s*import\s+(?:public\s+|weak\s+)?["']([^"']+)""", re.MULTILINE)
_encode = msgspec.json.Encoder(decimal_format="number").encode


def referenced(client: Any, schema: Any, found: dict[str, Any] | None = None) -> dict[str, Any]:
    """The schemas that this one needs, by name, each after those that it needs in turn."""
    found = {} if found is None else found
    for reference in schema.references or ():
        if reference.name not in found:
            other = client.get_version(reference.subject, reference.version, True, "serialized").schema
            referenced(client, other, found)[reference.name] = other
    return found


def _guarded(format: str, read: Callable[[bytes], Any]) -> Callable[[bytes], bytes]:
    def decode(value: bytes) -> bytes:
        try:
            return _encode(read(value))
        except Exception as error:  # the libraries raise all kinds on damaged bytes
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"the value is not {format} of its schema ({cause[:200]})") from None

    return decode


def avro(schema: Any, others: dict[str, Any]) -> Decoder:
    """In place of a registry's client, the deserializer gets one that has just these schemas."""
    every = (schema, *others.values())
    versions = {
        (reference.subject, reference.version): SimpleNamespace(schema=others[reference.name])
        for each in every
        for reference in each.references or ()
    }
    client: Any = SimpleNamespace(
        get_schema=lambda *_: schema,
        get_version=lambda subject, version, *_: versions[subject, version],
        config=dict,
    )
    return _guarded("Avro", AvroDeserializer(client)), "".join(each.schema_str for each in every)


def protobuf(schema: Any, others: dict[str, Any]) -> Decoder:
    """Raises `InputError` if the schemas are faulty."""
    files = _descriptors({name: each.schema_str for name, each in (*others.items(), (_MAIN, schema))})
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in files:
            pool.Add(file)
    except TypeError as error:
        raise InputError(str(error)) from None

    @cache
    def deserializer(indexes: tuple[int, ...]) -> Any:
        message = files[-1].message_type[indexes[0]]
        names = [files[-1].package, message.name]
        for index in indexes[1:]:
            message = message.nested_type[index]
            names.append(message.name)
        described = pool.FindMessageTypeByName(".".join(filter(None, names)))
        return ProtobufDeserializer(message_factory.GetMessageClass(described), {})

    def read(value: bytes) -> Any:
        frame = SchemaId("PROTOBUF")
        frame.from_bytes(io.BytesIO(value))
        return json_format.MessageToDict(
            deserializer(tuple(frame.message_indexes or ()))(value),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
            descriptor_pool=pool,
            unquote_int64_if_possible=True,
        )

    return _guarded("Protobuf", read), "".join(map(str, files))


def _descriptors(sources: dict[str, str]) -> list[Any]:
    """Every file that the last one needs, and then that one.

    Some registries give a compiled descriptor when asked, and others only the text. Either may import
    Google's and Confluent's own files without listing them, and their Python modules know those.
    """
    given, texts = {}, {}
    for name, source in sources.items():
        try:
            given[name] = descriptor_pb2.FileDescriptorProto.FromString(
                base64.b64decode(source, validate=True)
            )
            given[name].name = name
        except ValueError, DecodeError:
            texts[name] = source
    given |= _compiled(texts) if texts else {}
    return list(_with_imports(_MAIN, given, {}).values())


def _with_imports(name: str, given: dict[str, Any], files: dict[str, Any]) -> dict[str, Any]:
    if name not in files:
        file = given.get(name) or _built_in(name)
        for other in file.dependency:
            _with_imports(other, given, files)
        files[name] = file
    return files


def _built_in(name: str) -> Any:
    if name.startswith(("google/protobuf/", "google/type/")):
        with suppress(ImportError):
            __import__(name.removesuffix(".proto").replace("/", ".") + "_pb2")
    try:
        return descriptor_pb2.FileDescriptorProto.FromString(
            descriptor_pool.Default().FindFileByName(name).serialized_pb
        )
    except KeyError:
        raise InputError(f"it imports {name}, which it does not list among its references") from None


def _compiled(texts: dict[str, str]) -> dict[str, Any]:
    imported = {name for text in texts.values() for name in _IMPORT.findall(text)}
    known: dict[str, Any] = {}
    for name in sorted(imported - texts.keys()):
        _with_imports(name, {}, known)
    with tempfile.TemporaryDirectory() as work:
        folder, before, after = (Path(work, name) for name in ("sources", "known", "compiled"))
        for name, text in texts.items():
            if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
                raise InputError(f"it has a reference named {name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        before.write_bytes(descriptor_pb2.FileDescriptorSet(file=known.values()).SerializeToString())
        options = [f"-I{folder}", f"--descriptor_set_in={before}", f"-o{after}", "--include_imports", _MAIN]
        done = subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", *options], capture_output=True, text=True
        )
        if done.returncode == 1 and ".proto" in done.stderr:
            raise InputError(done.stderr.strip()[:300])
        done.check_returncode()
        return {
            file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(after.read_bytes()).file
        }
