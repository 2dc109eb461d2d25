import pytest
from msgspec import structs
from support import made_up

from profiler_kit.core.facts import Place, from_applied
from profiler_kit.core.measurement import Block, TimedCalls
from profiler_kit.core.search import Tuning
from profiler_kit.measure.policies.space import Cpu, settings_to_try

CPU = Cpu(cores=8, has_bf16=False, allocators=["retain", "tcmalloc"])


def settings(machine=CPU, data_ms=0.0, faults=0, applied=None, tuning=None, seen=None, ranks=None, **config):
    phases = {"forward": [3.0], "backward": [6.0], "update": [1.0]} | ({"data": [data_ms]} if data_ms else {})
    block = Block(phase_ms=phases, page_faults=faults, system_s=faults / 1e6, wall_s=0.01, cpu_s=0.01, **seen or {})
    baseline = structs.replace(
        made_up.measurement([made_up.trial([block])], **{"threads": 8} | config), facts=from_applied(applied or {})
    )
    return settings_to_try(baseline, machine, Tuning(time_s=60, **tuning or {}), ranks)


def tried(*args, **kwargs):
    return [(each.name, each.value) for each in settings(*args, **kwargs)]


def names(*args, **kwargs):
    return {name for name, _ in tried(*args, **kwargs)}


def test_only_what_can_matter_is_tried():
    assert names() == {"compile", "optimizer", "threads", "allocator"}
    assert names(CPU._replace(has_bf16=True), applied={"layouts": {"channels_first": 3}}) - names() == {
        "precision",
        "memory_format",
    }


WORKERS = {"num_workers": 2, "epoch_batches": 10}
WAIT = {"place": {"file": "train.py", "line": 1}}
EAGER = {"place": None, "calls": 1, "kernel_ms": 3.0, "library": "transformers"}


@pytest.mark.parametrize(
    ("setting", "costly", "cheap"),
    [
        (
            ("anomaly_detection", "off"),
            *(
                {"applied": {"anomaly_detection": {"place": None, "stacks_ms": ms, "checks_ms": 0, "checks": 0}}}
                for ms in (3, 0.01)
            ),
        ),
        (("gc_collect", "off"), *({"seen": {"calls": [TimedCalls("gc_collect", None, 2, ms)]}} for ms in (3, 0.01))),
        (("empty_cache", "off"), *({"seen": {"calls": [TimedCalls("empty_cache", None, 2, ms)]}} for ms in (3, 0.01))),
        (("gc_freeze", "on"), *({"seen": {"collecting_ms": ms}} for ms in (1.0, 0.01))),
        (("deterministic_fill", "off"), {"applied": {"fills_new_tensors": True}}, {}),
        (("persistent_workers", "on"), *({"applied": WORKERS | {"epoch_start_ms": ms}} for ms in (90.0, 0.1))),
        (("prefetch_factor", 8), *({"applied": WORKERS, "data_ms": ms} for ms in (2.0, 0.01))),
        (("opencv_threads", 0), *({"applied": WORKERS | {"opencv_threads": count}} for count in (8, 1))),
        (("pin_memory", "on"), *({"applied": WORKERS | {"copies_to_gpu": {"pageable_bytes": n}}} for n in (10**7, 9))),
        (
            ("pin_memory", "on"),
            *(
                {"applied": WORKERS | {"copies_to_gpu": {"blocking": 2}, "gpu_waits": [WAIT | {"count": n}]}}
                for n in (2, 3)
            ),
        ),
        (("attention", "sdpa"), *({"applied": {"written_attention": EAGER | {"written_ms": ms}}} for ms in (3.0, 0.3))),
    ],
)
def test_a_scripts_waste_is_tried_only_where_the_baseline_shows_it(setting, costly, cheap):
    assert setting in tried(script="file", **costly)
    assert setting[0] not in names(script="file", **cheap) | names(**costly)


def test_a_cost_that_a_larger_one_hides_is_tried_after_it():
    anomaly = {"anomaly_detection": {"place": None, "stacks_ms": 0.05, "checks_ms": 0, "checks": 0}}
    found = tried(script="file", applied=anomaly, seen={"calls": [TimedCalls("gc_collect", None, 2, 9.8)]})
    assert found[0] == ("gc_collect", "off") and ("anomaly_detection", "off") in found
    assert "anomaly_detection" not in names(script="file", applied=anomaly)
    assert "optimizer" in names(script="file", data_ms=200.0, applied={"num_workers": 0})


def test_a_script_without_the_weights_of_a_convolution_gets_no_layout():
    found = ["memory_format" in names(script="file", ranks=ranks) for ranks in ([1, 2], [3], [1, 4], None)]
    assert found == [False, False, True, True]


def test_workers_begin_at_a_modest_count_and_none_are_tried_where_their_start_costs():
    assert tried(CPU._replace(cores=2), data_ms=150.0, applied={"num_workers": 0})[0] == ("workers", 4)
    found = [("workers", 0) in tried(script="file", applied=WORKERS | {"epoch_start_ms": ms}) for ms in (90.0, 0.1)]
    assert found == [True, False]


@pytest.mark.parametrize(("device", "pairs"), [("cpu", [(1, 1)]), ("cuda", [])])
def test_workers_and_threads_share_the_cores_of_a_cpu(device, pairs):
    found = settings(CPU._replace(cores=2), data_ms=10.0, applied={"num_workers": 0}, threads=2, device=device)
    assert [(each.value, each.with_threads) for each in found if each.with_threads] == pairs


def test_empty_cache_in_a_loop_on_a_gpu_is_tried_though_the_call_shows_no_time():
    seen = {"calls": [TimedCalls("empty_cache", Place("train.py", 9), 2, 0.0)]}
    assert "empty_cache" in names(script="file", device="cuda", seen=seen) - names(script="file", seen=seen)


def test_a_gpu_has_its_own_settings():
    found = tried(device="cuda", applied={"layouts": {"channels_first": 3}, "cudnn.benchmark": False})
    assert {("set.cudnn.benchmark", True), ("precision", "tf32"), ("compile", "reduce-overhead")} <= set(found)
    assert not {"threads", "allocator", "attention"} & dict(found).keys()
    found = tried(device="cuda", applied={"attention_kernels": {"flash": 6}})
    assert [value for name, value in found if name == "attention"] == ["cudnn"]


@pytest.mark.parametrize(
    ("baseline", "first"),
    [({"faults": 4000}, ("allocator", "tcmalloc")), ({"data_ms": 30.0, "applied": {"num_workers": 0}}, ("workers", 8))],
)
def test_what_the_baseline_loses_most_to_goes_first(baseline, first):
    assert tried(**baseline)[0] == first


def test_one_value_is_held_and_a_list_is_all_that_is_tried():
    found = tried(tuning={"given": {"compile": [], "threads": [3], "batch_size": [8, 16]}})
    assert sorted(each for each in found if each[0] not in ("optimizer", "allocator")) == [
        ("batch_size", 8),
        ("batch_size", 16),
        ("threads", 3),
    ]


def test_what_a_script_has_chosen_itself_is_not_tried():
    script = {"device": "cuda", "script": "file"}
    in_use = ["precision", "memory_format", "compile", "optimizer"]
    assert names(**script) - names(**script, applied={"in_use": in_use}) == set(in_use)
    assert ("precision", "tf32") not in tried(**script, applied={"matmul_precision": "high"})


def test_exact_keeps_the_precision():
    assert names(device="cuda") - names(device="cuda", tuning={"exact": True}) == {"precision"}


def test_a_keras_script_gets_only_what_needs_no_patching():
    assert names(framework="tensorflow", script="file") == {"threads", "allocator"}
    assert ("compile", "xla") in tried(framework="tensorflow", compile="on")
