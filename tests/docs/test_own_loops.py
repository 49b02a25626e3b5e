"""The manual's four examples of a loop of one's own, against the real libraries."""

from collections import Counter

import pytest
import torch

import sweeps
from sweeps.worker.scripts.curve import Curve
from tests.support import ROOT, InlinePool, curve, sweep_inline

EXAMPLES = ROOT / "docs" / "examples"


def sweep(name, results, *words):
    pool = InlinePool()
    folder = sweep_inline(EXAMPLES / name / "sweep.yaml", "finalists=0", *words, pool=pool, results=results)
    return folder, sweeps.load(folder).summary["best"], Counter(job.label for job in pool.jobs)


@pytest.mark.slow
def test_the_argparse_script_leaves_the_weights_of_its_best_report(tmp_path):
    assert "trainables" not in (EXAMPLES / "script" / "train.py").read_text()
    folder, best, _ = sweep("script", tmp_path, "trials=1", "args.width=16", "args.lr=0.1", "args.epochs=3")
    assert best["score"] == max(curve(folder, 0, "val_acc")) > 0.7
    assert torch.load(folder / "best" / "files" / "best.pt")["0.weight"].shape == (16, 64)


@pytest.mark.slow
def test_the_trainer_script_reports_each_evaluation_once(tmp_path):
    pytest.importorskip("accelerate")
    folder, best, _ = sweep("trainer", tmp_path, "trials=1", "args.epochs=2")
    assert curve(folder, 0, "step") == [4, 8] and best["score"] == min(curve(folder, 0, "eval_loss"))
    assert (folder / "best" / "files" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "library", "metric", "words"),
    [
        ("gan", "torch", "distance", ["args.updates=3"]),
        ("lightning", "lightning", "val_loss", []),
        ("trainer", "accelerate", "eval_loss", ["script=null", "function=classify.main", "args.seed=0"]),
    ],
)
def test_a_trial_that_was_paused_has_the_curve_of_one_that_was_not(tmp_path, monkeypatch, name, library, metric, words):
    pytest.importorskip(library)
    monkeypatch.chdir(EXAMPLES / name)
    logged, add = [], Curve.add
    monkeypatch.setattr(Curve, "add", lambda self, numbers: logged.append(numbers) or add(self, numbers))
    words = [*words, "args.epochs=4"]
    folder, _, jobs = sweep(name, tmp_path / "halved", "trials=4", *words)
    trials = sweeps.load(folder).trials
    assert len(logged) == trials["epochs"].sum()  # no epoch was trained twice
    resumed = next(
        row for _, row in trials.iterrows() if row["state"] == "complete" and jobs[f"trial {row['trial']}"] > 1
    )
    pinned = [f"{key}={value}" for key, value in resumed.items() if key.startswith("args.")]
    straight, _, _ = sweep(name, tmp_path / "straight", "trials=1", *words, *pinned)
    assert curve(folder, resumed["trial"], metric) == curve(straight, 0, metric)
