"""The winner beside a one-hot linear model, its predictions, and what it attends to."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trainables.tasks.fit_plots import confusion_figure, scatter_figure
from trainables.tasks.variants.losses import scores
from trainables.tasks.variants.proteins import Protein
from trainables.tasks.variants.scans import ROW, TARGET, WEIGHT, load_scans
from trainables.tasks.variants.tokens import LETTERS, NEW, SITE, WILD, first_sites

if TYPE_CHECKING:
    from trainables.tasks.variants.task import Variants

MOST_EXPLAINED = 500


def report(task: "Variants", model: Any, data: Any) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # the data's findings were named when it was first read
        scans = load_scans(task)
    sets = {name: _gather(model, data[name]) for name in ("val", "test") if name in data}
    train = [torch.cat(column).cpu() for column in zip(*data["train"].batches(4096), strict=True)]
    baseline = fit_baseline(train[0], train[1], len(model.means), len(model.classes))
    state = {"classes": model.classes, "second_classes": model.second_classes}
    rival = "commonest residue" if task.masked else "one-hot logistic" if model.classes else "one-hot ridge"
    origin = {} if task.wild_types else {"data": "synthetic"}
    rows, joined = [], []
    for name, (tokens, labels, predictions) in sets.items():
        for method, values in (("network", predictions), (rival, baseline(tokens))):
            rows.append(origin | {"set": name, "model": method} | scores(values, labels))
        table = scans.table.iloc[labels[:, ROW].long().numpy()]
        added = {"set": name, **task.outputs(predictions, state)}
        joined.append(table.assign(**{f"new_{key}" if key in table else key: value for key, value in added.items()}))
    if not sets:
        return {}
    tokens, labels, predictions = next(iter(sets.values()))
    if model.classes:
        figure = confusion_figure(labels[:, TARGET].long(), predictions["logits"].argmax(1), model.classes)
    else:
        figure = scatter_figure(labels[:, TARGET], predictions["score"], task.target + " (synthetic)" * bool(origin))
    return {
        "baselines": pd.DataFrame(rows),
        "fit": figure,
        "predictions": pd.concat(joined, ignore_index=True),
        **explain(model, tokens[:MOST_EXPLAINED], scans.proteins),
    }


def _gather(model: Any, part: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    tokens, labels, outputs = zip(*((*batch, model(batch[0])) for batch in part.batches(256)), strict=True)
    predictions = {name: torch.cat([output[name] for output in outputs]).cpu() for name in outputs[0]}
    return torch.cat(tokens).cpu(), torch.cat(labels).cpu(), predictions


def fit_baseline(tokens: Tensor, labels: Tensor, sites: int, classes: int) -> Callable[[Tensor], dict[str, Tensor]]:
    """A linear model on one-hot sequences. Ridge's penalty is chosen by cross-validation on these rows."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.model_selection import GridSearchCV, KFold

    tokens, labels = tokens[labels[:, WEIGHT] > 0], labels[labels[:, WEIGHT] > 0]
    x, y = _one_hot(tokens, sites), labels[:, TARGET].double().numpy()
    if not classes:
        folds = KFold(min(4, len(y)), shuffle=True, random_state=0)
        ridge = GridSearchCV(Ridge(), {"alpha": [0.1, 0.3, 1, 3, 10, 30]}, scoring="neg_mean_squared_error", cv=folds)
        ridge.fit(x, y)
        return lambda new: {"score": torch.from_numpy(ridge.predict(_one_hot(new, sites)))}
    shares = torch.bincount(labels[:, TARGET].long(), minlength=classes).double() / len(y)
    logistic = LogisticRegression(max_iter=1000).fit(x, y.astype(int)) if x.nnz and shares.max() < 1 else None

    def logits(new: Tensor) -> dict[str, Tensor]:
        probabilities = shares.repeat(len(new), 1)
        if logistic:
            probabilities[:, logistic.classes_] = torch.from_numpy(logistic.predict_proba(_one_hot(new, sites)))
        return {"logits": probabilities.clamp_min(1e-300).log()}

    return logits


def _one_hot(tokens: Tensor, sites: int) -> Any:
    """Each sequence's one-hot code minus its wild type's, which is sparse."""
    from scipy.sparse import csr_matrix

    rows, places = tokens[..., NEW].nonzero(as_tuple=True)
    changed = tokens[rows, places].numpy()
    columns = np.concatenate([changed[:, SITE] * len(LETTERS) + changed[:, field] for field in (NEW, WILD)])
    signs = np.repeat([1.0, -1.0], len(rows))
    return csr_matrix((signs, (rows.repeat(2).numpy(), columns)), shape=(len(tokens), sites * len(LETTERS)))


@torch.no_grad()
def explain(model: Any, tokens: Tensor, proteins: Sequence[Protein]) -> dict[str, pd.DataFrame]:
    """A table of each variant's embedding, and one of the attention that pooling pays to each of its residues."""
    pieces = [model.embed(batch.to(model.means.device)) for batch in tokens.split(256)]
    embeddings, attention = (torch.cat(column).float().cpu() for column in zip(*pieces, strict=True))
    starts, names, weights = first_sites(proteins), [], []
    for row, paid in zip(tokens.tolist(), attention.tolist(), strict=True):
        number = int(np.searchsorted(starts, row[0][SITE], side="right")) - 1
        protein = proteins[number]
        residues = sorted(
            (token[SITE] - starts[number] + protein.first_position, LETTERS[token[WILD]], token[NEW], weight)
            for token, weight in zip(row, paid, strict=True)
            if token[WILD]
        )
        variant = ",".join(f"{old}{position}{LETTERS[new]}" for position, old, new, _ in residues if new) or "WT"
        names.append((protein.name, variant))
        weights += [(protein.name, variant, position, old, weight) for position, old, _, weight in residues]
    vectors = pd.DataFrame(embeddings.numpy()).add_prefix("embedding_")
    return {
        "embeddings": pd.concat([pd.DataFrame(names, columns=["protein", "variant"]), vectors], axis=1),
        "attention": pd.DataFrame(weights, columns=["protein", "variant", "position", "residue", "attention"]),
    }
