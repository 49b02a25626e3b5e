import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest

from sweeps.commands.ui import main
from sweeps.tracking.ui_server import latest_runs
from tests.support import read_csv, read_json, write_space
from tests.tracking import assert_mirrored, client, running
from trainables import SettingError

SWEEP = "import sys; from tests.support import sweep_inline; sweep_inline(*sys.argv[1:])"
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """The UI and two sweeps start together on a new database, and the UI is asked for the runs all the while."""
    home, done, answers = tmp_path_factory.mktemp("ui"), threading.Event(), []
    space, uri = write_space(home, trials=10, train={"epochs": 3}), f"sqlite:///{home}/mlflow.db"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "process_group": 0}
    with contextlib.ExitStack() as stack:
        ui = stack.enter_context(running("python", "-m", "sweeps.ui", f"results={home}", "port=0", cwd=home, **pipes))
        words = ["python", "-c", SWEEP, space, f"tracking.uri={uri}", "stopping=none"]
        sweeps = [stack.enter_context(running(*words, f"name={name}")) for name in ("first", "second")]
        address = ui.stdout.readline().split()[1].partition("#")[0]

        def browse():
            query, kind = b'{"experiment_ids": ["1"]}', {"Content-Type": "application/json"}
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while not answers or not done.wait(1):
                request = urllib.request.Request(f"{address}ajax-api/2.0/mlflow/runs/search", query, kind)
                answers.append(opener.open(request).status)

        (browsing := threading.Thread(target=browse, daemon=True)).start()
        statuses = [sweep.wait() for sweep in sweeps]
        done.set()
        browsing.join()
        assert statuses == [0, 0] and set(answers) == {200}
        yield home, uri, address, ui
        os.killpg(ui.pid, signal.SIGINT)  # as a terminal does
        assert len(ui.communicate(timeout=60)[1].splitlines()) == 1, "only the note that the store is new"
        assert ui.returncode == 0


@pytest.mark.slow
def test_two_sweeps_that_start_together_lose_no_point(opened):
    home, uri, _, _ = opened
    assert [len(assert_mirrored(uri, home / "results" / name)) for name in ("first", "second")] == [11, 11]
    assert len(client(uri).search_model_versions()) == 2


@pytest.mark.slow
def test_it_runs_one_worker_on_loopback(opened):
    (worker,) = (command := psutil.Process(opened[3].pid)).children(recursive=True)
    assert {one.laddr.ip for one in worker.net_connections() + command.net_connections()} == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_trials_sort_by_score_and_two_compare_by_their_searched_settings(opened):
    """MLFLOW_SCREENSHOTS=FOLDER keeps pictures of both pages."""
    from playwright.sync_api import expect, sync_playwright

    home, uri, address, _ = opened
    folder = max((home / "results").glob("*/sweep.json"), key=lambda file: read_json(file)["created"]).parent
    ranked = sorted(read_csv(folder / "trials.csv"), key=lambda row: float(row["score"]))
    pictures = os.environ.get("MLFLOW_SCREENSHOTS", home)
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 680})
        page.set_default_timeout(120_000)
        page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
        page.add_init_script("localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = 'true'")
        page.goto(address + latest_runs(client(uri)))
        links = page.get_by_text(re.compile(r"^trial \d+$"))
        expect(links).to_have_count(len(ranked))
        shown = sorted(links.all(), key=lambda link: link.bounding_box()["y"])
        assert [link.inner_text() for link in shown] == [f"trial {row['trial']}" for row in ranked]
        for name in ("score", "task.width", "train.lr"):
            expect(page.locator("[role=columnheader]").filter(has_text=name).first).to_be_visible()
        expect(page.get_by_text("train.epochs")).to_have_count(0)
        pair = ranked[0], ranked[-1]
        for row in pair:
            link = page.get_by_text(f"trial {row['trial']}", exact=True)
            page.locator("[role=row]").filter(has=link).locator("input[type=checkbox]").first.check()
        page.screenshot(path=f"{pictures}/runs.png")
        page.locator("button").filter(has_text=re.compile("^Compare$")).click()
        expect(page.get_by_text("Comparing 2 Runs").first).to_be_visible()
        for row in pair:
            expect(page.locator("tr").filter(has_text="train.lr").first).to_contain_text(row["train.lr"])
            expect(page.get_by_text(f"{round(float(row['score']), 3):g}", exact=True).first).to_be_visible()
        page.get_by_title("Plot chart").filter(has_text=re.compile("^score$")).scroll_into_view_if_needed()
        expect(page.get_by_text("train.epochs")).to_have_count(0)
        page.screenshot(path=f"{pictures}/compare.png")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["results=absent"], "There is no folder"),
        (["results=.", "tracking.uri=sqlite:///a.db"], "no effect"),
        (["result=."], "Did you mean 'results'"),
        (["results=.", "port=http"], "must be a number"),
        (["results=.", "port={port}"], "already in use"),
        (["tracking.uri=postgresql://me:***@127.0.0.1/runs"], "password"),
    ],
)
def test_bad_words_are_refused(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SettingError, match=message):
        main([word.format(port=taken.getsockname()[1]) for word in words])
