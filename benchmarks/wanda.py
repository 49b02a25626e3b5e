"""distilgpt2 at 50% sparsity, with no training: python -m benchmarks.wanda TEXT [--tokens 2048] [CRITERION ...]

The first tokens of the text calibrate, and as many after them are scored. The model must be in the local cache.
"""

import argparse
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.levels import each_level
from trainables import Rows, Task

PRETRAINED, LENGTH = "distilbert/distilgpt2", 128


@dataclass(frozen=True)
class Language(Task):
    path: Path
    rows: int

    def data(self) -> Rows:
        text = " ".join(self.path.read_text(encoding="utf-8").split())
        tokens = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids)
        rows = [{"input_ids": block, "labels": block} for block in tokens.unfold(0, LENGTH, LENGTH)]
        return Rows(rows[: self.rows], val=rows[self.rows : 2 * self.rows])

    def model(self, state: Any) -> Any:
        return AutoModelForCausalLM.from_pretrained(PRETRAINED)

    def loss(self, model: Any, batch: Any) -> Any:
        return model(**batch).loss


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("criteria", nargs="*", default=["layer", "wanda"])
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    task = Language(arguments.text, arguments.tokens // LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(task.model({}).state_dict(), checkpoint := f"{folder}/dense.pt")
        for criterion in arguments.criteria:
            pruning = {"checkpoint": checkpoint, "schedule": "oneshot", "sparsity": 0.5, "after": "none"}
            levels = each_level(
                task, {"batch_size": 1, "val_batch_size": 2}, pruning | {"criterion": criterion}, folder=folder
            )
            dense, pruned = (math.exp(level.fitted.score) for level in levels)
            print(f"{criterion}: perplexity {pruned:.1f}, against {dense:.1f} dense", flush=True)


if __name__ == "__main__":
    main()
