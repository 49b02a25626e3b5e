"""One contract, on every architecture of the zoo. Each step is compared with plain PyTorch or transformers.

The table in docs/models.md must say what happened. Where it does not, the failure gives the row to put there.
"""

import copy
import dataclasses
import functools
import io
import warnings

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import default_collate
from transformers.pytorch_utils import Conv1D

import sweeps
from tests.levels import each_level
from tests.support import ROOT, read_json, sweep_inline
from tests.trainables.export.quick import one_onnx_registry, short_timings  # noqa: F401
from tests.versions import IS_TRANSFORMERS_4, exports_a_language_model
from tests.zoo.architectures import ZOO, Borrowed
from trainables import SettingError, fit, load_model
from trainables.checks.files import FileChecks, LeftOut
from trainables.data.batches import tensors_in
from trainables.export.calls import ModelCall
from trainables.export.hf import export_pretrained
from trainables.export.onnx import OnnxFile
from trainables.export.precisions import quantise
from trainables.export.pt2 import exported_bytes, trace
from trainables.export.sparse import stored_sparsely
from trainables.storage import Location
from trainables.training.comparison import output_gap

TRAIN = {"epochs": 2, "batch_size": 4, "optimizer": "sgd", "momentum": 0.9, "lr": 0.02, "weight_decay": 0.0}
TRAIN |= {"schedule": "constant"}
ONE_CUT = {"schedule": "oneshot", "sparsity": 0.5, "after": "none"}
UNDESCRIBED = ("Swin", "RegNet", "ConvNeXt")
"""Their configs cannot describe a cut. Every other transformers model must get its folder."""
LAYERS = (nn.Linear, nn.modules.conv._ConvNd, Conv1D, nn.MultiheadAttention, nn.RNNBase)


def validation_batch(task):
    return default_collate(task.data().val)


@torch.no_grad()
def loss_of(task, model):
    return task.loss(model.eval(), validation_batch(task)).item()


@torch.no_grad()
def logits_of(task, model):
    batch = validation_batch(task)
    return model(batch["x"]) if "x" in batch else model(**batch).logits


def size(model):
    return sum(weight.numel() for weight in model.parameters())


@dataclasses.dataclass(frozen=True)
class Recorded(Borrowed):
    """Notes the first model, and each training batch with the random numbers that it met."""

    notes: list = dataclasses.field(default_factory=list, repr=False)

    def loss(self, model, batch):
        if model.training:
            start = None if self.notes else copy.deepcopy(model)
            self.notes.append((start, batch, torch.get_rng_state(), np.random.get_state()))
        return super().loss(model, batch)


def trains_like_a_plain_loop(name):
    task, plain = Recorded(name), Borrowed(name)
    best = fit(task, TRAIN)
    model, losses = task.notes[0][0], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step, (_, batch, torch_state, numpy_state) in enumerate(task.notes, start=1):
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        optimizer.zero_grad()
        plain.loss(model.train(), batch).backward()
        optimizer.step()
        losses += [loss_of(plain, model)] if step % 2 == 0 else []
    # A fused optimiser rounds differently.
    assert [report["metrics"]["val/loss"] for report in best.history] == pytest.approx(losses, rel=1e-4)
    assert loss_of(plain, best.model) == pytest.approx(best.score, rel=1e-6)
    return best


def resumes_exactly(task, straight, folder):
    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(task, TRAIN, folder=folder, on_report=interrupt)
    resumed = fit(task, TRAIN, folder=folder)
    for one, other in zip(resumed.history, straight.history, strict=True):
        assert one["metrics"]["val/loss"] == other["metrics"]["val/loss"]
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)


def lora_changes_only_its_layers_and_by_its_rank(task, base, file):
    pattern = ZOO[task.name].lora
    best = fit(task, TRAIN | {"epochs": 1, "lr": 0.5, "init_from": file, "lora": [pattern], "lora_rank": 1})
    changes = {name: weight - base.get_parameter(name) for name, weight in best.model.named_parameters()}
    changes = {name: change.detach().flatten(1) for name, change in changes.items() if change.any()}
    assert changes
    for name, change in changes.items():
        assert pattern in name.split(".")
        first, *others = torch.linalg.svdvals(change)
        assert max(others, default=0) < 1e-3 * first + 1e-6  # the merged weights are rounded
    assert loss_of(task, best.model) == pytest.approx(best.score, rel=1e-5)
    if not hasattr(base, "rnn"):
        return "yes"
    with pytest.raises(SettingError, match="train.lora pattern 'rnn'"):
        fit(task, TRAIN | {"lora": ["rnn"]})
    return "not on the recurrent layers"


def layer_weights(model):
    """What each layer multiplies by, but for an output layer that is the embedding table."""
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    names = (
        "weight",
        "in_proj_weight",
        *(f"weight_{k}_l{n}{r}" for k in ("ih", "hh") for n in "01" for r in ("", "_reverse")),
    )
    found = [getattr(layer, name, None) for layer in model.modules() if isinstance(layer, LAYERS) for name in names]
    return [weight for weight in found if weight is not None and not any(weight is table for table in tables)]


def half_of_the_layers_weights_are_zero_and_nothing_else(task, file):
    dense, level = each_level(task, TRAIN, ONE_CUT | {"checkpoint": file})
    weights = torch.cat([weight.flatten() for weight in layer_weights(level.fitted.model)])
    zeros = int((weights == 0).sum())
    assert zeros == round(len(weights) / 2) == dense.figures["nonzeros"] - level.figures["nonzeros"]
    assert level.figures["sparsity"] == pytest.approx(zeros / len(weights))
    assert loss_of(task, level.fitted.model) == pytest.approx(level.fitted.score, rel=1e-6)
    return level.fitted.model


def deploys_in_every_precision(task, pruned):
    """Returns the share of the weights that get 4 bits. The bounds allow for several rounded layers."""
    call = ModelCall(task, pruned, validation_batch(task), "forward")
    dense = OnnxFile.content_of(call, trace(call, (tuple(call.example.values()), {}), call.example, free=()))
    first = call.output_names.index("logits") if "logits" in call.output_names else 0
    expected = tensors_in(call.output)[first]

    def gap(content):
        return output_gap(expected, OnnxFile(content, list(call.example), threads=1)(call.example)[first])

    assert gap(stored_sparsely(dense)) < 1e-4
    files = {}
    for precision, bound in {"w8": 0.05, "int8": 0.3, "w4": 0.5, "int8+fp32": 0.3, "w4+w8": 0.5}.items():
        try:
            files[precision] = quantise(dense, precision, lambda: [call.example], threads=1)
        except LeftOut:
            assert "+" in precision  # no few layers may stand out, or none may be left to quantise
        else:
            assert 1e-5 < gap(files[precision].content) < bound, precision
    assert len(files["w4"].content.graph) < len(files["w8"].content.graph) < len(dense.graph)
    return f"{files['w4'].share:.0%}"


def on_kept_channels(smaller, norm, inputs, output):
    kept, along = norm.weight.nonzero()[:, 0], 1 if isinstance(norm, nn.GroupNorm) else -1
    return torch.zeros_like(output).index_copy(along, kept, smaller(inputs[0].index_select(along, kept)))


def with_missing_channels_zeroed(dense, cut):
    """No two weights are equal, so their values tell which are left. A norm runs on the channels that it has left."""
    zeroed = copy.deepcopy(dense)
    for name, weight in zeroed.named_parameters():
        weight.data *= torch.isin(weight, cut.get_parameter(name))
    for path, norm in zeroed.named_modules():
        if isinstance(norm, nn.BatchNorm2d):  # training has moved these
            for statistic in ("running_mean", "running_var"):
                getattr(norm, statistic)[norm.weight != 0] = getattr(cut.get_submodule(path), statistic)
        if isinstance(norm, nn.LayerNorm | nn.GroupNorm) and not norm.weight.all():
            norm.register_forward_hook(functools.partial(on_kept_channels, cut.get_submodule(path)))
    return zeroed


def channels_go_and_nothing_else_changes(task, file, folder):
    """The cut model trains, at a rate that leaves its weights as they are."""
    pruning = {
        "structure": "channels",
        "criterion": "taylor",
        "after": "rewind_lr",
        "train": {"epochs": 1, "lr": 1e-30},
    }
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        dense, level = each_level(task, TRAIN, ONE_CUT | pruning | {"checkpoint": file})
    whole, cut = dense.fitted.model, level.fitted.model
    expected = logits_of(task, with_missing_channels_zeroed(whole, cut))
    torch.testing.assert_close(logits_of(task, cut), expected, rtol=1e-4, atol=1e-5)  # sums are shorter
    assert not torch.allclose(expected, logits_of(task, whole), rtol=1e-3, atol=1e-4)
    assert level.figures["parameters"] == size(cut) < 0.75 * size(whole)
    assert not any("cutting it failed" in str(note.message) for note in notes)
    level.fitted.save(folder / "cut.safetensors")
    assert torch.equal(logits_of(task, load_model(task, folder / "cut.safetensors")), logits_of(task, cut))
    return level


def runs_without_the_platform(task, level, folder):
    """A transformers model leaves through `from_pretrained`, and any other as a `torch.export` program."""
    cut, batch = level.fitted.model, validation_batch(task)
    if "x" in batch:
        program = torch.export.load(io.BytesIO(exported_bytes(task, cut, batch))).module()
        torch.testing.assert_close(program(x=batch["x"][:3]), logits_of(task, cut)[:3])
        return "`model.pt2`"
    checks = FileChecks(level.fitted._evaluator, level.fitted.data["val"], level.fitted.metrics, "val/loss", "pruned")
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        export_pretrained(checks, level.fitted._weights, Location(str(folder)))
    note = " ".join(str(note.message) for note in notes)
    if not (folder / "hf").exists():
        assert task.name in (("Swin",) if task.deep else UNDESCRIBED) and "There is no pruned/hf/: " in note
        if task.deep:
            return "no `hf/`: a block's place decides its windows"
        assert "hf/: its config" in note
        return "no `hf/`: its config cannot describe the cut"
    torch.testing.assert_close(logits_of(task, type(cut).from_pretrained(folder / "hf")), logits_of(task, cut))
    return "`hf/`, partly padded with zeros" if "hold zeros" in note else "`hf/`"


def blocks_go_and_nothing_else_changes(name, folder):
    """On a deeper model. No two blocks have equal weights, so their values tell which are left."""
    task = Borrowed(name, deep=True)
    file = str(folder / "deep.pt")
    whole = distinct_weights(task.model({}), file)
    pruning = ONE_CUT | {"structure": "layers", "sparsity": 0.3, "checkpoint": file, "measure_norms": False}
    try:
        _, level = each_level(task, TRAIN, pruning | {"calibration_rows": 4})
    except SettingError as error:
        assert "No block can be removed" in str(error)
        return "it repeats no block"
    cut = level.fitted.model
    left = list(cut.parameters())
    lost = []
    for path, block in whole.named_modules():
        matrices = [weight for weight in block.parameters() if weight.ndim > 1]
        is_gone = matrices and not any(one.equal(other) for one in matrices for other in left)
        if is_gone and not path.startswith(tuple(f"{outer}." for outer in lost)):
            block.register_forward_hook(hand_on_the_input)
            lost.append(path)
            assert len(matrices) > 1 and path[-1].isdigit()
    assert lost
    torch.testing.assert_close(logits_of(task, cut), logits_of(task, whole.eval()))
    level.fitted.save(folder / "shallow.safetensors")
    assert torch.equal(logits_of(task, load_model(task, folder / "shallow.safetensors")), logits_of(task, cut))
    if "x" in validation_batch(task):
        return "yes"
    leaves_as = runs_without_the_platform(task, level, folder / "shallow")
    if hasattr(cut, "generate") and "input_ids" in validation_batch(task):  # the cache has a place for each layer
        loaded = type(cut).from_pretrained(folder / "shallow/hf")
        prompt = validation_batch(task)["input_ids"][:1]
        texts = [one.generate(prompt, max_new_tokens=3, use_cache=one is cut) for one in (cut, loaded)]
        assert torch.equal(*texts)
    return f"yes; {leaves_as}"


def hand_on_the_input(block, inputs, output):
    return inputs[0] if isinstance(output, torch.Tensor) else (inputs[0], *output[1:])


def distinct_weights(model, file):
    """Weights of a size at which every layer matters, no two of them equal and none zero."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        count = weight.numel()
        values = (torch.randperm(count, generator=generator) + 0.3) / count - 0.5
        scale = 3 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.5
        weight.data = (values * scale + (weight.detach().flatten() == 1).all()).view(weight.shape)
    torch.save(model.state_dict(), file)
    return model


@pytest.mark.parametrize("name", ZOO)
def test_the_contract_holds_and_the_manual_says_so(name, tmp_path):
    if name == "nn.GRU" and torch.__version__ < "2.10":
        pytest.skip("its ONNX exporter computes another GRU, so deploy ships a model.pt2")
    task, file = Borrowed(name), str(tmp_path / "weights.pt")
    resumes_exactly(task, trains_like_a_plain_loop(name), tmp_path / "run")
    base = distinct_weights(task.model({}), file)
    lora = lora_changes_only_its_layers_and_by_its_rank(task, base, file)
    packed = deploys_in_every_precision(task, half_of_the_layers_weights_are_zero_and_nothing_else(task, file))
    level = channels_go_and_nothing_else_changes(task, file, tmp_path)
    exported = runs_without_the_platform(task, level, tmp_path)
    if name == "ViT" and IS_TRANSFORMERS_4:  # its config has no size for a head
        exported = exported.replace(", partly padded with zeros", "")
    shallow = blocks_go_and_nothing_else_changes(name, tmp_path)
    left = f"{size(level.fitted.model) / size(base):.0%}"
    row = f"| {name} | {ZOO[name].kind} | yes | {lora} | yes | {left} | {exported} | {shallow} | {packed} |"
    assert row in table(), f"docs/models.md needs this row:\n{row}"


def table():
    lines = (ROOT / "docs/models.md").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line.startswith("| ") and line.count("|") == 10][1:]


def test_the_manual_lists_the_zoo_and_nothing_else():
    assert [row.split(" | ")[0].removeprefix("| ") for row in table()] == list(ZOO)


@exports_a_language_model
def test_one_command_leaves_files_that_give_its_scores(tmp_path):
    task = Borrowed("Llama")
    space = {"task": {"_target_": "tests.zoo.architectures.Borrowed", "name": task.name}, "train": TRAIN}
    (tmp_path / "space.yaml").write_text(yaml.safe_dump(space))
    result = sweep_inline(
        tmp_path / "space.yaml", "pruning=channels", "pruning.schedule=oneshot", "pruning.sparsity=0.5"
    )
    chosen, loaded = read_json(result / "summary.json")["pruning"], sweeps.load(result)
    for part, model, score in (("best", loaded.model, "dense_score"), ("pruned", loaded.pruned_model, "score")):
        stock = type(model).from_pretrained(result / part / "hf")
        assert [loss_of(task, model), loss_of(task, stock)] == pytest.approx([chosen[score]] * 2, rel=1e-5)
    checks = {part: read_json(result / part / "export.json")["checks"] for part in ("best", "pruned")}
    assert {part: {name: one["outcome"] for name, one in found.items()} for part, found in checks.items()} == {
        "best": dict.fromkeys(["model.safetensors", "hf"], "same"),
        "pruned": dict.fromkeys(["model.sparse.safetensors", "load.py", "hf", "model.pt2"], "same"),
    }
    assert (stock.config.num_attention_heads, stock.config.num_key_value_heads) == (2, 1)
    program = torch.export.load(result / "pruned/model.pt2").module()
    found = program(input_ids=validation_batch(task)["input_ids"])["logits"]
    torch.testing.assert_close(found, logits_of(task, model))
