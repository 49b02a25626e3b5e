"""A script for transformers' Trainer: HfArgumentParser, a test set after the training, and a final summary."""

from dataclasses import dataclass

import torch
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed


@dataclass
class ModelArguments:
    use_bias: bool = True


class Line(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1, bias=bias)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}


model_args, args = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
set_seed(args.seed)
rows = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(48, 4)]
trainer = Trainer(Line(model_args.use_bias), args, train_dataset=rows[:16], eval_dataset=rows[16:32])
trainer.train()
for loss in [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]:
    with open("truth.txt", "a") as truth:
        print(loss, file=truth)
trainer.log_metrics("eval", trainer.evaluate(rows[32:]))
