"""Whole commands on Ray and a real GPU, with real CUDA errors."""

import shutil

import pytest
import torch

import sweeps
from tests import toy
from tests.support import ROOT, command, curve, read_csv, read_json, write_space
from trainables import fit

pytestmark = pytest.mark.slow
SHARED_GPU = ("gpus=0.5", "slots=2")
FAULTY = '''
import os, torch, toy

class OutOfRange(toy.Toy):
    """The widest model meets a label that it has no class for."""
    def loss(self, model, batch):
        return super().loss(model, (batch[0], batch[1] + 5 * (self.width == 32)))

class Greedy(toy.Toy):
    """The widest model asks for more than any GPU has."""
    def loss(self, model, batch):
        if self.width == 32:
            torch.empty(2**42, device="cuda")
        return super().loss(model, batch)

class Cramped(toy.Toy):
    """Slot 1 has no memory to train in."""
    def after_update(self, model, progress):
        import ray.train
        super().after_update(model, progress)
        if ray.train.get_context().get_experiment_name().startswith("slot-1-"):
            torch.cuda.set_per_process_memory_fraction(1e-4)
        torch.empty(2**26, device="cuda")
'''


def sweep(folder, space, *words):
    done = command("run", f"space={space}", f"results={folder}", "name=sweep", *words, cwd=folder)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return folder / "sweep"


def assert_exports_agree(folder, *parts):
    for part in parts:
        checks = read_json(folder / part / "export.json")["checks"]
        assert checks and {check["outcome"] for check in checks.values()} == {"same"}, checks
    assert not [note for note in read_json(folder / "summary.json")["notes"] if "failed" in note or "cuda" in note]


def faulty_space(folder, name, **task):
    (folder / "faulty.py").write_text(FAULTY)
    return write_space(folder, task={"_target_": f"faulty.{name}", **task})


def test_trials_that_share_a_gpu_have_the_curves_of_lone_runs_and_the_winner_loads_on_a_cpu(tmp_path):
    space = write_space(tmp_path, task={"dropout": 0.2}, trials=12, finalists=2)
    folder = sweep(tmp_path, space, "gpus=0.25", "pruning=imp", "finalist_seeds=2")
    rows = read_csv(folder / "trials.csv")
    assert {row["state"] for row in rows} == {"complete", "stopped"}
    for row in rows:
        task = toy.Toy(width=int(row["task.width"]), dropout=0.2)
        alone = fit(task, {"epochs": 9, "lr": float(row["train.lr"])}).history[: int(row["epochs"])]
        assert curve(folder, int(row["trial"])) == [report["metrics"]["val/loss"] for report in alone]
    assert_exports_agree(folder, "best", "pruned")
    assert sweeps.load(folder).model(torch.ones(1, 8)).device.type == "cpu"
    program = torch.export.load(folder / "pruned/model.pt2").module()
    assert program(torch.ones(3, 8)).shape == (3, 2)


@pytest.mark.parametrize("space", ["forecast", "vit", "operator", "reconstruct", "variants", "pfn", "tabular"])
def test_a_built_in_space_is_searched_and_pruned(tmp_path, space):
    short = ["trials=2", "finalists=0", "train.steps=30", "train.val_steps=10", "stopping=none", "tracking.uri=none"]
    no_warmup = ["train.warmup_epochs=null", "train.warmup_steps=null", "train.warmup_start=null"]
    folder = sweep(tmp_path, space, *short, *no_warmup, "pruning=oneshot", "pruning.sparsity=0.5")
    assert_exports_agree(folder, "best", "pruned")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_was_trained_on_the_gpu_is_deployed(tmp_path, precision):
    words = ["trials=2", "deploy=smallest", f"train.precision={precision}", "tracking.uri=none"]
    folder = sweep(tmp_path, write_space(tmp_path), *words)
    assert_exports_agree(folder, "best")
    assert (folder / "deploy/model.onnx").exists()


@pytest.mark.parametrize(("name", "reason"), [("OutOfRange", "device-side assert"), ("Greedy", "out of memory")])
def test_a_cuda_error_fails_its_own_trial_by_name_and_no_other(tmp_path, name, reason):
    space = faulty_space(tmp_path, name)
    folder = sweep(tmp_path, space, *SHARED_GPU, "train.lr=0.01", "stopping=none", "tracking.uri=none")
    rows = {row["task.width"]: row for row in read_csv(folder / "trials.csv")}
    assert [rows[width]["state"] for width in ("8", "16", "32")] == ["complete", "complete", "failed"]
    assert reason in rows["32"]["reason"]
    assert (folder / "best/model.safetensors").exists()


def test_a_cuda_error_in_the_first_batch_ends_the_command_with_its_cause(tmp_path):
    space = faulty_space(tmp_path, "OutOfRange", width=32)
    done = command("run", f"space={space}", "tracking.uri=none", cwd=tmp_path)
    print(done.stdout, done.stderr)
    assert done.returncode != 0
    assert "device-side assert" in done.stdout + done.stderr


def test_a_slot_without_memory_costs_no_trial(tmp_path):
    space = faulty_space(tmp_path, "Cramped", step_seconds=0.03)
    folder = sweep(tmp_path, space, *SHARED_GPU, "trials=20", "stopping=none", "tracking.uri=none")
    assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 20
    assert any("out of memory" in note for note in read_json(folder / "summary.json")["notes"])
    assert (folder / "best/model.safetensors").exists()


@pytest.mark.parametrize("name", ["script", "lightning", "trainer", "gan"])
def test_an_example_with_its_own_loop_runs_in_a_gpu_slot(tmp_path, name):
    example = shutil.copytree(ROOT / "docs/examples" / name, tmp_path / name)
    folder = sweep(example, "sweep.yaml", *SHARED_GPU, "trials=3", "finalists=0", "args.epochs=4", "tracking.uri=none")
    assert {row["state"] for row in read_csv(folder / "trials.csv")} <= {"complete", "stopped"}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each worker")
def test_two_workers_give_the_curve_of_one(tmp_path):
    folder = sweep(tmp_path, write_space(tmp_path), "workers=2", "trials=1", "tracking.uri=none")
    alone = fit(toy.Toy(), {"epochs": 9, "lr": 0.003}).history
    assert curve(folder, 0) == pytest.approx([report["metrics"]["val/loss"] for report in alone], abs=1e-5)
