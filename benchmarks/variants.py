"""The variants task on deep mutational scans, beside ridge regression on one-hot sequences.

    python benchmarks/variants.py FOLDER [--only pab1|inputs|adapt|adapt_with_inputs] [--seeds 3]

FOLDER holds pab1.tsv, avgfp.tsv, bgl3.tsv, their PDB files and wild_types.fasta: from github.com/gitter-lab/nn4dms.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from trainables import fit
from trainables.tasks.variants import Variants
from trainables.tasks.variants.losses import scores
from trainables.tasks.variants.report import fit_baseline
from trainables.tasks.variants.tokens import LETTERS, NEW

SPEARMAN = {"metric": "val/spearman", "mode": "max"}
COSINE = {"schedule": "cosine", "warmup_epochs": 0.5, "val_batch_size": 1024}
ESM = "facebook/esm2_t6_8M_UR50D"
FOLDS, RATES = 4, (2e-3, 1e-2)
ADAPTATIONS: dict[str, dict[str, Any]] = {
    "scratch": {},
    "frozen": {"freeze": "trunk"},
    "LoRA": {"lora": "attention", "lora_rank": 4, "unfreeze": ["head", "sites"]},
    "full": {},
}


def rows_of(*parts: Any) -> list[Tensor]:
    return [
        torch.cat(column) for column in zip(*(batch for part in parts for batch in part.batches(4096)), strict=True)
    ]


def spearman(predictions: Tensor, run: Any) -> dict[str, float]:
    """Over a run's test rows, and over those without a stop, which is easy to predict."""
    tokens, labels = rows_of(run.data["test"])
    whole = (tokens[..., NEW] != LETTERS.index("*")).all(1)
    return {
        "test": scores({"score": predictions}, labels)["spearman"],
        "test without stops": scores({"score": predictions[whole]}, labels[whole])["spearman"],
    }


def ridge_spearman(run: Any, log_odds: Tensor | None = None) -> dict[str, float]:
    """Ridge gets the validation rows to train on too."""
    tokens, labels = rows_of(run.data["train"], run.data["val"])
    predict = fit_baseline(tokens, labels, sites=len(run.model.means), classes=0, log_odds=log_odds)
    return spearman(predict(rows_of(run.data["test"])[0])["score"], run)


@torch.no_grad()
def averaged_spearman(runs: list[Any]) -> dict[str, float]:
    tokens = rows_of(runs[0].data["test"])[0]
    each = [torch.cat([run.model(batch)["score"] for batch in tokens.split(512)]) for run in runs]
    return {"val loss": sum(run.score for run in runs) / len(runs)} | spearman(torch.stack(each).mean(0), runs[0])


def pab1(folder: Path, seeds: int) -> pd.DataFrame:
    """A random 80/20 split per seed. A tenth of the 80% picks the checkpoint."""
    task = Variants(path=folder / "pab1.tsv", wild_types=folder / "wild_types.fasta", window=6, width=64, heads=4)
    train = {"epochs": 12, "batch_size": 128, "lr": 3e-3, "weight_decay": 0.05, **COSINE}
    rows = []
    for seed in range(seeds):
        run = fit(
            task, train, objective=SPEARMAN, folds={"split": "random", "val_fraction": 0.08, "seed": seed}, seed=seed
        )
        rows.append(pd.DataFrame({"network": averaged_spearman([run]), "one-hot ridge": ridge_spearman(run)}).T)
    return pd.concat(rows)


def inputs(folder: Path, seeds: int) -> pd.DataFrame:
    """What a structure and ESM-2 each add, from scratch. Each seed draws other 200 Pab1 variants to learn from."""
    structure = {"structures": folder / "pab1.pdb"}
    given: dict[str, dict[str, Any]] = {
        "sequence": {},
        "structure": structure,
        "log-odds": {"esm": ESM, "esm_use": "log_odds"},
        "log-odds and features": {"esm": ESM},
        "structure, log-odds and features": {"esm": ESM, **structure},
    }
    rows = []
    for seed in range(seeds):
        task = Variants(path=folder / "pab1.tsv", wild_types=folder / "wild_types.fasta", labels=200, labels_seed=seed)
        row = {}
        for name, fields in given.items():
            runs = best_folds(replace(task, **fields), {}, seed)
            row[name] = averaged_spearman(runs)
        row["one-hot ridge"] = ridge_spearman(runs[0])
        row["one-hot ridge with log-odds"] = ridge_spearman(runs[0], runs[0].model.log_odds)
        rows.append(pd.DataFrame(row).T)
    return pd.concat(rows)


def adapt(folder: Path, seeds: int, **fields: Any) -> pd.DataFrame:
    """Pretrain on avGFP and Bgl3. Per seed, adapt to another 200 Pab1 variants, and test on all the others."""
    source = Variants(path=folder, wild_types=folder / "wild_types.fasta", proteins=("avgfp", "bgl3"), site_dropout=0.5)
    source, rows = replace(source, **fields), []
    with tempfile.TemporaryDirectory() as temporary:
        weights = str(Path(temporary, "pretrained.safetensors"))
        fit(source, {"epochs": 4, "batch_size": 128, "lr": 3e-3, **COSINE}).save(weights)
        start = {"init_from": weights, "init_skip": ["head", "sites"]}
        for seed in range(seeds):
            task, row = replace(source, proteins=("pab1",), labels=200, labels_seed=seed, site_dropout=0.0), {}
            for name, settings in ADAPTATIONS.items():
                runs = best_folds(task, settings | (start if name != "scratch" else {}), seed)
                row[name] = averaged_spearman(runs)
            rows.append(pd.DataFrame(row | {"one-hot ridge": ridge_spearman(runs[0])}).T)
    return pd.concat(rows)


def adapt_with_inputs(folder: Path, seeds: int) -> pd.DataFrame:
    """The same, with each protein's structure and ESM-2's log-odds."""
    return adapt(folder, seeds, structures=folder, esm=ESM, esm_use="log_odds")


def best_folds(task: Variants, settings: dict[str, Any], seed: int) -> list[Any]:
    """The folds' runs at the learning rate with the lowest validation loss."""
    train = {"epochs": 20, "batch_size": 16, **COSINE, **settings}
    candidates = [
        [fit(task, train | {"lr": lr}, folds={"count": FOLDS}, fold=fold, seed=seed) for fold in range(FOLDS)]
        for lr in RATES
    ]
    return min(candidates, key=lambda runs: sum(run.score for run in runs))


def main() -> None:
    benchmarks = {"pab1": pab1, "inputs": inputs, "adapt": adapt, "adapt_with_inputs": adapt_with_inputs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else benchmarks:
        started = time.process_time()
        table = benchmarks[name](arguments.folder, arguments.seeds)
        print(f"{name}: Spearman over {arguments.seeds} seeds, in {time.process_time() - started:.0f} CPU seconds")
        print(table.groupby(level=0, sort=False).agg(["mean", "std"]).round(4).to_string(), flush=True)


if __name__ == "__main__":
    main()
