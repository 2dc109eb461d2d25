"""Absurd input is refused with its limit, and other libraries' names for a precision keep their meaning."""

from functools import reduce
from pathlib import Path

import pytest

import profiler_kit
from profiler_kit import ProfkitError
from profiler_kit.core.options import read_options
from profiler_kit.measure.request.studies import read_request

pytestmark = pytest.mark.timeout(30)

PARTS = ".".join(["a"] * 100_000)
DEEP = "[" * 5000 + "]" * 5000
CIRCLE = []
CIRCLE.append(CIRCLE)

FILES = {
    "key": (f"{PARTS} = 1", "more than 32 parts"),
    "table": (f"[{PARTS}]", "more than 32 parts"),
    "quoted": ("arg = {" + " . ".join([r'"a\"b"', "'c'"] * 30_000) + " = 1}", "more than 32 parts"),
    "lists": (f"arg.x = {DEEP}", "more than 32 levels"),
    "tables": ("set = " + "{a.a.a = " * 100 + "1" + "}" * 100, "more than 32 levels"),
    "long list": (f"batch_size = {[1] * 200_000}", "more than 100,000 items"),
    "keys": ("[env]\n" + "".join(f"A{n} = [1, 2]\n" for n in range(20_000)), "more than 1,000 keys"),
    "configs": ("model = 'unet'\n[env]\n" + "".join(f"A{n} = [1, 2]\n" for n in range(999)), "at most 1,000"),
    "studies": ("".join(f"[study.a{n}]\n" for n in range(30_000)), "more than 1,000 studies"),
}
OPTIONS = {
    "lists": ({"arg": f"x={DEEP}"}, "more than 32 levels"),
    "objects": ({"arg": "x=" + '{"a":' * 5000 + "1" + "}" * 5000}, "more than 32 levels"),
    "after a quote": ({"arg": 'x={"a":"\\"","b":' + DEEP + "}"}, "more than 32 levels"),
    "baseline": ({"baseline": f"x={DEEP}"}, "more than 32 levels"),
    "from Python": ({"set": reduce(lambda inner, _: {"a": inner}, range(5000), 1)}, "more than 32 levels"),
    "circle": ({"tag": {"a": CIRCLE}}, "more than 32 levels"),
    "range": ({"batch_size": range(1, 10**30)}, "more than 100,000 items"),
    "commas": ({"threads": "1," * 200_000}, "more than 100,000 items"),
    "text": ({"name": "a" * 2_000_000}, "more than 1,000,000 characters"),
    "variable": ({"env": {"A": "a" * 200_000}}, "longer than 100,000 bytes"),
    "time": ({"time": "1" * 100_000 + "x"}, "must be a number"),
    "size": ({"memory_limit": "1" * 1000}, "must be a size"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_study_file(name):
    Path("study.toml").write_text(FILES[name][0])
    with pytest.raises(ProfkitError, match=FILES[name][1]):
        read_request({}, "study.toml")


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(name):
    with pytest.raises(ProfkitError, match=OPTIONS[name][1]):
        read_options("run", OPTIONS[name][0])


def test_where():
    with pytest.raises(ProfkitError, match="more than 32 levels"):
        profiler_kit.list_runs(where={"name": CIRCLE})


@pytest.mark.parametrize(("argument", "said"), [("caf\udce9", "not UTF-8"), ("a\0b", "NUL")])
def test_an_argument_that_a_trial_cannot_be_given(argument, said):
    Path("train.py").touch()
    with pytest.raises(ProfkitError, match=said):
        profiler_kit.run(script="train.py", arguments=[argument], mlflow=False)


def test_the_deepest_value_that_is_allowed():
    assert str(read_options("run", {"arg": "x=" + "[" * 31 + "]" * 31})["arg"]["x"]) == "[" * 32 + "]" * 32


def test_lightnings_precisions():
    spelled = {"bf16-mixed": "bf16", "16-mixed": "fp16", 16: "fp16", "32-true": "fp32", 32: "fp32"}
    spelled |= {"16-true": "fp16-true", "bf16-true": "bf16-true", "BF16_Mixed": "bf16"}
    assert read_options("run", {"precision": list(spelled)})["precision"] == list(spelled.values())


@pytest.mark.parametrize("unknown", ["64-true", "fp64", "fp8", "bf16-mix", "transformer-engine"])
def test_no_hint_leads_to_another_precision(unknown):
    with pytest.raises(ProfkitError) as raised:
        read_options("run", {"precision": unknown})
    assert raised.value.hint.startswith("Choose from")
