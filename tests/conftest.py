import os

# Before any framework is imported, here or in a worker.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "COLUMNS": "80"}
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(name, None)

import compileall
import multiprocessing.util
import shutil
import signal
import sys
import tempfile
from collections import namedtuple
from contextlib import nullcontext

import pytest
from hypothesis import settings
from support.program import ROOT, TOYS, profkit

import profiler_kit
from profiler_kit.cli.main import main
from profiler_kit.core.config import Plan
from profiler_kit.measure.commands import runner
from profiler_kit.measure.commands.runner import launchers_for

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

Done = namedtuple("Done", "code out err")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that start a framework or a browser")


def pytest_sessionstart():
    # Where PYTHONDONTWRITEBYTECODE is set, each of the many processes that the tests start would compile these anew.
    for folder in ("profiler_kit", "models", "tests/support"):
        compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.fixture(scope="session")
def slow(request):
    if request.config.getoption("quick"):
        pytest.skip("not in the quick tier")


@pytest.fixture(scope="session", autouse=True)
def no_framework_in_the_quick_tier(request):
    yield
    if request.config.getoption("quick"):
        assert not {"torch", "tensorflow", "keras", "paddle"} & sys.modules.keys()


@pytest.fixture(autouse=True)
def results_are_read_only(monkeypatch):
    """Users may change a result, and our code must not."""
    monkeypatch.setattr(
        profiler_kit.Result, "__setattr__", lambda _, name, value: pytest.fail(f"Result.{name} was set.")
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and item.config.getoption("quick"):
        pytest.skip("not in the quick tier")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """Runs find each other through it, and must not find those of another test process."""
    tmp_path_factory.getbasetemp()  # Outside it, so that what a failed test leaves can be read.
    multiprocessing.util.get_temp_dir()  # Outside it too, as it is removed later.
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp()
    os.chmod(tempfile.tempdir, 0o755)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    yield
    shutil.rmtree(tempfile.tempdir, ignore_errors=True)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def session_launchers(tmp_path_factory, own_temporary_folder, slow):
    with pytest.MonkeyPatch.context() as patch, launchers_for([]) as launchers:
        patch.chdir(tmp_path_factory.mktemp("launcher"))
        for name in [name for name in os.environ if name.startswith("MLFLOW_TRACKING")]:
            patch.delenv(name)
        launchers.worker("torch", {}, Plan(), 60).close()
        patch.undo()
        yield launchers


@pytest.fixture
def shared_launcher(request, monkeypatch):
    """Real workers, forked from one launcher that the tests share: importing torch is most of a tiny run."""
    monkeypatch.setattr(runner, "launchers_for", lambda _: nullcontext(request.getfixturevalue("session_launchers")))


@pytest.fixture
def measure(shared_launcher):
    """`profiler_kit.run` with short trials. `:name` is a function of toys.py."""

    def measure(model, **options):
        model = TOYS + model if isinstance(model, str) and model.startswith(":") else model
        quick = {"device": "cpu", "steps": 3, "warmup": 1, "rounds": 1, "trace": False, "mlflow": False}
        return profiler_kit.run(model, **quick | options)

    return measure


@pytest.fixture
def cli(shared_launcher, monkeypatch, capsys):
    """The command line, in this process."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["profkit", *arguments])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        return Done(ended.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def tracked(tmp_path_factory, slow):
    """A comparison that the real program made in an empty folder, with MLflow and traces."""
    folder = tmp_path_factory.mktemp("tracked")
    done = profkit(
        "run", "-m", f"{TOYS}:convnet", "--memory-format", "nchw,nhwc", "--device", "cpu",
        "--steps", "6", "--tag", "team=<b>vision</b>", "--tag", "hub_token=hunter2", cwd=folder,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return namedtuple("Tracked", "folder done run")(
        folder, done, profiler_kit.load_run(runs_dir=folder / "profkit-runs")
    )


@pytest.fixture(scope="session")
def browser(slow):
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    quiet = ["background-networking", "quic", "component-update", "sync"]
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[offline, *(f"--disable-{name}" for name in quiet)])


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1400, "height": 1000})
    context.set_default_timeout(90_000)
    yield context.new_page()
    context.close()
