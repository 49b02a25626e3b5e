"""What earlier releases stored opens, predicts and goes on as it did under them. README.md describes the archives."""

import linecache
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sweeps
from sweeps import api
from sweeps.commands.predict import main as predict
from tests.stored.archives import HERE, archives, unpack
from tests.support import InlinePool, curve, read_csv, read_json, sweep_inline
from trainables.storage import Location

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


@pytest.mark.parametrize("stored", [name for name in ALL if name != "4f92b1c/pfn"], indirect=True)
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
