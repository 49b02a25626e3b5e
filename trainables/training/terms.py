"""What `Task.loss` returns, in one form."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from trainables.errors import SettingError, is_out_of_memory, nearest
from trainables.models.huggingface import is_model_output
from trainables.task import Mean, Metric

T = TypeVar("T")


class Term(NamedTuple):
    """With a `weight`, `value` is a sum to be divided by it; without, it is a mean over the batch's rows."""

    value: Tensor
    weight: Tensor | None
    added: bool


def read_terms(returned: Any, device: torch.device) -> dict[str, Term]:
    """Check what the task's loss returned, and give each term one form. A lone term is named "loss"."""
    if isinstance(returned, Tensor) and returned.ndim == 0:
        return {"loss": Term(returned, None, True)}
    if is_model_output(returned):
        returned = returned.get("loss")
        if returned is None:
            raise SettingError("The task's loss returned a model's outputs with no loss. Give the batch `labels`.")
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    terms = {name: _read_term(name, term, device) for name, term in named.items()}
    added = [name for name, term in terms.items() if term.added]
    if not added:
        raise SettingError("The task's loss returned nothing to minimise: every term is a Metric.")
    if "loss" in terms and added != ["loss"]:
        raise SettingError(
            "The task's loss returned a term named 'loss' beside others, but 'loss' names their sum. "
            "Rename it, or wrap the terms that are only logged in Metric(...)."
        )
    return terms


def _read_term(name: str, term: Any, device: torch.device) -> Term:
    added = not isinstance(term, Metric)
    term = term if added else term.value
    if isinstance(term, Mean):
        return Term(_scalar(name, term.total, device), _scalar(name, term.weight, device).detach(), added)
    return Term(_scalar(name, term, device), None, added)


def _scalar(name: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value if value.ndim == 0 and value.device == device else value.reshape(()).to(device)
    if not isinstance(value, Tensor) and hasattr(value, "__float__"):
        return torch.full((), float(value), dtype=torch.float64, device=device)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise SettingError(f"The loss term {name!r} is {found}. Return one number: the mean over the batch's rows.")


def check_weights(weights: Mapping[str, float], added: list[str]) -> None:
    """Refuse an entry of `train.loss_weights` that names no added term."""
    for name in weights:
        if name not in added:
            raise SettingError(f"train.loss_weights.{name} names no term of the loss. {nearest(name, added)}")


def kinds(terms: Mapping[str, Term]) -> dict[str, tuple[bool, bool]]:
    """For each name, whether the term is weighted and whether it is added."""
    return {name: (term.weight is not None, term.added) for name, term in terms.items()}


def check_same_kinds(first: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse a batch whose terms differ from those of the first."""
    if first != now:
        name = next(name for name in (*first, *now) if first.get(name) != now.get(name))
        raise SettingError(
            f"The loss term {name!r} is missing, or of another kind, in some batches. Return the same terms every "
            "time: a Mean stays a Mean, and Mean(0, 0) stands for one with nothing to count."
        )


def means(sums: Mapping[str, list[float]], added: list[str], weights: Mapping[str, float]) -> dict[str, float]:
    """Each term's mean from its [total, weight], and "loss", the weighted sum of those that are added."""
    values = {name: total / weight for name, (total, weight) in sums.items() if weight}
    if not values:
        return {"loss": float("nan")}
    return values | {"loss": sum(weights.get(name, 1.0) * values.get(name, 0.0) for name in added)}


def without_gradients(compute: Callable[[], T]) -> T:
    """Run without building a graph, unless the task turns out to differentiate inside its loss."""
    try:
        with torch.no_grad():
            return compute()
    except RuntimeError as error:  # any other fault shows again
        if is_out_of_memory(error):
            raise
    with torch.enable_grad():
        return compute()
