"""A LoRA update of distilgpt2, against a bare loop with peft: python benchmarks/lora.py [--rows 20 --steps 2]

Both adapt every linear layer of the blocks at rank 8, with AdamW and no dropout, on one thread. For time they take
turns, update by update. For memory each runs in a process of its own, and the peak counts from before the model loads.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peft
import torch
from transformers import GPT2LMHeadModel

from trainables import Rows, Task, fit

LAYERS, LENGTH = ["c_attn", "c_proj", "c_fc"], 32


class Measured(Exception):
    """Ends our run after its last update, before it validates and saves, which the bare loop does not do."""


@dataclass(frozen=True)
class Language(Task):
    rows: int
    on_update: Callable[[int], None] = lambda step: None

    def data(self) -> Rows:
        tokens = torch.randint(50257, (100 * self.rows, LENGTH))
        return Rows([{"input_ids": row, "labels": row} for row in tokens])

    def model(self, state: Any) -> Any:
        return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

    def loss(self, model: Any, batch: Any) -> Any:
        return model(**batch).loss

    def after_update(self, model: Any, progress: Any) -> None:
        self.on_update(progress.step)


def train_ours(rows: int, steps: int, after_update: Callable[[], None] = lambda: None) -> None:
    def on_update(step: int) -> None:
        after_update()
        if step == steps:
            raise Measured

    try:
        fit(Language(rows, on_update), {"steps": steps, "batch_size": rows, "lora": LAYERS}, device="cpu")
    except Measured:
        return


def peft_update(rows: int) -> Callable[[], None]:
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=LAYERS, fan_in_fan_out=True)
    model = peft.get_peft_model(Language(rows).model({}), config).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)

    @torch.enable_grad()
    def update() -> None:
        tokens = torch.randint(50257, (rows, LENGTH))
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    return update


def peak_mb(side: str, rows: int) -> float:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if side == "ours":
        train_ours(rows, 2)
    else:
        update = peft_update(rows)
        update()
        update()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def update_seconds(rows: int, steps: int) -> tuple[list[float], list[float]]:
    """The processor time of our updates and of peft's, but for the first of each."""
    update, spans = peft_update(rows), []

    def take_turn() -> None:
        started = time.process_time()
        update()
        spans.append((started, time.process_time()))

    train_ours(rows, steps + 1, take_turn)
    pairs = list(itertools.pairwise(spans))
    return [now[0] - before[1] for before, now in pairs], [now[1] - now[0] for _, now in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2, help=f"rows of {LENGTH} tokens in a batch")
    parser.add_argument("--steps", type=int, default=10, help="updates that are timed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        our_mb, their_mb = (pool.apply(peak_mb, (side, options.rows)) for side in ("ours", "peft"))
    print(f"peak memory: peft {their_mb:.0f} MB, ours {our_mb:.0f} MB, {our_mb / their_mb:.2f}x")
    ours, theirs = update_seconds(options.rows, options.steps)
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    print(
        f"per update: peft {statistics.median(theirs):.3f} s, ours {statistics.median(ours):.3f} s, "
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
