"""What to say about a search: the answer on one screen, and the table of all that was tried."""

import math

from profiler_kit.analysis.findings import mistakes
from profiler_kit.analysis.search import gains_in_turn, speed_against_leader
from profiler_kit.core.config import varying
from profiler_kit.core.result import Result, Run
from profiler_kit.core.search import Changes, Setting, Tried, Tuning, changes_training, computation, is_checked, label
from profiler_kit.reports import coverage, lines, side_by_side, wall_time
from profiler_kit.reports.document import ALWAYS, VERBOSE, Bar, Items, KeyValues, Paragraph, Part, Table, as_detail
from profiler_kit.reports.findings import ADVICE
from profiler_kit.reports.numerics import what_agrees
from profiler_kit.reports.recommendation import how_to_apply
from profiler_kit.reports.text import DASH, duration, figure, joined, scaled

WARNINGS = (
    "noisy_machine", "concurrent_run", "throttled", "loss_not_finite", "updates_skipped", "setting_had_no_effect",
    "data_differs",
    "numerics_differ", "numerics_unchecked", "long_steps", "epoch_start_not_timed", "recompiled", "input_bound",
    "gpu_shared", "parameters_not_trained", "memory_grows", "uploads_held_back", "unsettled", "sandbox_overhead",
    "back_to_back", *mistakes.CODES,
)  # fmt: skip
"""The findings that bear on the answer. The report has the others."""

_DOUBTS = ("noisy_machine", "concurrent_run", "gpu_shared", "throttled", "unsettled", "sandbox_overhead")
_LEVELS = {"Each is worth": 1, "Undecided": 1, "No better": 3}

PROMISING, VERY_PROMISING = 0.05, 0.25
"""An untried setting that may gain more is named at the top: where nothing won, and beside a winner."""

FAULTS = {
    "numerics_unchecked": "Unchecked",
    "numerics_differ": "Wrong results",
    "unsupported": "Not applied",
    "failed": "Failed",
}


def winner_of(run: Run) -> Result | None:
    return run.results[1] if run.tuning and run.tuning.stage == "done" and len(run.results) > 1 else None


def _find(run: Run, changes: object) -> Tried | None:
    return next((each for each in run.search if each.changes == changes), None)


def headline(run: Run, tuning: Tuning) -> str:
    baseline, leader = run.results[0], _find(run, tuning.leader)
    if (winner := winner_of(run)) and winner.comparison:
        return f"{winner.comparison.speedup:.2f}x faster, with {label(tuning.leader)}"
    if leader:
        speed = f"about {leader.speedup:.2f}x, with " if leader.speedup else ""
        lead = "The best so far, not confirmed" if leader.outcome == "kept" else "Ahead so far, not yet checked"
        return f"{lead}: {speed}{label(leader.changes)}"
    if baseline.status not in ("ok", "interrupted"):
        return "The baseline failed, so there is no answer"
    if tuning.stage == "done" and (missed := _ran_out(tuning, PROMISING) or _undecided(tuning)):
        return f"Nothing was shown to be faster, but {missed}"
    return "Nothing was shown to be faster" + ("" if tuning.stage == "done" else " so far")


def _ran_out(tuning: Tuning, least: float) -> str | None:
    """Of the most promising setting that had no try, unless another of its values is in the winner."""
    late = (x for x in tuning.settings if x.outcome == "out_of_time" and not x.speedup and x.name not in tuning.leader)
    best = max(late, key=lambda each: each.expected, default=None)
    if not best or best.expected <= least:
        return None
    return f"time ran out before {_name(best)} was tried. {_more_time(tuning)}"


def _undecided(tuning: Tuning) -> str | None:
    late = [x for x in tuning.settings if x.outcome == "out_of_time" and (x.speedup or 0) > 1 + PROMISING]
    best = max(late, key=lambda each: each.speedup or 0, default=None)
    return f"time ran out while {_name(best)} looked promising. {_more_time(tuning)}" if best else None


def _more_time(tuning: Tuning) -> str:
    return f"Give it --time {math.ceil(2 * max(tuning.time_s, tuning.spent_s) / 60)}m"


def answer(run: Run, tuning: Tuning, *, wide: bool = False) -> list[Part]:
    baseline, leader, winner = run.results[0], _find(run, tuning.leader), winner_of(run)
    missed = _ran_out(tuning, VERY_PROMISING) if winner else None
    parts: list[Part] = [Paragraph(f"{headline(run, tuning)}." + f" But {missed}." * bool(missed))]
    if winner and leader:
        rows = _proof(run, tuning, winner, leader)
        parts.append(KeyValues(rows, detail=[_LEVELS.get(name, ALWAYS) for name, _ in rows]))
    elif baseline.step_ms:
        parts.append(KeyValues([("Baseline", f"{duration(baseline.step_time_ms)} a step"), *wall_time.rows(baseline)]))
    if leader and leader.outcome == "kept":
        recipe = leader.recipe or (run.results[1].recipe if run.results[1:] else [])
        parts += how_to_apply(run, baseline.config, leader.config, recipe, "To apply it:", 1 if winner else None)
    if rest := _rest(run, tuning):
        # A setting that the search only guessed at may well not apply.
        asked = any(x.outcome == "unsupported" and tuning.given.keys() & (x.blamed or x.changes) for x in run.search)
        levels = _LEVELS | ({} if asked else {FAULTS["unsupported"]: 4})
        if winner and not any(x.outcome == "failed" and tuning.given.keys() & x.changes for x in run.search):
            levels[FAULTS["failed"]] = 2
        parts.append(KeyValues(rest, detail=[levels.get(name, ALWAYS) for name, _ in rest]))
    names, found_faster = ["the baseline", "the winner"][: len(run.results)], winner and winner.comparison
    parts += coverage.covers(run.results, names, validation_is_said=bool(found_faster and found_faster.with_validation))
    # What makes the baseline's time doubtful makes the speed-up so.
    found = {x.code: f"In the baseline: {x.message}" for x in baseline.findings if x.code in _DOUBTS}
    found |= {each.code: each.message for each in (winner or baseline).findings if each.code in WARNINGS}
    if any(each.name == "workers" and each.speedup for each in tuning.settings):
        found.pop("input_bound", None)  # Its advice has been tried.
    parts += [Items(list(found.items()), detail=[2 if code in ADVICE else ALWAYS for code in found])] if found else []
    whose = " of the patched script" if winner and run.patch else " that are left"
    return parts + lines.table(winner or baseline, 3, whose, narrow=not wide, wide=wide)


def _proof(run: Run, tuning: Tuning, winner: Result, leader: Tried) -> list[tuple[str, str]]:
    baseline, found = run.results[0], winner.comparison
    assert found and found.low and found.high
    digits = 3 if found.low < 1.005 else 2
    step = f"from {duration(baseline.step_time_ms)} to {duration(winner.step_time_ms)}"
    if (
        "batch_size" in varying([baseline.config, winner.config])
        or winner.samples_per_step != baseline.samples_per_step
    ):
        step += f", for {baseline.samples_per_step} and {winner.samples_per_step} samples. The speed-up is per sample"
    rows = [
        ("Speed-up", f"{found.low:.{digits}f}x to {found.high:.{digits}f}x (95%), from {found.rounds} fresh rounds"),
        ("Step", step),
    ]
    if whole := found.with_validation:
        times = " to ".join(duration(each.validation_ms_per_step or 0.0) for each in (baseline, winner))
        rows.append(("Validation", f"from {times} a step, on top. With it: {wall_time.speedup(whole)}"))
    kept = [each for each in tuning.settings if each.outcome == "kept"]
    if len(gains := gains_in_turn(leader, run.search)) > 1:
        rows.append(("Each is worth", joined((_gain(*each) for each in gains), ", then ")))
    rows.append(("Numerics", _numerics(winner, leader)))
    before, after = baseline.peak_memory_bytes, winner.peak_memory_bytes
    if before and after:
        change = f" ({after / before - 1:+.0%})" if abs(after / before - 1) >= 0.01 else ""
        rows.append(("Peak memory", f"from {scaled(before, 'B')} to {scaled(after, 'B')}{change}"))
    before, after = baseline.workers_memory_bytes, winner.workers_memory_bytes
    if after:
        rows.append(
            ("Workers' memory", f"{scaled(after, 'B')} on top" + f", from {scaled(before, 'B')}" * bool(before))
        )
    # The winner's own trials took the compiled code from the cache.
    compile_s = max(x.compile_s or 0.0 for x in run.search if computation(x.changes) == computation(leader.changes))
    if "compile" in leader.changes and winner.config.compiles and compile_s and found.step_ms:
        text = f"{figure(compile_s)} s"
        if worth := next((each.speedup for each in kept if each.name == "compile" and (each.speedup or 0) > 1), None):
            text += (
                f", which pays off after about {math.ceil(1000 * compile_s / (found.step_ms * (worth - 1))):,} steps"
            )
        rows.append(("Compiling", text))
    return rows


def _gain(added: Changes, gain: float) -> str:
    names = joined((label({name: value}) for name, value in added.items()), " and ")
    return f"{names}{' together' * (len(added) > 1)} ~{gain:.2f}x"


def _numerics(winner: Result, leader: Tried) -> str:
    own = {name: value for name, value in leader.changes.items() if changes_training(name, value)}
    unknown = own and f"not checked for {label(own)}, which may change the training"
    if not any(is_checked(*each) for each in leader.changes.items()):
        return unknown or "no check was needed for these settings"
    if winner.numerics and winner.numerics.ok:
        return joined([what_agrees(winner.numerics, is_script=bool(winner.config.script)), unknown], "; ")
    return "not checked" if winner.plan.numerics else "not checked, because of --no-numerics"


def _name(setting: Setting) -> str:
    return label({setting.name: setting.value})


def _worth(setting: Setting) -> str:
    return f"{_name(setting)} {f'~{setting.speedup:.2f}x' if setting.speedup else '(not seen apart)'}"


def _rest(run: Run, tuning: Tuning) -> list[tuple[str, str]]:
    def having(*outcomes: str) -> list[Setting]:
        return [each for each in tuning.settings if each.outcome in outcomes]

    finalist, late = _find(run, tuning.finalist), having("out_of_time")
    cut_short = run.results[0].status != "ok"
    rows = [("Not confirmed", f"{label(finalist.changes)} led the search. {finalist.message}")] if finalist else []
    # Of the configs that share a fault, the fastest stands for all.
    faulty = {repr(x.blamed or x.changes): x for x in sorted(run.search, key=lambda x: x.speedup or 0) if x.message}
    for each in (each for each in faulty.values() if each is not finalist and each.outcome in FAULTS):
        text = f"{label((each.outcome == 'unsupported' and each.blamed) or each.changes)}: {each.message}"
        if each.outcome == "numerics_unchecked" and each.speedup:
            text = f"{label(each.changes)} was about {each.speedup:.2f}x as fast as the baseline, but may train "
            text += f"something else. Check it yourself before you use it. {each.message}"
        rows.append((FAULTS[each.outcome], text))
    rows += [
        ("No better", joined(_worth(each) for each in having("no_gain", "slower") if not each.message)),
        ("Undecided", joined(_worth(each) for each in late if each.speedup)),
        ("Not tried" if cut_short else "No time for", joined(_name(each) for each in late if not each.speedup)),
    ]
    return [row for row in rows if row[1]]


def extent(run: Run, tuning: Tuning) -> str:
    count = f"{len(run.search)} config{'s' * (len(run.search) != 1)}"
    over = tuning.ran_over and "This ran over its time, since its last trials were slow."
    tried = f"{count} tried in {tuning.spent_s:.0f} s."
    return joined([tried, tuning.why_raised, over, "~ marks the search's rough figures."], " ")


def table(run: Run) -> Table:
    """Each outcome stands beside the figure that it follows from, which is against the leader."""
    leader = _find(run, run.tuning.leader) if run.tuning else None

    def figure_of(each: Tried) -> str:
        ratio = speed_against_leader(each, leader.speedup if leader else 1.0)
        return DASH if not ratio or each is leader else f"~{ratio:.2f}x"

    def name_of(each: Tried) -> str:
        """A config that lacks some of the leader's settings is slower by those too, and not only by its own."""
        lacks = {k: v for k, v in leader.changes.items() if k not in each.changes} if leader and each.changes else {}
        return f"{label(each.changes)}, without {label(lacks)}" if lacks else label(each.changes)

    rows: list[list[str | Bar]] = [
        [name_of(x), str(len(x.rounds)), figure_of(x), x.outcome.replace("_", " "), x.message or ""] for x in run.search
    ]
    against = "the winner" if winner_of(run) else "the best" if leader else "the baseline"
    return Table(["Config", "Rounds", f"Speed against {against}", "Outcome", ""], rows, "wrrlw")


def describe(run: Run, tuning: Tuning) -> list[Part]:
    searched: list[Part] = [table(run)] if run.search else []
    ending = [Paragraph(extent(run, tuning), quiet=True, detail=3)] if run.results[0].step_ms else []
    return [
        side_by_side.heading(run.results[:1]),
        *answer(run, tuning),
        *as_detail(VERBOSE, searched),
        *ending,
    ]
