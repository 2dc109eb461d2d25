"""Read runs back from MLflow. All that comes is data: its names choose no path, and it is checked by the caller."""

import re
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from profiler_kit.core.errors import ProfkitError
from profiler_kit.storage import store
from profiler_kit.tracking.client.connection import artifacts_of, connect, search
from profiler_kit.tracking.client.upload import COMPLETE, ENTRY, PART, SERIES, SIGHTING

MAX_BYTES = 4 * 10**9
_WHOLE = f"tags.`{COMPLETE}` = 'true'"


def _experiments(client: MlflowClient, name: str | None) -> list[str]:
    if name:
        found = client.get_experiment_by_name(name)
        return [found.experiment_id] if found else []
    ids, token = [], None
    while True:
        page = client.search_experiments(page_token=token)
        ids += [experiment.experiment_id for experiment in page]
        if not (token := page.token):
            return ids


def entries(uri: str, experiment: str | None) -> list[tuple[str, str]]:
    client = connect(uri)
    found = search(client, _experiments(client, experiment), f"{_WHOLE} and tags.`{ENTRY}` LIKE '{{%'")
    return [(run.info.run_id, run.data.tags[ENTRY]) for run in found]


def sightings(uri: str, experiment: str | None, series: str) -> list[str]:
    client = connect(uri)
    found = search(client, _experiments(client, experiment), f"{_WHOLE} and tags.`{SERIES}` = '{series}'")
    return [run.data.tags[SIGHTING] for run in found if SIGHTING in run.data.tags]


def fetch(uri: str, run_id: str, folder: str, traces: bool) -> dict[str, Any]:
    """Put the run, and its traces if wanted, into `folder`."""
    client = connect(uri)
    try:
        top = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            raise ProfkitError("MLflow has no such run.") from None
        raise
    if top.data.tags.get(COMPLETE) != "true":
        raise ProfkitError("profkit did not log it, or its upload is unfinished.", "`profkit sync` finishes uploads.")
    left = MAX_BYTES

    def download(part: Any, name: str, target: Path) -> None:
        nonlocal left
        artifacts = artifacts_of(part, uri)
        left -= sum(each.file_size or 0 for each in artifacts.list_artifacts() if each.path == name)
        if left < 0:
            hint = "Download the traces that you need from MLflow's own page."
            raise ProfkitError(f"Its files are over {MAX_BYTES // 10**9} GB.", hint)
        artifacts._download_file(name, str(target))

    download(top, store.RUN_FILE, Path(folder, store.RUN_FILE))
    run = store.decode(Path(folder, store.RUN_FILE).read_bytes(), f"MLflow run {run_id}")
    children = search(client, [top.info.experiment_id], f"{_WHOLE} and tags.`mlflow.parentRunId` = '{run_id}'")
    parts = {each.data.tags.get(PART): each for each in (top, *children) if re.fullmatch(r"\w+", each.info.run_id)}
    for result in run.results:
        for name in store.trace_names(result) if traces and result.folder in parts else ():
            Path(folder, result.folder).mkdir(exist_ok=True)
            download(parts[result.folder], name, Path(folder, result.folder, name))
    return {
        "experiment_id": str(top.info.experiment_id),
        "parent_run_id": run_id if children else None,
        "run_ids": [parts[result.folder].info.run_id if result.folder in parts else None for result in run.results],
    }
