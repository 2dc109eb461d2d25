"""Get another commit of the user's code, without touching their working tree or their repository."""

import copy
import dataclasses
import itertools
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.core import shell
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import Code
from profiler_kit.core.provenance import digest, git, is_installed
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.subject import subject_of


def at_commit(job: Job, ref: str, scratch: Path) -> Job:
    """The same config, with its model's code taken from `ref`. Both jobs learn which code they must import."""
    named = subject_of(job.config).file_of(job)
    file = Path(named).resolve() if named else None
    start = file.parent if file else Path.cwd()
    try:
        root = Path(git(start, "rev-parse", "--show-toplevel").strip()).resolve()
    except ProfkitError as error:
        raise ProfkitError(f"--against needs a git repository, and {start} is in none.", error.message) from None
    try:
        commit = git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except ProfkitError:
        hint = "Check `git log`. A shallow clone, as in CI, has to fetch it first."
        raise ProfkitError(f"{root} has no commit {ref!r}.", hint) from None
    export = _export(root, commit, scratch.resolve())

    def moved(path: Path) -> Path:
        path = path.resolve()
        inside = path.is_relative_to(root) and not is_installed(path)
        return export / path.relative_to(root) if inside else path

    def in_export(argument: Any) -> Any:
        """An absolute path to a settings file would give both sides the working tree's."""
        lead, found, path = argument.partition(f"{root}/") if isinstance(argument, str) else ("", "", "")
        return f"{lead}{export}/{path}" if found and (export / path).exists() else argument

    if file and not moved(file).exists():
        hint = "Commit that file first, or choose a later commit."
        raise ProfkitError(f"{file.relative_to(root)} does not exist at {ref}.", hint)
    cwd = moved(Path.cwd())
    cwd.mkdir(parents=True, exist_ok=True)
    # An editable install or PYTHONPATH points into the working tree, so its counterpart goes first.
    paths = [moved(Path(path)) for path in sys.path] + [export, export / "src"]
    folders, own_code = _installable(export, _export_files(export))
    paths += folders
    listed = git(root, "ls-files", "-z", "--recurse-submodules") + git(root, "ls-files", "-zo", "--exclude-standard")
    job.source = structs.replace(
        job.source, own_tree=str(root), own_code=_installable(root, [root / x for x in listed.split("\0")])[1]
    )
    source = structs.replace(
        job.source,
        target=f"{moved(file)}{job.source.target.removeprefix(named)}" if file and named else job.source.target,
        cwd=str(cwd),
        paths=[str(path) for path in paths if path.is_relative_to(export)],
        off_limits=str(root),
        own_tree=str(export),
        own_code=own_code,
        arguments=list(map(in_export, job.source.arguments)),
    )
    measurement = structs.replace(
        copy.deepcopy(job.measurement),
        config=structs.replace(job.measurement.config, revision=ref),
        code=Code(file=str(file) if file else None, git_commit=commit, git_clean=True),
    )
    args = {key: in_export(value) for key, value in job.config.args.items()}
    config = structs.replace(job.config, revision=ref, args=args)
    return dataclasses.replace(job, config=config, source=source, measurement=measurement)


def _export(root: Path, commit: str, scratch: Path) -> Path:
    export = scratch / commit / root.name
    if export.exists():
        return export
    _check_out(root, commit, export, scratch / commit / ".index")
    # A build writes files such as _version.py, which git ignores and both sides need.
    for name in git(root, "ls-files", "-zoi", "--exclude-standard", "--directory").split("\0"):
        if name.endswith(".py") and (export / name).parent.is_dir() and not os.path.lexists(export / name):
            shutil.copyfile(root / name, export / name)
    # Data that git does not track belongs to both sides. Code that leaks this way is caught in the worker.
    for name in filter(None, git(root, "ls-files", "-z", "--others", "--directory").split("\0")):
        link = export / name
        if link.parent.is_dir() and not os.path.lexists(link) and link.suffix != ".py" and link.name != "__pycache__":
            link.symlink_to(root / name)
    with suppress(OSError):  # For a path such as ../data.
        for other in itertools.islice(root.parent.iterdir(), 1000):
            if not os.path.lexists(link := export.parent / other.name):
                link.symlink_to(other)
    return export


def _check_out(repository: Path, commit: str, target: Path, index: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    # Through an index of our own; `git archive` would leave out what is marked export-ignore.
    env = {"GIT_INDEX_FILE": str(index)}
    git(repository, "read-tree", "--no-recurse-submodules", commit, env=env)
    linked = _link_lfs_files(repository, commit, target, env)
    for start in range(0, len(linked), 1000):
        git(repository, "update-index", "--force-remove", "--", *linked[start : start + 1000], env=env)
    git(repository, "checkout-index", "--all", f"--prefix={target}/", env=env)
    index.unlink()
    for entry in git(repository, "ls-tree", "-rz", commit).split("\0"):
        facts, _, name = entry.partition("\t")
        if " commit " in facts and (repository / name / ".git").exists():
            try:
                _check_out(repository / name, facts.split()[2], target / name, index)
            except ProfkitError:
                said = f"The submodule {name} lacks commit {facts.split()[2][:12]}, which the baseline uses."
                hint = f"Run `git -C {shell.quote(str(repository / name))} fetch --unshallow`, or a plain fetch."
                raise ProfkitError(said, hint) from None


def _link_lfs_files(repository: Path, commit: str, target: Path, env: dict[str, str]) -> list[str]:
    """They are data and weights. Those that the working tree has unchanged need no copy."""
    names = set(git(repository, "ls-files", "-z", ":(attr:filter=lfs)", env=env).split("\0")) - {""}
    changed = git(repository, "diff-index", "-z", "--name-only", commit).split("\0") if names else []
    linked = [name for name in names.difference(changed) if (repository / name).is_file()]
    for name in linked:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).symlink_to(repository / name)
    return linked


def _export_files(export: Path) -> list[Path]:
    return [Path(folder, name) for folder, _, names in os.walk(export) for name in names]


def _installable(root: Path, files: list[Path]) -> tuple[list[Path], dict[str, list[str]]]:
    """The folders that pip would install a tree's modules from, and those modules' digests by their paths there."""
    files = [file for file in files if not is_installed(file)]
    homes = {file.parent for file in files if file.name in ("pyproject.toml", "setup.py", "setup.cfg")}
    folders = {folder for home in homes for folder in (home, home / "src", home / "python")}
    digests: dict[str, list[str]] = {}
    for file in (file for file in files if file.suffix == ".py" and file.is_file()):
        if folder := next((each for each in file.parents if each in folders), None):
            digests.setdefault(file.relative_to(folder).as_posix(), []).append(digest(file))
    return sorted(folder for folder in folders if folder.is_dir() and folder != root), digests
