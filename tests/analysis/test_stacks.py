import pytest

from profiler_kit.analysis import stacks
from profiler_kit.analysis.stacks import Frame
from profiler_kit.core.lines import OURS, is_users, short_path

SITE, PYTHON = "/env/lib/python3.12/site-packages/", "/usr/lib/python3.12/"


def stack(*frames):
    """Each is `file:line function`. `+` begins an installed package's file, and `=` one of Python's own."""
    found = []
    for place, function in map(str.split, frames):
        file, line = place.replace("+", SITE).replace("=", PYTHON).split(":")
        found.append(Frame(file, int(line), function))
    return found


CALL = "+torch/nn/modules/module.py:1 Module._wrapped_call_impl", "+torch/nn/modules/module.py:2 Module._call_impl"
NEXT = "/w/train.py:30 <module>", "+torch/utils/data/dataloader.py:7 _BaseDataLoaderIter.__next__"
FETCH = "+torch/utils/data/_utils/fetch.py:5 _MapDatasetFetcher.fetch"
FORKED = (
    *NEXT,
    "=multiprocessing/process.py:3 BaseProcess._bootstrap",
    "+torch/utils/data/_utils/worker.py:9 _worker_loop",
)
BLUR = (
    "+torchvision/transforms/transforms.py:95 Compose.__call__",
    *CALL,
    "+torchvision/transforms/transforms.py:1800 GaussianBlur.forward",
    "+torchvision/transforms/functional.py:1300 gaussian_blur",
)
FIT = "/w/train.py:9 <module>", "+transformers/trainer.py:2 Trainer.train"
GET = "=multiprocessing/queues.py:1 Queue.get", "=selectors.py:4 _PollLikeSelector.select"


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (
            ["/w/train.py:4 <module>", "/w/data.py:13 label_of", "=json/__init__.py:3 loads"],
            (13, "label_of", "json.loads"),
        ),
        (["/w/train.py:4 main", "/w/train.py:5 main.<locals>.<listcomp>"], (5, "main", None)),
        (
            ["/w/a.py:4 f", f"{OURS}runtime/x.py:1 hook", *CALL, "+torch/nn/c.py:5 Conv2d.forward"],
            (4, "f", "Conv2d.forward"),
        ),
        ([*FORKED, FETCH, "/w/data.py:8 Photos.__getitem__", *BLUR], (8, "Photos.__getitem__", "GaussianBlur.forward")),
        ([*FORKED, FETCH, *BLUR], (1800, "GaussianBlur.forward", "torchvision.gaussian_blur")),
        ([*NEXT, FETCH, *BLUR], (1800, "GaussianBlur.forward", "torchvision.gaussian_blur")),
        ([*NEXT, FETCH, "+torch/utils/data/collate.py:2 default_collate"], (30, "<module>", "torch.default_collate")),
        (
            [*FIT, "+transformers/bert.py:7 Bert.forward", *CALL, "+torch/l.py:1 Linear.forward"],
            (7, "Bert.forward", "Linear.forward"),
        ),
        ([*FIT, "/w/train.py:3 Logger.on_step_end"], (3, "Logger.on_step_end", None)),
        (["/w/train.py:20 <module>", "+timm/vit.py:7 ViT.forward"], (20, "<module>", "ViT.forward")),
    ],
)
def test_a_moment_belongs_to_the_deepest_line_of_the_users_or_to_the_library_that_stands_in(frames, expected):
    assert stacks.place_of(stack(*frames), {("/w/train.py", 9)})[1:] == expected


def test_a_worker_works_within_its_dataset_even_while_that_waits_and_not_while_it_awaits_an_index():
    assert stacks.is_working(
        stack(*FORKED, FETCH, "/w/data.py:8 read", "=threading.py:3 Condition.wait"), in_child=True
    )
    assert not stacks.is_working(stack(*FORKED, *GET), in_child=True)
    assert not stacks.is_working(stack("/w/train.py:20 <module>"), in_child=True)  # Another rank.


def test_the_loop_awaits_its_workers_for_a_batch_and_its_memory_but_not_while_it_ends_them():
    assert stacks.awaits_a_result(stack(*NEXT, *GET))
    assert stacks.awaits_a_result(stack(*NEXT, GET[0], "+torch/r.py:1 rebuild_storage_fd", GET[1]))
    assert not stacks.awaits_a_result(stack(*NEXT, "=multiprocessing/process.py:1 BaseProcess.join", GET[1]))


def test_the_users_files_are_told_from_installed_and_generated_ones():
    files = [
        f"{SITE}timm/vit.py",
        f"{PYTHON}json/decoder.py",
        f"/tmp/ab/c{'a1' * 25}x.py",
        "<frozen os>",
        f"{OURS}api.py",
    ]
    assert not any(map(is_users, files)) and is_users("/w/lib/data.py")
    assert [short_path(each, "/w") for each in (files[0], "/w/lib/a.py", "/w2/a.py")] == [
        "timm/vit.py",
        "lib/a.py",
        "/w2/a.py",
    ]


@pytest.mark.parametrize(("function", "phase"), [("_single_tensor_adam", "update"), ("LBFGS.step", None)])
def test_an_optimizers_arithmetic_is_surely_the_update(function, phase):
    stack = [Frame("/w/train.py", 9, "train"), Frame("/lib/site-packages/torch/optim/adam.py", 1, function)]
    assert stacks.sure_phase(stack) == phase
