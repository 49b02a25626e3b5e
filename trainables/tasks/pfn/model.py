"""The forecaster: embed each series, summarise the context, and let each prompt ask it."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from trainables.tasks.pfn.layers import Block, Embedder, Pooling, Readout
from trainables.tasks.pfn.prior import RANGES

BINS = 100
LIMIT = 3.5
"""The bins cover -LIMIT to LIMIT, in units of twice the history's standard deviation."""


def units(history: Tensor) -> tuple[Tensor, Tensor]:
    """Each series' mean and twice its standard deviation, as (..., 1). A flat history gets a tiny positive spread."""
    sd, mean = torch.std_mean(history, dim=-1, keepdim=True)
    return mean, (2 * sd).maximum(1e-6 * mean.abs()).clamp_min(1e-30)


def scaled_by_past(context: Tensor, origin: int) -> Tensor:
    """Context series scaled as held-out series are, so that their futures are on the scale of the answer."""
    centre, spread = units(context[..., :origin])
    return (context - centre) / spread


def bin_of(values: Tensor) -> Tensor:
    """The bin of each scaled value. The outer bins take what lies beyond them."""
    return ((values + LIMIT) * (BINS / (2 * LIMIT))).clamp(0, BINS - 1).long()


def bin_centres() -> Tensor:
    return (torch.arange(BINS) + 0.5) * (2 * LIMIT / BINS) - LIMIT


def bin_mean(logits: Tensor) -> Tensor:
    """(..., bins) -> the mean of the forecast distribution."""
    shares = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    return (shares * bin_centres().to(shares)).sum(-1)


def bin_quantile(logits: Tensor, level: float) -> Tensor:
    """(..., bins) -> a quantile, taking the density as flat inside each bin."""
    shares = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    below = shares.cumsum(-1) - shares
    filled = ((level - below) / shares.clamp_min(1e-12)).clamp(0, 1)
    return filled.sum(-1) * (2 * LIMIT / BINS) - LIMIT


@torch.no_grad()
def start_smooth(head: Readout) -> None:
    """Start the head at a Laplace density, with each hidden unit moving mass towards or away from one value.

    From random weights the head must first find out which bins are neighbours, which takes up most of a short run.
    """
    width = head.out.in_features
    centres = bin_centres()[:, None]
    pulls = centres.abs() - (centres - torch.linspace(-2, 2, width)).abs()  # (bins, width)
    head.out.weight.copy_(pulls * torch.randn(width).sign() * 2 * (head.width_ratio / width) ** 0.5)
    head.out.bias.copy_(-2 * centres[:, 0].abs())


class Forecaster(nn.Module):
    """`width_ratio` is the width over muP's base width, or None for the standard parametrisation.

    Only the last `summarised` context series are embedded, or all if it is None. Their mean always covers all.
    """

    ema_decay: Tensor

    def __init__(
        self,
        *,
        horizon: int,
        width: int,
        heads: int,
        conv_layers: int,
        layers: int,
        width_ratio: float | None,
        context_channel: bool = False,
        summarised: int | None = None,
    ) -> None:
        super().__init__()
        mup = width_ratio is not None
        self.horizon = horizon
        self.context_channel = context_channel
        self.summarised = summarised
        self.embedder = Embedder(width, heads, conv_layers, mup, channels=4 if context_channel else 3)
        self.pooling = Pooling(width, heads, mup)
        self.encoder = nn.Sequential(*(Block(width, heads, mup) for _ in range(layers)), nn.LayerNorm(width))
        self.decoder = nn.ModuleList(Block(width, heads, mup) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = Readout(width, width, BINS, width_ratio or 1)
        self.identifier = Readout(Pooling.QUERIES * width, width, len(RANGES), width_ratio or 1)
        for module in self.modules():
            if isinstance(module, nn.Linear) and module.bias is not None and module is not self.embedder.lift:
                nn.init.zeros_(module.bias)  # PyTorch's own start for a bias shrinks with the width
        start_smooth(self.head)
        self.target = deepcopy(self.embedder).requires_grad_(False)
        self.register_buffer("ema_decay", torch.zeros(()))

    def forward(self, context: Tensor, history: Tensor) -> Tensor:
        """The mean forecast (batch, held-out, horizon), in the units of `history` (batch, held-out, points).

        `context` (batch, series, points + horizon) holds whole related series.
        """
        centre, spread = units(history)
        return centre + spread * bin_mean(self.logits(context, history))

    def logits(self, context: Tensor, history: Tensor) -> Tensor:
        """(batch, held-out, horizon, bins), on the scale that `units(history)` gives."""
        origin = history.shape[-1]
        centre, spread = units(history)
        held_out = nn.functional.pad((history - centre) / spread, (0, self.horizon))
        index = torch.arange(origin + self.horizon, device=history.device).expand_as(held_out)
        mean = self.context_mean(context, origin)
        points = self.points(held_out, index >= origin, origin, mean)
        prompts = self.embedder(points, index[..., origin:].flatten(0, 1)).unflatten(0, (-1, history.shape[1]))
        return self.head(self.answer(prompts, self.summarise(self.to_summarise(context), origin, mean)))

    def to_summarise(self, context: Tensor) -> Tensor:
        """Select the context series that are embedded, along the second axis."""
        return context if self.summarised is None else context[:, -self.summarised :]

    def context_mean(self, context: Tensor, origin: int) -> Tensor | None:
        """The scaled context series' mean at each time index (batch, 1, points), if the model has that channel."""
        if not self.context_channel:
            return None
        return scaled_by_past(context, origin).clamp(-LIMIT, LIMIT).mean(dim=1, keepdim=True)

    def points(self, values: Tensor, is_prompt: Tensor | None, origin: int, mean: Tensor | None = None) -> Tensor:
        """The embedder's input (batch * series, points, channels). Prompts' values are hidden.

        Time is 0 at `origin`, and counts horizons.
        """
        time = (torch.arange(values.shape[-1], device=values.device, dtype=values.dtype) - origin) / self.horizon
        flags = torch.zeros_like(values) if is_prompt is None else is_prompt.expand_as(values).to(values.dtype)
        shown = values.clamp(-LIMIT, LIMIT) * (1 - flags)
        channels = [time.expand_as(values), shown, flags]
        if mean is not None:
            channels.append(mean.expand_as(values))
        return torch.stack(channels, dim=-1).flatten(0, 1)

    def summarise(self, series: Tensor, origin: int, mean: Tensor | None) -> Tensor:
        """Whole raw series (batch, series, points) -> (batch, series, queries, width)."""
        points = self.points(scaled_by_past(series, origin), None, origin, mean)
        return self.pooling(self.embedder(points)).unflatten(0, (-1, series.shape[1]))

    def answer(self, prompts: Tensor, summaries: Tensor) -> Tensor:
        """Prompt embeddings (batch, held-out, prompts, width) -> predicted latents of the same shape."""
        memory = self.encoder(summaries.flatten(1, 2))
        tokens = prompts.flatten(1, 2)
        for block in self.decoder:
            tokens = block(tokens, memory)
        return self.norm(tokens).unflatten(1, prompts.shape[1:3])

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The trained weights with both sides as wide as the model, whose rate muP divides by the width ratio."""
        edges = (self.embedder.lift.weight, self.pooling.queries, self.head.out.weight, self.identifier.out.weight)
        return [
            weight
            for name, weight in self.named_parameters()
            if weight.ndim == 2 and not name.startswith("target.") and not any(weight is edge for edge in edges)
        ]
