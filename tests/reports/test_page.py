"""The HTML report, in Chromium."""

import csv
import io
from pathlib import Path

import pytest
from msgspec import structs
from support.made_up import changed, result, run
from support.stored import LATER, copy_runs
from support.traces import explain, gpu_step, host, mark, work, write

from profiler_kit import load_run
from profiler_kit.analysis.why import operators_behind
from profiler_kit.core.edits import Patched
from profiler_kit.core.explanations import Change, Finding
from profiler_kit.core.lines import Line, SampledLines
from profiler_kit.core.memory import Prediction, Predictions
from profiler_kit.core.result import Best, Comparison
from profiler_kit.core.search import Tuning
from profiler_kit.reports.page import render
from profiler_kit.reports.page.content import page_of

FASTER = Comparison(speedup=1.5, low=1.4, high=1.6, verdict="faster", rounds=5)
HOSTILE = '=</script><img src=x onerror="window.hacked=1">[red]{{7*7}}\x1b[2J'


@pytest.fixture
def visit(page):
    """Opens a file, and fails if it raises an error or asks for anything else."""
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request.url))

    def visit(path):
        page.goto(Path(path).absolute().as_uri())
        return page

    yield visit
    assert not trouble


@pytest.fixture
def report(visit, tracked):
    return visit(Path(tracked.run.folder, "report.html"))


def test_the_answer_comes_first_and_every_section_follows(report, tracked):
    assert "baseline" in report.inner_text("h1")
    assert [title for title in report.locator("h2:visible").all_inner_texts() if title != "Findings"] == [
        "Speed-up", "Why", "Phases", "Step times", "Each config", "Timing", "Tensors", "Kinds of work", "Modules",
        "Operators", "Roofline", "Timeline", "Settings", "Provenance",
    ]  # fmt: skip
    assert f"{tracked.run.results[1].comparison.speedup:.2f}x" in report.inner_text(".intervals")
    assert "<b>vision</b>" in report.inner_text("main")


def test_tables_sort_and_the_tree_opens(report):
    report.get_by_role("tab").nth(1).click()
    table = report.locator("table:visible", has_text="Self ms").first
    for reverse in (True, False):
        table.get_by_role("button", name="Calls").click()
        calls = [int(text) for text in table.locator("td:nth-child(2)").all_inner_texts()]
        assert calls == sorted(calls, reverse=reverse) and len(set(calls)) > 1
    layer = report.get_by_role("tabpanel").locator(".tree").get_by_text("BatchNorm2d")
    before = layer.is_visible()
    report.locator(".tree summary:visible").first.click()
    assert layer.is_visible() != before


def test_the_timeline_names_a_slice_and_zooms_to_it(visit, cli):
    cli("analyze", write(gpu_step()), "-o", "trace.html")
    page = visit("trace.html")
    canvas = page.locator("canvas")
    box = canvas.bounding_box()
    canvas.dblclick(position={"x": 0.7 * box["width"], "y": box["height"] - 15})
    assert page.inner_text("output").startswith("dgrad_engine: 400 µs from 500 µs")
    assert float(canvas.get_attribute("data-span")) == pytest.approx(440)
    page.get_by_role("button", name="Fit").click()
    assert float(canvas.get_attribute("data-span")) == 1000


def test_the_timeline_is_searched_and_walked_by_keyboard(visit, cli):
    cli("analyze", write(gpu_step()), "-o", "trace.html")
    page = visit("trace.html")
    assert "convolution" in page.inner_text(".flames .legend")
    page.get_by_role("searchbox").fill("SGEMM")
    page.keyboard.press("Enter")
    assert page.inner_text("output").splitlines()[1:] == ["Layer body.0", "Shapes 8x3x32x32, 4"]
    page.locator("canvas").press("ArrowRight")
    assert page.inner_text("output").startswith("dgrad_engine")


def test_the_timeline_finds_kinds_and_shapes_and_zooms_on_the_hit(visit, cli):
    cli("analyze", write(gpu_step()), "-o", "trace.html")
    page = visit("trace.html")
    search, canvas = page.get_by_role("searchbox"), page.locator("canvas")
    cells = page.locator("table", has_text="By input shape").locator("td.w").all_inner_texts()
    assert any("8x3x32x32, 4" in cell for cell in cells)
    for text in (*cells, *page.locator(".flames .legend button").all_inner_texts()):
        search.fill(text)
        assert "Enter goes to the next" in page.inner_text("[role=status]"), text
    page.get_by_role("button", name="convolution").click()
    assert search.input_value() == "convolution"
    search.fill("dgrad")
    for _ in range(6):
        page.get_by_role("button", name="Zoom in").click()
    start, span = (float(canvas.get_attribute(name)) for name in ("data-from", "data-span"))
    assert 500 < start < start + span < 900 and page.inner_text("output").startswith("dgrad_engine")


def test_a_link_leads_to_its_section_in_its_tab(report):
    report.get_by_role("tab").nth(1).click()
    assert report.locator("nav a").all_inner_texts() == report.locator("h2:visible").all_inner_texts()
    report.get_by_role("link", name="Operators").click()
    address = report.url
    report.goto("about:blank")
    report.goto(address)
    assert report.get_by_role("tab", selected=True).inner_text().startswith("#2")
    assert 0 < report.locator("h2:visible", has_text="Operators").bounding_box()["y"] < 200


BROKEN_WORDS = """() => {
    const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), broken = [];
    for (let node; node = walker.nextNode();) for (const word of node.data.matchAll(/[A-Za-z]{2,24}/g)) {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        if (range.getClientRects().length > 1) broken.push(word[0]);
    }
    return broken;
}"""


def broken_words(page):
    return [word for word in page.evaluate(BROKEN_WORDS) if word.strip("abcdef")]  # A digest has no words.


def test_no_word_is_broken_on_a_phone(report):
    report.set_viewport_size({"width": 400, "height": 700})
    report.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert broken_words(report) == []


@pytest.mark.parametrize("in_frame", [False, True])
def test_a_patch_is_a_diff_and_code_is_copied_as_it_is(visit, in_frame):
    copy_runs(LATER)
    found = load_run("script")
    diff = ["--- a/train.py", "+++ b/train.py", "@@ -1,3 +1,3 @@", " ", "-\tx = '<b>'", "+\tx = 2", " end"]
    found.results[1] = structs.replace(found.results[1], comparison=FASTER)
    found.best, found.patch = [Best(baseline=0, best=1)], "my runs/tune.patch"
    found.patched = Patched(result=1, settings=["precision"], diff=diff, caveats=["A catch."])
    Path("report.html").write_text(found._repr_html_() if in_frame else render(page_of(found)))
    page = visit("report.html")
    header = (page.frame_locator("iframe") if in_frame else page).locator("header")
    assert header.locator("[data-diff='+']").all_text_contents() == ["+\tx = 2\n"] and "A catch." in header.inner_text()
    page.evaluate("document.body.append(document.createElement('textarea'))")
    commands = "git apply 'my runs/tune.patch'\nenv OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 python train.py 5"
    for number, text in enumerate(["\n".join([*diff, ""]), commands]):
        header.locator(".code button").nth(number).click()
        page.locator("textarea").clear()
        page.keyboard.press("Control+V")
        assert page.locator("textarea").input_value() == text
    button = header.locator(".code button").last
    button.evaluate("() => { document.execCommand = () => false; }")
    button.click()
    assert "Selected" in button.inner_text() and button.evaluate("String(getSelection())").strip() == commands


@pytest.mark.parametrize(
    ("batch", "said"),
    [
        (2, "Yes: a batch of 2 fits in 10.0 GB. Up to 4 is safe"),
        (5, "No: a batch of 5 leaves too little spare in 10.0 GB. The safe batch is 4"),
        (6, "No: a batch of 6 does not fit in 10.0 GB. The safe batch is 4"),
    ],
)
def test_a_prediction_says_yes_or_no_and_draws_its_layers(visit, batch, said):
    copy_runs(LATER)
    (stored,) = load_run("tensors").results
    config, held = structs.replace(stored.config, batch_size=batch), stored.tensor_memory
    figures = {"needed_bytes": batch * 22 * 10**8, "safe_bytes": 9 * 10**9, "safe_batch": 4, "largest_batch": 5}
    one = Prediction(config=config, tensor_memory=held, fits=batch <= 4, **figures)
    Path("memory.html").write_text(render(page_of(Predictions(fit_bytes=10**10, results=[one]))))
    page = visit("memory.html")
    assert (page.inner_text("h1"), page.inner_text(".limit")) == (said, "safe limit, 9.00 GB")
    assert page.locator("#layers .label").first.inner_text() in [module.name for module in held.modules]


def test_a_scripts_source_has_the_time_beside_its_lines(visit):
    copy_runs(LATER)
    found, text = (
        load_run("script"),
        {7: "for x in loader:", 8: "    loss = nn.functional.cross_entropy(model(x < 1))", 40: "far away"},
    )
    slow = [
        Line(file="train.py", line=8, source=text[8], function="<module>", phase=x, ms_per_step=2, share=0.3)
        for x in ("forward", "backward")
    ]
    sampled = SampledLines(steps=9, samples=500, lines=slow, source={"train.py": text})
    found.results[0] = structs.replace(found.results[0], lines=slow, sampled=sampled)
    Path("report.html").write_text(render(page_of(found)))
    page = visit("report.html")
    page.set_viewport_size({"width": 400, "height": 700})
    assert broken_words(page) == []
    cells = page.locator("#tab-1-lines td").all_text_contents()
    assert [cell.strip() for cell in cells] == [
        f"train.py:8\n  {text[8]}",
        "forward 30%\nbackward 30%",
        "4.00 ms",
        "60%",
    ]
    rows = page.locator(".source > div").all()
    assert [row.locator("> span").all_text_contents() for row in rows] == [
        ["", "7", text[7]],
        ["4.00 ms 60%", "8", text[8]],
    ]


def test_a_reload_keeps_the_tab(report):
    report.get_by_role("tab").nth(1).click()
    report.reload()
    assert report.get_by_role("tab", selected=True).inner_text().startswith("#2")


@pytest.mark.parametrize("width", [400, 1280])
def test_the_first_screen_has_the_winner_its_warning_and_its_lines(visit, cli, width):
    copy_runs()
    found = load_run("comparison")
    warning = Finding("numerics_unchecked", "The numerical check cannot tell.")
    lines = ["model = model.to(memory_format=torch.channels_last)"]
    found.results[1] = structs.replace(found.results[1], comparison=FASTER, findings=[warning], recipe=lines)
    found.best = [Best(baseline=0, best=1)]
    Path("report.html").write_text(render(page_of(found)))
    page = visit("report.html")
    page.set_viewport_size({"width": width, "height": 720})
    for text in ("is fastest", "between 1.40x and 1.60x", "cannot tell", "torch.channels_last"):
        box = page.locator("header").get_by_text(text).bounding_box()
        assert box["y"] + box["height"] < 720 and box["x"] + box["width"] <= width
    box = page.locator(".intervals").get_by_text("1.50x faster").bounding_box()
    assert box["x"] + box["width"] <= width


def test_why_divides_a_kind_of_work_among_its_operators():
    def traced(*operators):
        return explain([mark("forward", 0, 99), *(host(name, 30 * at, us) for at, (name, us) in enumerate(operators))])

    before, after = traced(("aten::conv2d", 30), ("aten::mm", 9)), traced(("aten::conv2d", 5), ("aten::conv3d", 15))
    moved = operators_behind(Change("any words", 12.0, 8.0, "convolution", "forward"), before, after)
    assert moved == [Change("aten::conv2d", 12, 2), Change("aten::conv3d", 0, 6)]


@pytest.mark.parametrize(("compute_us", "said"), [(900, "Rank 1 spends"), (310, "No rank stands out")])
def test_ranks_are_side_by_side_and_the_slow_one_is_named(visit, cli, compute_us, said):
    for rank, us in enumerate((300, compute_us)):
        write(
            [work("gemm", 0, us), work("ncclAllReduce", us, 1000 - us)],
            f"job/{rank}.json",
            distributedInfo={"rank": rank, "world_size": 128},
        )
    cli("analyze", "job", "-o", "job.html")
    page = visit("job.html")
    assert page.inner_text("h1") == "In rank 0 of 128, the trace covers 1.00 ms, 70% of it waiting for other ranks"
    assert "2 of the job's 128 ranks" in page.inner_text("section")
    assert (
        said in page.inner_text("section")
        and page.locator("section").first.locator(".track [data-paint=compute]").count() == 2
    )


def test_themes_and_a_phone(report):
    def paper():
        return report.evaluate("getComputedStyle(document.body).backgroundColor")

    light = paper()
    report.emulate_media(color_scheme="dark")
    assert paper() != light
    report.get_by_role("button", name="Theme").click()
    assert paper() == light
    report.set_viewport_size({"width": 360, "height": 700})
    assert report.evaluate("document.documentElement.scrollWidth") == 360


def test_names_from_a_trace_stay_text_in_every_format(visit, cli):
    events = [mark(f"module: {HOSTILE} (Net)", 0, 20), host(HOSTILE, 0, 10), work(HOSTILE, 0, 10, stream=HOSTILE)]
    write([*gpu_step(), *events], deviceProperties=[{"id": 0, "name": HOSTILE}])
    printed = {
        name: cli("analyze", "trace.json", "--format", name).out for name in ("html", "table", "markdown", "csv")
    }
    Path("trace.html").write_text(printed["html"])
    page = visit("trace.html")
    assert HOSTILE[:-4] in page.inner_text("main") and page.evaluate("window.hacked") is None
    assert "\x1b" not in "".join(printed.values()) and "<img" not in printed["markdown"]
    assert not [cell for row in csv.reader(io.StringIO(printed["csv"])) for cell in row if cell.startswith("=")]


def test_a_run_displays_itself_in_a_notebook(page, tracked):
    page.set_content(tracked.run._repr_html_())
    frame = page.frame_locator("iframe")
    assert "baseline" in frame.locator("h1").inner_text()
    assert float(frame.locator("canvas").first.get_attribute("data-span")) > 0


def test_a_run_without_figures_still_has_a_page():
    failed = changed(result([]), status="error", message="my own bug")
    html = run(failed)._repr_html_()
    assert "Nothing was measured" in html and "my own bug" in html


@pytest.mark.slow
def test_many_large_traces_stay_under_3_mb(cli):
    events = [
        event
        for at in range(3000)
        for event in (
            mark(f"module: block{at % 50}.layer{at} (Linear)", 9 * at, 9),
            host(f"aten::op{at}", 9 * at, 7.125),
        )
    ]
    for rank in range(20):
        write(events, f"job/{rank}.json", distributedInfo={"rank": rank})
    assert 500_000 < len(cli("analyze", "job", "--format", "html").out) < 3_000_000


def test_a_search_whose_baseline_failed_says_so():
    found = run(changed(result([10.0]), status="crashed", trials=[]))
    found.tuning = Tuning(time_s=60)
    assert page_of(found).answer == "The baseline failed, so there is no answer"
