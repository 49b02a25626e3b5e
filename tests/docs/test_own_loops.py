"""The manual's four examples of a loop of one's own, against the real libraries."""

from collections import Counter

import pytest
import torch

import sweeps
from sweeps.config.words import as_word
from sweeps.programs.own_loop.curve import Curve
from tests.support import ROOT, InlinePool, curve, read_json, sweep_inline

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
    assert curve(folder, 0, "step") == [16, 32] and best["score"] == min(curve(folder, 0, "eval_loss"))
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
    monkeypatch.setattr(Curve, "add", lambda self, numbers, at: logged.append(self._file) or add(self, numbers, at))
    monkeypatch.setattr("sweeps.programs.own_loop.errands.export_program", lambda *_: None)
    words = [*words, "args.epochs=4"]
    folder, _, _ = sweep(name, tmp_path / "halved", "trials=4", *words)
    resumed = sweeps.load(folder).trials.query("state == 'stopped'").iloc[0]
    values = read_json(folder / "trials" / f"{resumed['trial']:04d}" / "trial.json")["values"]
    _, _, jobs = sweep(name, tmp_path / "halved", "trials=4", *words, as_word("also", values))
    assert jobs[f"trial {resumed['trial']}"] == 1 and 0 < resumed["epochs"] < 4
    of_trials = [file for file in logged if file.is_relative_to(folder)]  # the others check the winner's weights
    assert len(of_trials) == sweeps.load(folder).trials["epochs"].sum()  # no epoch was trained twice
    pinned = [as_word(key, value) for key, value in values.items()]
    straight, _, _ = sweep(name, tmp_path / "straight", "trials=1", *words, *pinned)
    assert curve(folder, resumed["trial"], metric) == curve(straight, 0, metric)
