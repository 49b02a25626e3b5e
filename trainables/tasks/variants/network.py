"""The model: embeddings, attention layers, attention pooling and a head."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainables.errors import import_extra
from trainables.tasks.variants.tokens import CONTACT, LETTERS, NEW, OFFSET, SITE, WILD

if TYPE_CHECKING:
    from trainables.tasks.variants.task import Variants


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, states: Tensor, padding: Tensor | None) -> Tensor:
        normed = self.norm1(states)
        states = states + self.attention(normed, normed, normed, key_padding_mask=padding, need_weights=False)[0]
        return states + self.mlp(self.norm2(states))


class Trunk(nn.Module):
    """All that carries over from one protein to another."""

    def __init__(self, width: int, depth: int, heads: int, features: int) -> None:
        super().__init__()
        self.residues = nn.Embedding(len(LETTERS), width)
        self.substitutions = nn.Embedding(len(LETTERS), width)
        self.offsets = nn.Embedding(CONTACT + 1, width)
        for embedding in (self.residues, self.substitutions, self.offsets):
            nn.init.normal_(embedding.weight, std=0.1)
        self.features = nn.Linear(features, width) if features else None
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.pool = nn.Linear(width, 1, bias=False)

    def forward(self, tokens: Tensor, extra: Tensor | float, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        states = self.residues(tokens[..., WILD]) + self.substitutions(tokens[..., NEW])  # (batch, tokens, width)
        states = states + self.offsets(tokens[..., OFFSET]) + extra
        for block in self.blocks:
            states = block(states, padding)
        states = self.norm(states)
        affinity = self.pool(states).squeeze(2)
        attention = (affinity if padding is None else affinity.masked_fill(padding, -torch.inf)).softmax(1)
        # Pooling averages, but effects add up, so the number of mutations has to come back in.
        mutations = (tokens[..., NEW] > 0).sum(1, keepdim=True).clamp_min(1).to(states.dtype)
        return (attention.unsqueeze(2) * states).sum(1) * mutations.sqrt(), attention


class Network(nn.Module):
    """`trunk` can be pretrained. `sites`, a vector per residue of these proteins, and `head` belong to the data.

    `forward` gives `score` in the data's units, or `logits` and maybe `second_logits`; with a GP also `variance`.
    """

    features: Tensor
    means: Tensor
    stds: Tensor
    class_weights: Tensor
    second_weights: Tensor

    def __init__(self, task: "Variants", state: Mapping[str, Any]) -> None:
        super().__init__()
        self.classes, self.second_classes = state["classes"], state["second_classes"]
        self.training_rows, self.site_dropout = state["rows"], task.site_dropout
        lengths = [len(sequence) for _, sequence, _ in state["proteins"]]
        self.padded = min(lengths) < min(task.window, max(lengths))
        # These come from the state, and are kept out of the weights so that pretrained ones cannot replace them.
        for name in ("means", "stds"):
            self.register_buffer(name, state[name].repeat_interleave(torch.tensor(lengths)), persistent=False)
        for name in ("features", "class_weights", "second_weights"):
            self.register_buffer(name, state[name].clone(), persistent=False)
        self.trunk = Trunk(task.width, task.depth, task.heads, self.features.shape[1])
        self.sites = None
        if task.sites and not task.masked:
            self.sites = nn.Embedding.from_pretrained(torch.zeros(sum(lengths), task.width), freeze=False)
        self.dropout = nn.Dropout(task.dropout)
        self.head: Any
        self.is_gp = task.head == "gp"
        if self.is_gp:
            import_extra("gpytorch", "gp", "task.head=gp")
            from trainables.tasks.variants.gp import GPHead

            self.head = GPHead(task.width, task.inducing_points, binary=bool(self.classes))
        else:
            outputs = len(self.classes) + len(self.second_classes) or 1
            self.head = nn.Sequential(nn.Linear(task.width, task.width), nn.GELU(), nn.Linear(task.width, outputs))

    def embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each variant's embedding (batch, width), and the attention (batch, tokens) that pooled it."""
        extra: Tensor | float = 0.0
        if self.sites is not None:
            extra = self.sites(tokens[..., SITE])
            if self.training and self.site_dropout:
                extra = extra * (torch.rand(len(tokens), 1, 1, device=tokens.device) >= self.site_dropout)
        if self.trunk.features is not None:
            extra = extra + self.trunk.features(self.features[tokens[..., SITE]])
        pooled, attention = self.trunk(tokens, extra, tokens[..., WILD] == 0 if self.padded else None)
        return self.dropout(pooled), attention

    def scale(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and spread (batch,) of the training scores of each row's protein."""
        return self.means[tokens[:, 0, SITE]], self.stds[tokens[:, 0, SITE]]

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        raw = self.head(self.embed(tokens)[0])
        if not self.classes:
            mean, std = self.scale(tokens)
            return {"score": raw[:, 0] * std + mean} | ({"variance": raw[:, 1] * std**2} if self.is_gp else {})
        logits, rest = raw[:, : len(self.classes)], raw[:, len(self.classes) :]
        if self.is_gp:
            return {"logits": logits, "variance": rest[:, 0]}
        return {"logits": logits} | ({"second_logits": rest} if self.second_classes else {})
