"""Attention along the edges of a structure. All that it reads stays the same if the structure is rotated or moved."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainables.tasks.variants.tokens import NEW, SITE, WILD

DISTANCE_BINS = 8
FARTHEST_BIN = 21.0
OFFSET_BINS = 4
EDGE_FEATURES = DISTANCE_BINS + 3 + 2 * OFFSET_BINS + 1
BURIAL_RADII = (8.0, 12.0)


@dataclass(frozen=True)
class Edges:
    """From each token to each other: `features` (batch, tokens, tokens, EDGE_FEATURES), and `strength` from 0 to 1."""

    features: Tensor
    strength: Tensor


def burial(frames: Tensor) -> Tensor:
    """(residues, radii) for one protein: a smooth count of each residue's neighbours, on a scale near 1."""
    placed = frames[:, 1:].flatten(1).any(1)
    lengths = torch.cdist(frames[:, 0], frames[placed, 0], compute_mode="donot_use_mm_for_euclid_dist")
    counts = torch.stack([(radius - lengths).sigmoid().sum(1) / radius**2 for radius in BURIAL_RADII], dim=1)
    return torch.where(placed[:, None], (counts - 0.17) / 0.06, 0)


def edges(tokens: Tensor, frames: Tensor, radius: float) -> Edges:
    """Residues are joined if they lie within `radius` or next to each other. A mutated one is joined to all: a star."""
    sites = tokens[..., SITE]
    places = frames[sites, 0]
    axes = frames[sites, 1:]
    placed = axes.flatten(2).any(2)
    known = (placed[:, :, None] & placed[:, None])[..., None]
    arrows = places[:, None] - places[:, :, None]  # (batch, from, to, 3)
    lengths = arrows.norm(dim=-1, keepdim=True)
    directions = (arrows[:, :, :, None] * axes[:, :, None]).sum(-1) / lengths.clamp_min(1e-3)
    centres = torch.linspace(0, FARTHEST_BIN, DISTANCE_BINS, device=tokens.device)
    bins = (-((lengths.clamp_max(FARTHEST_BIN) - centres) * (DISTANCE_BINS - 1) / FARTHEST_BIN).square()).exp()
    offsets = (sites[:, None] - sites[:, :, None])[..., None]
    steps = offsets.clamp(-OFFSET_BINS, OFFSET_BINS) == torch.arange(-OFFSET_BINS, OFFSET_BINS + 1, device=sites.device)
    features = torch.cat([torch.where(known, torch.cat([bins, directions], -1), 0), steps.to(bins.dtype)], -1)

    # An edge fades over its last ångström, so that the rounding of a coordinate cannot switch it on or off.
    near = torch.where(known, (radius - lengths).clamp(0, 1), 0)[..., 0]
    # The first token is a centre also where nothing is substituted: in the wild type, or at a masked residue.
    centre = (tokens[..., NEW] > 0) | (torch.arange(sites.shape[1], device=sites.device) == 0)
    always = centre[:, None] | centre[:, :, None] | (offsets[..., 0].abs() <= 1)
    return Edges(features, torch.where(always, 1, near).masked_fill(tokens[:, None, :, WILD] == 0, 0))


class EdgeAttention(nn.Module):
    """An edge's features shift its attention, and travel along it with the sender's values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.edge_logits = nn.Linear(EDGE_FEATURES, heads, bias=False)
        self.edge_values = nn.Linear(heads * EDGE_FEATURES, width, bias=False)

    def forward(self, states: Tensor, graph: Edges) -> tuple[Tensor, Tensor]:
        """The messages (batch, tokens, width), and the attention (batch, heads, tokens, tokens)."""
        qkv = self.qkv(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        logits = qkv[0] @ qkv[1].mT / qkv.shape[-1] ** 0.5 + self.edge_logits(graph.features).permute(0, 3, 1, 2)
        attention = (logits + graph.strength.log()[:, None]).softmax(-1)
        values = (attention @ qkv[2]).transpose(1, 2).flatten(2)
        geometry = (attention.transpose(1, 2) @ graph.features).flatten(2)
        return self.out(values) + self.edge_values(geometry), attention
