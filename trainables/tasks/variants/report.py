"""The winner beside a one-hot linear model, its predictions, and what it attends to."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trainables.tasks.fit_plots import confusion_figure, scatter_figure
from trainables.tasks.variants.explain import explain
from trainables.tasks.variants.losses import scores
from trainables.tasks.variants.scans import ROW, TARGET, WEIGHT, load_scans
from trainables.tasks.variants.settings import VariantSettings
from trainables.tasks.variants.tokens import LETTERS, NEW, SITE, WILD

MOST_EXPLAINED = 500
MOST_LAYER_ROWS = 50_000


def report(task: VariantSettings, model: Any, data: Any) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # the data's findings were named when it was first read
        scans = load_scans(task)
    sets = {name: _gather(model, data[name]) for name in ("val", "test") if name in data}
    train = [torch.cat(column).cpu() for column in zip(*data["train"].batches(4096), strict=True)]
    state = {"classes": model.classes, "second_classes": model.second_classes}
    rival = "commonest residue" if task.masked else "one-hot logistic" if model.classes else "one-hot ridge"
    baselines = {rival: fit_baseline(train[0], train[1], len(model.means), len(model.classes))}
    if task.esm:
        baselines[f"{rival} with log-odds"] = fit_baseline(
            train[0], train[1], len(model.means), len(model.classes), model.log_odds.cpu()
        )
    origin = {} if task.wild_types else {"data": "synthetic"}
    rows = []
    joined = []
    for name, (tokens, labels, predictions) in sets.items():
        methods = {"network": predictions} | {method: baseline(tokens) for method, baseline in baselines.items()}
        for method, values in methods.items():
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
        title = f"{task.target} (synthetic)" if origin else task.target
        figure = scatter_figure(labels[:, TARGET], predictions["score"], title)
    return {
        "baselines": pd.DataFrame(rows),
        "fit": figure,
        "predictions": pd.concat(joined, ignore_index=True),
        **explain(model, tokens[:MOST_EXPLAINED], scans.proteins, MOST_LAYER_ROWS),
    }


def _gather(model: Any, part: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    tokens, labels, outputs = zip(*((*batch, model(batch[0])) for batch in part.batches(256)), strict=True)
    predictions = {name: torch.cat([output[name] for output in outputs]).cpu() for name in outputs[0]}
    return torch.cat(tokens).cpu(), torch.cat(labels).cpu(), predictions


def fit_baseline(
    tokens: Tensor, labels: Tensor, sites: int, classes: int, log_odds: Tensor | None = None
) -> Callable[[Tensor], dict[str, Tensor]]:
    """A linear model on one-hot sequences, and on the sum of each variant's `log_odds` (sites, letters) if given.

    Ridge's penalty is chosen by cross-validation on these rows.
    """
    from scipy.sparse import csr_matrix, hstack
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.model_selection import GridSearchCV, KFold

    def encode(variants: Tensor) -> Any:
        if log_odds is None:
            return _one_hot(variants, sites)
        summed = log_odds[variants[..., SITE], variants[..., NEW]].sum(1, keepdim=True)
        return hstack([_one_hot(variants, sites), csr_matrix(summed.numpy())], format="csr")

    tokens = tokens[labels[:, WEIGHT] > 0]
    labels = labels[labels[:, WEIGHT] > 0]
    x = encode(tokens)
    y = labels[:, TARGET].double().numpy()
    if not classes:
        folds = KFold(min(4, len(y)), shuffle=True, random_state=0)
        ridge = GridSearchCV(Ridge(), {"alpha": [0.1, 0.3, 1, 3, 10, 30]}, scoring="neg_mean_squared_error", cv=folds)
        ridge.fit(x, y)
        return lambda new: {"score": torch.from_numpy(ridge.predict(encode(new)))}
    shares = torch.bincount(labels[:, TARGET].long(), minlength=classes).double() / len(y)
    logistic = LogisticRegression(max_iter=1000).fit(x, y.astype(int)) if x.nnz and shares.max() < 1 else None

    def logits(new: Tensor) -> dict[str, Tensor]:
        probabilities = shares.repeat(len(new), 1)
        if logistic:
            probabilities[:, logistic.classes_] = torch.from_numpy(logistic.predict_proba(encode(new)))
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
