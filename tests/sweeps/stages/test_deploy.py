"""The deploy stage, checked against what ONNX Runtime itself makes of the files."""

import shutil
import sys

import numpy as np
import pytest
import torch

import sweeps
from sweeps.errors import SweepError
from sweeps.programs.task import jobs
from sweeps.signals import Interrupted
from tests import toy
from tests.support import InlinePool, configure, read_csv, read_json, sweep_inline, write_space
from tests.sweeps.tracking.test_registry import holders, load
from tests.tracking import mirror_inline, new_store
from tests.trainables.export.quick import one_onnx_registry, short_timings  # noqa: F401
from trainables import SettingError
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.export.onnx import onnx_runtime

SPACE = {"trials": 2, "search": {"train.lr": [0.003, 0.03]}, "task": {"width": 512}, "train": {"epochs": 3}}
ONE_LEVEL = ("pruning=channels", "pruning.schedule=oneshot", "deploy.leaders=1")
ODD = """
from dataclasses import dataclass
import torch
import toy

class Net(toy.Net):
    def forward(self, x):
        return super().forward(torch.special.bessel_j0(x))

@dataclass(frozen=True)
class NoOnnx(toy.Toy):
    def model(self, state):
        return Net(self.width)

class Block(torch.nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 100

@dataclass(frozen=True)
class Deep(toy.Toy):
    def model(self, state):
        return torch.nn.Sequential(torch.nn.Sequential(Block(8, 8), Block(8, 8), Block(8, 8)), torch.nn.Linear(8, 2))

@dataclass(frozen=True)
class Penalised(toy.Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) + model.head.weight.square().sum()
"""


def outputs(file, x):
    return onnx_runtime().InferenceSession(str(file)).run(None, {"x": x.numpy()})[0]


def loss_of(file, part):
    x, y = next(load_data(toy.Toy(), FoldSettings()).fold(0).sets[part].batches(1000))
    return pytest.approx(torch.nn.functional.cross_entropy(torch.from_numpy(outputs(file, x)), y).item(), rel=1e-5)


STEPS = {
    jobs.DeployCheckJob: "check",
    jobs.CandidatesJob: "export",
    jobs.TimeFilesJob: "time",
    jobs.ScoreFileJob: "test",
}


def declared(model):
    signature = model.metadata.signature
    return [(spec.type.name, spec.shape) for spec in [*signature.inputs, *signature.outputs]]


def steps(pool):
    return [STEPS[type(job)] for job in pool.jobs if job.kind == "deploy"]


def chosen_row(folder):
    (row,) = [row for row in read_csv(folder / "deploy/candidates.csv") if row["chosen"].lower() == "true"]
    return row


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    space = write_space(tmp_path_factory.mktemp("deployed"), **SPACE)
    name = sweep_inline(space).name
    folder = sweep_inline(space, "deploy=smallest", "deploy.tolerance=10", *ONE_LEVEL, pool=(pool := InlinePool()))
    assert folder.name == name and "train" not in {job.kind for job in pool.jobs}
    return space


@pytest.fixture
def space(finished, tmp_path):
    shutil.copytree(finished.parent, tmp_path / "user")
    return tmp_path / "user" / finished.name


def test_every_figure_is_that_of_the_file_and_only_two_files_meet_the_test_set(finished):
    (folder,) = finished.parent.glob("results/toy-*")
    rows, deployed = read_csv(folder / "deploy/candidates.csv"), read_json(folder / "summary.json")["deploy"]
    assert list(rows[0])[:7] == ["trial", "sparsity", "precision", "score", "bytes", "latency_ms", "chosen"]
    kinds = [(float(row["sparsity"]), row["precision"]) for row in rows]
    assert {(0, "fp32"), (0.75, "fp32"), (0.75, "w4")} <= set(kinds)
    assert (0, "int8") not in kinds and (0, "w8") not in kinds  # neither could be the smallest
    assert [row["file"] for row in rows if row["latency_ms"]] == [rows[0]["file"], chosen_row(folder)["file"]]
    for row in rows:
        file = folder / "deploy" / row["file"]
        assert (float(row["score"]), int(row["bytes"])) == (loss_of(file, "val"), file.stat().st_size)
        assert b"toy.py" not in file.read_bytes()
    assert len({row["score"] for row in rows}) == len(rows)
    assert (folder / "deploy/model.onnx").stat().st_size == min(int(row["bytes"]) for row in rows)
    assert deployed["chosen"]["test_score"] == loss_of(folder / "deploy/model.onnx", "test")
    assert deployed["dense"]["test_score"] == pytest.approx(read_json(folder / "summary.json")["best"]["test_score"])
    assert sum("test_score" in row for row in read_json(folder / "deploy/export.json")["candidates"]) == 2
    page = (folder / "report.html").read_text()
    assert "Score against latency" in page and "Deployed: deploy/model.onnx is trial" in page


def test_another_goal_or_tolerance_chooses_anew_and_makes_only_the_files_that_are_missing(space):
    words = ("deploy=fastest", "deploy.tolerance=10", *ONE_LEVEL)
    folder = sweep_inline(space, *words, pool=(pool := InlinePool()))
    rows = read_csv(folder / "deploy/candidates.csv")
    assert [row["precision"] for row in rows if float(row["sparsity"]) == 0] == ["fp32"]
    assert chosen_row(folder) == min(rows, key=lambda row: float(row["latency_ms"]))
    assert {job.precision for job in pool.jobs if isinstance(job, jobs.CandidatesJob)} <= {"w8", "int8"}
    sweep_inline(space, *words, pool=(pool := InlinePool()))
    assert not steps(pool)
    sweep_inline(space, "deploy=smallest", "deploy.tolerance_abs=0", *ONE_LEVEL)
    rows = read_csv(folder / "deploy/candidates.csv")
    assert chosen_row(folder) == min(rows, key=lambda row: float(row["score"]))


def test_fastest_keeps_the_dense_file_if_the_cut_ones_are_slower(space, monkeypatch):
    def larger_is_faster(files, *_):
        return [1 / len((folder / name).read()) for folder, name in files]

    monkeypatch.setattr("sweeps.programs.task.deploying.time_files", larger_is_faster)
    folder = sweep_inline(space, "deploy=fastest", "deploy.tolerance=10", "deploy.precisions=fp32", *ONE_LEVEL)
    rows = read_csv(folder / "deploy/candidates.csv")
    assert [float(row["sparsity"]) for row in rows if row["latency_ms"]] == [0, 0.75] and chosen_row(folder) == rows[0]


def test_on_another_processor_no_earlier_latency_counts(space, monkeypatch):
    monkeypatch.setattr("sweeps.scheduling.candidates.processor_name", lambda: "a slow one")
    monkeypatch.setattr("sweeps.programs.task.deploying.time_files", lambda files, *_: [50.0] * len(files))
    with pytest.raises(SweepError, match="No file fits deploy.max_latency_ms=10. .* 50 ms"):
        sweep_inline(space, "deploy.max_latency_ms=10", "deploy.precisions=fp32", *ONE_LEVEL)


def test_a_limit_gives_the_best_file_that_fits_and_says_how_near_the_nearest_came(space):
    (folder,) = space.parent.glob("results/toy-*")
    smallest = int(chosen_row(folder)["bytes"])
    sweep_inline(space, f"deploy.max_bytes={2 * smallest}", "deploy.max_latency_ms=1000", *ONE_LEVEL)
    fitting = [row for row in read_csv(folder / "deploy/candidates.csv") if int(row["bytes"]) <= 2 * smallest]
    assert chosen_row(folder) == min(fitting, key=lambda row: float(row["score"]))
    assert smallest < (folder / "deploy/model.onnx").stat().st_size <= 2 * smallest
    assert f"the best file that fits deploy.max_bytes={2 * smallest} and" in (folder / "report.html").read_text()
    shipped = (folder / "deploy/model.onnx").read_bytes()
    nearest = f"No file fits deploy.max_bytes=100. .* w4.* with {smallest:,} bytes.* choice of an earlier command"
    with pytest.raises(SweepError, match=nearest):
        sweep_inline(space, "deploy=smallest", "deploy.max_bytes=100", *ONE_LEVEL)
    assert (folder / "deploy/model.onnx").read_bytes() == shipped
    assert read_json(folder / "summary.json")["deploy"]["limits"]["max_bytes"] == 2 * smallest
    with pytest.raises(SweepError, match=r"No file fits deploy.max_latency_ms=1e-06. .* ms, which is .*x the limit"):
        sweep_inline(space, "deploy.max_latency_ms=1e-6", "deploy.precisions=w4", *ONE_LEVEL)


def test_nothing_is_trained_or_quantised_once_the_dense_file_fits(space):
    folder = sweep_inline(space, "deploy.max_bytes=1000000", pool=(pool := InlinePool()))
    assert [row["precision"] for row in read_csv(folder / "deploy/candidates.csv")] == ["fp32"]
    assert not [job for job in pool.jobs if isinstance(job, jobs.LevelJob) and job.level.number]


def test_a_level_with_pruned_weights_ships_without_its_zeros(space):
    words = ("pruning=oneshot", "pruning.sparsity=0.95", "deploy.leaders=1", "deploy.precisions=fp32")
    folder = sweep_inline(space, "deploy=smallest", "deploy.tolerance=10", *words)
    deployed = read_json(folder / "summary.json")["deploy"]
    assert deployed["chosen"]["bytes"] < deployed["dense"]["bytes"] / 4
    x = torch.randn(5, 8)
    expected = sweeps.load(folder).pruned_model(x).detach()
    torch.testing.assert_close(torch.from_numpy(outputs(folder / "deploy/model.onnx", x)), expected)


def test_a_damaged_candidate_is_exported_again_also_after_an_interruption(space):
    def interrupt(job, event):
        if isinstance(job, jobs.CandidatesJob):
            raise Interrupted

    words, (folder,) = ("deploy=smallest", "deploy.tolerance=10", *ONE_LEVEL), space.parent.glob("results/toy-*")
    before = chosen_row(folder)
    (folder / "deploy" / before["file"]).write_bytes(b"torn")
    (folder / "deploy/model.onnx").unlink()
    with pytest.raises(SweepError, match="Interrupted"):
        sweep_inline(space, *words, pool=InlinePool(on_event=interrupt))
    sweep_inline(space, *words, pool=(pool := InlinePool()))
    assert steps(pool).count("export") == 1
    assert float(before["score"]) == loss_of(folder / "deploy/model.onnx", "val")


def test_the_deployed_file_goes_when_another_trial_wins(space):
    folder = sweep_inline(space)
    assert (folder / "deploy/model.onnx").exists() and read_json(folder / "summary.json")["deploy"]
    sweep_inline(space, "constraints=['train.lr < 0.01']")
    assert read_json(folder / "summary.json")["best"]["trial"] == 0
    assert not (folder / "deploy/model.onnx").exists() and "deploy" not in read_json(folder / "summary.json")


def test_mlflow_serves_the_file_under_the_alias_deployed(finished, tmp_path):
    (folder,), uri, x = finished.parent.glob("results/toy-*"), new_store(tmp_path), torch.randn(5, 8)
    mirror_inline(folder, uri)
    assert holders(uri)["deployed"] == folder.name
    model = load(uri, "models:/toy@deployed")
    np.testing.assert_array_equal(model.predict(x.numpy())["output"], outputs(folder / "deploy/model.onnx", x))
    assert declared(model) == [("float32", (-1, 8)), ("float32", (-1, 2))]
    (requirements,) = [file for file in tmp_path.rglob("requirements.txt") if (file.parent / "model.onnx").exists()]
    pins = dict(line.split("==") for line in requirements.read_text().split())
    assert pins["onnxruntime"] == onnx_runtime().__version__ and pins["numpy"] == np.__version__


@pytest.mark.parametrize(("goal", "lost"), [("smallest", 10 / 32), ("fastest", 8 / 32)])
def test_without_a_preset_a_leader_loses_channels_until_it_leaves_the_tolerance(tmp_path, goal, lost):
    space = write_space(tmp_path, **SPACE | {"task": {"width": 32, "fault": "worsen", "fault_step": 1}})
    folder = sweep_inline(space, f"deploy={goal}", "deploy.tolerance_abs=0", pool=(pool := InlinePool(slots=2)))
    (level,) = [job.level for job in pool.jobs if isinstance(job, jobs.LevelJob) and job.level.number]
    assert read_json(folder / "pruning/levels" / level.key / "level.json")["result"]["metrics"]["sparsity"] == lost
    winner = str(read_json(folder / "summary.json")["best"]["trial"])
    assert {(row["trial"], float(row["sparsity"])) for row in read_csv(folder / "deploy/candidates.csv")} == {
        (winner, 0)
    }
    assert not (folder / "pruning.csv").exists()


def test_any_complete_trial_can_be_named_although_its_weights_were_cleaned_away(space):
    (folder,) = space.parent.glob("results/toy-*")
    for file in folder.glob("trials/0000/fold-0/best-*"):
        file.unlink()
    sweep_inline(space, "deploy=fastest", "deploy.trial=0", "pruning=none", "deploy.precisions=int8")
    rows = read_csv(folder / "deploy/candidates.csv")
    assert [(row["trial"], row["precision"]) for row in rows] == [("0", "fp32"), ("0", "int8")]
    assert float(rows[0]["score"]) == pytest.approx(float(read_csv(folder / "trials.csv")[0]["score"]), rel=1e-5)
    with pytest.raises(SettingError, match="deploy.trial=7 is not a complete trial. These are, best first: 1, 0"):
        sweep_inline(space, "deploy=fastest", "deploy.trial=7", "pruning=none")


def odd_space(folder, name):
    space = write_space(folder, trials=1, search={}, task={"_target_": f"odd_models.{name}"}, train={"epochs": 2})
    (folder / "odd_models.py").write_text(ODD)
    return space


def test_a_model_that_onnx_cannot_hold_is_named_before_the_search_and_ships_as_a_program(tmp_path, capsys):
    folder, uri = sweep_inline(odd_space(tmp_path, "NoOnnx"), "deploy=fastest", "pruning=none"), new_store(tmp_path)
    before_search = capsys.readouterr().out.partition("Searching")[0]
    assert "cannot be exported to ONNX" in before_search and "bessel_j0" in before_search
    x, y = next(load_data(toy.Toy(), FoldSettings()).fold(0).sets["val"].batches(1000))
    logits = torch.export.load(folder / "deploy/model.pt2").module()(x)
    assert float(chosen_row(folder)["score"]) == pytest.approx(torch.nn.functional.cross_entropy(logits, y).item())
    mirror_inline(folder, uri)
    model = load(uri, "models:/toy@deployed")
    np.testing.assert_array_equal(model.predict(x.numpy()), logits.detach())
    assert declared(model) == [("float32", (-1, 8)), ("float32", (-1, 2))]


def test_without_a_preset_repeated_blocks_go_one_by_one(tmp_path):
    words = ("deploy=smallest", "deploy.tolerance=10", "deploy.precisions=fp32", "deploy.structures=layers")
    folder = sweep_inline(odd_space(tmp_path, "Deep"), *words, pool=(pool := InlinePool()))
    levels = [job.level.sparsity for job in pool.jobs if isinstance(job, jobs.LevelJob)]
    assert levels == pytest.approx([0, 1 / 3, 2 / 3])
    assert (chosen_row(folder)["structure"], float(chosen_row(folder)["sparsity"])) == ("layers", pytest.approx(2 / 3))


def test_an_objective_that_no_file_can_give_is_refused_before_the_search(tmp_path):
    with pytest.raises(SettingError, match="val/loss comes from the task's loss, which uses weights outside"):
        sweep_inline(odd_space(tmp_path, "Penalised"), "deploy=fastest", pool=(pool := InlinePool()))
    assert "train" not in {job.kind for job in pool.jobs}


def test_a_missing_extra_is_named_before_the_search(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SettingError, match=r"pip install '.\[deploy\]'"):
        sweep_inline(write_space(tmp_path), "deploy=fastest")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["deploy=quickest"], "'fastest' or 'smallest'"),
        (["deploy=none", "deploy.max_bytes=9"], "deploy.max_bytes would have no effect"),
        (["deploy.trial=1"], "deploy.trial would have no effect: it needs deploy=fastest"),
        (["deploy=fastest", "deploy.tolerance=0.1", "deploy.tolerance_abs=0.1"], "deploy.tolerance would have no"),
        (["deploy=fastest", "deploy.threads=choice(1,2)"], "cannot be searched"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, words, message):
    with pytest.raises(SettingError, match=message):
        configure(write_space(tmp_path), *words)


def test_a_script_that_attaches_no_model_refuses_deploy_by_name(tmp_path):
    (tmp_path / "train.py").write_text("print('loss=1')")
    (tmp_path / "own.yaml").write_text("script: train.py\nobjective: loss\n")
    with pytest.raises(SettingError, match="deploy= need the model, and this run did not attach one"):
        sweep_inline(tmp_path / "own.yaml", "deploy=fastest")
