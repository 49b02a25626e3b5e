"""The model: embeddings, attention layers, attention pooling and a head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables.errors import import_extra
from trainables.tasks.variants.esm import EsmTrunk
from trainables.tasks.variants.graph import BURIAL_RADII, EdgeAttention, Edges, burial, edges
from trainables.tasks.variants.proteins import AMINO_ACIDS, Protein
from trainables.tasks.variants.settings import VariantSettings
from trainables.tasks.variants.tokens import CONTACT, LETTERS, NEW, OFFSET, SITE, WILD

LOG_ODDS_SCALE = 3.0

Maps = dict[str, Tensor] | None
"""If given, it receives each layer's attention (batch, heads, tokens, tokens), under the layer's name."""


class Block(nn.Module):
    """Attention among all tokens, or along the edges of a graph."""

    def __init__(self, width: int, heads: int, graph: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.attention = EdgeAttention(width, heads) if graph else nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, states: Tensor, padding: Tensor | None, graph: Edges | None, weights: bool) -> tuple[Tensor, Any]:
        normed = self.norm1(states)
        if graph is None:
            messages, attention = self.attention(
                normed, normed, normed, key_padding_mask=padding, need_weights=weights, average_attn_weights=False
            )
        else:
            messages, attention = self.attention(normed, graph)
        states = states + messages
        return states + self.mlp(self.norm2(states)), attention


class Trunk(nn.Module):
    """All that carries over from one protein to another."""

    def __init__(self, task: VariantSettings, features: int, esm_width: int) -> None:
        super().__init__()
        width = task.width
        graph = task.structures is not None
        self.residues = nn.Embedding(len(LETTERS), width)
        self.substitutions = nn.Embedding(len(LETTERS), width)
        self.offsets = nn.Embedding(CONTACT + 1, width)
        for embedding in (self.residues, self.substitutions, self.offsets):
            nn.init.normal_(embedding.weight, std=0.1)
        self.features = nn.Linear(features, width) if features else None
        self.burial = nn.Linear(len(BURIAL_RADII), width, bias=False) if graph else None
        self.log_odds = nn.Linear(2, width, bias=False) if task.esm else None
        self.esm_features = None
        if esm_width:
            self.esm_features = nn.Linear(esm_width, width, bias=False)
            # Hundreds of features would drown the other inputs from the start.
            nn.init.zeros_(self.esm_features.weight)
        for layer in filter(None, (self.burial, self.log_odds)):
            nn.init.normal_(layer.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width, task.heads, graph) for _ in range(task.depth))
        self.norm = nn.LayerNorm(width)
        self.pool = nn.Linear(width, 1, bias=False)

    def forward(
        self, tokens: Tensor, extra: Tensor | float, padding: Tensor | None, graph: Edges | None, maps: Maps
    ) -> tuple[Tensor, Tensor]:
        states = self.residues(tokens[..., WILD]) + self.substitutions(tokens[..., NEW])  # (batch, tokens, width)
        states = states + self.offsets(tokens[..., OFFSET]) + extra
        for number, block in enumerate(self.blocks):
            states, weights = block(states, padding, graph, maps is not None)
            if maps is not None:
                maps[f"blocks.{number}"] = weights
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
    frames: Tensor
    burial: Tensor
    log_odds: Tensor
    esm_features: Tensor

    def __init__(self, task: VariantSettings, state: Mapping[str, Any]) -> None:
        super().__init__()
        self.classes = state["classes"]
        self.second_classes = state["second_classes"]
        self.training_rows = state["rows"]
        self.site_dropout = task.site_dropout
        lengths = [len(sequence) for _, sequence, _ in state["proteins"]]
        self.padded = min(lengths) < min(task.window, max(lengths))
        # These come from the state, and are kept out of the weights so that pretrained ones cannot replace them.
        for name in ("means", "stds"):
            self.register_buffer(name, state[name].repeat_interleave(torch.tensor(lengths)), persistent=False)
        for name in ("features", "class_weights", "second_weights"):
            self.register_buffer(name, state[name].clone(), persistent=False)
        self.radius = task.radius
        for name, table in _residue_tables(state, lengths).items():
            self.register_buffer(name, table, persistent=False)
        self.esm, esm_width = None, self.esm_features.shape[1] if "esm_features" in state else 0
        if task.esm and task.esm_use == "trunk":
            self.esm = EsmTrunk(task.esm, [Protein(*fields) for fields in state["proteins"]])
            esm_width = self.esm.width
        self.trunk = Trunk(task, self.features.shape[1], esm_width)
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

    def embed(self, tokens: Tensor, maps: Maps = None) -> tuple[Tensor, Tensor]:
        """Each variant's embedding (batch, width), and the attention (batch, tokens) that pooled it."""
        trunk = self.trunk
        sites = tokens[..., SITE]
        graph = None
        extra = self._site_vectors(tokens, maps)
        if trunk.features is not None:
            extra = extra + trunk.features(self.features[sites])
        if trunk.log_odds is not None:
            # The substitution's own log-odds, and their mean at the site, which tells how conserved that is.
            odds = [self.log_odds[sites, tokens[..., NEW]], self.log_odds[sites].mean(-1)]
            extra = extra + trunk.log_odds(torch.stack(odds, dim=-1) / LOG_ODDS_SCALE)
        if trunk.burial is not None:
            extra = extra + trunk.burial(self.burial[sites])
            graph = edges(tokens, self.frames, self.radius)
        pooled, attention = trunk(tokens, extra, tokens[..., WILD] == 0 if self.padded else None, graph, maps)
        return self.dropout(pooled), attention

    def _site_vectors(self, tokens: Tensor, maps: Maps) -> Tensor | float:
        """The inputs by which the model can tell one site from all others. `site_dropout` hides them together."""
        vectors: Tensor | float = 0.0 if self.sites is None else self.sites(tokens[..., SITE])
        if self.trunk.esm_features is not None:
            features = self.esm_features[tokens[..., SITE]] if self.esm is None else self.esm(tokens, maps)
            # Scaled, so that an update moves their sum about as far as it moves an embedding.
            vectors = vectors + self.trunk.esm_features(features / features.shape[-1] ** 0.5)
        if self.training and self.site_dropout:
            vectors = vectors * (torch.rand(len(tokens), 1, 1, device=tokens.device) >= self.site_dropout)
        return vectors

    def scale(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and spread (batch,) of the training scores of each row's protein."""
        return self.means[tokens[:, 0, SITE]], self.stds[tokens[:, 0, SITE]]

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        raw = self.head(self.embed(tokens)[0])
        if not self.classes:
            mean, std = self.scale(tokens)
            return {"score": raw[:, 0] * std + mean} | ({"variance": raw[:, 1] * std**2} if self.is_gp else {})
        logits = raw[:, : len(self.classes)]
        rest = raw[:, len(self.classes) :]
        if self.is_gp:
            return {"logits": logits, "variance": rest[:, 0]}
        return {"logits": logits} | ({"second_logits": rest} if self.second_classes else {})


def _residue_tables(state: Mapping[str, Any], lengths: list[int]) -> dict[str, Tensor]:
    """What the structures and ESM-2 say about each residue, where the task has them."""
    tables = {}
    if "frames" in state:
        tables["frames"] = state["frames"].clone()
        tables["burial"] = torch.cat([burial(frames) for frames in state["frames"].split(lengths)])
    if "log_odds" in state:
        # A column for each of LETTERS. That of no substitution is 0, and so is that of a stop, which ESM-2 lacks.
        tables["log_odds"] = nn.functional.pad(state["log_odds"], (1, len(LETTERS) - 1 - len(AMINO_ACIDS)))
    if "esm_features" in state:
        tables["esm_features"] = state["esm_features"].float()
    return tables
