"""The winner beside gradient boosting, a linear model and a constant."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trainables.tasks.fit_plots import confusion_figure, scatter_figure
from trainables.tasks.scores import plain_scores

MOST_BASELINE_ROWS = 50_000
BATCH_ROWS = 1024
Baselines = dict[str, Callable[[Tensor], Tensor]]


def report(model: Any, data: Any) -> dict[str, Any]:
    """A table of scores on the held-out sets, and a plot of the validation rows."""
    numbers, keys, targets = (torch.cat(column) for column in zip(*data["train"].batches(BATCH_ROWS), strict=True))
    # One-hot categories take far more memory than their keys, so only a sample and one batch are ever encoded.
    sample = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))[:MOST_BASELINE_ROWS]
    features = np.empty((len(sample), model.encoder.width))
    for start in range(0, len(sample), BATCH_ROWS):
        chosen = sample[start : start + BATCH_ROWS]
        features[start : start + BATCH_ROWS] = model.encoder(numbers[chosen], keys[chosen]).cpu().numpy()
    if model.classes:
        baselines = _classifiers(features, targets.cpu(), sample, len(model.classes))
    else:
        baselines = _regressors(features, targets.cpu().double(), sample)
    rows = []
    figures = {}
    for name in ("val", "test"):
        if name in data:
            rivals, targets = _predictions(model, baselines, data[name])
            predictions = rivals["network"]
            rows += [
                {"set": name, "model": method, **plain_scores(values, targets)} for method, values in rivals.items()
            ]
            if name == "val" and model.classes:
                figures["confusion"] = confusion_figure(targets, predictions.argmax(1), model.classes)
            elif name == "val":
                figures["predictions"] = scatter_figure(targets, predictions, model.target)
    return {"baselines": pd.DataFrame(rows), **figures}


def _predictions(model: Any, baselines: Baselines, part: Any) -> tuple[dict[str, Tensor], Tensor]:
    """Each method's predictions for a held-out set, and its targets."""
    found: dict[str, list[Tensor]] = {method: [] for method in ("network", *baselines)}
    targets = []
    for numbers, keys, target in part.batches(BATCH_ROWS):
        features = model.encoder(numbers, keys).cpu().double()
        found["network"].append(model(numbers, keys).cpu())
        for method, predict in baselines.items():
            found[method].append(predict(features))
        targets.append(target.cpu())
    return {method: torch.cat(batches) for method, batches in found.items()}, torch.cat(targets)


def _classifiers(features: np.ndarray, targets: Tensor, sample: Tensor, classes: int) -> Baselines:
    """`features` are those of the rows in `sample`."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    shares = (torch.bincount(targets, minlength=classes) / len(targets)).clamp_min(1e-30)
    constant = {"commonest class": lambda new: shares.log().expand(len(new), -1)}
    labels = targets[sample].numpy()
    counts = pd.Series(labels).value_counts()
    if len(counts) < 2:
        return constant
    linear = LogisticRegression(max_iter=1000)
    if counts.min() >= 3:
        linear = GridSearchCV(linear, {"C": [0.01, 0.1, 1, 10, 100]}, scoring="neg_log_loss", cv=3)
    # On a large table it holds out a stratified tenth to stop early, which fails if a class has a single row.
    boosting = HistGradientBoostingClassifier(early_stopping="auto" if counts.min() > 1 else False, random_state=0)

    def logits(fitted: Any, new: Tensor) -> Tensor:
        probabilities = torch.zeros(len(new), classes, dtype=torch.float64)
        probabilities[:, fitted.classes_] = torch.from_numpy(fitted.predict_proba(new.numpy()))
        return probabilities.clamp_min(1e-300).log()

    rivals = {"gradient boosting": boosting, "logistic regression": linear}
    return {name: partial(logits, rival.fit(features, labels)) for name, rival in rivals.items()} | constant


def _regressors(features: np.ndarray, targets: Tensor, sample: Tensor) -> Baselines:
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import RidgeCV

    linear = RidgeCV(alphas=[10.0**power for power in range(-3, 5)]).fit(features, targets[sample].numpy())
    boosting = HistGradientBoostingRegressor(random_state=0).fit(features, targets[sample].numpy())
    return {
        "gradient boosting": lambda new: torch.from_numpy(boosting.predict(new.numpy())),
        "ridge regression": lambda new: torch.from_numpy(linear.predict(new.numpy())),
        "training mean": lambda new: targets.mean().expand(len(new)),
    }
