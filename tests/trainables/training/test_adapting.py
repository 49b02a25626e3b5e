import subprocess
import sys
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import ROOT
from tests.trainables.small import Net, Small, Trailed, assert_same, last_weights, rows, run
from trainables import SettingError, check_task, fit, load_model
from trainables.models.lora import adapters, add_adapters, merged_state


@dataclass(frozen=True)
class Wide(Small):
    classes: int = 3

    def model(self, state):
        body = nn.Sequential(nn.Linear(6, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        model = Net()
        model.body, model.head = body, nn.Linear(256, self.classes)
        return model


@pytest.fixture
def adapted(tmp_path):
    """A pretrained base, and a LoRA run on it with a new head."""
    base = fit(Wide(classes=5), {"epochs": 2}, seed=7)
    base.save(tmp_path / "base.safetensors")
    settings = {"epochs": 3, "lr": 0.01, "init_from": str(tmp_path / "base.safetensors"), "init_skip": "head"}
    best = fit(Wide(), settings | {"lora": "body.3", "lora_rank": 2, "unfreeze": "head"}, folder=tmp_path / "run")
    return base, best, next((tmp_path / "run").glob("best-*"))


def test_lora_leaves_frozen_weights_and_statistics_alone_and_saves_a_small_file(adapted, tmp_path):
    base, best, file = adapted
    before, after = base.model.state_dict(), best.model.state_dict()
    changed = {name for name in after if not name.startswith("head") and not torch.equal(before[name], after[name])}
    assert changed == {"body.3.weight"}
    assert torch.linalg.matrix_rank(after["body.3.weight"] - before["body.3.weight"], atol=1e-5) == 2
    assert file.stat().st_size < (tmp_path / "base.safetensors").stat().st_size / 20
    assert best.metrics["trainable_parameters"] == 2 * 2 * 256 + 256 * 3 + 3
    assert best.metrics["parameters"] == sum(parameter.numel() for parameter in best.model.parameters())


@pytest.mark.slow
def test_an_adapter_checkpoint_gives_the_same_outputs_in_a_new_process(adapted, tmp_path):
    _, best, file = adapted
    script = (
        "import sys, torch; from tests.trainables.training.test_adapting import *;"
        "torch.save(load_model(Wide(), sys.argv[1])(rows(21, 1)[0]), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", script, file, tmp_path / "out.pt"], check=True, cwd=ROOT)
    x, y = rows(21, 1)
    assert_same(torch.load(tmp_path / "out.pt"), best.model(x))
    assert nn.functional.cross_entropy(best.model(x), y).item() == pytest.approx(best.score, rel=1e-6)


def test_an_adapter_checkpoint_refuses_a_different_base(adapted, tmp_path):
    fit(Wide(classes=5), {"epochs": 1}, seed=8).save(tmp_path / "base.safetensors")
    with pytest.raises(SettingError, match="different base model"):
        load_model(Wide(), adapted[2])


def test_merged_weights_load_strictly_into_the_plain_class(adapted, tmp_path):
    adapted[1].save(tmp_path / "merged.safetensors")
    model = Wide().model({})
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "merged.safetensors"), strict=True)
    assert_same(model.eval()(rows(5)[0]), adapted[1].model(rows(5)[0]))


def test_starting_weights_that_do_not_fit_name_the_difference(adapted, tmp_path):
    with pytest.raises(SettingError, match=r"head.weight is \(5, 256\) there and \(3, 256\).*train.init_skip"):
        fit(Wide(), {"init_from": str(tmp_path / "base.safetensors")})
    (tmp_path / "notes.pt").write_text("not weights at all")
    with pytest.raises(SettingError, match="neither safetensors nor"):
        fit(Wide(), {"init_from": str(tmp_path / "notes.pt")})


WRAPPINGS = {
    "ddp": lambda name: f"module.{name}",
    "compiled": lambda name: f"_orig_mod.{name}",
    "both": lambda name: f"_orig_mod.module.{name}",
    "a compiled part": lambda name: name.replace("body.", "body._orig_mod."),
    "an attribute": lambda name: f"net.{name}",
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_weights_that_were_saved_from_a_wrapper_load(tmp_path, wrapping):
    start = Net().state_dict()
    torch.save({WRAPPINGS[wrapping](name): tensor for name, tensor in start.items()}, tmp_path / "start.pt")
    assert_same(load_model(Small(), tmp_path / "start.pt").state_dict(), start)
    settings = {"steps": 1, "init_from": str(tmp_path / "start.pt"), "init_skip": "head", "freeze": "body"}
    assert_same(fit(Small(), settings).model.body[0].weight, start["body.0.weight"])


def test_a_models_own_attribute_named_module_is_no_wrapper(tmp_path):
    class Twice(Small):
        def model(self, state):
            model = Net()
            model.module = Net()
            return model

    start = Twice().model({}).state_dict()
    torch.save(start, tmp_path / "start.pt")
    assert_same(load_model(Twice(), tmp_path / "start.pt").state_dict(), start)


def test_weights_of_other_names_are_refused_without_advice_to_discard_them(tmp_path):
    torch.save({f"layer{number}.w": torch.ones(1) for number in range(2)}, tmp_path / "start.pt")
    with pytest.raises(SettingError, match="None of its names.*layer0.w") as refusal:
        fit(Small(), {"init_from": str(tmp_path / "start.pt")})
    assert "init_skip" not in refusal.value.way_out


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.head = nn.Embedding(5, 8), nn.Conv1d(8, 8, 3, padding=1), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.spare = nn.Linear(8, 8)

    def forward(self, x):
        tokens = self.embed((x + 2).clamp(0, 4).long())
        return self.head(self.layer(self.conv(tokens.transpose(1, 2)).transpose(1, 2))[:, 0])


@dataclass(frozen=True)
class Attending(Small):
    def model(self, state):
        return Mixed()


@pytest.mark.parametrize(
    ("pattern", "changed"),
    [
        ("out_proj", {"layer.self_attn.out_proj.weight"}),
        ("self_attn", {"layer.self_attn.out_proj.weight", "layer.self_attn.in_proj_weight"}),
        ("embed", {"embed.weight"}),
        ("co*", {"conv.weight"}),
    ],
)
def test_lora_trains_each_kind_of_layer_and_nothing_else(tmp_path, pattern, changed):
    start = Mixed().state_dict()
    torch.save({"state_dict": start}, tmp_path / "start.pt")
    best = fit(
        Attending(),
        {"epochs": 4, "lr": 0.03, "lora": pattern, "init_from": str(tmp_path / "start.pt")},
        objective={"metric": "train/loss"},
    )
    assert {name for name, tensor in best.model.state_dict().items() if not torch.equal(tensor, start[name])} == changed
    assert best.history[-1]["metrics"]["train/loss"] < best.history[0]["metrics"]["train/loss"]


def test_lora_on_an_unused_layer_is_named():
    with pytest.warns(UserWarning, match="No gradient reached spare.weight.lora_a"):
        check_task(Attending(), {"lora": ["spare", "head"]})
    with pytest.raises(SettingError, match="no trainable parameter, such as spare.weight.lora_a"):
        check_task(Attending(), {"lora": "spare"})


@pytest.mark.parametrize(
    "settings", [{"lora": "atention"}, {"freeze": "trunk"}, {"freeze": "head", "unfreeze": "conv"}]
)
def test_a_pattern_that_matches_nothing_is_an_error(settings):
    with pytest.raises(SettingError, match="selects nothing. It can choose from: .*head"):
        fit(Attending(), settings)


@pytest.mark.slow
def test_adapters_give_pefts_result():
    peft = pytest.importorskip("peft")
    ours, theirs = Mixed(), Mixed()
    theirs.load_state_dict(ours.state_dict())
    add_adapters(ours, ["embed", "conv", "head"], rank=2, alpha=6, copies=())
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=2, lora_alpha=6, target_modules=["embed", "conv", "head"]))
    for name, adapter in adapters(ours).items():
        nn.init.normal_(adapter.lora_b)
        layer = getattr(theirs, name.removesuffix(".weight"))
        if name == "embed.weight":
            layer.lora_embedding_A["default"].data, layer.lora_embedding_B["default"].data = (
                adapter.lora_b.T,
                adapter.lora_a.T,
            )
        else:
            for factor, own in ((layer.lora_A, adapter.lora_a), (layer.lora_B, adapter.lora_b)):
                factor["default"].weight.data = own.detach().view_as(factor["default"].weight)
    assert_same(ours(rows(5)[0]), theirs(rows(5)[0]), tolerance=1e-4)  # they multiply in another order
    assert_same(merged_state(ours), theirs.merge_and_unload().state_dict(), tolerance=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"freeze": "body"}, (True, False, True, True, True)),
        ({"lora": "head"}, (True, False, True, True, True)),
        ({"freeze": "body", "frozen_eval": True}, (False, False, False, False, True)),
    ],
)
def test_of_frozen_modules_only_norms_stay_in_eval_mode_unless_all_are_asked_to(tmp_path, settings, expected):
    modes = set()

    class Noting(Small):
        def loss(self, model, batch):
            if model.training:
                modes.add(tuple(module.training for module in (*model.body, model.head)))
            return super().loss(model, batch)

    run(Noting(norm=True, dropout=0.5), {"epochs": 1} | settings, tmp_path)
    assert modes == {expected}


def test_a_frozen_block_recomputes_and_a_frozen_norm_of_the_users_own_keeps_its_statistics():
    passes = []

    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(12))

        def forward(self, x):
            if self.training:
                self.mean += x.detach().mean(0)
            return x - self.mean

    class Recomputing(nn.Sequential):
        def forward(self, x):
            return checkpoint(self.counted, x, use_reentrant=False) if self.training else super().forward(x)

        def counted(self, x):
            passes.append(1)
            return super().forward(x)

    class Deep(Small):
        def model(self, state):
            return nn.Sequential(nn.Linear(6, 12), Recomputing(Centre(), nn.Tanh(), nn.Linear(12, 3)))

    best = fit(Deep(), {"steps": 1, "freeze": "1"})
    assert len(passes) == 2
    assert not best.model[1][0].mean.any()


def test_exceptions_to_freezing_train(tmp_path):
    weights = last_weights(
        Small(norm=True), {"epochs": 1, "freeze": "*", "unfreeze": ["body.1", "head.bias"]}, tmp_path / "b"
    )[0]
    assert {name.rpartition(".")[0] for name in weights} == {"body.1", "head"}
    assert "head.weight" not in weights


def test_an_ema_copy_follows_the_adapters():
    model = fit(
        Trailed(), {"epochs": 30, "lr": 0.02, "schedule": "cosine", "lora": "body"}, objective={"metric": "train/loss"}
    ).model
    untrained = fit(Trailed(), {"steps": 1, "lr": 1e-12}).model
    moved = (model.body[0].weight - untrained.body[0].weight).norm()
    assert (model.target[0].weight - model.body[0].weight).norm() < 0.05 * moved
