"""Every exported file is loaded again and scored. These tasks hide something from the file."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import sweeps
from tests.support import read_json, sweep_inline, write_space
from tests.toy import Net
from trainables.models.weights import pack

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
    result, found, _ = sweep(tmp_path, "dropout", *PRUNE, "folds.count=2", "pruning.train.batch_size=7")
    files = ["model.safetensors", "fold-0/model.safetensors", "fold-1/model.safetensors"]
    pruned = ["model.safetensors", "model.sparse.safetensors", "model.pt2"]
    assert found.keys() == {f"best/{name}" for name in files} | {f"pruned/{name}" for name in pruned}
    assert {finding["outcome"] for finding in found.values()} == {"same"}
    summary = read_json(result / "summary.json")
    assert sum(found[f"best/{name}"]["score"] for name in files[1:]) / 2 == pytest.approx(summary["best"]["score"])
    assert found["pruned/model.sparse.safetensors"]["score"] == summary["pruning"]["score"]


@pytest.mark.parametrize(
    ("oddity", "cause"), [("drawn", "draws shift at random"), ("moved", "state_dict() does not hold, such as shift")]
)
def test_a_file_that_misses_its_score_is_kept_and_the_cause_is_named(tmp_path, oddity, cause):
    result, found, notes = sweep(tmp_path, oddity, "task.fault_step=6")
    finding = found["best/model.safetensors"]
    assert (
        finding["outcome"] == "differs" and finding["expected"] == read_json(result / "summary.json")["best"]["score"]
    )
    assert cause in notes and "register_buffer" in notes
    assert "head.weight" in load_file(result / "best" / "model.safetensors")


def test_a_file_that_was_written_wrongly_is_named(tmp_path, monkeypatch):
    def lossy(tensors, names):
        return pack({name: tensor.round() if name in names else tensor for name, tensor in tensors.items()}, names)

    monkeypatch.setattr("trainables.models.weights.pack", lossy)
    _, found, notes = sweep(tmp_path, "", *PRUNE)
    assert [name for name, one in found.items() if one["outcome"] != "same"] == ["pruned/model.sparse.safetensors"]
    assert "does not hold the checkpoint's hidden.weight" in notes


def test_a_score_that_is_random_raises_no_alarm(tmp_path):
    _, found, notes = sweep(tmp_path, "noisy")
    assert found["best/model.safetensors"]["outcome"] == "within_noise" and "safetensors" not in notes


def test_a_program_that_computes_something_else_is_named(tmp_path):
    _, found, notes = sweep(tmp_path, "baked", *PRUNE)
    assert [name for name, finding in found.items() if finding["outcome"] != "same"] == ["pruned/model.pt2"]
    assert "pruned/model.pt2 does not give the model's outputs" in notes


def test_the_adapter_of_a_plain_model_loads_with_peft_onto_its_starting_weights(tmp_path):
    start, x = Net(16), torch.randn(5, 8)
    torch.save(start.state_dict(), tmp_path / "start.pt")
    train = {"epochs": 2, "lr": 0.05, "lora": ["hidden"], "unfreeze": ["head"], "init_from": str(tmp_path / "start.pt")}
    best = sweep_inline(write_space(tmp_path, train=train, search={}), "trials=1") / "best"
    merged = Net(16)
    merged.load_state_dict(load_file(best / "model.safetensors"))
    assert not torch.allclose(start(x), merged(x), atol=0.01)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(start, best / "adapter")(x), merged(x))


def test_an_adapter_in_torchs_fused_encoder_layer_comes_with_its_base_and_the_advice_to_merge(tmp_path):
    result, _, notes = sweep(tmp_path, "encoder", "train.lora=self_attn", "train.lr=0.05")
    base, merged = (sweeps.load(result).model for _ in range(2))
    base.load_state_dict(load_file(result / "best" / "adapter" / "base" / "model.safetensors"))
    tuned, x = peft.PeftModel.from_pretrained(base, result / "best" / "adapter").merge_and_unload(), torch.randn(5, 8)
    torch.testing.assert_close(tuned(x), merged(x))
    assert "only after merge_and_unload()" in notes
