"""The forecaster: a causal transformer over patches of a series."""

import torch
from torch import Tensor, nn

from trainables.tasks.forecast.devices import SplitLinear
from trainables.tasks.forecast.trunk import Sizes, Trunk


class Decoder(nn.Module):
    """Every token forecasts the horizon after its patch."""

    def __init__(
        self,
        sizes: Sizes,
        context: int,
        horizon: int,
        patch: int,
        message_loss: float,
        covariates: int = 0,
        causal_statistics: bool = False,
    ) -> None:
        super().__init__()
        self.patch = patch
        self.message_loss = message_loss
        self.causal_statistics = causal_statistics
        self.trunk = Trunk(sizes, context // patch, (2 + covariates) * patch, causal=True)
        self.head = SplitLinear(sizes.width, horizon, sizes.devices, norm=True)

    def forward(self, history: Tensor) -> Tensor:
        """(batch, context) -> the last token's forecast (batch, horizon), in the same units.

        With covariates, the history is (batch, 1 + covariates, context), and the forecast variable comes first.
        """
        return self.every_token(history, self.message_loss)[:, -1]

    def every_token(self, history: Tensor, message_loss: float, blank: Tensor | None = None) -> Tensor:
        """(batch, tokens, horizon). `blank` holds how many of each row's first points to hide."""
        variables = history[:, None] if history.ndim == 2 else history
        padding = torch.zeros_like(variables[:, :1])
        if blank is not None:
            padding = (torch.arange(history.shape[-1], device=history.device) < blank[:, None, None]).to(history.dtype)
        mean, sd = self._statistics(variables, 1 - padding)
        variables, padding = (points.unflatten(-1, (-1, self.patch)) for points in (variables, padding))
        channels = torch.cat([(variables - mean) * (1 - padding) / sd, padding], dim=1)
        patches = channels.transpose(1, 2).flatten(2)  # (batch, tokens, channels * patch)
        return mean[:, 0] + sd[:, 0] * self.head(self.trunk(patches, message_loss), message_loss)

    def _statistics(self, variables: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and spread that standardise each token, as (batch, variables, tokens or 1, 1)."""
        variables = variables[:, :, None]
        counted = shown[:, :, None]
        if self.causal_statistics:
            owner = torch.arange(variables.shape[-1], device=variables.device) // self.patch
            counted = counted * (owner <= owner[:: self.patch, None])  # each token's own patch and the earlier ones
        shares = counted / counted.sum(-1, keepdim=True)
        mean = (variables * shares).sum(-1, keepdim=True)
        sd = ((variables - mean).square() * shares).sum(-1, keepdim=True).sqrt()
        return mean, sd.clamp_min(1e-6 * mean.abs() + 1e-20)
