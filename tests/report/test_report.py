"""A run's curves: `graft report` in a browser, and the event files in TensorBoard's own readers."""

import json
import math
import shutil
import subprocess

import pytest
from harness import Graft, make_rows, read_metrics, write_rows
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

CURVES = {
    "train/loss": ("Loss", "loss", lambda line: line["loss"]),
    "eval/loss": ("Loss", "eval_loss", lambda line: line["eval_loss"]),
    "train/learning_rate": ("Learning rate", "lr", lambda line: line["lr"]),
    "train/grad_norm": ("Gradient norm", "grad_norm", lambda line: line["grad_norm"]),
    "train/tokens_per_second": ("Tokens a second", "seconds", lambda line: line["tokens"] / line["seconds"]),
}


@pytest.fixture(scope="module")
def runs(build, tiny, tmp_path_factory):
    """Two runs. The second went back from step 140 to step 130, and took those steps again."""
    folder = tmp_path_factory.mktemp("runs")
    graft = Graft(build, folder)
    options = {"model": tiny("llama"), "data": write_rows(folder / "rows.jsonl", make_rows(7)), "batch_size": 1}
    options |= {"eval_split": 0.2, "eval_every": 10, "save_every": 130, "resume": True, "threads": 1}
    graft("train", output=folder / "first", max_steps=30, lr=0.01, **options)
    graft("train", output=folder / "second", max_steps=140, **options)
    shutil.rmtree(folder / "second" / "checkpoint-140")
    graft("train", output=folder / "second", max_steps=140, **options)
    return folder / "first", folder / "second"


def curve_of(run, tag):
    _, key, value = CURVES[tag]
    return [(line["step"], value(line)) for line in read_metrics(run, key)]


def test_tensorboard_reads_each_step_once(runs):
    for run in runs:
        scalars = event_accumulator.EventAccumulator(str(run)).Reload()
        served = plugin_event_accumulator.EventAccumulator(str(run), tensor_size_guidance={"scalars": 0}).Reload()
        assert set(scalars.Tags()["scalars"]) == set(CURVES)
        for tag in CURVES:
            expected = [(step, pytest.approx(value, rel=1e-7)) for step, value in curve_of(run, tag)]
            assert [(event.step, event.value) for event in scalars.Scalars(tag)] == expected
            assert [(event.step, make_ndarray(event.tensor_proto).item()) for event in served.Tensors(tag)] == expected
        assert abs(scalars.Scalars("train/loss")[-1].wall_time - (run / "metrics.jsonl").stat().st_mtime) < 600


def report(graft, *words, status=0):
    result = subprocess.run([graft.program, "report", *words], cwd=graft.scratch, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture
def show(graft, browser):
    def opened(*runs):
        address = (graft.scratch / report(graft, *runs).stdout.strip()).as_uri()
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: requests.append(message.text))  # Where a blocked request shows.
        page.goto(address)
        assert requests == [address]
        return page

    return opened


def rows_of(page, table):
    return page.evaluate(f"[...{table}.rows].map(row => [...row.cells].map(cell => cell.textContent.trim()))")


def read_off(page, title, run, kind=":not(.validation)"):
    """A run's points, read off the chart's labelled axes as a person would, and the value of one unit of height."""
    chart = page.get_by_role("img", name=title, exact=True)
    logarithmic = "log scale" in chart.evaluate("svg => svg.previousSibling.textContent")

    def scale(axis, logarithmic=False):
        ticks = chart.locator(f"text.{axis}").evaluate_all(
            f"all => all.map(tick => [+tick.getAttribute('{axis}'), +tick.textContent])"
        )
        (start, least), *_, (end, most) = ticks
        if logarithmic:
            return lambda place: least * (most / least) ** ((place - start) / (end - start))
        return lambda place: least + (most - least) * (place - start) / (end - start)

    x, y = scale("x"), scale("y", logarithmic)
    points = chart.locator(f".run{run}{kind} polyline").evaluate("line => [...line.points].map(at => [at.x, at.y])")
    return [(round(x(across)), pytest.approx(y(up), abs=abs(y(up + 0.1) - y(up)))) for across, up in points], y


def test_the_page_shows_the_runs_curves_and_what_differs(show, runs):
    page = show(*runs)
    for tag, (title, _, _) in CURVES.items():
        for number, run in enumerate(runs):
            kind = ".validation" if tag == "eval/loss" else ":not(.validation)"
            assert read_off(page, title, number, kind)[0] == curve_of(run, tag)
    differing = {key: values for key, *values in rows_of(page, "differing")}
    assert differing.keys() == {"", "lr", "max_steps"}
    assert differing["lr"] == ["0.01", "0.0002"]
    assert ["batch_size", "1"] in rows_of(page, "shared")
    step, best = min(curve_of(runs[0], "eval/loss"), key=lambda point: point[1])
    last = read_metrics(runs[0])[-1]["loss"]
    assert rows_of(page, "runs")[1][:4] == [str(runs[0]), "30", f"{last:.4f}", f"{best:.4f} at step {step}"]

    page.get_by_label(str(runs[0])).uncheck()
    assert [line.is_visible() for line in page.locator("polyline").all()] == [False, True] * len(CURVES)


def write_run(folder, lines, settings=None, ending=""):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + ending)
    if settings:
        (folder / "run.yaml").write_text(json.dumps(settings, ensure_ascii=False))
    return folder


def test_users_text_stays_text(show, tmp_path):
    text = "\"'><img src=x> &amp; {0} <!-- <script>é"
    first = write_run(tmp_path / text, [{"step": 1, "loss": 2.0}], {text: text + "</table></style>", "same": text})
    second = write_run(tmp_path / "[not started]", [], {"same": text})
    page = show(first, second)
    assert page.locator("img, script").count() == 0
    assert rows_of(page, "differing") == [["", str(first), str(second)], [text, text + "</table></style>", "unset"]]
    assert rows_of(page, "shared") == [["same", text]]
    assert rows_of(page, "runs")[1][0] == str(first)


def test_a_long_run_that_is_still_going_keeps_its_spike_and_its_nan(show, tmp_path):
    lines = [{"step": step, "loss": 1.0, "lr": 0.0} for step in range(1, 20_001)]
    lines[777]["loss"] = 1000.0
    lines[5000] |= {"loss": "nan", "skipped": True}
    page = show(write_run(tmp_path / "long", lines, ending='{"step": 20001, "lo'))
    assert (tmp_path / "report.html").stat().st_size < 50_000
    assert rows_of(page, "runs")[1][1] == "20000 (1 skipped)"
    assert page.locator(".cross").count() == 1
    top = page.locator(".band").first.evaluate("band => band.getBBox().y")
    assert math.isclose(read_off(page, "Loss", 0)[1](top), 1000, rel_tol=0.01)
    assert all(value == 0 for _, value in read_off(page, "Learning rate", 0)[0])


def test_bad_input_is_named_and_nothing_is_written(graft, tmp_path, runs):
    bad = write_run(tmp_path / "bad", [{"step": 1}, ["step"], {"step": 3}])
    for words, named in [
        ([], "--runs is required"),
        ([runs[0], "missing"], "missing: has no metrics.jsonl"),
        ([bad], "metrics.jsonl:2"),
        ([runs[0], "--output", bad / "metrics.jsonl"], "ends in .html"),
    ]:
        assert named in report(graft, *words, status=2).stderr
    assert list(tmp_path.iterdir()) == [bad]
    report(graft, runs[0], "--output", "pages/both.html", runs[1])
    assert all(str(run) in (tmp_path / "pages" / "both.html").read_text() for run in runs)
