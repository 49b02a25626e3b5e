"""The built-in tasks and other people's architectures, on a real GPU."""

import dataclasses
import pkgutil

import pytest
import torch

from tests.gpu.test_training import assert_resumes_exactly, losses
from tests.levels import each_level
from tests.trainables.small import assert_same
from tests.trainables.test_devices import PRUNING, TASKS
from tests.zoo.architectures import ZOO, Borrowed
from trainables import fit, load_model
from trainables.training.evaluation import make_report

SHORT = {"steps": 6, "val_steps": 3, "batch_size": 8, "val_batch_size": 64, "clip": 1.0}
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.02}


def built_in(name):
    return pkgutil.resolve_name(f"trainables.tasks.{name}")(**TASKS[name])


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", TASKS)
def test_a_built_in_task_resumes_is_pruned_and_is_exported(tmp_path, name, precision):
    task, settings = built_in(name), SHORT | {"precision": precision, "deterministic": True}
    assert_resumes_exactly(task, settings, tmp_path / "run")
    *_, last = each_level(task, settings, {"schedule": "oneshot", **PRUNING.get(name, {"sparsity": 0.5})})
    best = last.fitted
    assert last.figures["sparsity"] > 0
    assert make_report(best._evaluator, best._fold)
    best.save(tmp_path / "model.safetensors")
    assert_same(load_model(task, tmp_path / "model.safetensors").state_dict(), best.model.cpu().state_dict())


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", TASKS)
def test_a_built_in_task_scores_its_first_weights_as_on_the_cpu(name, precision):
    settings = SHORT | {"score_before": True}
    task = built_in(name)
    if name == "forecast.Forecast":  # a GPU has its own random numbers, and so would lose other messages
        task = dataclasses.replace(task, message_loss=0.0)
    expected = losses(fit(task, settings, device="cpu"))[0]
    found = losses(fit(task, settings | {"precision": precision}))[0]
    assert found == pytest.approx(expected, rel=TOLERANCES[precision])


@pytest.mark.parametrize("name", TASKS)
def test_a_built_in_task_can_be_compiled(name):
    eager = losses(fit(built_in(name), SHORT))
    assert losses(fit(built_in(name), SHORT | {"compile": True})) == pytest.approx(eager, rel=0.05)  # other dropout


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ZOO)
def test_an_architecture_resumes_takes_lora_and_is_pruned(tmp_path, name, precision):
    task, file = Borrowed(name), str(tmp_path / "model.safetensors")
    settings = {"epochs": 2, "batch_size": 4, "precision": precision, "deterministic": True}
    assert_resumes_exactly(task, settings, tmp_path / "run")
    best = fit(task, settings | {"lora": [ZOO[name].lora]})
    best.save(file)
    for cut in ({"criterion": "wanda"}, {"structure": "channels"}):
        dense, level = each_level(task, settings, {"schedule": "oneshot", "sparsity": 0.5, "checkpoint": file, **cut})
        assert dense.fitted.score == pytest.approx(best.score, rel=TOLERANCES[precision])
        assert level.figures["nonzeros"] < 0.9 * dense.figures["nonzeros"]
        batch = torch.utils.data.default_collate(task.data().val)
        on_cpu = task.loss(level.fitted.model.cpu(), batch).item()
        assert on_cpu == pytest.approx(level.fitted.score, rel=TOLERANCES[precision])
