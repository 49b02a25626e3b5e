"""From `attach(trainer)` and one command to a pruned model and an ONNX file, each scored again without the sweep."""

import runpy

import pytest
import torch

from tests.scripted import own_space
from tests.support import read_json, sweep_inline
from tests.trainables.export.quick import one_onnx_registry, short_timings  # noqa: F401
from trainables.export.onnx import onnx_runtime

SHRINK = ("pruning=channels", "pruning.schedule=oneshot", "pruning.sparsity=0.5", "pruning.tolerance=100")
DEPLOY = ("deploy=smallest", "deploy.tolerance=100", "deploy.precisions=[fp32,w8]")

LIGHTNING = """import lightning, torch, trainables
from torch import nn
x = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
y = x[:, :3].argmax(1)
class Module(lightning.LightningModule):
    def setup(self, stage):
        self.layers = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), 0.05)
def main(**options):
    torch.manual_seed(0)
    train, val = (torch.utils.data.DataLoader(list(zip(x, y))[part], 8) for part in (slice(32), slice(32, 64)))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, gradient_clip_val=1, **quiet, **options)
    trainables.attach(trainer).fit(Module(), train, val)
"""

TRANSFORMERS = """import torch, trainables, transformers
tokens = torch.randint(1, 5, (32, 6), generator=torch.Generator().manual_seed(0))
labels = (tokens[:, 0] > 2).long()
def main():
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 256}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=5, **sizes))
    rows = [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels)]
    args = transformers.TrainingArguments(
        "out", learning_rate=0.01, num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch", use_cpu=True,
        load_best_model_at_end=True, disable_tqdm=True, report_to=[],
    )
    trainables.attach(transformers.Trainer(model, args, train_dataset=rows[:16], eval_dataset=rows[16:])).train()
"""

BLOCKS = """import torch, trainables
from torch import nn
class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("gain", torch.tensor(gain))
    def forward(self, x):
        return x + self.gain * (x + 0.1 * self.layer(x))
def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(Block(-0.5), Block(0.001), Block(2.0)), nn.Linear(4, 1))
def main():
    torch.manual_seed(0)
    model, x = trainables.attach(build()), torch.randn(8, 4)
    model(x).sum().backward()
    with torch.no_grad():
        trainables.log(val_loss=model(x).square().mean())
"""

LANGUAGE_MODEL = """import torch, trainables
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(7, 8), nn.Linear(8, 8), nn.Linear(8, 7, bias=False)
    def forward(self, tokens, targets=None):
        logits = self.head(self.hidden(self.table(tokens)).tanh())
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
text = torch.randint(7, (9, 6), generator=torch.Generator().manual_seed(0))
def loss_of(model):
    return sum(model(rows[:, :-1], rows[:, 1:])[1] for rows in text.split(4)).item()
def main():
    torch.manual_seed(0)
    model = trainables.attach(Model())
    model.head.weight = model.table.weight
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for step in range(5):
        if step % 2 == 0:
            with torch.no_grad():
                score = loss_of(model.eval())
            trainables.log(val_loss=score)
            torch.save(model.state_dict(), "best.pt")
        optimizer.zero_grad()
        model.train()(text[:, :-1], text[:, 1:])[1].backward()
        optimizer.step()
    model.load_state_dict(torch.load("best.pt"))
    trainables.log(test_loss=loss_of(model.eval()))
"""


@pytest.fixture(autouse=True)
def no_programs(monkeypatch):
    monkeypatch.setattr("sweeps.programs.own_loop.errands.export_program", lambda *_: None)


def deployed_logits(folder, inputs):
    session = onnx_runtime().InferenceSession(str(folder / "deploy" / "model.onnx"))
    [name] = [one.name for one in session.get_inputs()]
    return torch.from_numpy(session.run(None, {name: inputs.numpy()})[0])


def loss(logits, labels):
    return pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-5)


def pruned_lightning_loss(folder, script):
    code = runpy.run_path(str(script))
    module = code["Module"]()
    module.setup("fit")
    runpy.run_path(str(folder / "pruned" / "load.py"))["load"](module)
    assert module.layers[2].weight.shape == (32, 32)
    return loss(module.layers(code["x"][32:]), code["y"][32:])


def test_lightning(tmp_path, capsys):
    pytest.importorskip("lightning")
    folder = sweep_inline(own_space(tmp_path, LIGHTNING, function="train.main", objective="val_loss"), *SHRINK, *DEPLOY)
    summary = read_json(folder / "summary.json")
    code = runpy.run_path(str(tmp_path / "train.py"))
    assert summary["pruning"]["score"] == pruned_lightning_loss(folder, tmp_path / "train.py")
    assert summary["deploy"]["chosen"]["score"] == loss(deployed_logits(folder, code["x"][32:]), code["y"][32:])
    assert read_json(folder / "deploy" / "export.json")["part"] == "layers"
    assert "It holds the model's `layers`" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("average", ["EMAWeightAveraging(decay=0.5)", "StochasticWeightAveraging(0.01, 1)"])
def test_lightnings_averages_follow_a_cut_of_channels(tmp_path, average):
    if not hasattr(pytest.importorskip("lightning.pytorch.callbacks"), average.partition("(")[0]):
        pytest.skip("this Lightning has no such callback")
    script = LIGHTNING.replace("def setup(self, stage):", "def __init__(self):\n        super().__init__()")
    script = script.replace("**options)\n", f"callbacks=lightning.pytorch.callbacks.{average})\n")
    script += "    assert not trainer.checkpoint_callback.best_model_path\n"
    folder = sweep_inline(own_space(tmp_path, script, function="train.main", objective="val_loss"), *SHRINK)
    score = read_json(folder / "summary.json")["pruning"]["score"]
    assert score == pruned_lightning_loss(folder, tmp_path / "train.py")


def test_lightning_may_validate_only_after_fitting(tmp_path):
    pytest.importorskip("lightning")
    script = LIGHTNING.replace("train, val)\n", "train)\n    trainer.validate(trainer.lightning_module, val)\n")
    script = script.replace("def setup(self, stage):", "def __init__(self):\n        super().__init__()")
    folder = sweep_inline(own_space(tmp_path, script, function="train.main", objective="val_loss"), *SHRINK)
    score = read_json(folder / "summary.json")["pruning"]["score"]
    assert score == pruned_lightning_loss(folder, tmp_path / "train.py")


def test_a_scripts_model_loses_the_block_that_changes_its_outputs_least(tmp_path):
    space = own_space(tmp_path, BLOCKS, function="train.main", objective="val_loss")
    words = ["pruning=layers", "pruning.schedule=oneshot", "pruning.sparsity=0.34", "pruning.after=none"]
    folder = sweep_inline(space, *words)
    model = runpy.run_path(str(folder / "pruned" / "load.py"))["load"](
        runpy.run_path(str(tmp_path / "train.py"))["build"]()
    )
    assert [block.gain.item() for block in model[1]] == [-0.5, 2.0]


def test_an_output_layer_that_is_tied_to_the_embedding_after_attach_stays_whole(tmp_path):
    space = own_space(tmp_path, LANGUAGE_MODEL, function="train.main", objective="val_loss")
    folder = sweep_inline(space, "pruning=oneshot", "pruning.sparsity=0.5", "pruning.tolerance=100")
    code = runpy.run_path(str(tmp_path / "train.py"))
    model = runpy.run_path(str(folder / "pruned" / "load.py"))["load"](code["Model"]())
    assert model.table.weight.all() and model.hidden.weight.count_nonzero() == 32
    assert read_json(folder / "summary.json")["pruning"]["score"] == pytest.approx(code["loss_of"](model))


def test_transformers(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    space = own_space(tmp_path, TRANSFORMERS, function="train.main", objective="eval_loss")
    folder = sweep_inline(space, *SHRINK, *DEPLOY)
    summary = read_json(folder / "summary.json")
    code = runpy.run_path(str(tmp_path / "train.py"))
    tokens = code["tokens"][16:]
    labels = code["labels"][16:]
    for part, score, width in (("best", summary["best"]["score"], 256), ("pruned", summary["pruning"]["score"], 128)):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / part / "hf")
        assert score == loss(model(tokens).logits, labels) and model.config.intermediate_size == width
    assert summary["deploy"]["chosen"]["score"] == loss(deployed_logits(folder, tokens), labels)
