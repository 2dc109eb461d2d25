"""Follow a project's folder that was moved or copied. MLflow and our runs both store absolute paths."""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

_LOCATION = re.compile(r"(file://)?(/.*)/((?:mlruns|mlartifacts)/.+)")
_OUR_EXPERIMENTS = "SELECT experiment_id FROM runs JOIN tags USING (run_uuid) WHERE key = 'profkit.run_id'"


def database_of(run_folder: Path, database: Path) -> Path:
    """Where the database is now that a run names, if the two lay in one project and have moved together."""
    for project in (each for each in run_folder.parents if each in (run_folder.parent.parent, Path.cwd())):
        for before in database.parents:
            if not os.path.isfile(found := project / database.relative_to(before)):
                continue
            was_copied = os.path.isdir(before / run_folder.relative_to(project))
            was_moved = not os.path.exists(database) and (not os.path.exists(before) or _holds(found, run_folder.name))
            if was_copied or was_moved:
                return found
    return database


def _holds(database: Path, run_id: str) -> bool:
    with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
        return bool(connection.execute(f"{_OUR_EXPERIMENTS} AND value = ?", [run_id]).fetchone())
    return False


def repoint_artifacts(database: Path) -> None:
    """Make profkit's experiments name the artifacts that lie beside the database. No file is moved or changed."""
    if not (os.access(database, os.W_OK) and os.access(database.parent, os.W_OK)):
        return
    with closing(sqlite3.connect(database)) as connection, connection:
        query = f"SELECT experiment_id, artifact_location FROM experiments WHERE experiment_id IN ({_OUR_EXPERIMENTS})"
        for experiment, location in connection.execute(query).fetchall():
            _repoint(connection, database, experiment, location)


def _repoint(connection: sqlite3.Connection, database: Path, experiment: int, location: str) -> None:
    query = "SELECT run_uuid, artifact_uri FROM runs WHERE experiment_id = ?"
    runs = [(run, *paths) for run, uri in connection.execute(query, [experiment]) if (paths := _paths(uri, database))]
    # A run's folder is named by its id, so one that is found here is proof. Any other may lie elsewhere on purpose.
    came_along = any(now.is_dir() for *_, now in runs)
    for run, _, before, now in runs:
        if now.is_dir() or (came_along and not os.path.exists(before)):
            connection.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", [now.as_uri(), run])
    if paths := _paths(location, database):
        project, _, now = paths
        # Of a database that was copied alone, the old runs stay where they are, and the new ones go here.
        if came_along or os.path.isfile(project / database.name):
            query = "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?"
            connection.execute(query, [now.as_uri(), experiment])


def _paths(location: str | None, database: Path) -> tuple[Path, Path, Path] | None:
    """For artifacts in another project: that project, their folder there, and the same folder beside the database."""
    if not (found := _LOCATION.fullmatch(location or "")):
        return None
    project, rest = (Path(unquote(part) if found[1] else part) for part in found.groups()[1:])
    if project == database.parent or os.path.realpath(project) == os.path.realpath(database.parent):
        return None
    return project, project / rest, database.parent / rest
