"""Pruning and deploying a model that the user's own loop has attached. Each score is computed again from its file."""

import os
import runpy
import shutil
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file

import trainables
from sweeps.errors import SweepError
from sweeps.programs.own_loop.holding import AttachedScript
from sweeps.tracking.model_package import save_deployed
from tests.support import InlinePool, configure, curve, read_csv, read_json, sweep_inline
from tests.sweeps.scripts import loops
from tests.tracking import mirror_inline, new_store
from tests.trainables.export.quick import one_onnx_registry, short_timings  # noqa: F401
from trainables import SettingError
from trainables.attached.order import Score
from trainables.export.onnx import onnx_runtime
from trainables.storage import Location

ONE_CUT = ("pruning=oneshot", "pruning.sparsity=0.5", "pruning.tolerance=100", "pruning.after=rewind_lr")
CHANNELS = (*ONE_CUT, "pruning.structure=channels")


@pytest.fixture
def no_programs(monkeypatch):
    """Tracing `model.pt2` takes longer than all the rest of such a sweep."""
    monkeypatch.setattr("sweeps.programs.own_loop.errands.export_program", lambda *_: None)


def space(folder, style="", kind="function", **changes):
    shutil.copy(loops.__file__, folder / "own_loops.py")
    named = {"function": "own_loops.main"} if kind == "function" else {"script": "own_loops.py"}
    settings = {"args": {"style": style}, "objective": "val_loss", "trials": 1, "finalists": 0}
    (folder / "own.yaml").write_text(yaml.safe_dump(named | settings | changes))
    return folder / "own.yaml"


def pruned_model(folder, model=None):
    return runpy.run_path(str(folder / "pruned" / "load.py"))["load"](model or loops.Net()).eval()


def best_model(folder):
    model = loops.Net().eval()
    model.load_state_dict(load_file(folder / "best" / "model.safetensors"))
    return model


def zeros(model):
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    return sum(int((weight == 0).sum()) for weight in matrices) / sum(weight.numel() for weight in matrices)


def printed(score):
    return pytest.approx(score, abs=1e-6)


def test_outside_a_sweep_attach_returns_the_model_and_hooks_nothing():
    model = loops.Net()
    assert trainables.attach(model) is model
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_the_best_reports_weights_are_saved_though_the_script_saves_its_last(tmp_path):
    folder = sweep_inline(space(tmp_path, "worsens"))
    scores = curve(folder, 0, "val_loss")
    assert scores[-1] > min(scores) == read_json(folder / "summary.json")["best"]["score"]
    assert loops.loss_of(best_model(folder)) == printed(min(scores))
    assert loops.loss_of(torch.export.load(folder / "best" / "model.pt2").module()) == printed(min(scores))
    assert (folder / "best" / "files" / "last.pt").exists()
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.usefixtures("no_programs")
def test_with_score_last_the_last_weights_are_saved(tmp_path):
    folder = sweep_inline(space(tmp_path, "worsens"), "objective.score=last")
    assert loops.loss_of(best_model(folder)) == printed(curve(folder, 0, "val_loss")[-1])


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


STYLES = """
    early_optimizer+initialised+teacher loaded+both swapped+direct built_average+with_gradients by_hand+parts
    compiled+ddp compiled_in_place traced container scripted
"""


@pytest.mark.usefixtures("no_programs")
@pytest.mark.parametrize("style", STYLES.split())
def test_masks_hold_and_the_file_has_the_score_of_what_was_validated(tmp_path, request, style):
    if "ddp" in style:
        request.getfixturevalue("process_group")
    folder = sweep_inline(space(tmp_path, style), *ONE_CUT)
    summary = read_json(folder / "summary.json")
    dense = best_model(folder)
    pruned = pruned_model(folder)
    assert loops.loss_of(dense) == printed(summary["best"]["score"])
    assert loops.loss_of(pruned) == printed(summary["pruning"]["score"])
    assert zeros(pruned) == summary["pruning"]["sparsity"] == 0.5
    before, after = (torch.cat([w.flatten() for w in one.parameters() if w.ndim > 1]) for one in (dense, pruned))
    assert before[after == 0].abs().max() <= before[after != 0].abs().min()


@pytest.mark.usefixtures("no_programs")
def test_weights_that_the_script_initialises_after_attach_do_not_replace_the_levels(tmp_path):
    folder = sweep_inline(space(tmp_path, "initialised"), *ONE_CUT, "pruning.train.lr=1e-9")
    kept = pruned_model(folder).head.weight
    assert torch.allclose(kept[kept != 0], best_model(folder).head.weight[kept != 0], atol=1e-6)


@pytest.mark.usefixtures("no_programs")
@pytest.mark.parametrize("style", ["average+early_average", "average+initialised"])
def test_an_average_of_the_scripts_own_first_weights_starts_from_the_levels(tmp_path, style):
    folder = sweep_inline(space(tmp_path, style), *ONE_CUT, "pruning.train.lr=1e-9", "args.decay=0.9")
    kept = pruned_model(folder).head.weight
    assert torch.allclose(kept[kept != 0], best_model(folder).head.weight[kept != 0], atol=1e-6)


@pytest.mark.usefixtures("no_programs")
@pytest.mark.parametrize("style", ["late_teacher", "new_teacher"])
def test_a_teacher_of_the_models_own_class_keeps_its_weights(tmp_path, style):
    folder = sweep_inline(space(tmp_path, style), *ONE_CUT)
    history = read_json(next(folder.glob("pruning/levels/01-*/level.json")))["history"]
    assert [report["metrics"]["other"] for report in history] == [0, 0, 0]
    assert loops.loss_of(pruned_model(folder)) == printed(read_json(folder / "summary.json")["pruning"]["score"])


@pytest.mark.usefixtures("no_programs")
def test_a_score_may_depend_on_a_teacher_that_was_copied_before_attach(tmp_path):
    folder = sweep_inline(space(tmp_path, "copied_teacher+distilled"), *ONE_CUT)
    torch.manual_seed(0)
    teacher = loops.Net().eval()
    model = pruned_model(folder)
    score = loops.loss_of(model) + loops.distance(model, teacher)
    assert score == printed(read_json(folder / "summary.json")["pruning"]["score"])


@pytest.mark.usefixtures("no_programs")
def test_masks_hold_within_a_step_of_lbfgs(tmp_path):
    folder = sweep_inline(space(tmp_path, function="own_loops.lbfgs", args={}), *ONE_CUT)
    [report] = read_json(next(folder.glob("pruning/levels/01-*/level.json")))["history"]
    assert report["metrics"]["revived"] == 0 < report["metrics"]["pruned"]


def test_layers_that_are_still_lazy_at_the_first_validation_are_refused_by_name(tmp_path):
    with pytest.raises(SettingError, match="changes the model's layers after trainables.attach: 0.bias"):
        sweep_inline(space(tmp_path, function="own_loops.lazy", args={}), *ONE_CUT)


@pytest.mark.usefixtures("no_programs")
def test_fine_tuning_scales_the_scripts_own_schedule(tmp_path):
    tuned = sweep_inline(space(tmp_path), *ONE_CUT, "pruning.after=finetune", "pruning.finetune_lr=0.25")
    scaled = pruned_model(tuned).head.weight
    slower = sweep_inline(space(tmp_path), *ONE_CUT, "pruning.train.lr=0.0125")
    assert torch.allclose(scaled, pruned_model(slower).head.weight, atol=1e-6)
    assert len(read_json(next(slower.glob("pruning/levels/01-*/level.json")))["history"]) == 3


@pytest.mark.usefixtures("no_programs")
@pytest.mark.parametrize("style", ["early_optimizer+average", "double", "amp", "training_mode", "noisy"])
def test_channels_go(tmp_path, style):
    folder = sweep_inline(space(tmp_path, style), *CHANNELS)
    model = pruned_model(folder)
    assert (model.body[0].out_features, model.head.weight.shape) == (12, (3, 8))
    assert not torch.equal(model.head.bias.float(), best_model(folder).head.bias)  # it has trained
    assert read_json(folder / "pruned" / "export.json")["checks"]["model.sparse.safetensors"]["outcome"] == (
        "within_noise" if style == "noisy" else "same"
    )


@pytest.mark.usefixtures("no_programs")
@pytest.mark.parametrize(
    ("words", "share"),
    [
        (("pruning=gradual", "pruning.sparsity=0.75", "pruning.train.epochs=4"), 0.75),
        (("pruning=blocks",), 0.5),
        (("pruning=wanda",), 0.5),
    ],
)
def test_other_schedules_structures_and_criteria(tmp_path, words, share):
    folder = sweep_inline(space(tmp_path, "average"), *words, "pruning.tolerance=100")
    model = pruned_model(folder)
    assert zeros(model) == share
    assert loops.loss_of(model) == printed(read_json(folder / "summary.json")["pruning"]["score"])


@pytest.mark.usefixtures("no_programs")
def test_a_lottery_rewinds_to_the_scripts_first_weights_and_its_controls_do_not(tmp_path):
    words = ["pruning=lottery", "pruning.sparsity=0.2", "pruning.train.lr=1e-9", "pruning.tolerance=100"]
    folder = sweep_inline(space(tmp_path, "initialised"), *words)
    torch.manual_seed(0)
    first = loops.Net().apply(loops.initialise).head.weight
    rows = read_json(next(folder.glob("pruning/lottery-*/experiment.json")))["rows"]
    files = {row["control"]: next(folder.glob(f"pruning/levels/{row['key']}/best-*")) for row in rows if row["level"]}
    own, random, fresh = (load_file(files[control])["head.weight"] for control in ("none", "random", "reinit"))
    assert torch.allclose(own, first * (own != 0), atol=1e-6)
    assert torch.allclose(random, first * (random != 0), atol=1e-6) and not torch.equal(random == 0, own == 0)
    assert torch.equal(fresh == 0, own == 0) and not torch.allclose(fresh, own, atol=0.01)


@pytest.mark.usefixtures("no_programs")
@pytest.mark.parametrize(
    ("style", "words", "message"),
    [
        ("unattached", ONE_CUT, "did not attach one"),
        ("swapped+shadow", ONE_CUT, "an average that began with its own body.3.weight"),
        ("repeated", ONE_CUT, "initialises the model again in mid-run"),
        ("two_models", ONE_CUT, "a second model"),
        ("new_head", ONE_CUT, "changes the model's layers after trainables.attach: head.bias"),
        ("new_activation", ONE_CUT, "changes what the model computes after trainables.attach"),
        ("by_hand", ("pruning=oneshot",), "finetune scales the rates of a torch optimiser"),
        ("training_mode+with_gradients", ONE_CUT, "No report of the script follows a validation"),
        ("training_mode", ("deploy=smallest",), "deploy cannot export this model: the script validates its model in"),
        ("offset", ONE_CUT, "does not follow from the attached model"),
        ("early_optimizer+adagrad", CHANNELS, "Adagrad was built before channels were cut"),
        ("loaded", CHANNELS, "Load weights before trainables.attach"),
        ("by_hand", ("pruning=gradual",), "counts the steps of a torch optimiser"),
        ("fixed_seed", (*ONE_CUT, "pruning.after=fresh"), "draws the same ones under another seed"),
    ],
)
def test_what_cannot_come_out_right_is_refused_by_name(tmp_path, style, words, message):
    with pytest.raises((SettingError, SweepError), match=message):
        sweep_inline(space(tmp_path, style), *words)
    assert not list(tmp_path.glob("results/*/pruned"))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("pruning.distill=1", "pruning.distill needs the loss"),
        ("pruning.structure=groups", "needs a task's prune_groups"),
        ("pruning.train.epoch=2", "no such one. Did you mean 'epochs'"),
        ("folds.count=3", "folds.count is for tasks"),
    ],
)
def test_settings_that_need_a_task_are_refused_before_any_run(tmp_path, word, message):
    with pytest.raises(SettingError, match=message):
        configure(space(tmp_path), "pruning=imp", word)


@pytest.mark.parametrize("style", ["two_models", "offset"])
def test_without_pruning_a_model_that_cannot_be_held_is_only_left_out(tmp_path, style):
    folder = sweep_inline(space(tmp_path, style))
    assert [file.name for file in (folder / "best").rglob("*.*") if file.suffix in (".pt", ".safetensors")] == [
        "last.pt"
    ]


def test_there_is_no_program_of_a_model_that_the_script_changes_after_attach(tmp_path):
    folder = sweep_inline(space(tmp_path, "new_activation"))
    assert (folder / "best" / "model.safetensors").exists() and not (folder / "best" / "model.pt2").exists()


@pytest.mark.parametrize("style", ["training_mode", "noisy", "renewed_norms"])
def test_a_validation_in_training_mode_leaves_no_program_since_that_runs_in_eval_mode(tmp_path, style):
    folder = sweep_inline(space(tmp_path, style))
    summary = (folder / "summary.json").read_text()
    assert (folder / "best" / "model.safetensors").exists()
    assert (folder / "best" / "model.pt2").exists() == (style != "training_mode")
    assert ("Call model.eval() before validating" in summary) == (style == "training_mode")


@pytest.mark.usefixtures("no_programs")
def test_the_same_weights_are_scored_by_one_run_of_the_script(tmp_path):
    with mock.patch.object(AttachedScript, "visit", autospec=True, side_effect=AttachedScript.visit) as visit:
        folder = sweep_inline(space(tmp_path), *CHANNELS)
    orders = [call.args[1] for call in visit.call_args_list]
    assert sum(isinstance(order, Score) and order.weights is not None for order in orders) == 2  # dense and pruned
    assert loops.loss_of(pruned_model(folder)) == printed(read_json(folder / "summary.json")["pruning"]["score"])


@pytest.mark.usefixtures("no_programs")
def test_a_kill_in_a_level_resumes_with_no_finished_level_repeated(tmp_path):
    words = ["pruning=imp", "pruning.sparsity=0.6", "pruning.tolerance=100"]

    def kill(job, event):
        if job.label.startswith("level 2") and event.kind == "reports":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space(tmp_path), *words, pool=InlinePool(on_event=kill))
    pool = InlinePool()
    resumed = sweep_inline(space(tmp_path), *words, pool=pool)
    assert [job.label[:7] for job in pool.jobs if job.label.startswith(("level", "trial"))] == ["level 2", "level 3"]
    whole = sweep_inline(space(tmp_path), *words, results=tmp_path / "whole")
    assert [row["score"] for row in read_csv(resumed / "pruning.csv")] == [
        row["score"] for row in read_csv(whole / "pruning.csv")
    ]


@pytest.mark.usefixtures("no_programs")
def test_pruning_settings_are_searched_and_trials_of_other_arguments_share_no_level(tmp_path):
    search = {"args.lr": [0.05, 0.01], "pruning.sparsity": [0.5, 0.75]}
    folder = sweep_inline(space(tmp_path, search=search, trials=4, pruning={"preset": "oneshot", "sparsity": 0.5}))
    assert len(list(folder.glob("pruning/levels/00-*"))) == 2 and zeros(best_model(folder)) in (0.5, 0.75)
    assert loops.loss_of(best_model(folder)) == printed(read_json(folder / "summary.json")["best"]["score"])


def onnx_model(file):
    session = onnx_runtime().InferenceSession(str(file))
    return lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


@pytest.mark.usefixtures("no_programs")
@pytest.mark.parametrize("style", ["average+samples", "parts"])
def test_each_deployed_file_has_the_score_of_the_scripts_own_validation(tmp_path, style):
    folder = sweep_inline(
        space(tmp_path, style),
        "deploy=smallest",
        "pruning=none",
        "deploy.tolerance=100",
        "deploy.precisions=[fp32,int8]",
    )
    rows = read_csv(folder / "deploy" / "candidates.csv")
    assert ({row["precision"] for row in rows} == {"fp32"}) == (style == "parts")
    for row in rows:
        assert loops.loss_of(onnx_model(folder / "deploy" / row["file"])) == pytest.approx(
            float(row["score"]), abs=1e-5
        )


@pytest.mark.slow
def test_what_a_process_prints_is_matched_with_the_weights_that_it_validated(tmp_path):
    folder = sweep_inline(space(tmp_path, "worsens", kind="script"), "args.epochs=12")
    scores = curve(folder, 0, "val_loss")
    assert loops.loss_of(best_model(folder)) == printed(min(scores)) != scores[-1]


def test_a_program_with_several_inputs_and_outputs_is_served_by_their_names(tmp_path):
    import mlflow

    class Pair(torch.nn.Module):
        def forward(self, x, scale, *, shift):
            return {"sum": scale * x + shift, "product": x * shift}

    x, shift = torch.randn(2, 4, 3)
    torch.export.save(torch.export.export(Pair(), (x, 2), {"shift": shift}), tmp_path / "model.pt2")
    save_deployed(Location(str(tmp_path / "model.pt2")), str(tmp_path / "package"), "m-1", "0")
    served = mlflow.pyfunc.load_model(str(tmp_path / "package"))
    found = served.predict({"x": x.numpy(), "shift": shift.numpy()})
    assert list(found) == served.metadata.get_output_schema().input_names()
    torch.testing.assert_close(list(found.values()), [(2 * x + shift).numpy(), (x * shift).numpy()])


def test_the_attached_model_is_registered_in_mlflow(tmp_path):
    import mlflow

    uri = new_store(tmp_path)
    folder = sweep_inline(space(tmp_path), *CHANNELS)
    mirror_inline(folder, uri)
    summary = read_json(folder / "summary.json")
    for alias, score in (("best", summary["best"]["score"]), ("pruned", summary["pruning"]["score"])):
        with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=uri):
            served = mlflow.pyfunc.load_model(f"models:/own@{alias}")
        assert loops.loss_of(lambda x, served=served: torch.from_numpy(served.predict(x.numpy()))) == printed(score)
