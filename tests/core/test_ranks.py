import pytest
from support.made_up import block

from profiler_kit.core import ranks
from profiler_kit.core.measurement import GpuSample, Memory, Totals
from profiler_kit.core.ranks import RankSteps


@pytest.mark.parametrize(
    ("waiting", "late", "lag"),
    [
        ({"forward": 5, "communication": 68, "other": 15}, {"forward": 85, "communication": 3}, 65),  # Rank 0 logs.
        ({"forward": 45, "communication": 3}, {"data": 40, "forward": 5, "communication": 3}, 40),  # With buffers.
    ],
)
def test_the_slowest_rank_is_the_one_that_the_other_waits_for(waiting, late, lag):
    assert (ranks.slowest([waiting, late]), ranks.slowest([late, waiting])) == ((1, lag), (0, lag))


def test_a_trials_ranks_give_the_slowest_ones_steps_and_all_ranks_work():
    def rank(ms, watts, rss_bytes):
        gpu = GpuSample(power_w=watts, energy_j=10 * watts)
        return RankSteps([block([ms] * 2, gpu=gpu, samples=8, cpu_s=1.0, other_cpu_s=1.5)], Memory(rss_bytes=rss_bytes))

    slowest, ((merged,), memory, _) = ranks.merge([rank(10, 100, 900), rank(20, 300, 700)])
    assert (slowest, merged.step_ms(), merged.samples, memory.rss_bytes) == (1, [20, 20], 16, 900)
    assert (merged.gpu, merged.cpu_s, merged.other_cpu_s) == (GpuSample(power_w=400, energy_j=4000), 2.0, 0.5)


def test_each_block_of_a_watched_rank_gets_the_others_power_at_about_its_time():
    def rank(ms, *readings):
        blocks = [block([ms], ended_at=at, gpu=GpuSample(power_w=watts)) for at, watts in readings]
        return RankSteps(blocks, Memory(rss_bytes=1), Totals(steps=1, phase_ms={"forward": ms}))

    _, merged = ranks.merge([rank(20, (1, 100), (5, 100), (9, 100)), rank(10, (2, 10), (4, 20), (6, 30))])
    assert [each.gpu.power_w for each in merged.blocks] == [110, 130, 130]


@pytest.mark.parametrize(("others_samples", "total"), [(300, 100 * (4 + 6)), (None, None)])
def test_watched_ranks_add_up_by_the_step_or_give_no_total(others_samples, total):
    def rank(ms, steps, samples, kept, energy_j):
        totals = Totals(steps=steps, phase_ms={"forward": ms * steps}, samples=samples)
        return RankSteps([block([ms] * kept, energy_j=energy_j)], Memory(rss_bytes=1), totals)

    _, ((merged,), _, totals) = ranks.merge([rank(20, 100, 400, 2, 10.0), rank(10, 50, others_samples, 4, 12.0)])
    assert (totals.steps, totals.samples, merged.energy_j) == (100, total, 10 + 6)
