"""The manual says what the code does."""

import re
import runpy
import shlex
import shutil

import pytest
from support.program import ROOT

from profiler_kit.analysis.findings.timings import OBSERVED

DOCS = ROOT / "docs"


def source():
    return "".join(path.read_text() for path in (ROOT / "profiler_kit").rglob("*.py"))


def test_every_finding_is_listed():
    listed = re.findall(r"^\| `(\w+)` \|", (DOCS / "findings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted({*OBSERVED, *re.findall(r'Diagnosis\(\s*"(\w+)"', source())})


def test_the_options_page_is_the_codes():
    assert (DOCS / "options.md").read_text() == runpy.run_path(str(ROOT / "scripts/write_options.py"))["page"]()


def test_every_message_in_the_troubleshooting_page_exists():
    messages, code = re.findall(r'^\| "(.*?)" \|', (DOCS / "troubleshooting.md").read_text(), re.MULTILINE), source()
    assert messages and not [part for each in messages for part in each.split("...") if part.strip() not in code]


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles], (
                    page.name,
                    anchor,
                )


@pytest.mark.slow
def test_the_walk_through_runs(cli):
    """With a few steps in place of its budgets."""
    shutil.copy(DOCS / "examples/train.py", ".")
    commands = re.findall(r"^```sh\nprofkit (.*)", (DOCS / "walkthrough.md").read_text(), re.MULTILINE)
    short = {"run": "--steps 2 --warmup 2 --rounds 1", "watch": "--steps 2 --warmup 2"}
    assert len(commands) >= 3
    for name, *rest in map(shlex.split, commands):
        done = cli(
            name, *(f"{short[name]} --no-numerics --no-trace --no-mlflow".split() if name in short else []), *rest
        )
        assert done.code == 0, done.err
