"""distilgpt2 on WikiText-2 (Merity et al., 2016). Rows are spread evenly over each text."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

PRETRAINED = "distilbert/distilgpt2"
LENGTH = 128


def blocks(file: Path, count: int) -> list[Tensor]:
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(file.read_text(encoding="utf-8"), verbose=False).input_ids
    every = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    return [block[None].clone() for block in every[:: len(every) // count][:count]]


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


class Logits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(PRETRAINED)

    def forward(self, ids: Tensor) -> Tensor:
        return self.gpt(ids, use_cache=False).logits
