"""How far a pruned model's predictions lie from the dense model's."""

from typing import Any

import torch
from torch import Tensor, nn

from trainables.errors import SettingError


def distance(own: Any, taught: Any, temperature: float | None) -> Tensor:
    """The mean squared error; or, with a temperature, the scaled KL divergence of Hinton et al. (2015)."""
    if not (isinstance(own, Tensor) and own.is_floating_point()) or (torch.is_grad_enabled() and not own.requires_grad):
        raise SettingError("pruning.distill needs the task's predict to return one differentiable tensor.")
    if temperature is None:
        return nn.functional.mse_loss(own, taught)
    if own.ndim > 2:
        raise SettingError(
            f"pruning.distill_temperature needs logits of shape (rows, classes), not {tuple(own.shape)}. Unset it."
        )
    own, taught = (_log_probabilities(logits.reshape(len(logits), -1) / temperature) for logits in (own, taught))
    return temperature**2 * (taught.exp() * (taught - own)).sum(dim=1).mean()


def _log_probabilities(logits: Tensor) -> Tensor:
    # A single logit is that of one class against another.
    return (nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).log_softmax(dim=1)
