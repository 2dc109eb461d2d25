"""The ways in which a user's own model reaches a worker."""

from pathlib import Path

import pytest

from profiler_kit import ProfkitError, Workload

BUILD = """
import torch
from profiler_kit import Workload

def build(batch_size):
    return Workload(model=torch.nn.Linear(WIDTH, 1, bias=False), batch=torch.randn(batch_size, WIDTH))
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("train.py:build", {"train.py": "from models import WIDTH" + BUILD, "models/__init__.py": "WIDTH = 7"}),
        ("my dir/2 nets.py:build", {"my dir/2 nets.py": "from size import WIDTH" + BUILD, "my dir/size.py": "WIDTH=7"}),
        ("pkg/net.py:build", {"pkg/net.py": "from . import WIDTH" + BUILD, "pkg/__init__.py": "WIDTH = 7"}),
        ("pkg.net:build", {"pkg/net.py": "from . import WIDTH" + BUILD, "pkg/__init__.py": "WIDTH = 7"}),
        ("statistics.py:build", {"statistics.py": "WIDTH = 7" + BUILD, "random.py": "raise SystemExit"}),
        (
            "a.py:build",
            {"a.py": "import argparse; argparse.ArgumentParser().parse_args(); print('{'); WIDTH=7" + BUILD},
        ),
    ],
)
def test_a_file_or_module_of_your_own(measure, model, files):
    write(files)
    (result,) = measure(model).results
    assert (result.status, result.parameters) == ("ok", 7), result.traceback
    assert len(result.code.sha256) == 64
    assert not list(Path().rglob("__pycache__"))


def test_a_function_from_a_notebook(measure):
    width = 5

    def build(batch_size):
        import torch

        return Workload(model=torch.nn.Linear(width, 1, bias=False), batch={"input": torch.randn(batch_size, width)})

    (result,) = measure(build).results
    assert (result.status, result.parameters, result.label) == ("ok", 5, "build"), result.traceback


def test_a_bare_model_needs_a_shape(measure):
    assert measure(":bare", input_shape="3,8,8", batch_size=2).results[0].input_shapes == [[2, 3, 8, 8]]
    with pytest.raises(ProfkitError, match="Add --input-shape"):
        measure(":bare")


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (":convnett", {}, "Did you mean convnet"),
        (":convnet", {"arg": "loss_scal=2"}, "Did you mean loss_scale"),
        (":diary", {}, "--arg file=VALUE"),
        (":convnet", {"input_shape": "3,4,4"}, "would change nothing"),
        (":convnet", {"set": "cudnn.benchmrk=true"}, "Did you mean cudnn.benchmark"),
        ("no.such:build", {}, "no module no.such"),
        ("resnet18", {"arg": "depth=3"}, "takes no argument 'depth'"),
    ],
)
def test_a_mistake_is_named(measure, model, options, said):
    with pytest.raises(ProfkitError, match=said):
        measure(model, **options)
