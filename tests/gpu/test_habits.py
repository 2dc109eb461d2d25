"""Scripts that use a card in other ways than the plain loop does."""

from pathlib import Path

from support.program import SCRIPTS

import profiler_kit
from profiler_kit.measure.commands import doctor

PRODUCT = 2 * 8 * 64 * 64


def watch(habit, **options):
    options |= {"mlflow": False, "trace": False, "peak_flops": "1e15", "peak_bandwidth": "1e12"}
    (result,) = profiler_kit.watch(SCRIPTS / "gpu_habits.py", [habit], **options).results
    assert result.status == "ok", result.message
    return result


def test_the_replicas_of_data_parallel_run_in_bf16_and_are_counted():
    result = watch("replicas", precision="bf16")
    assert (Path("dtypes").read_text(), result.flops_per_step) == ("torch.bfloat16", 5 * PRODUCT)
    assert "need an autocast within Sequential.forward" in result.recipe[-1]


def test_an_offloaded_optimizer_is_on_the_card_and_other_is_not_the_wait_for_forward():
    result = watch("offloading")
    assert (result.config.device, result.phase_ms["forward"] > 50) == ("cuda:0", True)
    parts = {name.split()[0]: ms for name, ms in result.phase_parts_ms["other"].items()}
    assert parts["write_log"] > 3 * parts.get("read_loss", 0)


def test_a_script_can_add_up_gradients_under_cuda_graphs():
    result = watch("accumulating", compile="reduce-overhead")
    assert result.flops_per_step == 2 * 5 * PRODUCT and "weight.grad must be cloned" in result.recipe[-1]


def test_doctor_compiles_for_the_card_and_says_what_a_failure_may_need(session_launchers):
    assert {check.name: check.status for check in doctor._framework(session_launchers)}["triton"] == "ok"
    failed = doctor._triton(session_launchers, "cuda:99")
    assert failed.status == "note" and "C compiler" in failed.detail


def test_waits_have_their_line_and_empty_cache_is_not_charged_for_queued_work():
    result = watch("waiting")
    lines = (SCRIPTS / "gpu_habits.py").read_text().splitlines()
    waits = {(lines[each.place.line - 1].strip(), each.count) for each in result.facts.mistakes.gpu_waits}
    assert waits == {("loss.item(), bool(loss)", 2)}
    calls = [call for block in result.trials[0].blocks for call in block.calls]
    assert sum(call.count for call in calls) == 3 and min(call.ms / call.count for call in calls) < 25
