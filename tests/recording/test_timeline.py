import io
import json
from unittest.mock import patch

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from banditstream.formats.text import json_column
from banditstream.recording import lines, timeline
from tests.recording.folders import T0

quick = settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
names = st.sampled_from(["id", "ts", "x", '"ts":', "{", "\\"])
values = st.recursive(
    names | st.integers(T0, T0 + 9), lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner)
)


@quick
@given(
    name=st.integers() | st.text(min_size=1, max_size=5),
    ts=st.integers(10**11, 10**14 - 1),
    other=values,
    order=st.permutations(range(3)),
    separators=st.sampled_from([(",", ":"), (", ", ": "), (" , ", "  :  ")]),
    ascii_only=st.booleans(),
)
def test_a_line_is_labelled_as_a_json_decoder_reads_it(
    tmp_path, name, ts, other, order, separators, ascii_only
):
    fields = [("id", name), ("ts", ts), ("other", other)]
    line = json.dumps(dict(fields[at] for at in order), separators=separators, ensure_ascii=ascii_only)
    (tmp_path / "file").write_bytes(b"\n" + line.encode())
    (block,) = lines.read_lines(tmp_path / "file")
    assert block.labels.tolist() == [[ts, lines.keys_of(json_column([str(name)]))[0], 2]]


@quick
@given(times=st.lists(st.integers(T0, T0 + 20), max_size=150))
def test_lines_come_out_by_time_and_ties_in_the_files_order(tmp_path, times):
    written = [b'{"id":%d,"ts":%d}\n' % pair for pair in enumerate(times)]
    (tmp_path / "file").write_bytes(b"".join(written))
    with (
        patch.object(lines, "_BLOCK_BYTES", 200),
        patch.multiple(timeline, _RUN_BYTES=1200, _PAGE_BYTES=100, _MERGE_BYTES=200),
    ):
        cursor = timeline.Cursor(timeline.Timeline(lines.read_lines(tmp_path / "file"), io.BytesIO()))
        halves = [
            [v for piece in cursor.before(end) for v in piece.values()] for end in (T0 + 10, timeline.NEVER)
        ]
    assert halves[0] + halves[1] == sorted(written, key=lambda line: json.loads(line)["ts"])
    assert len(halves[0]) == sum(ts < T0 + 10 for ts in times)
