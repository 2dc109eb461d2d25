"""What a worker prints, on its way to the log."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.program import wait_for

import profiler_kit
from profiler_kit.core.secrets import Secrets
from profiler_kit.measure.workers.pseudo_terminal import Terminal
from profiler_kit.storage import logs

LOG = Path("worker.log")


def terminal():
    return closing(Terminal(LOG, Secrets({"HF_TOKEN": "hunter2hunter2"})))


def printed_by(code):
    with terminal() as opened:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), opened.descriptor)
        subprocess.run([sys.executable, "-c", code], **streams, timeout=60)
    return opened.last_lines()


def test_a_secret_never_reaches_the_file_even_in_two_writes_or_in_colour():
    with terminal() as opened:
        os.write(opened.descriptor, b"first\nit is hunter2")
        assert wait_for(lambda: LOG.exists() and LOG.read_text()) == "first\n"
        os.write(opened.descriptor, b"\x1b[1mhunter2\x1b[0m\n-----BEGIN " + b"PRIVATE KEY-----\nMIIEowIB\n")
        wait_for(lambda: LOG.read_text() == "first\nit is ***\n")
        os.write(opened.descriptor, b"q8Zr3kPl\n-----END PRIVATE KEY-----\nlast")
    assert LOG.read_text().endswith("KEY-----***-----END PRIVATE KEY-----\nlast")


def test_a_log_keeps_its_start_and_its_end_over_many_trials(monkeypatch):
    monkeypatch.setattr(logs, "KEPT_BYTES", 5000)
    for trial in range(4):
        last = printed_by(f"for n in range(9999): print({trial}, n, 'hunter2hunter2')")
        assert last.endswith(f"{trial} 9998 ***") and LOG.stat().st_size <= 15_000
    text = LOG.read_text()
    assert text.startswith("0 0 ***\n0 1 ***\n") and text.endswith("3 9998 ***\n")
    assert "left out the middle" in text and "hun" not in text and "er2" not in text


def test_output_without_a_line_break_is_bounded_too(monkeypatch):
    monkeypatch.setattr(logs, "KEPT_BYTES", 5000)
    printed_by("print('start', 'hunter2hunter2 ' * 99999, 'end', end='')")
    start, end = LOG.read_text().split("[profkit left out the middle of this output]\n")
    assert ({*start.split()}, {*end.split()}, len(end) < 5000) == ({"start", "***"}, {"***", "end"}, True)


def test_it_has_the_size_of_the_users(monkeypatch):
    monkeypatch.setenv("LINES", "31")
    assert printed_by("import os; os.system('stty size'); print(*os.get_terminal_size())") == "31 80\n80 31"


@pytest.mark.parametrize(
    "reading",
    [
        "input()",
        "import readline; input()",
        "import select; select.select([0], [], []); input()",
        "[sys.stdin.read() for _ in range(300)]; os.system('cat'); input()",
    ],
)
def test_reading_from_it_gives_the_end_of_the_file(reading):
    assert printed_by(f"import os, sys; {reading}").endswith("EOFError")


def test_a_trial_in_its_sandbox_has_one():
    sizes = "os.popen('stty size').read().split()[1], os.get_terminal_size().columns"
    loop = "def step(): pass\nwhile True: step()"
    Path("train.py").write_text(f"import os\nprint({sizes}, file=open('/dev/stdout', 'w'), flush=True)\n{loop}")
    run = profiler_kit.run(script="train.py", step_fn="step", steps=3, mlflow=False, trace=False)
    assert (run.results[0].status, next(Path().rglob("worker.log")).read_text()) == ("ok", "80 80\n")
