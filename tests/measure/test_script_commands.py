"""A script is the command that the user types. Most of these import no framework, and so start at once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.program import MARK, PROFKIT, marked_processes, profkit, wait_for

import profiler_kit
from profiler_kit.core import inbox, messages, wire
from profiler_kit.measure.request.scripts import config_of
from profiler_kit.measure.request.study import ScriptCall

TRAIN = """
import sys, time
def step(ms):
    time.sleep(ms / 1000)
def main():
    for _ in range(int(sys.argv[2])):
        step(float(sys.argv[1]))
if __name__ == "__main__":
    main()
"""
QUICK = {"step_fn": "step", "mlflow": False, "trace": False}


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path):
    """With an installed command, `fit`, as pip writes one."""
    Path("pkg").mkdir()
    Path("pkg/train.py").write_text(TRAIN)
    Path("bin").mkdir()
    stub = f"#!{sys.executable}\nimport sys\nsys.path.append({os.getcwd()!r})\nfrom pkg.train import main\nmain()"
    Path("bin/fit").write_text(stub)
    Path("bin/fit").chmod(0o755)
    Path("run.sh").write_text('python -c "print(1)"\npython pkg/train.py "$@"\ntouch published')
    folders = [os.path.abspath("bin"), os.path.dirname(sys.executable), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


@pytest.mark.parametrize(
    ("command", "label"), [("python -m pkg.train", "pkg.train"), ("fit", "fit"), ("bash run.sh", "run.sh")]
)
def test_it_is_watched_and_run_and_the_code_is_the_file_that_took_the_steps(command, label):
    measured = profiler_kit.run(script=command, arguments=[2, 10**6], steps=5, **QUICK)
    assert not Path("published").exists()
    for run in (measured, profiler_kit.watch(command, "2 12", **QUICK)):
        (result,) = run.results
        assert (result.status, result.label, result.code.file) == ("ok", label, os.path.abspath("pkg/train.py"))
        assert result.step_ms.mean >= 2 and run.script.program == command.split()[0]
        assert result.config.args["argv"].startswith(f"{command} 2 ")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -m torch.distributed.run --nproc-per-node 2 src/train.py -m big", "src/train.py"),
        ("accelerate launch --config_file a.yaml -m pkg.train", "pkg.train"),
        ("trl sft -m big --token hunter2", "trl sft"),
    ],
)
def test_a_command_is_named_for_its_script(command, name):
    program, *arguments = command.split()
    config = config_of(ScriptCall(program, arguments), {})
    assert (config.model, config.args["argv"]) == (name, command.replace("hunter2", "'***'"))


def test_steps_ends_the_shell_too_and_of_two_trainings_the_first_real_one_counts():
    run = profiler_kit.watch("bash run.sh 1 1000000", steps=5, **QUICK)
    assert (run.script.exit_code, run.results[0].timed_steps, Path("published").exists()) == (0, 5, False)
    run = profiler_kit.watch("sh", ["-c", "fit 1 3; fit 20 10; fit 1 50; exit 3"], **QUICK)
    assert (run.script.exit_code, run.results[0].timed_steps) == (3, 4) and run.results[0].step_ms.mean >= 20
    assert "2 other process(es) took steps too: train.py" in run.notes[-1]


def test_a_helper_loads_none_of_profkit_and_a_command_without_steps_says_so(capfd):
    helper = "import sys; print([name for name in sys.modules if name.startswith(('profiler_kit', 'msgspec'))])"
    with pytest.raises(profiler_kit.ProfkitError, match=r"No training step was seen\. It imported neither"):
        profiler_kit.watch("python", ["-c", helper], mlflow=False)
    assert capfd.readouterr().out == "[]\n"
    with pytest.raises(profiler_kit.ProfkitError, match=r"code 2\. No training step was seen\.$"):
        profiler_kit.watch("python", ["trian.py"], mlflow=False)
    (result,) = profiler_kit.run(script="true", mlflow=False).results
    assert result.status == "error" and result.message.startswith("It took no step.")


def test_a_file_that_cannot_be_started_leaves_no_run():
    Path("bin/fit").write_text("#!/no/such/python")
    for start in (profiler_kit.watch, lambda script, **options: profiler_kit.run(script=script, **options)):
        with pytest.raises(profiler_kit.ProfkitError, match="Cannot start fit"):
            start("fit", mlflow=False)
    assert not list(Path().glob("profkit-runs/*/run.json"))


def test_in_a_trial_a_helper_may_fail_but_two_trainings_may_not_run_at_once():
    (result,) = profiler_kit.run(script="sh", arguments=["-c", "python -c 1/0; fit 1 999"], steps=5, **QUICK).results
    assert result.status == "ok"
    both = ["-c", "fit 200 999 & fit 200 999"]
    (result,) = profiler_kit.run(script="sh", arguments=both, steps=5, **QUICK).results
    assert "several trainings at once" in result.message


def test_it_resumes_with_its_placeholder_and_secret_unless_the_code_has_changed(monkeypatch):
    options = ["--no-mlflow", "--no-trace", "--arg", "ms=5,20", "--step-fn", "step", "--steps", "12"]
    command = [PROFKIT, "run", *options, "bash", "run.sh", "{ms}", "1000", "--token", "hunter2"]
    with subprocess.Popen(command, env=os.environ | {MARK: "command"}) as process:
        wait_for(lambda: any(b'"blocks"' in path.read_bytes() for path in Path().glob("profkit-runs/*/run.json")))
        process.kill()
    wait_for(lambda: not marked_processes("command"))
    monkeypatch.setenv("PROFKIT_SECRET_1", "hunter2")
    Path("pkg/train.py").write_text(f"{TRAIN}\n")
    with pytest.raises(profiler_kit.ProfkitError, match="has changed"):
        profiler_kit.resume("latest")
    Path("pkg/train.py").write_text(TRAIN)
    slow = profiler_kit.resume("latest").results[1]
    assert (slow.label, slow.comparison.verdict) == ("run.sh ms=20", "slower")
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_the_gate_runs_the_other_commits_files_and_never_the_working_trees():
    def commit():
        for arguments in (["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "x"]):
            subprocess.run(["git", *arguments], check=True)

    subprocess.run(["git", "init", "-q"], check=True)
    Path("absolute.sh").write_text(f"cd {os.getcwd()} && bash run.sh 1 1000")
    commit()
    Path("pkg/train.py").write_text(TRAIN.replace("ms / 1000", "ms / 100"))
    options = ["--no-mlflow", "--no-trace", "--against", "HEAD", "--step-fn", "step", "--steps", "4", "--rounds", "1"]
    assert profkit("run", *options, "bash", "run.sh", "5", "1000", cwd=".").returncode == 0
    before, now = profiler_kit.load_run().results
    assert before.step_ms.mean < 50 <= now.step_ms.mean
    done = profkit("run", *options, "bash", "absolute.sh", cwd=".")
    assert done.returncode and "ran the working tree's" in " ".join((done.stdout + done.stderr).split())


def test_only_this_users_processes_get_the_request(monkeypatch):
    box = inbox.Inbox(messages.Warn("the request"))
    box.start()
    with inbox.connect(box.address) as channel:
        assert wire.receive(channel).text == "the request"
    monkeypatch.setattr(inbox, "peer", lambda channel: (1, os.geteuid() + (channel.getsockname() != "")))
    with inbox.connect(box.address) as channel, pytest.raises(EOFError):
        wire.receive(channel)
    box.close()


@pytest.mark.slow
def test_a_python_that_has_lost_the_hooks_stops_the_trial():
    lost = ["python", "-E", "-c", "import torch, time; time.sleep(600)"]
    (result,) = profiler_kit.run(script="env", arguments=lost, mlflow=False).results
    assert "it was started with -E" in result.message


@pytest.mark.slow
def test_inference_is_told_from_training_by_what_the_script_does():
    Path("pkg/model.py").write_text("""
import sys, torch
model = torch.nn.Linear(4, 1).eval()
with torch.no_grad():
    for _ in range(40):
        model(torch.ones(2, 4))
for _ in range(int(sys.argv[1])):
    model(torch.ones(8, 4)).sum().backward()
    model.weight.data -= 0.01
""")
    Path("main.py").write_text("import pkg.model")
    options = {"steps": 4, "mlflow": False, "trace": False, "peak_flops": "1T"}
    (trained,) = profiler_kit.watch("main.py", [10**9], **options).results
    assert (trained.config.inference, trained.samples_per_step) == (False, 8)
    (inferred,) = profiler_kit.run(script="pkg/model.py", arguments=[0], **options).results
    assert (inferred.status, inferred.config.inference, inferred.samples_per_step) == ("ok", True, 2)


@pytest.mark.slow
def test_watch_says_that_a_training_ran_out_of_memory():
    Path("main.py").write_text("""
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(20):
    model(torch.ones(8, 4)).sum().backward()
    optimizer.step()
torch.empty(1 << 50)
""")
    found = profiler_kit.watch("main.py", mlflow=False, trace=False, peak_flops="1T")
    assert found.script.exit_code == 1 and any("Out of memory" in note for note in found.notes)
