"""`profkit ui`, seen through Chromium."""

import re
import signal
import subprocess
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urljoin

import psutil
import pytest
import requests
from support.pages import slices_drawn
from support.program import PROFKIT, still_running, wait_for
from support.stored import copy_runs
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

import profiler_kit


@pytest.fixture(scope="module")
def ui(tracked):
    with subprocess.Popen([PROFKIT, "ui"], cwd=tracked.folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.links = {process.stdout.readline().strip(): process.stdout.readline().strip() for _ in range(5)}
            family = psutil.Process(process.pid).children(recursive=True)
            yield process
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert wait_for(lambda: not still_running(family), seconds=20)


def test_tensorboard_reads_one_run_per_config_with_the_same_tags(tracked):
    reader = EventMultiplexer().AddRunsFromDirectory(tracked.run.folder)
    reader.Reload()
    tags = {name: set(found["tensors"]) for name, found in reader.Runs().items()}
    assert sorted(tags) == [result.folder for result in tracked.run.results]
    for found in tags.values():
        assert {"summary/step_ms_median", "steps/forward_ms", "report", "_hparams_/session_start_info"} <= found


def test_from_python_the_viewers_last_as_long_as_the_block():
    copy_runs()
    with profiler_kit.ui(profiler_kit.load_run("one")) as viewers:
        link = viewers.links["TensorBoard, timeline"]
        assert wait_for(lambda: requests.get(urljoin(link, "/data/runs")).json()) == ["01-net.py-build"]
    with pytest.raises(requests.ConnectionError):
        requests.get(link)


def test_the_runs_table_lists_the_run_with_its_result(ui, page, tracked):
    page.set_viewport_size({"width": 2400, "height": 1000})
    page.goto(ui.links["MLflow, all runs"])
    page.get_by_text("2 configs").first.wait_for()
    best = tracked.run.results[tracked.run.best[0].best]
    page.get_by_role("gridcell", name=best.config.memory_format).wait_for()
    assert page.get_by_role("columnheader", name="step_time_ms").first.is_visible()


def test_the_compare_page_shows_both_configs_metrics(ui, page, tracked):
    page.goto(ui.links["MLflow, configs side by side"])
    page.get_by_text("Run details").wait_for()
    # The table lists its names first, from backward_ms on, and then the values row by row.
    first_row = r"Show diff only\s+backward_ms\s[^\n]*(?:\n[a-z][^\n]*)*\n([\d.]+)\n([\d.]+)"
    shown = wait_for(lambda: re.search(first_row, page.inner_text("body")), 60).groups()
    expected = [result.phase_ms["backward"] for result in tracked.run.results]
    assert list(map(float, shown)) == pytest.approx(expected, rel=0.01, abs=0.001)
    assert "channels_last" in page.locator("tr", has_text="memory_format").last.inner_text()


def test_the_timeline_draws_the_forward_slice(ui, page):
    assert {"forward", "backward", "update", "aten::convolution"} <= slices_drawn(
        page, ui.links["TensorBoard, timeline"]
    )


def test_hparams_lists_the_configs_side_by_side(ui, page, tracked):
    page.goto(ui.links["TensorBoard, configs side by side"])
    table = page.locator("tf-hparams-table-view")
    table.get_by_text("channels_last", exact=True).wait_for()
    cells = [text.strip() for text in table.locator("vaadin-grid-cell-content").all_inner_texts()]
    assert cells[2:9] == ["batch_size", "memory_format", "model", "run", "verdict", "step_time_ms", "speedup"]
    run, verdict, step_ms, speedup = cells[cells.index("channels_first") + 2 :][:4]
    assert (run, verdict, speedup, page.title()) == (tracked.run.id, "baseline", "1.0000", tracked.run.id)
    assert float(step_ms) == pytest.approx(tracked.run.results[0].step_time_ms, rel=0.01) and "NaN" not in cells


def test_one_viewers_failure_leaves_the_other(caplog):
    copy_runs()
    Path("other.db").write_text("not a database" * 100)
    with profiler_kit.ui("one", tracking_uri="sqlite:///other.db") as viewers:
        assert all(name.startswith("TensorBoard") and requests.get(link).ok for name, link in viewers.links.items())
    assert "left as it is" in caplog.text


def test_every_server_listens_on_loopback_only(ui):
    family = psutil.Process(ui.pid).children(recursive=True)
    addresses = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
    assert addresses and all(ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


def test_the_report_works_inside_mlflows_artifact_viewer(ui, page, tracked):
    page.goto(ui.links["MLflow, this run"])
    frame = page.frame_locator("iframe[sandbox]")
    frame.get_by_role("tab").nth(1).click()
    assert float(frame.locator("canvas:visible").get_attribute("data-span")) > 0
    frame.get_by_role("link", name="Timeline").click()
    assert frame.locator("canvas:visible").bounding_box()["y"] < 1000
