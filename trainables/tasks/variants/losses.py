"""The loss terms and the scores."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainables import Mean
from trainables.tasks.scores import plain_scores
from trainables.tasks.variants.scans import PROTEIN, SECOND, TARGET, WEIGHT


def loss_terms(model: Any, tokens: Tensor, labels: Tensor, contrastive: bool) -> dict[str, Mean | Tensor]:
    pooled = model.embed(tokens)[0]
    targets = labels[:, TARGET]
    weights = labels[:, WEIGHT]
    if model.classes:
        weights = weights * model.class_weights[targets.long()]
    else:
        mean, std = model.scale(tokens)
        targets = (targets - mean) / std
    terms: dict[str, Mean | Tensor]
    if model.is_gp:
        misfit, divergence = model.head.elbo_terms(pooled, targets)
        terms = {"likelihood": _weighted(misfit, weights), "kl": divergence / model.training_rows}
    elif model.classes:
        first, second = model.head(pooled).tensor_split([len(model.classes)], dim=1)
        terms = {"cross_entropy": _weighted(F.cross_entropy(first, targets.long(), reduction="none"), weights)}
        if model.second_classes:
            known = labels[:, SECOND] >= 0
            seconds = labels[:, SECOND].clamp_min(0).long()
            weights = known * labels[:, WEIGHT] * model.second_weights[seconds]
            terms["second"] = _weighted(F.cross_entropy(second, seconds, reduction="none"), weights)
    else:
        terms = {"squared_error": _weighted((model.head(pooled)[:, 0] - targets).square(), weights)}
    if contrastive:
        terms["contrastive"] = contrastive_term(pooled, targets, labels[:, WEIGHT])
    return terms


def _weighted(losses: Tensor, weights: Tensor) -> Mean:
    return Mean((losses * weights).sum(), weights.sum())


def contrastive_term(pooled: Tensor, classes: Tensor, weights: Tensor) -> Mean:
    """Over a batch's pairs of rows: 1 - cos for equal labels, and max(0, cos) for different ones."""
    unit = F.normalize(pooled, dim=1)
    cosines = unit @ unit.T
    losses = torch.where(classes[:, None] == classes, 1 - cosines, cosines.clamp_min(0))
    return _weighted(losses, (weights[:, None] * weights).triu(1))


def scores(predictions: Mapping[str, Tensor], labels: Tensor) -> dict[str, float]:
    """Scores over the rows whose weight is not 0. Spearman's correlation is the mean over proteins."""
    counted = labels[:, WEIGHT] > 0
    predictions = {name: values[counted] for name, values in predictions.items()}
    labels = labels[counted]
    if "score" in predictions:
        owners = labels[:, PROTEIN]
        each = [_spearman(predictions["score"][owners == p], labels[owners == p, TARGET]) for p in owners.unique()]
        defined = [value for value in each if value is not None]
        spearman = sum(defined) / len(defined) if defined else math.nan
        return {"spearman": spearman, **plain_scores(predictions["score"], labels[:, TARGET])}
    found = plain_scores(predictions["logits"], labels[:, TARGET].long())
    if "second_logits" in predictions:
        known = labels[:, SECOND] >= 0
        second = plain_scores(predictions["second_logits"][known], labels[known, SECOND].long())
        found |= {f"second_{name}": value for name, value in second.items()}
    return found


def _spearman(predictions: Tensor, targets: Tensor) -> float | None:
    from scipy.stats import spearmanr

    if len(targets.unique()) < 2:
        return None
    return 0.0 if len(predictions.unique()) == 1 else float(spearmanr(predictions.double(), targets).statistic)
