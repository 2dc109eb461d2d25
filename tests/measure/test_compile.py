"""torch.compile for real. The graphs are tiny, and the shared launcher shares their cache."""

from support.program import codes


def test_compile_time_stands_apart_from_the_step(measure):
    run = measure(":mlp", compile="off,on,reduce-overhead", trace=True)
    eager, compiled, no_graphs = run.results
    assert [result.status for result in run.results] == ["ok"] * 3, compiled.traceback
    assert (eager.compile_s, compiled.applied["graphs"], compiled.numerics.ok) == (None, 1, True)
    assert compiled.compile_s * 1000 > compiled.step_ms.mean
    assert compiled.flops_per_step == eager.flops_per_step
    assert not {"setting_had_no_effect", "recompiled", "graph_breaks", "not_inspected"} & set(codes(compiled))
    assert "setting_had_no_effect" in codes(no_graphs)


def test_recompiling_and_the_fall_back_to_eager_are_found(measure):
    (result,) = measure(":recompiling", compile="on", warmup=0, steps=6).results
    assert result.applied["recompile_limit_hit"]
    assert "recompiled" in codes(result)
