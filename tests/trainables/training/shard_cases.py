"""What each of two gloo processes runs for the tests of `train.shard`: python -m ... RANK FOLDER."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn

from tests.levels import each_level
from tests.trainables.small import Centred, Small, last_weights, run, series
from trainables import Mean, Rows, SettingError, Task
from trainables.checks.preflight import preflight
from trainables.fitting import read_arguments
from trainables.models.shards import is_sharded, local, whole
from trainables.pruning.criteria import magnitude_masks
from trainables.pruning.levels import Cut
from trainables.pruning.sharded import sharded_masks
from trainables.training.parallel import Ranks

# 13 rows train, so the last update of an epoch has one row, and one rank has none.
TRAIN = {"epochs": 2, "batch_size": 6, "lr": 1e-3, "eps": 1e-5, "clip": 0.5, "weight_decay": 0.1, "shard": "layers"}
RUNS = {
    "full": TRAIN | {"accumulation": 2, "ema": 0.5, "recompute": "mlp", "l1": 1e-4},
    "lora": TRAIN | {"lora": ["q_proj", "down_proj"], "lora_rank": 3, "unfreeze": "norm", "lr": 0.01},
}
PRUNINGS = {
    "gradual": (TRAIN, {"schedule": "gradual", "gradual_cuts": 2}),
    "lora": (RUNS["lora"], {"schedule": "oneshot"}),
}
CUTS = [Cut(), Cut(floor=0.2), Cut(criterion="layer"), Cut(random=True)]


@dataclass(frozen=True)
class Llama(Task):
    """Its embedding is tied to its head, and has an odd number of rows. It notes the share of its weights at hand."""

    shares = []  # noqa: RUF012

    def data(self):
        tokens = torch.randint(31, (18, 7), generator=torch.Generator().manual_seed(0))
        lengths = 3 + torch.arange(18) % 5
        labels = tokens.masked_fill(torch.arange(7) >= lengths[:, None], -100)
        rows = [{"input_ids": one, "labels": own} for one, own in zip(tokens, labels, strict=True)]
        return Rows(rows[:13], val=rows[13:])

    def model(self, state):
        sizes = {"hidden_size": 16, "intermediate_size": 21, "num_attention_heads": 2, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(vocab_size=31, **sizes, tie_word_embeddings=True)
        return transformers.LlamaForCausalLM(config)

    def loss(self, model, batch):
        count = (batch["labels"][:, 1:] != -100).sum()
        loss = model(**batch).loss
        blocks = list(model.model.layers.parameters())
        self.shares.append(sum(local(one).numel() for one in blocks) / sum(one.numel() for one in blocks))
        return Mean(loss * count, count)


class Branching(nn.Module):
    """Only some rows use `rare`, and none `spare`. Its first layer's output is a view, and is changed in place."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.rare = nn.Linear(6, 6)
        self.spare = nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.first(x[None]).relu_()[0]
        if (is_rare := x[:, :1] > 0.8).any():
            hidden = hidden + is_rare * self.rare(x)
        return self.head(hidden)


class Branches(Small):
    def model(self, state):
        return Branching()


class Generating(Llama):
    """Each batch takes its own number of passes."""

    def predict(self, model, batch):
        start = batch["input_ids"][:, : 2 + int(batch["input_ids"][0, 0]) % 4]
        return model.generate(start, max_length=7, min_length=7, pad_token_id=0)

    def score(self, predictions, targets):
        return {"total": predictions.sum()}


def refusal(action):
    try:
        action()
    except SettingError as error:
        return str(error)
    return None


def masks_of_ties(cut, ranks):
    """Masks of weights with many ties, an earlier cut, a layer far smaller than the rest, and one of a single row."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"a": (7, 5), "b": (1, 9), "c": (4, 3, 2)}
    weights = {name: torch.randint(-3, 4, shape, generator=generator) / 2 for name, shape in shapes.items()}
    weights["c"] /= 100
    kept = {"a": torch.rand(7, 5, generator=generator) > 0.3}
    found = []
    for sparsity in (0.1, 0.6):
        arguments = weights, kept, sparsity, cut, torch.Generator().manual_seed(1)
        masks = sharded_masks(*arguments, ranks) if ranks.size > 1 else magnitude_masks(*arguments)
        assert all(is_sharded(mask) == (ranks.size > 1) for mask in masks.values())
        found.append({name: whole(mask) for name, mask in masks.items()})
    return found


def observe(folder):
    """What is compared with one process."""
    seen = {"masks": [masks_of_ties(cut, Ranks.current("cpu")) for cut in CUTS]}
    for name, settings in RUNS.items():
        weights, result = last_weights(Llama(), settings, folder / name)
        seen[name] = weights, series(result, "val/loss"), series(result, "train/grad_norm")
    for name, (settings, pruning) in PRUNINGS.items():
        *_, level = each_level(Llama(), settings, pruning | {"sparsity": 0.6}, folder=folder / f"pruned {name}")
        seen[f"pruned {name}"] = dict(level.fitted.model.state_dict())
    branching = TRAIN | {"steps": 6, "batch_size": 4, "shard": "first", "lr": 0.01}
    seen["branches"] = last_weights(Branches(), branching, folder / "branches")[0]
    for precision in ("bf16", "fp16"):
        seen[precision] = run(Small(), branching | {"shard": "body", "precision": precision}, folder / precision).score
    generating = TRAIN | {"steps": 1, "val_batch_size": 2}
    seen["generated"] = run(Generating(), generating, folder / "generated").metrics["val/total"]
    return seen


def observe_sharded(folder):
    """What only two ranks show. The folder `from one` holds a run that one process has paused."""
    seen = observe(folder)
    seen["shares"] = list(Llama.shares)
    run(Llama(), RUNS["full"], folder / "resumed", pauses=[18], go_on=bool)
    for name in ("for one", "damaged") if dist.get_rank() == 0 else ():
        shutil.copytree(folder / "resumed", folder / name)
    for name in ("resumed", "from one"):
        seen[name] = last_weights(Llama(), RUNS["full"], folder / name)[0]

    def check(task, settings):
        return preflight(*read_arguments(task, settings, None, None, 0, 0), Ranks.current("cpu"))

    seen["resumes exactly"] = check(Llama(), RUNS["full"]).resumes_exactly
    seen["unsaved"] = refusal(lambda: check(Centred(), {"shard": "body", "lr": 0.05}))
    seen["chosen block"] = refusal(lambda: run(Branches(), TRAIN | {"shard": ["first", "rare"]}, folder / "chosen"))
    return seen


if __name__ == "__main__":
    from tests.trainables.training import recipes

    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    seen = {kind: recipes.through_the_loop(kind, folder / kind, pause=60)[0] for kind in recipes.SCHEDULES}
    torch.save(seen | observe_sharded(folder), folder / f"seen-{rank}.pt")
    dist.destroy_process_group()
