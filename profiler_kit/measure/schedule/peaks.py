"""Find the peak that a config's FLOP rate is held against: given, from a datasheet, or measured and remembered."""

import logging
import os
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec import structs

from profiler_kit.analysis.summary import summarize
from profiler_kit.core import messages as m
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.core.measurement import Measurement
from profiler_kit.core.peaks import Peak, Rates, datasheet
from profiler_kit.measure.workers import host, interpreters
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site
from profiler_kit.storage import store

TIMEOUT_S = 120.0
_PRECISIONS = {"float64": "fp64", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}

log = logging.getLogger(__name__)


class _NoPeak(Exception):
    pass


def add_peak(measurement: Measurement, env: dict[str, str], site: Site) -> None:
    """Call it only while nothing is timed."""
    if not (rate := summarize(measurement).flops_per_s):
        return
    plan, shares = measurement.plan, precisions_that_ran(measurement)
    given = {"flops_per_s": plan.peak_flops, "bytes_per_s": plan.peak_bandwidth}

    def peak_of_the_mix(*, afresh: bool) -> Peak:
        name = measurement.device_name or ""
        peaks = {x: datasheet(name, x) or _measured(measurement, x, env, site, afresh=afresh) for x in shares}
        return _weighted(peaks, shares)

    try:
        if plan.peak_flops and plan.peak_bandwidth:
            peak = Peak(flops_per_s=0, bytes_per_s=0, source="given", precision=" and ".join(shares))
        elif rate / measurement.devices > (peak := peak_of_the_mix(afresh=False)).flops_per_s:
            # A step that beats a remembered peak shows that the machine was slow when that was measured.
            peak = peak_of_the_mix(afresh=True)
    except _NoPeak as error:
        why = f"The device's peak is not known: {error}. Give --peak-flops and --peak-bandwidth."
        measurement.unavailable = measurement.unavailable | {"mfu": why}
        return
    peak = structs.replace(peak, **{name: value for name, value in given.items() if value})
    measurement.peak = structs.replace(peak, source="given", parts={}) if plan.peak_flops else peak


def _weighted(peaks: dict[str, Peak], shares: dict[str, float]) -> Peak:
    """The rate of a step that runs each share of its FLOPs at the peak of its precision."""
    first, *others = peaks.values()
    if not others:
        return first
    return structs.replace(
        first,
        flops_per_s=1 / sum(shares[name] / peak.flops_per_s for name, peak in peaks.items()),
        source="measured" if any(each.source == "measured" for each in others) else first.source,
        precision=" and ".join(peaks),
        parts={name: peak.flops_per_s for name, peak in peaks.items()},
    )


def precisions_that_ran(measurement: Measurement) -> dict[str, float]:
    """Each one's share of the FLOPs, the largest first."""
    operators = measurement.facts.operators
    if not (counted := operators.flop_shares):  # TensorFlow and Paddle give only how many operators had each dtype.
        dtypes = operators.dtypes or {measurement.config.dtype: 1}
        counted = {max(dtypes, key=dtypes.__getitem__): {"products": 1.0}}
    shares: defaultdict[str, float] = defaultdict(float)
    for dtype, kinds in counted.items():
        for kind, share in kinds.items():
            shares[_precision(measurement, dtype, kind)] += share
    return dict(sorted(shares.items(), key=lambda each: -each[1]))


def _precision(measurement: Measurement, dtype: str, kind: str) -> str:
    """float32 may run in less, where a switch allows it. cuDNN's operators have a switch of their own."""
    if dtype != "float32":
        return _PRECISIONS.get(dtype, dtype)
    switches, device = measurement.facts.switches, measurement.config.device
    level = switches.get("matmul_precision", "highest")
    if device == "cpu":
        return "bf16" if level == "medium" and host.has_bf16() else "fp32"
    narrow = switches.get("tf32") or (level != "highest" if kind == "products" else switches.get("cudnn.allow_tf32"))
    name = measurement.device_name or ""
    lacks_it = datasheet(name, "fp32") and not datasheet(name, "tf32")
    return "tf32" if narrow and device.startswith("cuda") and not lacks_it else "fp32"


def _measured(measurement: Measurement, precision: str, env: dict[str, str], site: Site, *, afresh: bool) -> Peak:
    config, on_cpu = measurement.config, measurement.config.device == "cpu"
    if precision not in (*_PRECISIONS.values(), "tf32") or not config.device.startswith(("cpu", "cuda", "mps")):
        raise _NoPeak(f"profkit cannot measure {precision} on {config.device}")
    threads = (config.threads or measurement.facts.threads or site.call(host.usable_cores)) if on_cpu else None
    device = measurement.device_name if config.device.startswith("cuda") else site.call(host.cpu_model)
    key = f"{device}, {config.device.partition(':')[0]}, {precision}{f', {threads} threads' * on_cpu}"

    def flops_per_s(rates: Rates) -> float:
        # On a CPU, convolutions have a library of their own, which may be far faster than that of the products.
        return max(rates.product_flops_per_s, rates.convolution_flops_per_s * bool(measurement.facts.operators.layouts))

    if not (rates := _remembered().get(key)) or afresh:
        fresh = _measure(measurement, m.MeasurePeak(config.device, precision, threads), env, site)
        rates = Rates(*map(max, structs.astuple(fresh), structs.astuple(rates or fresh)))
        with suppress(OSError):
            _file().parent.mkdir(parents=True, exist_ok=True)
            store.write_atomically(_file(), msgspec.json.format(msgspec.json.encode(_remembered() | {key: rates})))
    return Peak(
        flops_per_s=flops_per_s(rates),
        bytes_per_s=rates.bytes_per_s,
        source="measured",
        device=measurement.device_name,
        precision=precision,
        threads=threads,
    )


def _measure(measurement: Measurement, request: m.MeasurePeak, env: dict[str, str], site: Site) -> Rates:
    log.debug("measuring the device's peak in %s", request.precision)
    plan, visible = measurement.plan, {name: value for name, value in env.items() if "VISIBLE_DEVICES" in name}
    try:
        site.call(interpreters.require, DEFAULT_FRAMEWORK, plan.python.get(DEFAULT_FRAMEWORK))
        with closing(site.worker(DEFAULT_FRAMEWORK, visible, plan, TIMEOUT_S)) as worker:
            answer = worker.ask(request, m.PeakMeasured)
    except ProfkitError:
        raise _NoPeak("measuring it takes torch") from None
    except WorkerFailed as error:
        raise _NoPeak(str(error).rstrip(".")) from None
    if answer.device_name not in (None, measurement.device_name):
        raise _NoPeak(f"the step ran on a {measurement.device_name}, and {request.device} is a {answer.device_name}")
    return answer.rates


def _file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "profkit", "peaks.json")


def _remembered() -> dict[str, Rates]:
    try:
        return msgspec.json.decode(_file().read_bytes(), type=dict[str, Rates])
    except (OSError, msgspec.DecodeError):
        return {}
