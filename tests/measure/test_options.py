import dataclasses

import msgspec
import pytest
from hypothesis import given, strategies as st

from profiler_kit.core.axes import AXES
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.options import GROUPS, read_options
from profiler_kit.measure.request.study import KEYED_AXES, RunOptions


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ({"precision": ["FP32, bf16_True", "16-Mixed"]}, {"precision": ["fp32", "bf16-true", "fp16"]}),
        ({"Memory-Format": "NHWC,nchw"}, {"memory_format": ["channels_last", "channels_first"]}),
        ({"channels_last": True}, {"memory_format": ["channels_last"]}),
        ({"compile": "off,On,Max_Autotune"}, {"compile": ["off", "on", "max-autotune"]}),
        ({"batch_size": "8, Reference,max"}, {"batch_size": [8, "reference", "max"]}),
        ({"arg": ["depth=2,4", "sizes=[1,2]"]}, {"arg": {"depth": [2, 4], "sizes": [[1, 2]]}}),
        ({"arg": ["bias=False", "rate=1e-3", "x='a,b'"]}, {"arg": {"bias": [False], "rate": [0.001], "x": ["a,b"]}}),
        ({"env": "OMP_PLACES=cores,007"}, {"env": {"OMP_PLACES": ["cores", "007"]}}),
        ({"input_shape": "3x64x64"}, {"input_shape": (3, 64, 64)}),
        ({"fail_slower": "5%", "tolerance": "0.5%"}, {"fail_slower": 0.05, "tolerance": 0.005}),
        ({"memory_limit": "1.5 GiB"}, {"memory_limit": 3 << 29}),
        ({"time": "2m", "timeout": "1.5 H"}, {"time": 120, "timeout": 5400}),
        ({"time": "1min 30s", "timeout": "90"}, {"time": 90, "timeout": 90}),
        ({"time": "500ms", "timeout": "1e2s"}, {"time": 0.5, "timeout": 100}),
        ({"compile": [False, True]}, {"compile": ["off", "on"]}),
        ({"no_trace": True}, {"trace": False}),
    ],
)
def test_reads_what_people_type(typed, read):
    assert read_options("run", typed) == read


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ({"memory_format": "chanels_last"}, "Did you mean channels_last"),
        ({"precison": "bf16"}, "Did you mean precision"),
        ({"device": "gpu"}, "Choose from cpu, cuda"),
        ({"fit": "8GB"}, "run takes no --fit"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": "2.5"}, "whole number"),
        ({"time": "nan"}, "must be a number"),
        ({"time": "0m"}, "at least"),
        ({"arg": "depth"}, "KEY=VALUE"),
        ({"fail_slower": 0.05}, "Write 5% or 0.05%"),
        ({"input_shape": "3,,4"}, "must be a number"),
    ],
)
def test_names_the_mistake(typed, said):
    with pytest.raises(ProfkitError, match=said):
        read_options("run", typed)


def test_every_option_has_its_field_and_every_field_of_a_plan_or_run_its_option():
    def names(target):
        return {row.field_name or row.name for rows in GROUPS.values() for row in rows if row.goes_to == target}

    assert names("plan") == set(Plan.__struct_fields__) - {"default_time", "sequential"}  # No option sets these.
    assert names("run") == {field.name for field in dataclasses.fields(RunOptions)}
    assert names("axes") == AXES.keys() and names("axes") | names("config") < set(Config.__struct_fields__)


@given(st.sampled_from([*AXES, *KEYED_AXES, "time", "input_shape", "baseline", "memory_limit"]), st.text())
def test_any_text_is_refused_with_a_message_or_read_into_values_that_can_be_stored(name, text):
    try:
        read = read_options("run", {name: text})[name]
    except ProfkitError as error:
        read = error.message
    assert read and msgspec.msgpack.decode(msgspec.msgpack.encode(read)) == msgspec.to_builtins(
        list(read) if name == "input_shape" and isinstance(read, tuple) else read
    )
