import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ROOT, read_csv, read_json, sweep_inline
from tests.trainables.export.quick import short_timings, without_pt2  # noqa: F401

EXAMPLE = ROOT / "docs" / "examples" / "encoder"


def test_the_task_is_under_fifty_lines():
    assert len((EXAMPLE / "encoder.py").read_text().splitlines()) < 50


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example's folder, with a tiny random BERT in place of the pretrained one, and a function that sweeps it."""
    transformers = pytest.importorskip("transformers")
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("example") / "encoder")
    subprocess.run([sys.executable, folder / "make_data.py"], check=True)
    words = sorted({word for row in read_csv(folder / "texts.csv") for word in row["text"].lower().strip("?").split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), **sizes)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder / "bert")
    transformers.BertTokenizer(str(folder / "vocab.txt")).save_pretrained(folder / "bert")
    fixed = f"task.pretrained={folder / 'bert'}", "trials=2", "finalists=0", "train.epochs=2"
    return folder, lambda *words: sweep_inline(folder / "encoder.yaml", *fixed, *words)


@pytest.mark.usefixtures("without_pt2")
def test_lora_changes_only_its_layers_and_one_cut_gives_the_sparsity_asked_for(example):
    folder, sweep = example
    result = sweep("pruning=oneshot", "pruning.sparsity=0.3", "pruning.exclude=head")
    base, best = load_file(folder / "bert" / "model.safetensors"), load_file(result / "best" / "model.safetensors")
    changed = {name for name, tensor in base.items() if not torch.equal(tensor, best[f"bert.{name}"])}
    assert changed == {f"encoder.layer.0.attention.self.{name}.weight" for name in ("query", "value")}
    pruned = load_file(result / "pruned" / "model.safetensors")
    matrices = torch.cat([weight.flatten() for name, weight in pruned.items() if "layer" in name and weight.ndim == 2])
    assert pruned.keys() == best.keys()
    assert (matrices == 0).float().mean().item() == pytest.approx(0.3, abs=1 / len(matrices))


def test_heads_and_channels_are_removed_and_the_program_takes_other_shapes(example):
    result = example[1]("pruning=channels", "pruning.sparsity=0.25", "pruning.include=[query,intermediate]")
    program = torch.export.load(result / "pruned" / "model.pt2")
    shapes = {name.removeprefix("bert.encoder.layer.0."): tuple(w.shape) for name, w in program.state_dict.items()}
    assert [shapes[f"attention.self.{name}.weight"] for name in ("query", "key", "value")] == [(12, 16)] * 3
    assert (shapes["attention.output.dense.weight"], shapes["intermediate.dense.weight"]) == ((16, 12), (24, 16))
    layers = {row["layer"]: float(row["sparsity"]) for row in read_csv(result / "pruned" / "layers.csv")}
    assert (layers["bert.encoder.layer.0.attention.self.key.weight"], layers["head.weight"]) == (0.25, 0)
    ids, mask = torch.tensor([[2, 7, 9, 3, 0]] * 3), torch.tensor([[1, 1, 1, 1, 0]] * 3)
    padded, bare = program.module()(ids, mask), program.module()(ids[:2, :4], mask[:2, :4])
    torch.testing.assert_close(padded[:2], bare)
    assert not any("stay whole" in note for note in read_json(result / "summary.json")["notes"])
