from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

from trainables import Rows, Task


class Classifier(nn.Module):
    def __init__(self, pretrained, classes):
        super().__init__()
        self.bert = AutoModel.from_pretrained(pretrained, add_pooling_layer=False)
        self.head = nn.Linear(self.bert.config.hidden_size, classes)

    def forward(self, ids, mask):
        tokens = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


@dataclass(frozen=True)
class Encoder(Task):
    path: Path
    pretrained: str = "sentence-transformers/all-MiniLM-L6-v2"
    classes: int = 4

    def data(self):
        table = pd.read_csv(self.path)
        tokenizer = AutoTokenizer.from_pretrained(self.pretrained)
        text = tokenizer(list(table.text), padding=True, truncation=True, return_tensors="pt")
        rows = TensorDataset(text.input_ids, text.attention_mask, torch.tensor(table.label.tolist()))
        return Rows(rows, labels=table.label, groups=table.subject, val=0.25, test=0.25)

    def model(self, state):
        return Classifier(self.pretrained, self.classes)

    def predict(self, model, batch):
        return model(batch[0], batch[1])

    def loss(self, model, batch):
        return nn.functional.cross_entropy(self.predict(model, batch), batch[2])

    def score(self, predictions, targets):
        return {"accuracy": (predictions.argmax(1) == targets).float().mean()}
