import json
import math
import shutil
import sqlite3
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps.tracking import mirror
from sweeps.tracking.runs import Runs, SqliteRuns
from sweeps.tracking.store import known_schemas
from sweeps.tracking.views import safe_key
from tests.support import InlinePool, read_csv, read_json, sweep_inline, write_space
from tests.tracking import assert_mirrored, client, mirror_inline, new_store, runs_of, series
from tests.trainables.export.quick import short_timings  # noqa: F401


def artifacts(run):
    root = Path(unquote(run.info.artifact_uri.removeprefix("file://")))
    return {file.relative_to(root).as_posix(): file for file in root.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home = tmp_path_factory.mktemp("mirror") / "été 1"
    folder, uri = sweep_inline(write_space(home), "pruning=imp", "pruning.sparsity=0.5"), new_store(home)
    assert mirror_inline(folder, uri) == 0
    return folder, uri, assert_mirrored(uri, folder)


def test_each_trial_is_a_child_with_its_searched_settings_and_why_it_ended(swept):
    folder, _, runs = swept
    rows = read_csv(folder / "trials.csv")
    assert {row["state"] for row in rows} == {"complete", "stopped"}
    for row in rows:
        run, complete = runs[f"trials/{row['trial']}"], row["state"] == "complete"
        assert run.data.tags["mlflow.parentRunId"] == runs["sweep"].info.run_id
        assert run.data.params == {key: row[key] for key in ("train.lr", "task.width")}
        assert (run.data.tags["state"], run.data.tags.get("reason", "")) == (row["state"], row["reason"])
        assert run.info.status == ("FINISHED" if complete else "KILLED")
        assert run.data.metrics["score" if complete else "partial_score"] == float(row["score"])
        assert complete or ("score" not in run.data.metrics and row["reason"])


def test_the_parent_has_the_constants_and_names_the_winner(swept):
    folder, _, runs = swept
    best, parent = read_json(folder / "summary.json")["best"], runs["sweep"].data
    assert parent.params["train.epochs"] == "9" and "train.lr" not in parent.params
    assert (parent.tags["best_trial"], parent.metrics["best_score"]) == (str(best["trial"]), best["score"])
    assert [key for key, run in runs.items() if run.data.tags.get("winner") == "true"] == [f"trials/{best['trial']}"]
    assert (
        artifacts(runs["sweep"])["best/model.safetensors"].read_bytes()
        == (folder / "best/model.safetensors").read_bytes()
    )


def test_a_pruning_score_can_be_plotted_against_sparsity(swept):
    folder, uri, runs = swept
    rows = [(float(row["sparsity"]), float(row["score"])) for row in read_csv(folder / "pruning.csv")]
    parent = runs[f"pruning/{read_json(folder / 'summary.json')['pruning']['name']}"]
    levels = [run.data for run in runs.values() if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert len(rows) > 2 and sorted((level.metrics["sparsity"], level.metrics["score"]) for level in levels) == rows
    expected = [(round(sparsity * 10_000), score) for sparsity, score in rows]
    assert series(uri, parent, "score_by_sparsity/iterative/none/seed-0") == expected


def test_writing_everything_again_changes_nothing(swept):
    folder, uri, _ = swept
    database = sqlite3.connect(uri.removeprefix("sqlite:///"))
    before = list(database.iterdump())
    assert mirror_inline(folder, uri) == 0
    assert list(database.iterdump()) == before


def test_the_direct_rows_equal_those_of_mlflows_client(swept, tmp_path, monkeypatch):
    """Where this passes, the installed MLflow's schema may be added to TESTED_SCHEMAS."""
    folder = shutil.copytree(swept[0], tmp_path / "sweep")
    trial = read_json(file := folder / "trials/0000/trial.json")
    for report, value in zip(trial["runs"][0]["history"], [math.inf, -math.inf, 1.0, math.nan], strict=False):
        report["metrics"]["val/odd"] = value
    file.write_text(json.dumps(trial))
    monkeypatch.setattr(mirror.time, "time", lambda: 2e9)

    def tables(uri, kind):
        made = mirror.Mirror(mirror.SweepFolder(mirror.Location(str(folder))), uri)
        assert type(made.store) is kind
        made.sync(made.names())
        text = "\n".join(sqlite3.connect(uri.removeprefix("sqlite:///")).iterdump())
        for key, run in made.runs.items():
            text = text.replace(run.id, key)
        text = text.replace(str(Path(uri.removeprefix("sqlite:///")).parent), "")
        return sorted(line for line in text.splitlines() if not line.startswith('INSERT INTO "experiments"'))

    monkeypatch.setattr(mirror.os, "environ", dict(mirror.os.environ))
    monkeypatch.setattr("sweeps.tracking.runs.TESTED_SCHEMAS", {known_schemas()[0]})
    direct = tables(new_store(tmp_path / "a"), SqliteRuns)
    monkeypatch.setattr("sweeps.tracking.runs.TESTED_SCHEMAS", set())
    assert direct == tables(new_store(tmp_path / "b"), Runs)


def test_only_the_kept_checkpoints_are_artifacts_also_after_an_extension(tmp_path):
    space, uri = write_space(tmp_path, stopping="none", train={"epochs": 2}, keep={"best": 1}), new_store(tmp_path)
    winners = []
    for trials in (2, 8):
        folder = sweep_inline(space, f"trials={trials}")
        assert mirror_inline(folder, uri) == 0
        winners.append(winner := read_json(folder / "summary.json")["best"]["trial"])
        runs = {key: run for key, run in runs_of(uri, folder).items() if key != "sweep"}
        assert {key for key, run in runs.items() if artifacts(run)} == {"trials/0", f"trials/{winner}"}
        assert [key for key, run in runs.items() if run.data.tags.get("winner") == "true"] == [f"trials/{winner}"]
        (kept,) = folder.glob(f"trials/{winner:04d}/fold-0/best-*")
        assert artifacts(runs[f"trials/{winner}"])["checkpoint/model.safetensors"].read_bytes() == kept.read_bytes()
    assert winners[0] != winners[1]
    parent = runs_of(uri, folder)["sweep"]
    assert (parent.data.params["trials"], parent.data.tags["now.trials"]) == ("2", "8")
    assert [step for step, _ in series(uri, parent, "best_score")] == [0, 1]


def test_resuming_with_folds_keeps_the_runs_and_has_each_step_once(tmp_path):
    space, uri = write_space(tmp_path, trials=3, train={"epochs": 3}, folds={"count": 2}), new_store(tmp_path)
    seen = []

    def crash(job, event):
        seen.append(event[0])
        if seen.count("reports") == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space, "name=s", pool=InlinePool(2, crash))
    mirror_inline(folder := tmp_path / "results/s", uri)
    before = assert_mirrored(uri, folder)
    assert "paused" in {run.data.tags["state"] for run in before.values()}
    mirror_inline(sweep_inline(space, "name=s"), uri)
    after = assert_mirrored(uri, folder)
    assert all(after[key].info.run_id == run.info.run_id for key, run in before.items())
    assert not any(run.data.tags.get("reason") == "interrupted" for run in after.values())


def test_awkward_metric_names_stay_apart_and_a_long_setting_is_cut(tmp_path):
    space, uri = write_space(tmp_path, trials=1, task={"label": "x" * 10_000}), new_store(tmp_path)
    code = (tmp_path / "toy.py").read_text()
    (tmp_path / "toy.py").write_text(code.replace('{"accuracy":', '{"acc@1": 1, "acc_1": 2, "time(s)": 3, "accuracy":'))
    folder = sweep_inline(space)
    assert mirror_inline(folder, uri) == 0
    runs = runs_of(uri, folder)
    odd = [name for name in runs["trials/0"].data.metrics if name.startswith(("val/acc_", "val/time"))]
    assert sorted([value for _, value in series(uri, runs["trials/0"], name)] for name in odd) == [
        [1] * 9,
        [2] * 9,
        [3] * 9,
    ]
    assert runs["sweep"].data.params["task.label"].endswith("xxx... (10000 characters)")


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1, max_size=300) | st.text("./a @", min_size=1))
def test_mlflow_takes_every_key(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(safe_key(name), 1.0, 0, 0)
    assert safe_key(name) != safe_key(name + "@")


def test_a_damaged_record_costs_only_itself(swept, tmp_path, capsys):
    folder, uri = shutil.copytree(swept[0], tmp_path / "sweep"), new_store(tmp_path)
    (folder / "trials/0002/trial.json").write_text("{")
    assert mirror_inline(folder, uri) == 1
    assert runs_of(uri, folder).keys() == swept[2].keys() - {"trials/2"}
    assert "trials/2 did not reach MLflow" in capsys.readouterr().err


def test_a_run_deleted_in_the_ui_comes_back(swept, tmp_path):
    folder, uri = shutil.copytree(swept[0], tmp_path / "sweep"), new_store(tmp_path)
    mirror_inline(folder, uri)
    client(uri).delete_run(runs_of(uri, folder)["trials/1"].info.run_id)
    assert mirror_inline(folder, uri) == 0
    assert_mirrored(uri, folder)
