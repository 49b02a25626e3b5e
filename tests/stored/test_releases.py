"""What earlier releases stored opens, predicts and goes on as it did under them. README.md describes the archives."""

import linecache
import os
import shutil
import sys
import time
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import sweeps
from sweeps import api
from sweeps.commands.predict import main as predict
from sweeps.commands.report import main as report
from sweeps.config.overrides import parse_overrides
from sweeps.loading import load_config
from sweeps.results.folder import SweepFolder
from sweeps.scheduling.levels import dense_level
from tests.stored.archives import HERE, archives, unpack
from tests.support import InlinePool, curve, read_csv, read_json, sweep_inline
from tests.tracking import client
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError, load_model
from trainables.storage import Location
from trainables.tasks.forecast import Forecast

ALL = archives()
WITH_MODELS = [name for name in ALL if not name.endswith(("script", "function"))]
CLOSE = {"rtol": 1e-4, "atol": 1e-6}
"""Another processor rounds differently. Any change of a rule or a default moves these numbers far more."""


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """An unpacked archive, in which the test works. Its sweeps run in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_sweep = api.run_sweep
    monkeypatch.setattr(api, "run_sweep", lambda config: run_sweep(config, InlinePool().open))
    return unpack(request.param, tmp_path)


def assert_same_table(file, expected_file):
    pd.testing.assert_frame_equal(pd.read_csv(file), pd.read_csv(expected_file), **CLOSE)


def exports(folder):
    return [part for part in ("best", "pruned") if (folder / part / "model.safetensors").exists()]


def assert_predicts_as_before(stored):
    result = sweeps.load(stored.folder)
    for part in exports(stored.folder):
        expected = torch.load(f"{part}.pt")
        task = api.exported_task(Location(str(stored.folder / part)))
        with torch.no_grad():
            found = task.predict(result.model if part == "best" else result.pruned_model, expected["batch"])
        torch.testing.assert_close(found, expected["predict"], **CLOSE)
    if Path("new.csv").exists():
        assert predict([str(stored.folder), "input=new.csv", "output=now.csv"]) == 0
        assert_same_table("now.csv", "predicted.csv")


@pytest.mark.parametrize("stored", WITH_MODELS, indirect=True)
def test_a_stored_model_predicts_as_it_did(stored):
    assert_predicts_as_before(stored)


@pytest.mark.parametrize("stored", WITH_MODELS, indirect=True)
def test_a_stored_mlflow_model_predicts_as_it_did(stored):
    from mlflow import pyfunc

    for part in exports(stored.folder):
        model = pyfunc.load_model(f"mlflow/{part}")
        if Path("served.csv").exists():
            model.predict(pd.read_csv("new.csv")).to_csv("now.csv", index=False)
            assert_same_table("now.csv", "served.csv")
            continue
        expected = torch.load(f"{part}.pt")
        arrays = {name: tensor.numpy() for name, tensor in expected["arrays"].items()}
        found = model.predict(arrays if len(arrays) > 1 else next(iter(arrays.values())))
        found = found if isinstance(found, dict) else {"output": found}
        assert found.keys() == expected["served"].keys()
        for name, array in found.items():
            np.testing.assert_allclose(array, expected["served"][name], **CLOSE)


@pytest.mark.parametrize("stored", ["4f92b1c/forecast", "c02f0c3/forecast", "c02f0c3/forecast_defaults"], indirect=True)
def test_a_program_that_loads_a_stored_forecaster_by_hand_gets_the_same_forecasts(stored):
    values = read_json(stored.folder / "best/export.json")["task"]
    task = Forecast(**{name: value for name, value in values.items() if name != "_target_"})
    expected = torch.load("best.pt")
    for _ in ("as stored", "as exported again"):
        found = task.predict(load_model(task, stored.folder), expected["batch"])
        torch.testing.assert_close(found, expected["predict"], **CLOSE)
        shutil.rmtree(stored.folder / "best")
        shutil.rmtree(stored.folder / "trials/0000/fold-0")
        run(stored.words)


@pytest.mark.parametrize("stored", ["c02f0c3/deployed"], indirect=True)
def test_a_deployed_file_stays_and_predicts_as_it_did(stored):
    from mlflow import pyfunc

    expected = np.load("deployed.npz")
    (found,) = pyfunc.load_model("mlflow/deployed").predict(expected["rows"]).values()
    np.testing.assert_allclose(found, expected["outputs"], **CLOSE)
    before = (stored.folder / "deploy/model.onnx").read_bytes()
    chosen = read_json(stored.folder / "deploy/export.json")["chosen"]
    run(stored.words)
    assert (stored.folder / "deploy/model.onnx").read_bytes() == before
    assert read_json(stored.folder / "deploy/export.json")["chosen"].items() >= chosen.items()


def run(words, *more):
    return sweeps.sweep(words[0].removeprefix("space="), *words[1:], *more)


def run_cell(words, monkeypatch, *more):
    """Run the notebook's cell in a new `__main__`, as after a restart, and then its sweep."""
    source = Path("cell.py").read_text()
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, source.splitlines(keepends=True), "<cell>"))
    exec(compile(source, "<cell>", "exec"), vars(main))
    return sweeps.sweep(main.space, *words, *more)


def assert_extended_as_by_its_release(stored, result):
    assert Path(result.folder) == stored.folder
    assert read_json(stored.folder / "sweep.json")["changes"] == []
    for name, columns in (("trials.csv", ["state", "score", "epochs"]), ("pruning.csv", ["score", "nonzeros"])):
        if Path(f"extended_{name}").exists():
            expected = pd.read_csv(f"extended_{name}")[columns]
            pd.testing.assert_frame_equal(pd.read_csv(stored.folder / name)[columns], expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ALL, indirect=True)
def test_its_command_extends_a_stored_sweep_to_the_scores_that_its_release_got(stored, monkeypatch):
    before = read_csv(stored.folder / "trials.csv")
    finished = {file: file.stat().st_mtime_ns for file in stored.folder.glob("**/result.json")}
    assert len(sweeps.load(stored.folder).trials) == len(before)
    assert "trial" in str(sweeps.load(stored.folder))
    more = [*stored.more, {"also": stored.added}]
    if not Path("cell.py").exists():
        result = run(stored.words, *more)
    elif sys.version_info[:2] == (3, 11):
        result = run_cell(stored.words, monkeypatch, *more)
    else:
        pytest.skip("A notebook's code counts as changed under another minor version of Python.")
    assert_extended_as_by_its_release(stored, result)
    assert {file: file.stat().st_mtime_ns for file in finished} == finished


OWN_SPACES = ["4f92b1c/pfn", "4f92b1c/pruned", "c02f0c3/forecast_defaults", "c02f0c3/frozen", "c02f0c3/script"]


@pytest.mark.slow
@pytest.mark.parametrize("stored", OWN_SPACES, indirect=True)
def test_its_own_config_extends_a_stored_sweep_and_then_means_the_same_in_format_2(stored):
    space = stored.folder / "config.yaml"
    assert_extended_as_by_its_release(stored, sweeps.sweep(space, *stored.more, {"also": stored.added}))
    assert read_json(stored.folder / "sweep.json")["format"] == yaml.safe_load(space.read_text())["format"] == 2
    finished = sorted(stored.folder.glob("**/result.json"))
    assert_extended_as_by_its_release(stored, sweeps.sweep(space))
    assert_extended_as_by_its_release(stored, run(stored.words, *stored.more, {"also": stored.added}))
    assert sorted(stored.folder.glob("**/result.json")) == finished
    assert not (stored.folder / "set-aside").exists()


@pytest.mark.parametrize("stored", ["4f92b1c/forecast", "c02f0c3/pfn_defaults", "c02f0c3/frozen"], indirect=True)
def test_a_stored_winners_space_trains_it_to_its_score_again(stored):
    again = sweeps.sweep(stored.folder / "best/space.yaml", "tracking.uri=none")
    assert again.folder != str(stored.folder)
    score = read_json(stored.folder / "summary.json")["best"]["score"]
    assert again.summary["best"]["score"] == pytest.approx(score, rel=1e-3)


@pytest.mark.parametrize("stored", ["4f92b1c/tabular"], indirect=True)
@pytest.mark.parametrize("own_file", [False, True])
def test_a_named_sweep_goes_on_with_the_built_in_space_that_it_began_with(stored, own_file):
    if own_file:
        Path("tabular.yaml").write_text("defaults: [tabular, _self_]\ntrials: 7")
    words = [word for word in stored.words if word != "trials=1"]

    def loaded(*more):
        return load_config(parse_overrides([*words, *more]))

    assert "task.frequencies" not in loaded().space.keys
    assert loaded().settings.trials == (7 if own_file else 1)
    assert "task.frequencies" in loaded("name=new").space.keys
    with pytest.raises(SettingError, match="different problem:\n  seed was 0 and is now 1\n"):
        run(words, "seed=1")


@pytest.mark.parametrize("stored", ["c02f0c3/pruned"], indirect=True)
def test_stored_levels_keep_their_keys_where_the_environment_gives_a_setting(stored, monkeypatch):
    monkeypatch.setenv("WIDTH", "8")
    manifest = SweepFolder(Location(str(stored.folder))).require_manifest()

    def key(width):
        config = load_config(parse_overrides([*stored.words, f"name={stored.folder.name}", f"task.width={width}"]))
        return dense_level(config, manifest, config.recipe({})).key

    assert key("'${oc.decode:${oc.env:WIDTH}}'") == key(8) != key(9)


@pytest.mark.parametrize("stored", ["4f92b1c/pruned"], indirect=True)
def test_an_export_without_checksums_is_mended_and_keeps_the_users_files(stored):
    weights = stored.folder / "best/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-20])
    own = stored.folder / "best/report/mine.csv"
    own.parent.mkdir()
    own.write_text("1")
    os.utime(own, (time.time() + 3600,) * 2)
    run(stored.words)
    assert own.read_text() == "1"
    assert read_json(stored.folder / "sweep.json")["test_scorings"] == 2
    assert_predicts_as_before(stored)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["4f92b1c/pruned"], indirect=True)
def test_a_stored_sweep_gets_a_report_and_registered_models_without_training(stored):
    from mlflow import pyfunc

    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    assert report([str(stored.folder), f"tracking.uri={uri}"]) == 0
    assert "trial" in (stored.folder / "report.html").read_text()
    for part in ("best", "pruned"):
        version = client(uri).get_model_version_by_alias("space", part)
        expected = torch.load(f"{part}.pt")
        found = pyfunc.load_model(version.source).predict(expected["arrays"]["input_0"].numpy())
        np.testing.assert_allclose(found, expected["served"]["output"], **CLOSE)


def test_a_sweep_that_was_cut_off_opens_and_goes_on(tmp_path):
    """It was interrupted in an extension, so it holds finished, stopped and half-trained trials, and a pruned model."""
    shutil.copytree(HERE / "interrupted", tmp_path, dirs_exist_ok=True)
    result = sweeps.load(tmp_path / "results/stored", code=tmp_path)
    before = result.trials
    assert list(before["state"]) == ["complete", "complete", "stopped", "paused"]
    assert result.summary["format"] == 1
    assert int((result.pruned_model.hidden.weight == 0).sum()) > int((result.model.hidden.weight == 0).sum()) == 0
    curves = [curve(tmp_path / "results/stored", number) for number in range(4)]
    folder = sweep_inline(
        tmp_path / "space.yaml", "trials=5", "stopping=none", "pruning=oneshot", "pruning.sparsity=0.5"
    )
    assert list(sweeps.load(folder).trials["state"]) == ["complete"] * 5
    assert [curve(folder, number)[: len(old)] for number, old in enumerate(curves)] == curves
