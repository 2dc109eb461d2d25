from support import made_up

from profiler_kit.reports import runs, terminal


def row_of(text, number):
    return next(line.split() for line in text.splitlines() if line.startswith(f"{number}  "))


def test_the_speed_up_follows_from_the_steps_beside_it():
    def result(slow_rounds, ms):
        """The machine takes twice as long in some rounds."""
        return made_up.result([ms * (2 if at < slow_rounds else 1) for at in range(9)], batch_size=4)

    run = made_up.run(result(4, 40), result(5, 30))
    text, found = terminal.render(runs.describe(run)), run.results[1].comparison
    assert run.results[1].step_ms.median == 60 and found.speedup > 1.2
    baseline, candidate = (float(row_of(text, number)[-4]) for number in (1, 2))
    assert (baseline, candidate) == (40, round(found.step_ms, 1)) == (40, round(40 / found.speedup, 1))
    assert "raw step time was 60.0 ms" in " ".join(text.split())


def test_long_values_get_short_labels_that_still_differ():
    paths = [f"/opt/{folder}/some/very/long/path/to/lib/libtcmalloc_minimal.so.4" for folder in "ab"]
    run = made_up.run(*(made_up.result(made_up.around(10), env={"LD_PRELOAD": path}) for path in paths))
    text = terminal.render(runs.describe(run))
    first, second = row_of(text, 1), row_of(text, 2)
    assert first[1] != second[1] and "minimal.so.4" in first[1] and (first[-1], second[-1]) == ("baseline", "same")
