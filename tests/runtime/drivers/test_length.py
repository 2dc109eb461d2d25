"""The length of a training, read from the loops around its first updates."""

import runpy
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from profiler_kit.runtime.drivers.length import STEPS_READ, LengthReader

LOADER = list("abcdefghij")


def length_of(source, batches_per_step=1):
    reader, found = LengthReader(), []

    def update():
        found.append(reader.read(len(LOADER), batches_per_step))
        if len(found) == STEPS_READ:
            raise SystemExit

    Path("train.py").write_text(source)
    names = {"update": update, "loader": LOADER, "args": SimpleNamespace(epochs=7), "tqdm": tqdm}
    with suppress(SystemExit):
        runpy.run_path(str(Path("train.py").absolute()), names)
    return found[-1]


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        ("for step in range(1, 2 * 50 + 1):\n update()", 100),
        ("for epoch in range(2, args.epochs):\n for i, batch in enumerate(tqdm(loader)):\n  update()", 50),
        ("def train(data):\n for batch in data:\n  update()\nfor epoch in range(args.epochs):\n train(loader)", 70),
        ("for i in range(5):\n for _ in range(9): pass\n for at in range(0, 64, 32):\n  update()", 10),
        ("bar = tqdm(range(1000))\nfor i in bar:\n if i >= 100 and i % 10 == 0:\n  update()", 90),
    ],
    ids=["a range", "resumed epochs", "a function for an epoch", "minibatches", "every tenth turn"],
)
def test_loops_give_the_steps_that_they_take(source, steps):
    found = length_of(source)
    assert (found.steps, found.at_most) == (steps, False) and found.source.startswith("train.py:")


def test_accumulation_divides_an_epoch_and_a_break_makes_it_a_bound():
    source = "for epoch in range(3):\n for i, x in enumerate(loader):\n  if i % 2: update()\n if epoch: break"
    found = length_of(source, batches_per_step=2)
    assert (found.steps, found.at_most) == (15, True)


@pytest.mark.parametrize(
    "source",
    [
        "while True:\n for batch in loader:\n  update()",
        "for batch in (each for each in loader):\n update()",
        "for batch in loader * 2:\n update()",
        "for epoch in range(5):\n for i in range(epoch + 5):\n  update()",
        "for epoch in range(5):\n if epoch % 2:\n  for i in range(5):\n   update()",
        "for i in range(50):\n if i in (1, 2, 9):\n  update()",
        "for i in range(50):\n update()\n update()",
        "def count():\n loader.append(0)\n return loader.pop() + 5\nfor i in range(count()):\n update()",
    ],
    ids=["while", "a stream", "no loader's", "growing", "some epochs", "irregular", "twice a turn", "a call"],
)
def test_a_length_that_the_code_does_not_say_is_not_guessed(source):
    assert length_of(source) is None
