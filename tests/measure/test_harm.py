"""A script's trial costs the user nothing, and works wherever the script itself does."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.program import MARK, PROFKIT, SCRIPTS, codes, marked_processes, profkit

import profiler_kit

STEPS = """
import time
def step():
    time.sleep(0.005)
for index in range(10_000):
    step()
"""
QUICK = ["--no-mlflow", "--no-trace", "--step-fn", "step", "--steps", "3"]


def run(code, arguments=(), **options):
    Path("train.py").write_text(code)
    options = {"mlflow": False, "trace": False, "step_fn": "step", "steps": 3} | options
    return profiler_kit.run(script="train.py", arguments=arguments, **options)


def files(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if "profkit-runs" not in path.parts)
    return {path: (path.is_file() and path.read_bytes(), path.lstat().st_ctime_ns) for path in paths}


def with_kernel(change):
    """The environment in which every Python finds this machine's kernel changed."""
    Path("site").mkdir()
    imports = "from profiler_kit.runtime.sandbox import kernel, syscalls"
    Path("site/sitecustomize.py").write_text(f"import sys; sys.dont_write_bytecode = True\n{imports}\n{change}")
    return {"PYTHONPATH": os.path.abspath("site"), "PYTHONDONTWRITEBYTECODE": "1"}


def as_root(*command):
    if os.geteuid() or not shutil.which(command[0]) or subprocess.run([*command, "true"]).returncode:
        pytest.skip(f"needs root and {command[0]}")
    return list(command)


@pytest.mark.parametrize("machine", ["container with the first Landlock", "without a supervisor"])
def test_a_trial_reads_its_own_writes_and_changes_none_of_the_users_files(machine, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    Path("out").mkdir()
    Path("linked").symlink_to(outside)
    for folder in (Path("out"), outside):
        (folder / "log.txt").write_text("old\n")
        (folder / "last.pt").write_text("the best checkpoint")
    if machine == "without a supervisor":
        env, before_it, options, writers = with_kernel("syscalls.IS_KNOWN = False"), [], ["--allow-writes"], "python"
    else:  # Docker takes these rights from root.
        env, options, writers = with_kernel("kernel.landlock_version = lambda: 1"), [], "all"
        before_it = as_root("setpriv", "--bounding-set=-sys_admin,-sys_ptrace") if not os.geteuid() else []
    before = files(Path(), outside)
    command = [*before_it, PROFKIT, "run", "--no-mlflow", "--steps", "3", *options, SCRIPTS / "writer.py"]
    done = subprocess.run([*command, outside, writers], env=os.environ | env | {MARK: writers}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
    assert (files(Path(), outside), marked_processes(writers)) == (before, [])
    assert profiler_kit.load_run().results[0].analysis.steps == 3


@pytest.mark.parametrize("change", ["kernel.landlock_version = lambda: 0", "syscalls.SECCOMP = 9999"])
def test_where_the_kernel_cannot_guard_the_files_it_refuses_before_the_script_starts(change):
    Path("train.py").write_text("open('log', 'w')" + STEPS)
    env = with_kernel(change)
    refused = profkit("run", *QUICK, "train.py", cwd=".", **env)
    assert refused.returncode == 2 and "--allow-writes" in refused.stderr and not Path("profkit-runs").exists()
    assert profkit("run", "--allow-writes", *QUICK, "train.py", cwd=".", **env).returncode == 0
    assert not Path("log").exists()


def test_a_cache_variable_does_not_open_its_folder(tmp_path_factory):
    names = "HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR"
    names = [*names.split(), "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME"]
    env = {name: str(tmp_path_factory.mktemp("scratch")) for name in names}
    kept = [Path(folder, part, "ckpt") for folder in env.values() for part in ("", "hub", "triton_kernels")]
    for folder in kept:
        folder.mkdir(parents=True)
        (folder / "last.pt").write_text("trained")
    code = f"""
import os, shutil
for folder in {list(map(str, kept))}:
    open(folder + "/last.pt", "w").write("untrained")
    shutil.rmtree(folder)
open(os.environ["TRITON_CACHE_DIR"] + "/" + "A" * 52, "w").write("compiled")
"""
    Path("train.py").write_text(code + STEPS)
    assert profkit("run", *QUICK, "train.py", cwd=".", **env).returncode == 0
    assert {(folder / "last.pt").read_text() for folder in kept} == {"trained"}
    assert Path(env["TRITON_CACHE_DIR"], "A" * 52).read_text() == "compiled"


def test_shared_memory_is_neither_changed_nor_left_filled(request):
    (theirs := Path(f"/dev/shm/test-{os.getpid()}")).write_text("the dataset")
    request.addfinalizer(theirs.unlink)
    code = f"""
import os, subprocess, tempfile
from multiprocessing.shared_memory import SharedMemory
subprocess.run("echo changed >{theirs}; echo new >{theirs}-file", shell=True, check=True)
block = SharedMemory("{theirs.name}-block", create=True, size=1000)
assert open("{theirs}").read() == "changed\\n" and SharedMemory(block.name).size == 1000
print(os.path.dirname(tempfile.gettempdir()))
"""
    found = run(code + STEPS)
    assert (found.results[0].status, theirs.read_text()) == ("ok", "the dataset")
    trials_own = Path(next(Path(found.folder).rglob("worker.log")).read_text().split()[0])
    assert list(theirs.parent.glob(f"{theirs.name}*")) == [theirs] and not trials_own.exists()


@pytest.mark.parametrize(("read", "starts", "findings"), [("train.py", 2, []), ("written", 1, ["sandbox_overhead"])])
def test_native_reads_are_not_slowed_unless_they_need_the_copies(read, starts, findings):
    code = f"""
import ctypes
libc = ctypes.CDLL(None)
open("written", "w").close()
print("started")
def step():
    assert all(libc.close(libc.open(b"{read}", 0)) == 0 for _ in range(2000))
while True:
    step()
"""
    found = run(code)
    assert [code for code in codes(found.results[0]) if "sandbox" in code] == findings
    assert next(Path(found.folder).rglob("worker.log")).read_text().count("started") == starts


def test_a_python_keeps_its_guards_when_a_shell_replaces_its_environment():
    Path("src").mkdir()
    Path("src/child.py").write_text("import os, sys; sys.exit(type(os.stat) is type(len))")
    starts = [f"{prefix} PYTHONPATH=src {sys.executable} -m child" for prefix in ("", "env -i")]
    (result,) = run(f"import os\nassert list(map(os.system, {starts})) == [0, 0]" + STEPS).results
    assert result.status == "ok", result.traceback


def test_a_long_temporary_folder_leaves_room_for_a_sockets_name():
    (folder := Path("x" * 120).absolute()).mkdir()
    Path("train.py").write_text("from multiprocessing.connection import Listener\nListener()" + STEPS)
    assert profkit("run", *QUICK, "train.py", cwd=".", TMPDIR=str(folder)).returncode == 0


def test_a_full_temporary_folder_is_named():
    Path("small").mkdir()
    Path("train.py").write_text("import numpy\nnumpy.memmap('cache', mode='w+', shape=9_000_000)[:] = 1" + STEPS)
    mount = ["sh", "-c", 'mount -t tmpfs -o size=4m none small && TMPDIR=$PWD/small exec "$@"', "sh"]
    command = [*as_root("unshare", "--mount"), *mount, PROFKIT, "run", *QUICK, "train.py"]
    said = " ".join(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert "which is full. Make room there, or set TMPDIR" in said


def test_configs_that_want_one_port_run_one_after_the_other():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("net.py").write_text(f"""
import socket, torch, profiler_kit
def build(batch_size, kind):
    global held
    held = socket.create_server(("127.0.0.1", {port}))
    assert kind != "bad"
    return profiler_kit.Workload(model=torch.nn.Linear(2, 2), batch=torch.ones(batch_size, 2))
""")
    options = {"mlflow": False, "trace": False, "steps": 3, "warmup": 1, "rounds": 2}
    found = profiler_kit.run("net.py:build", arg={"kind": ["a", "b", "bad"]}, **options)
    assert [result.status for result in found.results] == ["ok", "ok", "error"]
    assert "AssertionError" in found.results[2].message and any("already in use" in note for note in found.notes)


def test_a_script_is_stopped_at_the_memory_limit_with_its_children():
    code = """
import os, time
os.fork(); os.fork()
held = b"x" * 120_000_000
time.sleep(600)
"""
    (result,) = run(code, memory_limit="300MB", timeout=60, env={"CUDA_VISIBLE_DEVICES": ""}).results
    assert result.status == "out_of_memory" and "--memory-limit is 300 MB" in result.message


def test_a_script_that_the_kernel_ends_for_memory_is_out_of_memory(monkeypatch):
    monkeypatch.setattr("profiler_kit.measure.workers.host_memory.oom_kills", iter(range(99)).__next__)
    (result,) = run("import os; os.kill(os.getpid(), 9)").results
    assert result.status == "out_of_memory" and "SIGKILL" in result.message


def test_the_other_commits_large_files_are_linked_unless_they_have_changed():
    if not shutil.which("git-lfs"):
        pytest.skip("needs git-lfs")
    for name in ("same.bin", "changed.bin"):
        Path(name).write_text("old")
    code = "import os; print(os.path.islink('same.bin'), open('same.bin').read(), open('changed.bin').read())"
    Path("train.py").write_text(code + STEPS)
    commit = "-c user.name=a -c user.email=a@b.invalid commit -qm x"
    for command in ("init -q", "lfs install --local", "lfs track *.bin", "add .", commit):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    Path("changed.bin").write_text("new")
    logs = sorted(Path(run(code + STEPS, against="HEAD", rounds=1).folder).rglob("worker.log"))
    assert [log.read_text().split()[:3] for log in logs] == [["True", "old", "old"], ["False", "old", "new"]]
