"""The blocks of the forecaster. Sequences are (batch, length, width)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    """Multi-head attention whose logits are divided by the head size under muP, and by its root otherwise."""

    def __init__(self, width: int, heads: int, mup: bool) -> None:
        super().__init__()
        # Without biases, scaling the query's input scales the logits exactly.
        self.heads = nn.MultiheadAttention(width, heads, bias=False, batch_first=True)
        self.query_scale = (width // heads) ** -0.5 if mup else None

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        if self.query_scale is not None:
            queries = queries * self.query_scale
        # Given one tensor twice, torch projects it in one piece and splits the result, which costs a CPU more.
        values = keys.view_as(keys)
        return self.heads(queries, keys, values, need_weights=False)[0]


class Block(nn.Module):
    """A pre-norm transformer layer. Given a memory, tokens attend to it alone and not to each other."""

    def __init__(self, width: int, heads: int, mup: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, mup)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, memory: Tensor | None = None) -> Tensor:
        normed = self.norm(tokens)
        tokens = tokens + self.attention(normed, normed if memory is None else memory)
        return tokens + self.mlp(tokens)


class SeparableConv(nn.Module):
    """A residual, dilated, depthwise-separable convolution of kernel 3."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.depthwise = nn.Conv2d(width, width, (3, 1), padding=(1, 0), groups=width)
        self.pointwise = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        # The whole batch becomes one image, whose rows hold `dilation` points of every sequence. A plain kernel down
        # its columns is then the dilated one. On a CPU that is many times as fast as a dilated Conv1d.
        by_time = tokens.transpose(0, 1)  # (length, batch, width)
        length, _, width = by_time.shape
        spare = -length % self.dilation
        padded = functional.pad(by_time, (0, 0, 0, 0, 0, spare)) if spare else by_time
        image = padded.reshape(1, (length + spare) // self.dilation, -1, width)
        mixed = self.depthwise(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(padded.shape)
        if spare:
            mixed = mixed[:length]
        return (by_time + self.pointwise(functional.relu(mixed))).transpose(0, 1)


class Embedder(nn.Module):
    """(time, value or 0, is-prompt, and perhaps the context's mean) -> one embedding per point."""

    def __init__(self, width: int, heads: int, conv_layers: int, mup: bool, channels: int = 3) -> None:
        super().__init__()
        self.lift = nn.Linear(channels, width)
        self.convs = nn.Sequential(*(SeparableConv(width, 2**layer) for layer in range(conv_layers)))
        self.block = Block(width, heads, mup)
        self.norm = nn.LayerNorm(width)

    def forward(self, points: Tensor, asked: Tensor | None = None) -> Tensor:
        """Embed every point, or only those that `asked` (batch, n) indexes. Each attends to all points either way."""
        tokens = self.convs(self.lift(points))
        if asked is None:
            return self.norm(self.block(tokens))
        chosen = tokens.gather(1, asked[..., None].expand(-1, -1, tokens.shape[-1]))
        return self.norm(self.block(chosen, memory=self.block.norm(tokens)))


class Pooling(nn.Module):
    """Summarises a series as the answers to three learned queries."""

    QUERIES = 3

    def __init__(self, width: int, heads: int, mup: bool) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(self.QUERIES, width))
        self.attention = Attention(width, heads, mup)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.attention(self.queries.expand(tokens.shape[0], -1, -1), tokens)


class Readout(nn.Module):
    """A small MLP to a fixed number of outputs, whose last layer's input is divided by muP's width ratio."""

    def __init__(self, inputs: int, width: int, outputs: int, width_ratio: float) -> None:
        super().__init__()
        self.hidden = nn.Linear(inputs, width)
        self.out = nn.Linear(width, outputs)
        self.width_ratio = width_ratio
        with torch.no_grad():
            self.out.weight *= width_ratio**0.5  # muP starts a readout's entries at the base width's size

    def forward(self, features: Tensor) -> Tensor:
        return self.out(functional.relu(self.hidden(features)) / self.width_ratio)
