"""Open files and archives, and write them so that readers see all of the old content or all of the new."""

import gzip
import os
import secrets
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np

from banditstream.errors import InputError

# Each kind of NumPy archive that banditstream writes, and the member that only it has.
_MARKS = {"model": "header.npy", "policy": "banditnet.npy", "features": "conjoint_version.npy"}
_ZIP_START = b"PK\x03\x04"


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedIOBase]:
    """The file, unpacked if its name ends in .gz, and past any UTF-8 byte order mark."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if file.read(3) != b"\xef\xbb\xbf":
                file.seek(0)
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a complete gzip file: {error}") from None


def plain_or_gzip(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def looks_like_archive(path: Path) -> bool:
    """Whether the file was meant as a NumPy archive, even if it has lost its start or its end."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".npz" or file.read(4) == _ZIP_START or archive_kind(path) is not None


def archive_kind(path: Path) -> str | None:
    """Whether the file claims to be a "model", a "policy" or "features", of any version."""
    with path.open("rb") as file:
        try:
            members = zipfile.ZipFile(file).namelist()
        except Exception:  # see `open_arrays`
            return None
    return next((kind for kind, mark in _MARKS.items() if mark in members), None)


@contextmanager
def open_arrays(path: Path, kind: str, max_bytes: float = np.inf) -> Iterator[Mapping[str, Any]]:
    """The arrays of an archive of this kind, whose checksums hold. No pickle is loaded.

    Any failure, also in the block, becomes an `InputError` that names the file and the cause.
    """
    with path.open("rb") as file:
        try:
            start = file.read(4)
            if not zipfile.is_zipfile(file):
                cut = "it is cut short" if start == _ZIP_START else "it is not a NumPy archive"
                raise InputError(cut if start else "it is empty")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                assert arrays.zip is not None
                if sum(member.file_size for member in arrays.zip.infolist()) > max_bytes:
                    raise InputError(f"it unpacks to more than the limit of {max_bytes / 2**20:,.0f} MB")
                if (found := archive_kind(path)) != kind:
                    raise InputError(f"it is a {found} file" if found else f"it lacks {_MARKS[kind]}")
                # NumPy stops reading where a member's own header says, which may be before its checksum.
                if broken := arrays.zip.testzip():
                    raise InputError(f"it is damaged: {broken} fails its checksum")
                yield arrays
        except (
            Exception
        ) as error:  # zipfile, its codecs and NumPy raise a dozen unrelated types for bad bytes
            cause = error if isinstance(error, InputError) else f"it is damaged: {str(error) or repr(error)}"
            raise InputError(f"{path} is not a usable {kind} file: {cause}") from None


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder whose files move into `folder` if the block succeeds, and vanish if it fails."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as draft:
        yield Path(draft)
        for path in sorted(Path(draft).iterdir()):
            path.replace(folder / path.name)


def write_atomically(path: Path, content: bytes) -> None:
    """On any failure, what was at `path` stays as it was."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
