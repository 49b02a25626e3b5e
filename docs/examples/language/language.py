from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainables import Rows, Task


@dataclass(frozen=True)
class Language(Task):
    path: Path
    pretrained: str = "HuggingFaceTB/SmolLM2-135M"
    length: int = 32

    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.pretrained)

    def data(self):
        tokens = torch.tensor(self.tokenizer()(self.path.read_text(encoding="utf-8")).input_ids)
        blocks = tokens.unfold(0, self.length, self.length)
        rows = [{"input_ids": block, "labels": block} for block in blocks]
        return Rows(rows, times=range(len(rows)), val=0.15, test=0.15)

    def model(self, state):
        return AutoModelForCausalLM.from_pretrained(self.pretrained)

    def loss(self, model, batch):
        return model(**batch).loss
