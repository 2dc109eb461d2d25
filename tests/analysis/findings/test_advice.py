"""Advice fits the command in use."""

import re

import pytest
from support.traces import host, mark, write

from profiler_kit.analysis.trace_files import explained
from profiler_kit.traces.reading import read_trace

COSTLY = [
    mark("ProfilerStep#1", 0, 1010),
    host("aten::contiguous", 0, 300),
    host("aten::copy_", 0, 299, **{"Input type": ["float", "float", "Scalar"]}),
    host("aten::_to_copy", 300, 300),
    host("aten::copy_", 300, 299, **{"Input type": ["c10::Half", "float", "Scalar"]}),
    mark("Optimizer.step#Adam.step", 600, 400),
    host("aten::mul_", 600, 400),
]
CONVOLUTION = host("aten::convolution", 1000, 10)


@pytest.mark.parametrize(
    ("command", "options"), [("run", ["--memory-format", "--precision", "--optimizer"]), ("watch", []), ("analyze", [])]
)
def test_only_run_is_told_of_its_options(tmp_path, command, options):
    findings = explained(read_trace(tmp_path / write([*COSTLY, CONVOLUTION])), "", command).findings
    assert [finding.code for finding in findings] == ["layout_conversions", "dtype_conversions", "heavy_optimizer"]
    assert re.findall(r"--[a-z-]+", " ".join(finding.message for finding in findings)) == options
    assert ("fused=True" in findings[2].message) == (command != "run")


def test_a_model_without_convolutions_is_offered_no_other_layout(tmp_path):
    finding = explained(read_trace(tmp_path / write(COSTLY)), "", "run").findings[0]
    assert finding.code == "layout_conversions" and "memory-format" not in finding.message


def test_no_cure_is_offered_for_what_the_trace_does_not_have(tmp_path):
    cast = host("aten::copy_", 300, 299, **{"Input type": ["float", "double", "Scalar"]})
    events = [*COSTLY[:4], cast, mark("Optimizer.step#RMSprop.step", 600, 400), COSTLY[-1]]
    findings = explained(read_trace(tmp_path / write(events)), "", "watch").findings
    assert [finding.code for finding in findings][1:] == ["dtype_conversions", "heavy_optimizer"]
    assert not re.search("fused|Mixed precision|bfloat16", " ".join(finding.message for finding in findings))
