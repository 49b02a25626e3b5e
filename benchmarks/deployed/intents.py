"""all-MiniLM-L6-v2 on Banking77 (Casanueva et al., 2020), as a user's task. A tenth of the training rows validate."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from trainables import Rows, Task

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(PRETRAINED, add_pooling_layer=False)
        self.bert.embeddings.requires_grad_(False)
        self.head = nn.Linear(self.bert.config.hidden_size, 77)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def padded(rows: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor, Tensor]:
    ids = nn.utils.rnn.pad_sequence([tokens for tokens, _ in rows], batch_first=True)
    return ids, (ids > 0).long(), torch.tensor([label for _, label in rows])


def by_length(rows: list[Any]) -> list[Any]:
    """Order rows so that batches need little padding. The first, on which files are timed, has the median length."""
    rows = sorted(rows, key=lambda row: len(row[0]))
    return rows[len(rows) // 2 :] + rows[: len(rows) // 2]


@dataclass(frozen=True)
class Intents(Task):
    path: Path

    def data(self) -> Rows:
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
        tables = {part: pd.read_csv(self.path / f"banking77_{part}.csv") for part in ("train", "test")}
        names = sorted(set(tables["train"].iloc[:, 1]))
        rows = {}
        for part, table in tables.items():
            table = table.sample(frac=1, random_state=0)
            tokens = map(torch.tensor, tokenizer(list(table.iloc[:, 0]), truncation=True, max_length=64).input_ids)
            rows[part] = list(zip(tokens, map(names.index, table.iloc[:, 1]), strict=True))
        train = rows["train"]
        return Rows(train[1000:], val=by_length(train[:1000]), test=by_length(rows["test"]), collate=padded)

    def model(self, state: Any) -> nn.Module:
        return Classifier()

    def predict(self, model: Any, batch: Any) -> Tensor:
        return model(batch[0], batch[1])

    def loss(self, model: Any, batch: Any) -> Tensor:
        ids, mask, labels = batch
        if not model.training:
            return nn.functional.cross_entropy(model(ids, mask), labels)
        # Short and long rows go through apart, which halves the work that is spent on padding.
        total = torch.zeros(())
        for some in mask.sum(1).argsort().split(max(1, len(ids) * 3 // 4)):
            length = int(mask[some].sum(1).max())
            logits = model(ids[some, :length], mask[some, :length])
            total = total + nn.functional.cross_entropy(logits, labels[some], reduction="sum")
        return total / len(ids)

    def score(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        return {"accuracy": (predictions.argmax(1) == targets).double().mean().item()}
