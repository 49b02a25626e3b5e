import json
import os
import shutil
import sys
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import sweeps
from sweeps.tracking import registry
from sweeps.tracking.store import mlflow_uri
from tests.support import read_json, sweep_inline, write_space
from tests.tracking import client, free_port, mirror_inline, new_store, running, runs_of, wait_for_port
from tests.trainables.export.quick import short_timings  # noqa: F401

X = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
SEQUENCES = """
from dataclasses import dataclass
import torch
from trainables import Rows, Task
from parts.net import Net

@dataclass(frozen=True)
class Toy(Task):
    width: int = 4
    def data(self):
        rows = [{"id": f"r{i}", "ids": torch.randint(9, (5,)), "mask": torch.ones(5), "y": 1.0} for i in range(40)]
        return Rows(rows)
    def model(self, state):
        return Net(9, self.width)
    def predict(self, model, batch):
        hidden = model(batch["ids"])
        if batch["mask"] is not None:
            hidden = hidden * batch["mask"][..., None]
        return {"tokens": hidden, "total": hidden.sum((1, 2))}
    def loss(self, model, batch):
        return (self.predict(model, batch)["total"] - batch["y"]).square().mean()
"""


def load(uri, address, **options):
    import mlflow

    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=uri):
        return mlflow.pyfunc.load_model(address, **options)


def holders(uri):
    reader = client(uri)
    aliases = reader.get_registered_model("toy").aliases
    return {alias: reader.get_model_version("toy", number).tags["sweep"] for alias, number in aliases.items()}


def test_the_best_and_the_pruned_model_load_without_the_users_folder(tmp_path, monkeypatch):
    space, uri = write_space(tmp_path / "user", trials=2), new_store(tmp_path)
    folder = sweep_inline(space, "pruning=imp", "pruning.sparsity=0.5", "pruning.tolerance=0.5", results=tmp_path)
    result = sweeps.load(folder)
    expected = {"best": result.model(X).detach(), "pruned": result.pruned_model(X).detach()}
    shutil.rmtree(space.parent)
    monkeypatch.setitem(sys.modules, "toy", stranger := type(sys)("toy"))
    assert mirror_inline(folder, uri) == mirror_inline(folder, uri) == 0
    assert len(client(uri).search_model_versions()) == 2
    assert not torch.allclose(*expected.values())
    for alias, predictions in expected.items():
        model = load(uri, f"models:/toy@{alias}")
        assert [spec.shape for spec in model.metadata.get_input_schema()] == [(-1, 8)]
        np.testing.assert_allclose(model.predict(X.numpy()), predictions, atol=1e-6)  # other batches round otherwise
    assert sys.modules["toy"] is stranger


def test_the_signature_has_what_predict_reads_and_leaves_lengths_free(tmp_path):
    space, uri = write_space(tmp_path / "user", trials=1, train={"epochs": 1}), new_store(tmp_path)
    (space.parent / "toy.py").write_text(SEQUENCES)
    (space.parent / "parts").mkdir()
    (space.parent / "parts/net.py").write_text("import yaml\nfrom torch.nn import Embedding as Net")
    (space.parent / "private.py").write_text("")
    mirror_inline(folder := sweep_inline(space, results=tmp_path), uri)
    table = sweeps.load(folder).model.weight.detach().numpy()
    shutil.rmtree(space.parent)
    model = load(uri, "models:/toy@best")
    assert {spec.name: spec.shape for spec in model.metadata.get_input_schema()} == {"ids": (-1, -1), "mask": (-1, -1)}
    found = model.predict({"ids": np.array([[1, 2]]), "mask": np.array([[1, 0]], "float32")})
    np.testing.assert_allclose(found["total"], [table[1].sum()], atol=1e-6)
    assert sorted(file.name for file in (folder / "best/code").rglob("*.py")) == ["net.py", "toy.py"]
    (listed,) = tmp_path.glob("mlflow-artifacts/models/*/artifacts/requirements.txt")
    assert "PyYAML==" in listed.read_text() and "+" not in listed.read_text()


def test_only_a_better_comparable_sweep_takes_the_alias(tmp_path, capsys):
    space, uri, scores = write_space(tmp_path, trials=1), new_store(tmp_path), {}

    def holder_after(name, *words):
        folder = sweep_inline(space, f"name={name}", *words)
        assert mirror_inline(folder, uri) == 0
        scores[name] = read_json(folder / "summary.json")["best"]["score"]
        return holders(uri)["best"]

    assert holder_after("first", "train.epochs=3") == "first"
    assert holder_after("worse", "train.epochs=1") == "first"
    assert "scored at least as well" in capsys.readouterr().err
    assert holder_after("better", "train.epochs=6") == "better"
    assert scores["better"] < scores["first"] < scores["worse"]
    for name, *words in (("rows", "task.rows=300"), ("split", "folds.seed=1"), ("goal", "objective.metric=train/loss")):
        assert holder_after(name, "train.lr=0.02", *words) == "better"
        assert scores[name] < scores["better"] and "other data" in capsys.readouterr().err
    assert sorted(holders(uri).values()) == ["better", "better", "goal", "rows", "split"]


@pytest.mark.parametrize(
    ("new", "mode", "takes"),
    [
        ({"score": "0.6"}, "max", True),
        ({"score": "0.5"}, "max", False),
        ({"score": "0.6", "confirmed_score": "0.3"}, "max", False),
        ({"score": "0.6", "confirmed_score": "0.3"}, "min", True),
        ({"score": "0.6", "confirmed_score": "0.3", "new_rows_of_seeds": "1 to 3"}, "min", False),
    ],
)
def test_confirmed_scores_decide_where_both_have_one(new, mode, takes):
    holder = {"sweep.id": "a", "basis": "b", "score": "0.5", "confirmed_score": "0.4"}
    assert registry.takes_over(new | {"sweep.id": "c", "basis": "b"}, holder, mode) is takes


def test_a_model_that_cannot_be_logged_is_a_note_and_the_runs_are_whole(tmp_path, capsys, monkeypatch):
    space, uri = write_space(tmp_path, trials=1, train={"epochs": 1}), new_store(tmp_path)
    monkeypatch.setattr(registry, "save_package", mock.Mock(side_effect=OSError("No space left")))
    mirror_inline(folder := sweep_inline(space), uri)
    assert "The model did not reach MLflow (No space left)" in capsys.readouterr().err
    assert runs_of(uri, folder)["sweep"].info.status == "FINISHED"
    monkeypatch.undo()
    assert mirror_inline(folder, uri) == 0
    assert len(client(uri).search_logged_models(["1"])) == len(client(uri).search_model_versions()) == 1
    code = (tmp_path / "toy.py").read_text()
    (tmp_path / "toy.py").write_text(code.replace("def score(self, predictions, targets)", "def predict(self, m, b)"))
    assert mirror_inline(sweep_inline(space, "name=other"), uri) == 0
    assert "predict did not work on a batch" in capsys.readouterr().err


@pytest.mark.slow
def test_a_table_model_is_served_with_its_original_labels(tmp_path):
    size = np.random.default_rng(0).integers(0, 100, 300)
    table = pd.DataFrame({"size": size, "shop": np.resize(["north", "south"], 300)})
    table.assign(label=np.where(size > 50, "groß", "=small")).to_csv(tmp_path / "t.csv", index=False)
    words = [f"task.path={tmp_path / 't.csv'}", "task.target=label", "trials=1", "finalists=0", "train.epochs=15"]
    uri = new_store(tmp_path)
    assert mirror_inline(sweep_inline("tabular", *words, results=tmp_path), uri) == 0
    rows = [{"shop": "north", "size": 97, "id": 1}, {"shop": None, "size": 2, "id": 2}]
    model = load(uri, "models:/tabular@best")
    assert model.metadata.get_input_schema().input_names() == ["size", "shop"]
    local = model.predict(pd.DataFrame(rows))
    assert list(local["prediction"]) == ["groß", "=small"]
    assert len(model.predict(pd.DataFrame({"size": [np.nan, 0.5], "shop": "south"}))) == 2
    port, path = free_port(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MLFLOW_TRACKING_URI": uri, "PATH": path, "PYTHONPATH": ""}
    words = ["models", "serve", "-m", "models:/tabular@best", "--env-manager", "local", "--port", port]
    with running("python", "-m", "mlflow", *words, env=environment, cwd=tmp_path) as server:
        wait_for_port(server, port)
        body, kind = json.dumps({"dataframe_records": rows}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, kind)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200) as answer:
            pd.testing.assert_frame_equal(pd.DataFrame(json.load(answer)["predictions"]), local)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_moved_or_copied_results_are_mended_and_the_old_place_is_left_alone(tmp_path, tmp_path_factory, relocate):
    space, old, new = write_space(tmp_path / "user", trials=1), tmp_path / "My%20Project", tmp_path / "new é"
    folder = sweep_inline(space, "train.epochs=1", results=old.as_uri())
    assert folder.parent == old and mirror_inline(folder, new_store(old)) == 0
    # MLflow decodes a local path twice, so a model under such a name has to be loaded by way of a copy.
    model = load(
        mlflow_uri(f"sqlite:///{old}/mlflow.db"), "models:/toy@best", dst_path=str(tmp_path_factory.mktemp("m"))
    )
    assert model.predict(X.numpy()).shape == (300, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["My%20Project", "user"]
    relocate(old, new)
    before, uri = sorted(old.rglob("*")), f"sqlite:///{new}/mlflow.db"
    assert mirror_inline(sweep_inline(space, "train.epochs=2", results=new), uri) == 0
    assert sorted(old.rglob("*")) == before
    shutil.rmtree(old, ignore_errors=True)
    expected = sweeps.load((new / folder.name).as_uri()).model(X).detach()
    np.testing.assert_allclose(load(uri, "models:/toy/1").predict(X.numpy()), expected, atol=1e-6)
    assert runs_of(uri, new / folder.name)["sweep"].info.artifact_uri.startswith(new.as_uri())
