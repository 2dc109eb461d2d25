"""How often does the numerical check pass a harmful setting, or refuse a sound one? It times nothing."""

import argparse
import importlib.util
import re
import shlex
from collections import Counter
from pathlib import Path

from same_training import forked
from same_training.cases import HARMFUL, LATE, SETTINGS, SOUND, Case

WORDS = {True: "passed", False: "differs", None: "cannot tell"}
LIBRARIES = {"lightning": "lightning", "hugging_face_trainer": "transformers", "hugging_face": "datasets"}


def outside_cases(listing: Path) -> list[Case]:
    """Each line is `setting,setting script.py arguments`, of a sound script."""
    lines = [shlex.split(line) for line in listing.read_text().splitlines() if line.strip()]
    return [Case(words[1:], setting) for words in lines for setting in words[0].split(",")]


def why_skipped(case: Case) -> str | None:
    library = next((library for start, library in LIBRARIES.items() if case.name.startswith(start)), None)
    if library and not importlib.util.find_spec(library):
        return f"{library} is not installed"
    if library:
        importlib.import_module(library)  # Once, for all its starts.
    return None if Path(case.command[0]).exists() else f"there is no {case.command[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that a case's name must match")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--outside", type=Path, help="a list of other sound scripts, which run with no sandbox")
    options = parser.parse_args()
    kinds = {"harmful": HARMFUL, "late": LATE, "sound": SOUND}
    if options.outside:
        kinds = {"outside": outside_cases(options.outside)}
    else:
        print("Public scripts are skipped: no --outside was given.")

    tally: Counter[str] = Counter()
    for kind, cases in kinds.items():
        for case in (each for each in cases if re.search(options.only, each.name)):
            if reason := why_skipped(case):
                print(f"{kind:8}{case.name:50}skipped: {reason}")
                continue
            found = forked.check(case.command, options.seed, **SETTINGS[case.setting])
            tally[f"{kind}: {WORDS[found.ok]}"] += 1
            used = ", ".join(
                f"{name} {found.errors[name] or 0:.2g}/{limit:.2g}" for name, limit in found.limits.items()
            )
            print(f"{kind:8}{case.name:50}{WORDS[found.ok]:12}{used if found.ok else found.message}", flush=True)
    print(dict(sorted(tally.items())))


if __name__ == "__main__":
    main()
