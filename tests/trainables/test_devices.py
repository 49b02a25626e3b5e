"""The paths that only a GPU takes, on a pretend one."""

import pkgutil

import pytest
import torch

from sweeps.programs.runner import JobRunner
from tests.levels import each_level
from tests.pretend_gpu import GPU, pretend_gpu
from tests.support import InlinePool, read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401
from tests.trainables.small import Small, Trailed, assert_same
from trainables import fit, load_model
from trainables.checks.preflight import preflight
from trainables.fitting import read_arguments
from trainables.tasks.reconstruct.models import resize
from trainables.training.evaluation import make_report
from trainables.training.parallel import Ranks

TASKS = {
    "forecast.Forecast": {"context": 16, "horizon": 4, "patch": 4, "width": 8, "heads": 2, "devices": 2, "blocks": 1}
    | {"val_windows": 16, "message_loss": 0.1, "repeats": 1},
    "forecast.Vit": {"width": 8, "heads": 2, "devices": 2, "blocks": 1, "repeats": 1},
    "lenet.LeNet": {"architecture": "cnn", "channels1": 4, "channels2": 4},
    "operator.Operator": {"fourier_width": 4, "modes": 2, "width": 8, "depth": 1, "queries": 8},
    "pfn.Pfn": {"width": 8, "conv_layers": 2, "context": 2, "held_out": 2, "val_examples": 4},
    "reconstruct.Reconstruct": {"width": 8, "depth": 1, "y_scaler": "power"},
    "tabular.Tabular": {"width": 8},
    "variants.Variants": {"proteins": ("alpha",), "window": 4, "width": 8, "depth": 1},
}
PRUNING = {
    "lenet.LeNet": {"structure": "channels", "sparsity": 0.5},
    "forecast.Vit": {"structure": "groups", "sparsity": 0.5},
    "tabular.Tabular": {"structure": "blocks"},
}


def test_the_pretend_gpu_refuses_what_cuda_refuses():
    with pretend_gpu():
        there = torch.ones(2).to(GPU)
        for mistake in (
            lambda: there + torch.ones(2),
            lambda: torch.ones(2)[there.long()],
            lambda: (there * 2)[:1].numpy(),
            lambda: torch.nn.Linear(2, 2)(there),
            lambda: torch.rand(2, device=GPU, generator=torch.Generator()),
        ):
            with pytest.raises((RuntimeError, TypeError), match="cuda"):
                mistake()
        assert (there[torch.tensor([0])] * torch.tensor(2)).cpu().numpy().tolist() == [2]


@pytest.mark.filterwarnings("error:.*(paused|saved weights)")
@pytest.mark.parametrize("name", TASKS)
def test_a_built_in_task_trains_resumes_is_pruned_and_is_exported_on_a_gpu(tmp_path, monkeypatch, name):
    task = pkgutil.resolve_name(f"trainables.tasks.{name}")(**TASKS[name])
    train = {"steps": 3, "batch_size": 8, "val_batch_size": 64, "clip": 1.0}
    monkeypatch.setattr(Ranks, "current", lambda: Ranks(device=GPU))
    with pretend_gpu() as mode:
        preflight(*read_arguments(task, train, None, None, 0, 0), Ranks.current())  # it saves and resumes
        pruning = {"schedule": "oneshot", **PRUNING.get(name, {"sparsity": 0.5})}
        *_, last = each_level(task, train, pruning, folder=tmp_path)
        best = last.fitted
        assert make_report(best._evaluator, best._fold)
        best.save(tmp_path / "model.safetensors")
    assert mode.operations > 100
    assert last.figures["sparsity"] > 0
    assert_same(load_model(task, tmp_path / "model.safetensors").state_dict(), best.model.state_dict())


def test_a_sweep_on_a_gpu_exports_every_file_without_a_complaint(tmp_path):
    pool = InlinePool()
    pool.runner = JobRunner(Ranks(device=GPU))
    words = ["trials=1", "train.epochs=1", "folds.count=2", "pruning=oneshot", "pruning.distill=1"]
    with pretend_gpu() as mode:
        folder = sweep_inline(write_space(tmp_path), *words, pool=pool)
    assert mode.operations > 100
    assert [note for note in read_json(folder / "summary.json")["notes"] if "cuda" in note] == []
    assert all((folder / name).exists() for name in ("best/out_of_fold.csv", "pruned/model.safetensors"))


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Small(kind="masked", norm=True), {"accumulation": 2, "l1": 0.01, "rollback": 3, "diagnostics": "histograms"}),
        (Trailed(kind="stream"), {"lora": "body", "optimizer": "sgd", "schedule": "plateau"}),
        (Small(), {"optimizer": {"_target_": "torch.optim.RMSprop"}, "precision": "fp64"}),
    ],
)
def test_a_gpu_gives_the_model_of_a_cpu(task, settings):
    expected = fit(task, {"epochs": 2, **settings}, device="cpu")
    with pretend_gpu():
        best = fit(task, {"epochs": 2, **settings}, device=GPU)
        assert next(best.model.parameters()).device == GPU
    assert_same(best.model.state_dict(), expected.model.state_dict(), tolerance=1e-6)  # other kernels


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="such a torch would go on to use the pretended GPU")
def test_a_gpu_is_seeded_for_a_model_that_is_built_there(monkeypatch):
    seeds = []

    class Built(Small):
        def model(self, state):
            assert seeds[-1] == torch.initial_seed()
            return super().model(state)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed", seeds.append)
    assert fit(Built(), {"epochs": 1}, device="cpu").score > 0


def test_deterministic_interpolation_in_one_dimension_goes_by_two_on_a_gpu(monkeypatch):
    field, modes, interpolate = torch.randn(2, 3, 5), [], torch.nn.functional.interpolate
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(
        torch.nn.functional, "interpolate", lambda *a, **k: modes.append(k["mode"]) or interpolate(*a, **k)
    )
    with pretend_gpu():
        resized = resize(field.to(GPU), (12,))
    assert set(modes) == {"bilinear"}
    assert_same(resized, interpolate(field, 12, mode="linear"), tolerance=1e-6)  # another kernel
