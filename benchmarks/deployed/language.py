"""distilgpt2 on WikiText-2 (Merity et al., 2016), as a user's task. Rows are spread evenly over each text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainables import Rows, Task

PRETRAINED = "distilbert/distilgpt2"
LENGTH = 128


def blocks(file: Path, count: int) -> list[tuple[Tensor]]:
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(file.read_text(encoding="utf-8"), verbose=False).input_ids
    every = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    return [(block.clone(),) for block in every[:: len(every) // count][:count]]


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


class Logits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(PRETRAINED)

    def forward(self, ids: Tensor) -> Tensor:
        return self.gpt(ids, use_cache=False).logits


@dataclass(frozen=True)
class Language(Task):
    """The validation text gives both the rows that calibrate and those that choose."""

    path: Path
    rows: int

    def data(self) -> Rows:
        valid = blocks(self.path / "wikitext2_valid.txt", 2 * self.rows)
        return Rows(valid[::2], val=valid[1::2], test=blocks(self.path / "wikitext2_test.txt", 2 * self.rows))

    def model(self, state: Any) -> nn.Module:
        return Logits()

    def predict(self, model: Any, batch: Any) -> Tensor:
        return model(batch[0])

    def loss(self, model: Any, batch: Any) -> Tensor:
        return next_token_loss(model(batch[0]), batch[0])
