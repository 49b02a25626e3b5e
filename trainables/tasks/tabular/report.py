"""The winner beside a linear model and a constant."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from trainables.tasks.fit_plots import confusion_figure, scatter_figure
from trainables.tasks.scores import plain_scores

MOST_BASELINE_ROWS = 50_000


def report(model: Any, data: Any) -> dict[str, Any]:
    """A table of scores on the held-out sets, and a plot of the validation rows."""
    features, _, targets = _gather(model, data["train"])
    baselines = _classifiers(features, targets, len(model.classes)) if model.classes else _regressors(features, targets)
    rows, figures = [], {}
    for name in (name for name in ("val", "test") if name in data):
        features, predictions, targets = _gather(model, data[name])
        rivals = {"network": predictions} | {method: predict(features) for method, predict in baselines.items()}
        rows += [{"set": name, "model": method, **plain_scores(values, targets)} for method, values in rivals.items()]
        if name == "val" and model.classes:
            figures["confusion"] = confusion_figure(targets, predictions.argmax(1), model.classes)
        elif name == "val":
            figures["predictions"] = scatter_figure(targets, predictions, model.target)
    return {"baselines": pd.DataFrame(rows), **figures}


def _gather(model: Any, part: Any) -> tuple[Tensor, Tensor, Tensor]:
    batches = [(model.encoder(*batch[:2]).double(), model(*batch[:2]), batch[2]) for batch in part.batches(1024)]
    features, predictions, targets = (torch.cat(column).cpu() for column in zip(*batches, strict=True))
    return features, predictions, targets


def _thinned(features: Tensor, targets: Tensor) -> tuple[Any, Any]:
    rows = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))[:MOST_BASELINE_ROWS]
    return features[rows].numpy(), targets[rows].numpy()


def _classifiers(features: Tensor, targets: Tensor, classes: int) -> dict[str, Callable[[Tensor], Tensor]]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    shares = (torch.bincount(targets, minlength=classes) / len(targets)).clamp_min(1e-30)
    constant = {"commonest class": lambda new: shares.log().expand(len(new), -1)}
    x, y = _thinned(features, targets)
    counts = pd.Series(y).value_counts()
    if len(counts) < 2:
        return constant
    linear = LogisticRegression(max_iter=1000)
    if counts.min() >= 3:
        linear = GridSearchCV(linear, {"C": [0.01, 0.1, 1, 10, 100]}, scoring="neg_log_loss", cv=3)
    linear.fit(x, y)

    def logits(new: Tensor) -> Tensor:
        probabilities = torch.zeros(len(new), classes, dtype=torch.float64)
        probabilities[:, linear.classes_] = torch.from_numpy(linear.predict_proba(new.numpy()))
        return probabilities.clamp_min(1e-300).log()

    return {"logistic regression": logits} | constant


def _regressors(features: Tensor, targets: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    from sklearn.linear_model import RidgeCV

    linear = RidgeCV(alphas=[10.0**power for power in range(-3, 5)]).fit(*_thinned(features, targets.double()))
    return {
        "ridge regression": lambda new: torch.from_numpy(linear.predict(new.numpy())),
        "training mean": lambda new: targets.double().mean().expand(len(new)),
    }
