"""Every test here runs on a real card where there is one, and else on the simulated card."""

import pynvml
import pytest
from support.program import ROOT

from profiler_kit.core.config import Plan
from profiler_kit.measure.commands.runner import launchers_for
from profiler_kit.measure.schedule.trials import Trials
from profiler_kit.runtime.sandbox import kernel

PEAKS = {"peak_flops": "1e15", "peak_bandwidth": "1e12"}
"""Measuring them would take seconds."""


@pytest.fixture(scope="module", autouse=True)
def card(slow):
    """The processes that a test starts have the card. The test's own has only its NVML, as profkit's parent does."""
    import torch

    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.syspath_prepend(ROOT / "tests/support/gpu-packages")
            from simulated_gpu import ledger, nvml

            for name, value in ledger.start().items():
                patch.setenv(name, value)
            nvml.install(pynvml, patch.setattr)
        yield


@pytest.fixture(scope="module")
def session_launchers(card, own_temporary_folder, tmp_path_factory):
    """In place of the session's, which have no card."""
    with pytest.MonkeyPatch.context() as patch, launchers_for([]) as launchers:
        patch.chdir(tmp_path_factory.mktemp("launcher"))
        launchers.worker("torch", {}, Plan(), 60).close()
        patch.undo()
        yield launchers


@pytest.fixture
def measure(measure):
    def on_the_card(model=None, **options):
        return measure(model, **PEAKS | {"device": None} | options)

    return on_the_card


@pytest.fixture
def allow_writes():
    """Some machines with a card have no sandbox, and these scripts write nothing."""
    return not kernel.landlock_version()


@pytest.fixture
def one_setting():
    """Options that hold each setting of `tune` at one value, but for the workers."""
    held = {"precision": "fp32", "compile": "off", "memory_format": "channels_first", "allocator": "default"}
    return held | {"set": {"cudnn.benchmark": False}, "mlflow": False, "trace": False} | PEAKS


@pytest.fixture
def card_bytes(measure):
    return measure("unet", dry_run=True).environment["gpus"][0]["memory_bytes"]


@pytest.fixture
def starts(monkeypatch):
    """For each trial that is started, how many were alive beside it."""
    found, start = [], Trials.start

    def counted(trials, *arguments):
        found.append(len(trials.live))
        start(trials, *arguments)

    monkeypatch.setattr(Trials, "start", counted)
    return found
