import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import ROOT, read_json, sweep_inline
from tests.trainables.export.quick import short_timings, without_pt2  # noqa: F401

EXAMPLE = ROOT / "docs" / "examples" / "language"


@pytest.mark.usefixtures("without_pt2")
def test_the_folders_give_the_reported_loss_on_text_tokenized_by_their_own_tokenizer(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "language")
    letters = {letter: index for index, letter in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    (folder / "vocab.json").write_text(json.dumps(letters))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    transformers.GPT2Tokenizer(str(folder / "vocab.json"), str(folder / "merges.txt")).save_pretrained(folder / "base")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(letters), **sizes, tie_word_embeddings=True, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    words = f"task.pretrained={folder / 'base'}", "train.batch_size=32"
    result = sweep_inline(folder / "language.yaml", *words)

    summary, load = read_json(result / "summary.json"), transformers.AutoModelForCausalLM.from_pretrained
    tokens = transformers.AutoTokenizer.from_pretrained(result / "best" / "hf")((folder / "notes.txt").read_text())
    blocks = torch.tensor(tokens.input_ids).unfold(0, 32, 32)[np.load(result / "splits.npz")["val_0"]]
    adapted = peft.PeftModel.from_pretrained(load(folder / "base"), result / "best" / "adapter")
    for model, stage in (load(result / "best/hf"), "best"), (adapted, "best"), (load(result / "pruned/hf"), "pruning"):
        assert model(input_ids=blocks, labels=blocks).loss.item() == pytest.approx(summary[stage]["score"], rel=1e-6)
    assert load(folder / "base")(input_ids=blocks, labels=blocks).loss > summary["best"]["score"] + 1e-3
