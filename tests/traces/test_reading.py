import gzip
import json
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from support.program import codes
from support.traces import explain, gpu_step, host, write

from profiler_kit import ProfkitError, analyze
from profiler_kit.reports import terminal, trace_report
from profiler_kit.traces import reading
from profiler_kit.traces.reading import read_trace
from profiler_kit.traces.to_xspace import to_xspace

FIVE = [host(f"op{index}", 100 * index, 10, note="plain") for index in range(5)]
TEXT = json.dumps({"traceEvents": FIVE, "distributedInfo": {"rank": 3}}, indent=1).encode()

# Each example overwrites the one file.
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)


def read(data, name="trace.json", block=reading.BLOCK_BYTES):
    Path(name).write_bytes(data)
    with mock.patch.object(reading, "BLOCK_BYTES", block):
        return read_trace(Path(name))


def slices(trace):
    return sorted((trace.names[n], int(e - s)) for n, s, e in zip(trace.name, trace.start, trace.end, strict=True))


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        gzip.compress(TEXT),
        b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"),
        b"\n" + json.dumps(FIVE).encode(),
        json.dumps(FIVE)[:-1].encode() + b",\n",
        json.dumps({"traceEvents": [*FIVE, {}], "deviceProperties": [{"name": "a"}, {"name": "b"}]}).encode(),
        json.dumps([event | {"ts": str(event["ts"]), "args": None} for event in FIVE]).encode(),
        json.dumps([e | side for e in FIVE for side in ({"ph": "B"}, {"ph": "E", "ts": e["ts"] + 10})]).encode(),
        TEXT.replace(b'"note": "plain"', b'"correlation": 18446744073709551615, "x": 99999999999999999999999'),
    ],
    ids=["object", "gzip", "windows", "array", "open array", "trailer", "text times", "begin and end", "huge numbers"],
)
def test_every_container_gives_the_same_events(data):
    trace = read(data)
    assert (slices(trace), trace.dropped, trace.damage) == ([(f"op{index}", 10_000) for index in range(5)], 0, [])


@pytest.mark.parametrize(
    ("damaged", "name"),
    [
        (b'say "hi", ok', 'say "hi", ok'),
        (rb"C:\code\x.py", r"C:\code\x.py"),
        (b"two\nlines", "two\nlines"),
        (b"byte\xff", "byte\ufffd"),
    ],
)
@pytest.mark.parametrize("victim", [b"op0", b"op2", b"op4"])
def test_a_damaged_name_is_repaired(victim, damaged, name):
    trace = read(TEXT.replace(victim, damaged))
    assert (len(trace.start), trace.repaired, trace.dropped, name in trace.names) == (5, 1, 0, True)
    assert trace.fact("distributedInfo", "rank") == 3


@pytest.mark.parametrize(
    "damage",
    [(b'"ts": 200', b'"ts": 2#0'), (b'"ts": 200', b'"ts": NaN'), (b'"ts": 200', b'"ts": 1e300'), (b'"op2"', b"\0" * 9)],
)
def test_an_event_without_sound_times_is_dropped_and_counted(damage):
    read(TEXT.replace(*damage))
    (found,) = analyze("trace.json").traces
    assert (found.dropped_events, len(found.operators), codes(found)) == (1, 4, ["trace_damaged"])


def test_a_cut_off_gzip_gives_what_can_be_unpacked():
    events = [host(f"op{index * 7919}", index, 1) for index in range(5000)]
    packed = gzip.compress(json.dumps({"traceEvents": events}).encode())
    trace = read(packed[: len(packed) // 2])
    assert 2000 < len(trace.start) < 3000
    assert any("cut off" in note for note in trace.damage)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "empty"),
        (b"step,ms\n1,2", "no list of trace events"),
        (b'{"traceEvents": []}', "no event"),
        (b"[1, 2, 3]", "no event"),
        (b'{"schema_version":1,"id":"x"}', "stored run"),
        (b'{"traceEvents": [{"args": ' + b'{"a":' * 100_000, "nested too deeply"),
        pytest.param(
            gzip.compress(b'{"traceEvents": [{"name": "' + b"x" * (40 << 20), 1),
            "no whole event",
            marks=pytest.mark.slow,
        ),
        (b"\n\xff\xff\x12garbage", "damaged or cut-off XSpace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_trace_is_refused_with_the_file_and_the_cause(data, said, cli):
    Path("odd.json").write_bytes(data)
    done = cli("analyze", "odd.json")
    assert (done.code, done.out, "odd.json" in done.err, said in done.err) == (2, "", True, True), done.err


def test_a_bomb_is_refused_by_its_start():
    member = gzip.compress((json.dumps(host("x", 0, 1, pad="x" * 100_000)) + ",").encode() * 200)
    with pytest.raises(ProfkitError, match="unpacks to over 16 GB"):
        read(gzip.compress(b"[") + member * 1000)


names = st.text() | st.sampled_from(['"}, {"ph": "X"', "],", "\\", '"traceEvents": ['])
anything = st.recursive(
    st.none() | st.integers() | names, lambda inner: st.lists(inner) | st.dictionaries(names, inner)
)
nested = st.lists(st.fixed_dictionaries({"name": names}), max_size=3)
events = st.lists(
    st.builds(host, names, st.integers(0, 10**6), st.integers(0, 10**4), extra=anything, frames=nested), min_size=1
)


@reusing_the_folder
@given(events, st.integers(64, 900), st.sampled_from([None, 1]), st.booleans())
def test_sound_json_is_read_whole_wherever_the_blocks_end(events, block, indent, ascii_only):
    trace = read(json.dumps({"traceEvents": events}, indent=indent, ensure_ascii=ascii_only).encode(), block=block)
    assert slices(trace) == sorted((event["name"], 1000 * event["dur"]) for event in events)
    assert (trace.dropped, trace.repaired, trace.damage) == (0, 0, [])


@reusing_the_folder
@given(st.integers(TEXT.index(b"op1"), TEXT.index(b"]")), st.integers(64, 900))
def test_a_cut_keeps_every_whole_event_and_says_so(cut, block):
    trace = read(TEXT[:cut], block=block)
    assert len(trace.start) == TEXT[:cut].count(b"\n  }") + trace.repaired  # Whole but for its last brace.
    assert any("cut off" in note for note in trace.damage)


STEP = json.dumps({"traceEvents": gpu_step()}).encode()


@reusing_the_folder
@given(st.data())
def test_any_damage_gives_figures_or_a_clear_error(data):
    whole = bytearray(STEP)
    for at in data.draw(st.lists(st.integers(0, len(whole) - 30), min_size=1, max_size=4)):
        whole[at : at + data.draw(st.integers(0, 5))] = data.draw(
            st.binary(max_size=3) | st.sampled_from([b'"', b"e9"])
        )
    Path("trace.json").write_bytes(whole)
    try:
        analysis = analyze("trace.json")
    except ProfkitError as error:
        said = error.message
    else:
        assert all(gpu.busy_ms <= gpu.span_ms for gpu in analysis.traces[0].devices)
        said = terminal.render(trace_report.describe(analysis, 8))
    assert "trace.json" in said


def test_xspace_has_a_plane_for_each_device_and_reads_back():
    two = [*gpu_step(), gpu_step()[7] | {"pid": 1}]
    before = explain(two)
    Path("host.xplane.pb").write_bytes(to_xspace(read_trace(Path(write(two))), "host"))
    (after,) = analyze("host.xplane.pb").traces
    assert [(gpu.name, gpu.busy_ms) for gpu in after.devices] == [("GPU 0", 0.75), ("GPU 1", 0.3)]
    assert (after.steps, after.kernels) == (1, before.kernels)
    assert {op.name: op.self_ms for op in after.operators} == {op.name: op.self_ms for op in before.operators}
