"""Every exported file is loaded again and scored. These tasks hide something from the file."""

import re
import runpy

import peft
import pytest
import torch
from safetensors.torch import load_file

from sweeps.errors import SweepError
from tests.support import read_json, sweep_inline, write_space
from tests.toy import Net
from tests.trainables.export.quick import short_timings, without_pt2  # noqa: F401
from trainables import SettingError, load_model
from trainables.checks.files import FileChecks
from trainables.fitting import read_arguments
from trainables.models.weights import pack
from trainables.storage import Location
from trainables.task import Progress
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.setup import set_up

TASKS = """
import random
from dataclasses import dataclass

import torch
from toy import Net, Toy


class Odd(Net):
    def __init__(self, oddity):
        super().__init__(16)
        self.oddity, self.gain = oddity, 1.0
        self.register_buffer("shift", torch.randn(8) if oddity == "drawn" else torch.zeros(8), persistent=False)

    def forward(self, x):
        if self.oddity == "noisy":
            x = x + 0.3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(SEEDS.getrandbits(32)))
        if self.oddity == "dropout":
            x = torch.nn.functional.dropout(x, training=True)
        if self.oddity == "baked" and torch.compiler.is_exporting():
            x = -x
        return super().forward(x + self.shift)


class Encoding(Net):
    def __init__(self):
        super().__init__(16)
        self.layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return super().forward(self.layer(x.view(-1, 2, 4)).flatten(1))


SEEDS = random.Random(0)


@dataclass(frozen=True)
class Hiding(Toy):
    def model(self, state):
        return Encoding() if self.label == "encoder" else Odd(self.label)

    def after_update(self, model, progress):
        if self.label == "moved" and progress.step >= self.fault_step:
            model.shift += 0.2
"""
PRUNE = "pruning=oneshot", "pruning.sparsity=0.3"


def sweep(folder, oddity, *words):
    space = write_space(folder, task={"_target_": "hiding.Hiding", "label": oddity}, train={"epochs": 2}, search={})
    (folder / "hiding.py").write_text(TASKS)
    result = sweep_inline(space, "trials=1", *words)
    found = {
        f"{part}/{name}": finding
        for part in ("best", "pruned")
        if (result / part).exists()
        for name, finding in read_json(result / part / "export.json")["checks"].items()
    }
    return result, found, " ".join(read_json(result / "summary.json")["notes"])


def test_every_file_of_an_honest_model_has_exactly_the_reported_score(tmp_path):
    result, found, _ = sweep(tmp_path, "dropout", *PRUNE, "folds.count=2")
    files = ["model.safetensors", "fold-0/model.safetensors", "fold-1/model.safetensors"]
    pruned = ["model.safetensors", "model.sparse.safetensors", "load.py", "model.pt2"]
    assert found.keys() == {f"best/{name}" for name in files} | {f"pruned/{name}" for name in pruned}
    assert {finding["outcome"] for finding in found.values()} == {"same"}
    summary = read_json(result / "summary.json")
    assert sum(found[f"best/{name}"]["score"] for name in files[1:]) / 2 == pytest.approx(summary["best"]["score"])


@pytest.mark.usefixtures("without_pt2")
def test_a_pruned_file_is_scored_in_the_batches_of_its_own_level(tmp_path):
    result, found, _ = sweep(tmp_path, "dropout", *PRUNE, "pruning.train.batch_size=7")
    assert found["pruned/model.sparse.safetensors"]["score"] == read_json(result / "summary.json")["pruning"]["score"]


def test_a_model_that_draws_unsaved_values_is_refused_before_the_search(tmp_path):
    with pytest.raises(SettingError, match="not saved: shift.*register_buffer"):
        sweep(tmp_path, "drawn")
    assert not list(tmp_path.glob("results/*/trials/*"))


@pytest.mark.parametrize(
    ("oddity", "cause"), [("drawn", "draws shift at random"), ("moved", "state_dict() does not hold, such as shift")]
)
def test_a_weight_file_that_misses_its_score_differs_and_the_cause_is_named(tmp_path, oddity, cause):
    (tmp_path / "hiding.py").write_text(TASKS.replace("from toy", "from tests.toy"))
    task = runpy.run_path(str(tmp_path / "hiding.py"))["Hiding"](label=oddity)
    spec, fold = read_arguments(task, {"epochs": 1}, None, None, 0, 0)
    setup = set_up(spec, fold, Ranks())
    task.after_update(setup.model, Progress(task.fault_step, task.fault_step, 1.0))
    reported = Evaluator(task, setup.model, spec.train, Ranks()).metrics("val", fold.sets["val"])
    setup.weights().write(Location(str(tmp_path / "model.safetensors")))
    evaluator = Evaluator(task, load_model(task, tmp_path / "model.safetensors"), spec.train, Ranks())
    checks = FileChecks(evaluator, fold.sets["val"], reported, "val/loss", "best")
    with pytest.warns(UserWarning, match="register_buffer"):
        checks.check_weights(Location(str(tmp_path)), "model.safetensors")
    finding = checks.as_json()["model.safetensors"]
    assert (finding["outcome"], finding["expected"]) == ("differs", reported["val/loss"]) and cause in finding["note"]


@pytest.mark.usefixtures("without_pt2")
def test_a_file_that_was_written_wrongly_fails_the_command_and_is_named(tmp_path, monkeypatch):
    def lossy(tensors, names):
        return pack({name: tensor.round() if name in names else tensor for name, tensor in tensors.items()}, names)

    monkeypatch.setattr("trainables.models.weights.pack", lossy)
    with pytest.raises(SweepError, match="does not hold the checkpoint's hidden.weight") as failure:
        sweep(tmp_path, "", *PRUNE)
    assert re.findall(r"\S+\.safetensors", str(failure.value)) == ["pruned/model.sparse.safetensors"]


def test_a_score_that_is_random_raises_no_alarm(tmp_path):
    _, found, notes = sweep(tmp_path, "noisy")
    assert found["best/model.safetensors"]["outcome"] == "within_noise" and "safetensors" not in notes


def test_a_program_that_computes_something_else_is_left_out(tmp_path):
    result, found, notes = sweep(tmp_path, "baked", *PRUNE)
    assert [name for name, finding in found.items() if finding["outcome"] != "same"] == ["pruned/model.pt2"]
    assert found["pruned/model.pt2"]["outcome"] == "left_out" and not (result / "pruned" / "model.pt2").exists()
    assert "There is no pruned/model.pt2: the file does not give the model's outputs" in notes


def test_the_adapter_of_a_plain_model_loads_with_peft_onto_its_starting_weights(tmp_path):
    start, x = Net(16), torch.randn(5, 8)
    torch.save(start.state_dict(), tmp_path / "start.pt")
    train = {"epochs": 2, "lr": 0.05, "lora": ["hidden"], "unfreeze": ["head"], "init_from": str(tmp_path / "start.pt")}
    best = sweep_inline(write_space(tmp_path, train=train, search={}), "trials=1") / "best"
    merged = Net(16)
    merged.load_state_dict(load_file(best / "model.safetensors"))
    assert not torch.allclose(start(x), merged(x), atol=0.01)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(start, best / "adapter")(x), merged(x))


def test_an_adapter_that_torchs_fused_encoder_layer_would_bypass_is_left_out(tmp_path):
    result, found, notes = sweep(tmp_path, "encoder", "train.lora=self_attn", "train.lr=0.05")
    assert {name: one["outcome"] for name, one in found.items()} == {
        "best/model.safetensors": "same",
        "best/adapter": "left_out",
    }
    assert "There is no best/adapter/" in notes and not (result / "best" / "adapter").exists()
