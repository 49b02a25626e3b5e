"""A Fourier encoder, a ViT over its patches, and a decoder that answers each query point on its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables.tasks.operator.grids import Placement, grid_points, interpolate, resample

FOURIER_LAYERS = 4
DECODER_BLOCKS = 2


class SpectralMix(nn.Module):
    """Mixes channels separately at each of the lowest frequencies, and drops the rest."""

    def __init__(self, channels: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        # Real and imaginary parts lie on the last axis: masks, safetensors and loss scaling need real parameters.
        self.weight = nn.Parameter(torch.randn(2 * modes, modes, channels, channels, 2) / channels)

    def forward(self, field: Tensor) -> Tensor:
        modes = self.modes
        (height, width) = field.shape[1:3]
        # Half-precision FFTs are missing on CPUs, and on GPUs for most sizes.
        with torch.autocast(field.device.type, enabled=False):
            spectrum = torch.fft.rfft(field.to(self.weight.dtype), dim=2)[:, :, :modes]
            spectrum = torch.fft.fft(spectrum, dim=1)
            rows = torch.arange(2 * modes, device=field.device)
            rows = torch.where(rows < modes, rows, rows + height - 2 * modes)  # negative frequencies come last
            low = spectrum.permute(1, 2, 0, 3).index_select(0, rows)  # (2 * modes, modes, batch, channels)
            mixed = (low @ torch.view_as_complex(self.weight)).permute(2, 0, 1, 3)
            spectrum = torch.zeros_like(spectrum).index_copy(1, rows, mixed)
            return torch.fft.irfft(torch.fft.ifft(spectrum, dim=1), n=width, dim=2)


class FourierLayer(nn.Module):
    def __init__(self, channels: int, modes: int) -> None:
        super().__init__()
        self.spectral = SpectralMix(channels, modes)
        self.pointwise = nn.Linear(channels, channels)

    def forward(self, field: Tensor) -> Tensor:
        return field + nn.functional.gelu(self.spectral(field) + self.pointwise(field))


class CrossBlock(nn.Module):
    """Queries attend to the patches and never to each other, so chunking them changes nothing."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        queries = queries + self.attention(self.norm(queries), tokens, tokens, need_weights=False)[0]
        return queries + self.mlp(queries)


class QueryOperator(nn.Module):
    """Takes and returns fields in the data's own units, channels last."""

    x_mean: Tensor
    x_std: Tensor
    y_mean: Tensor
    y_std: Tensor
    query_seed: Tensor

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        fourier_width: int,
        modes: int,
        patch: int,
        width: int,
        depth: int,
        heads: int,
        sharpness: float,
        placement: Placement,
        chunk: int,
    ) -> None:
        super().__init__()
        self.placement = placement
        self.sharpness = sharpness
        self.chunk = chunk
        # The model works on the training inputs' grid, made finer if that has too few points for the modes.
        self.grid = tuple(max(side, 2 * modes) for side in state["grid"])
        for name in ("x_mean", "x_std", "y_mean", "y_std"):
            self.register_buffer(name, state[name].float().clone())
        self.register_buffer("query_seed", torch.randint(2**31, ()))
        self.lift = nn.Linear(len(self.x_mean) + 2, fourier_width)
        self.fourier = nn.Sequential(*(FourierLayer(fourier_width, modes) for _ in range(FOURIER_LAYERS)))
        self.patches = nn.Conv2d(fourier_width, width, patch, stride=patch)
        # A grid that the patch does not divide is padded after its last row and column.
        self.padding = (0, -self.grid[1] % patch, 0, -self.grid[0] % patch)
        tokens = -(-self.grid[0] // patch) * -(-self.grid[1] // patch)
        self.position = nn.Parameter(0.02 * torch.randn(tokens, width))
        blocks = (
            nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.encoder = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.query = nn.Linear(fourier_width, width)
        self.decoder = nn.ModuleList(CrossBlock(width, heads) for _ in range(DECODER_BLOCKS))
        self.head = nn.Linear(width, len(self.y_mean))

    def forward(self, x: Tensor, points: Tensor | None = None) -> Tensor:
        """(batch, height, width, channels) and (points, 2) in the unit square -> (batch, points, channels).

        Without points, the whole output field on the grid of `x`.
        """
        if points is None:
            return self(x, grid_points(x.shape[1:3], self.placement, self.y_mean)).unflatten(1, x.shape[1:3])
        latent, tokens = self.encode(x)
        scaled = torch.cat([self.decode(latent, tokens, chunk) for chunk in points.split(self.chunk)], dim=1)
        return scaled * self.y_std + self.y_mean

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latent field, and the encoded patches."""
        x = ((x - self.x_mean) / self.x_std).to(self.x_mean.dtype)
        # Inputs are resampled to the training grid. The Fourier layers could read a finer one, but they have learnt
        # that grid's aliasing, and the validation error would be a fifth to a third higher.
        x = resample(x, self.grid, self.placement)
        where = (2 * grid_points(self.grid, self.placement, self.x_mean) - 1).unflatten(0, self.grid)
        latent = self.fourier(self.lift(torch.cat([x, where.expand(x.shape[0], -1, -1, -1)], dim=-1)))
        patches = self.patches(nn.functional.pad(latent.permute(0, 3, 1, 2), self.padding))
        return latent, self.encoder(patches.flatten(2).transpose(1, 2) + self.position)

    def decode(self, latent: Tensor, tokens: Tensor, points: Tensor) -> Tensor:
        queries = self.query(interpolate(latent, points, self.placement, self.sharpness))
        for block in self.decoder:
            queries = block(queries, tokens)
        return self.head(queries)
