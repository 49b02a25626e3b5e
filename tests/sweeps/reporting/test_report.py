import html
import shlex
import shutil
from pathlib import Path

import pytest

from sweeps.commands import report as report_command
from sweeps.config.words import with_space_named
from sweeps.errors import SweepError, exit_status
from sweeps.reporting.drawing import Scale
from sweeps.reporting.page import write_report
from sweeps.results.folder import SweepFolder
from tests.simulated import simulated_folder, simulated_trials
from tests.support import InlinePool, configure, read_csv, read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables.storage import Location

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SCRIPT = "</title><script>window.ran = 1</script>"
NAMES = [SCRIPT, "=1+1", "a;b", "$x$", '"><img src=x>']
REPORTING_TASK = f"""

@dataclass(frozen=True)
class Reporting(Toy):
    def report(self, model, data):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(2, 1))
        figure.subplots().plot([0, 1])
        return {{{SCRIPT!r}: {{name: [name, "007"] for name in {NAMES!r}}}, {NAMES[-1]!r}: figure}}
"""


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def open_report(browser):
    """Every page must load nothing but itself, and log no error."""
    page, problems = browser.new_page(), []
    page.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request.url))
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))

    def visit(folder):
        page.goto((Path(folder) / "report.html").as_uri())
        return page

    yield visit
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A sweep with all of it: odd names, failures, finalists, the task's report and pruning with a control."""
    search = {"train.lr": {"low": 1e-3, "high": 0.1, "log": True}, "task.width": [8, 16, 100], "task.label": NAMES}
    task = {"_target_": "toy.Reporting", "label": SCRIPT, "fault": "bug", "fault_width": 100}
    space = write_space(tmp_path_factory.mktemp("full") / "it's, é", search=search, task=task, train={"epochs": 4})
    with open(space.with_name("toy.py"), "a") as file:
        file.write(REPORTING_TASK)
    pruning = "pruning=imp", "pruning.sparsity=0.5", "pruning.controls=random"
    return sweep_inline(space, "trials=18", "sampler=qmc", "finalists=2", "name=<i>a;b", *pruning)


def page_text(folder):
    return html.unescape((Path(folder) / "report.html").read_text(encoding="utf-8"))


def column(page, name):
    index = page.locator("#trials th").all_text_contents().index(name)
    return page.locator(f"#trials td:nth-child({index + 1})").all_text_contents()


@pytest.mark.slow
def test_the_report_opens_with_the_verdict_and_shows_every_part(full, open_report):
    page, summary = open_report(full), read_json(full / "summary.json")
    best = summary["best"]
    assert page.locator("section p").first.inner_text().startswith(f"Winner: trial {best['trial']}, val/loss")
    charts = [chart.get_attribute("aria-label") for chart in page.locator("svg").all()]
    assert charts[:4] == [
        "Finalists on fresh seeds",
        "Progress over compute",
        "Learning curves",
        "Parallel coordinates",
    ]
    assert page.locator("#verdict .thick").count() == len(summary["confirmation"]["finalists"])
    assert "iterative, random mask" in page.inner_text("#pruning figcaption")
    for layer in read_csv(full / "pruned" / "layers.csv"):
        assert f"{float(layer['sparsity']):.1%}" in page.inner_text(f"#pruning tr:has-text('{layer['layer']}')")
    assert page.evaluate("document.querySelector('#task img').naturalWidth") > 100
    assert f"{summary['counts']['failed']} failed: IndexError: the user's own bug" in page.inner_text("#failures")
    assert "'task.width=choice(8,16)'" in page.inner_text("#advice")


@pytest.mark.slow
def test_the_table_sorts_by_number_in_both_directions_with_blanks_last(full, open_report):
    page, rows = open_report(full), read_csv(full / "trials.csv")
    scored = [row["trial"] for row in sorted((r for r in rows if r["score"]), key=lambda r: float(r["score"]))]
    assert len(scored) < len(rows)
    for expected in (scored, scored[::-1]):
        page.click("#trials th:has-text('val/loss')")
        assert column(page, "trial")[: len(scored)] == expected
    page.click("#trials th:has-text('task.width')")
    assert column(page, "task.width") == sorted((row["task.width"] for row in rows), key=int)


@pytest.mark.slow
def test_users_text_stays_text_in_the_browser(full, open_report):
    page = open_report(full)
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 2]
    assert page.title() == page.inner_text("h1") == "<i>a;b"
    assert set(column(page, "task.label")) == set(NAMES)
    table = page.locator("#task figure").first
    assert table.locator("h3").inner_text() == SCRIPT
    assert table.locator("th").all_text_contents() == NAMES
    assert table.locator("td").all_text_contents() == NAMES + ["007"] * len(NAMES)


def test_users_text_stays_text_in_the_csv_files(full):
    guarded = [f"'{name}" if name == "=1+1" else name for name in NAMES]
    assert {row["task.label"] for row in read_csv(full / "trials.csv")} == set(guarded)
    (table,) = (full / "best" / "report").glob("*.csv")
    assert read_csv(table)[0] == dict(zip(guarded, guarded, strict=True))
    for file in (table, full / "trials.csv"):  # quoted, for a spreadsheet that splits at semicolons
        assert file.read_text().count("a;b") == file.read_text().count('"a;b"') > 0


def test_the_command_in_the_report_reproduces_the_winner(full, tmp_path):
    *start, word = shlex.split(page_text(full).partition('id="command">')[2].partition("</pre>")[0])
    assert start == ["sweeps", "run"]
    again = sweep_inline(with_space_named([word])[0].removeprefix("space="), results=tmp_path)
    assert read_json(again / "summary.json")["best"]["score"] == read_json(full / "summary.json")["best"]["score"]


def test_the_report_command_rebuilds_the_same_page_and_refuses_other_folders(full, capsys):
    before = page_text(full)
    (full / "report.html").unlink()
    assert report_command.main([str(full)]) == 0
    assert page_text(full) == before
    assert exit_status(lambda: report_command.main([str(full.parent)])) == 2
    assert full.name in capsys.readouterr().err
    assert exit_status(lambda: report_command.main([str(full), "trials=3"])) == 2


def test_a_report_can_be_made_at_every_moment_of_a_sweep(tmp_path):
    space, pages = write_space(tmp_path, train={"epochs": 2}), []

    def rebuild(job, event):
        write_report(SweepFolder(Location(str(tmp_path / "results" / "live"))))
        pages.append(page_text(tmp_path / "results" / "live"))

    words = "name=live", "trials=3", "finalists=1", "pruning=oneshot", "pruning.seeds=2"
    folder = sweep_inline(space, *words, pool=InlinePool(on_event=rebuild))
    assert all("still running" in page for page in pages) and "still running" not in page_text(folder)
    assert "No result yet" in pages[0] and "Winner: trial" in pages[-1]
    assert any("leads, unconfirmed" in page for page in pages)


def test_a_sweep_without_a_winner_reports_its_failures(tmp_path):
    with pytest.raises(SweepError):
        sweep_inline(write_space(tmp_path, task={"fault": "nan"}), "name=bad", "trials=3")
    text = page_text(tmp_path / "results" / "bad")
    assert "No trial has completed" in text and "3 diverged: " in text and 'id="command"' not in text


def test_the_pareto_chart_marks_the_sweeps_own_front(tmp_path):
    folder = sweep_inline(write_space(tmp_path, objective=["val/loss", "parameters"], train={"epochs": 2}), "trials=8")
    chart = page_text(folder).partition('id="pareto"')[2].partition("</svg>")[0]
    beaten = {n for n in range(8) if f'class="partial"><title>trial {n} ' in chart}
    assert beaten == set(range(8)) - set(read_json(folder / "summary.json")["pareto"]) != set()


@pytest.mark.parametrize(
    ("changes", "words", "expected"),
    [
        ({"search": {}}, ["trials=1"], "That is the baseline"),
        ({}, ["trials=2", "folds.count=2", "objective=val/accuracy"], "sd over folds"),
        ({"search": {"pruning.sparsity": [0.3, 0.6]}}, ["trials=2", "pruning=oneshot"], "Sparsity per layer"),
    ],
    ids=["one trial", "folds", "searched pruning"],
)
def test_every_kind_of_sweep_has_a_report(tmp_path, changes, words, expected):
    assert expected in page_text(sweep_inline(write_space(tmp_path, train={"epochs": 2}, **changes), *words))


def test_a_pruning_experiment_alone_has_a_report(full, tmp_path):
    width = read_json(full / "summary.json")["best"]["searched"]["task.width"]
    space = write_space(tmp_path, task={"width": width}, train={"epochs": 1})
    shutil.copy(full / "best" / "model.safetensors", tmp_path)
    text = page_text(sweep_inline(space, "pruning=oneshot", f"pruning.checkpoint={tmp_path / 'model.safetensors'}"))
    assert 'class="lead">Pruned: 90' in text and "Sparsity per layer" in text and 'id="trials"' not in text


def test_a_failing_report_does_not_fail_the_sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sweeps.reporting.charts.progress", lambda _: 1 / 0)
    folder = sweep_inline(write_space(tmp_path, train={"epochs": 1}), "trials=1")
    shown = capsys.readouterr().out
    assert "report.html was not written (ZeroDivisionError" in shown and "Report:" not in shown
    assert read_json(folder / "sweep.json")["state"] == "finished"


def test_two_thousand_trials_make_a_small_report(tmp_path):
    config = configure(write_space(tmp_path), f"results={tmp_path}/results")

    def score(values, chance):
        return values["train.lr"] + 0.01 * chance.random()

    trials = simulated_trials(config, score, 2000, curve=lambda y: [y + 1 / n - 1 / 30 for n in range(1, 31)])
    write_report(folder := simulated_folder(config, trials))
    text = page_text(folder.root.uri)
    assert len(text) < 2e6 and text.count("<td>complete</td>") == 2000 and 'id="importances"' in text


@pytest.mark.parametrize("values", [[], [0], [5, 5], [-3, 1e-9], [1e-30, 1e30], [0.9, 0.9 + 1e-15], [1, float("inf")]])
def test_a_scale_has_a_few_distinct_ticks_for_any_values(values):
    ticks = Scale.over(values, "").ticks()
    assert 2 <= len({text for _, text in ticks}) == len(ticks) <= 10
    assert all(-1e-6 <= share <= 1 + 1e-6 for share, _ in ticks)
