"""Tell a log's format from its first bytes, or from what its folder holds."""

import re
from pathlib import Path

from banditstream.errors import InputError
from banditstream.features.drops import some
from banditstream.files import open_bytes, plain_or_gzip

ITEMS = "item_context.csv"
# Also below a title, so that the error is that line's and not some table's.
_JSON = re.compile(rb'(\[\s*)?{|([^\n,;\t|]*\n){1,5}{"')
_R6 = re.compile(rb"(?im)^\d+\s[^\n]*\|user")
_DSJSON = re.compile(rb'"(_label_\w+|_outcomes|_multi|EventId)"\s*:')
_OUTCOME = re.compile(rb'"rewards"\s*:')
# A probability tells a label from a time of day in a table.
_VW_LABEL = rb"(\d+ +)*\d+:[-+.\de]+:(1(\.0*)?|0?\.\d+|[\d.]+e-\d+)\b[^|\n]*"
_VW = re.compile(rb"(^|[\r\n]) *((ccb )?shared\s+|%s)\|" % _VW_LABEL)
_PART = re.compile(r"(?i).*\.(parquet|parq|pq)|part[-._].*\.(csv|tsv)(\.gz)?")


def recognise(path: Path) -> str:
    """Raises `InputError` for a folder that holds no log."""
    if path.is_dir():
        return _folder_format(path)
    with open_bytes(path) as file:
        head = file.read(1 << 16).lstrip()
    if _JSON.match(head):
        return "dsjson" if _DSJSON.search(head) and not _OUTCOME.search(head) else "outcomes"
    if _VW.search(head) or ".vw" in path.suffixes:
        return "vw"
    return "r6" if _R6.search(head[:4096]) else "table"


def _folder_format(folder: Path) -> str:
    if (folder / ITEMS).exists():
        return "obd"
    if plain_or_gzip(folder, "outcomes.jsonl"):
        return "outcomes"
    refuse_campaigns(folder)
    if table_parts(folder):
        return "table"
    raise InputError(
        f"{folder} has no outcomes.jsonl, which `banditstream record` and `replay` write, and no Parquet "
        f"parts. To read other files in it, name them, as in {folder}/*.csv"
    )


def refuse_campaigns(folder: Path) -> None:
    """Raises `InputError` for a folder above Open Bandit campaigns, whose items and policies differ."""
    found = [str(path.parent) for depth in (1, 2) for path in sorted(folder.glob("*/" * depth + ITEMS))]
    if found:
        raise InputError(
            f"{folder} holds Open Bandit campaigns, each a log of its own. Name one: {some(found)}"
        )


def table_parts(folder: Path) -> list[Path]:
    """The files of a table saved in parts, with part 2 before part 10. Names from . or _ on are not data."""

    def order(path: Path) -> list[int | str]:
        return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"(\d+)", str(path)))]

    paths = (path for path in folder.rglob("*") if _PART.fullmatch(path.name) and path.is_file())
    data = (path for path in paths if not any(name[0] in "._" for name in path.relative_to(folder).parts))
    return sorted((path for path in data if path.stat().st_size), key=order)
