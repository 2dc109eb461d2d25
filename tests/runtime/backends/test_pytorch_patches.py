"""What happens when a release of torch drops a name that profkit needs."""

import ast
import re
from pathlib import Path

import pytest
import torch
from support import settled
from support.hooked import follow_loop, in_new_process
from support.program import SCRIPTS, profkit

from profiler_kit.measure.commands import doctor
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.patching import all_or_nothing
from profiler_kit.runtime.sandbox import libraries

PYTHONS_OWN = {"_exit", "_fields", "_getframe", "_target", "_threads"}
OPTIONAL = {"_inductor", "_local_tensor", "_schema", "_attn_implementation", "_supports_sdpa"}
"""Their absence is no fault: other kinds of object lack them, or they serve only `doctor` and a hint."""


def test_every_private_name_that_the_backend_uses_is_listed():
    files = Path(patches.__file__).parent.rglob("*.py")
    used, ours = set(), {"_profkit", "_end_ptr"}
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                ours.add(node.attr)
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                used.add(name)
            case ast.ImportFrom(module=module) if module.startswith("torch"):
                used.update(module.split("."), (each.name for each in node.names))
    listed = {part for paths in patches.PATHS.values() for path in paths for part in path.split(".")}
    assert {name for name in used if re.match("_[^_]", name)} - ours - listed - PYTHONS_OWN - OPTIONAL == set()


def test_only_that_module_patches_torch_or_sets_a_global_hook():
    elsewhere = r"register_(module|optimizer)_\w*hook|(?<![\w.])(setattr|(patching\.)?(patch|replace))\((torch|nn)\b"
    files = [file for file in Path(patches.__file__).parents[2].rglob("*.py") if file.name != "patches.py"]
    assert [file.name for file in files if re.search(elsewhere, file.read_text())] == []
    wrapped = {f"{module}.{name}" for module, name, *_ in libraries._NATIVE if module.startswith("torch")}
    assert wrapped == set(patches.PATHS[patches.SANDBOX])


def test_a_renamed_attribute_of_instances_is_noticed(monkeypatch):
    monkeypatch.setattr(torch, "autocast", type("autocast", (), {"__enter__": lambda self: self.fast_dtype}))
    with pytest.raises(patches.TorchChanged, match=r"has no torch.autocast._enabled, needed for following a script"):
        patches.require(patches.HOOKS)


def test_a_failure_undoes_every_kind_of_patch():
    hooks = "torch.optim.optimizer._global_optimizer_pre_hooks"
    before, ran = (torch.compile, torch.jit.trace, dict(patches.get(hooks))), []

    def install():
        for _ in range(2):
            patches.patch("torch.compile", print)
        patches.add_hook(hooks, "test", print)
        patches.before_any_update(print)
        patches.on_import("torch.jit", lambda _: patches.patch("torch.jit.trace", print))
        patches.on_import("imported_later", ran.append)
        patches.patch("torch.nn.Module.eval", print)

    with pytest.raises(AssertionError, match=r"List torch\.nn\.Module\.eval in patches\.py"), all_or_nothing():
        install()
    Path("imported_later.py").touch()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(".")
        __import__("imported_later")
    assert (torch.compile, torch.jit.trace, dict(patches.get(hooks))) == before and not ran


def change_the_compiler():
    del torch._dynamo.utils.calculate_time_spent


def test_a_script_still_compiles_and_trains_when_the_compiler_has_changed():
    watched = follow_loop(settled.training, own=["compile"], faulty=change_the_compiler)
    assert watched.returned == in_new_process(settled.training, ["compile"])
    assert "has no torch._dynamo.utils.calculate_time_spent" in " ".join(watched.run.notes)


@pytest.mark.slow
def test_without_a_private_name_a_trial_stops_and_doctor_says_why(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import wrapt\nwrapt.register_post_import_hook(lambda m: delattr(m._C._autograd, '_get_sequence_nr'), 'torch')"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    said = "has no torch._C._autograd._get_sequence_nr, needed for following a script's steps."
    check = doctor._patches()
    assert check.status == "problem" and said in check.detail
    done = profkit("run", "--no-mlflow", str(SCRIPTS / "plain.py"), cwd=".")
    assert done.returncode == 1 and said in " ".join((done.stdout + done.stderr).split()), done.stderr
