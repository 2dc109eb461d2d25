"""Turn evidence into findings."""

from profiler_kit.analysis.findings import mistakes, timings, traces, troubles
from profiler_kit.analysis.findings.advice import Command, worded
from profiler_kit.analysis.findings.evidence import WORTH_SAYING, TimingEvidence, share_of
from profiler_kit.core.explanations import Explanation, Finding, TraceEvidence
from profiler_kit.core.measurement import DATA


def diagnose(evidence: TimingEvidence | TraceEvidence | list[Explanation], command: Command) -> list[Finding]:
    """Every finding comes from here: of a config, of a trace, or of several ranks' traces."""
    if isinstance(evidence, TraceEvidence):
        return [worded(each, command) for rule in traces.RULES for each in rule(evidence)]
    if isinstance(evidence, list):
        return [worded(each, command) for each in traces.stragglers(evidence)]
    found = list(
        dict.fromkeys(worded(each, command) for rule in (*troubles.RULES, *timings.RULES) for each in rule(evidence))
    )
    named = {(each.file, each.line) for each in found if each.code in mistakes.CODES and each.file}
    found = [each for each in found if each.code != "large_remainder" or (each.file, each.line) not in named]
    known = {finding.code for finding in found}
    if DATA in (evidence.summary.phase_ms or {}):
        known.add("input_bound")  # A few traced steps say less of a loader than all the timed ones.
    if "update" in (evidence.summary.phase_ms or {}) and share_of(evidence, "update") < WORTH_SAYING:
        known.add("heavy_optimizer")
    traced = evidence.raw.analysis.findings if evidence.raw.analysis else []
    return found + [mistakes.with_place(each, evidence.raw.facts) for each in traced if each.code not in known]
