"""The model: an encoder that carries what was fitted on the training fold, and a multilayer perceptron."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables.tasks.tabular.features import category_keys


def fit_scaler(numbers: Tensor, robust: bool) -> dict[str, Any]:
    """Each column's centre and scale, over the values that are present, and which columns have gaps."""
    centres = []
    scales = []
    for column in numbers.double().T:
        values = column[~column.isnan()].sort().values
        if not len(values):
            values = torch.zeros(1)
        low, median, high = (values[round(share * (len(values) - 1))].item() for share in (0.25, 0.5, 0.75))
        centres.append(median if robust else values.mean().item())
        # Nothing can be learnt about a column that is constant here. A scale of 0 makes the encoder ignore it.
        spread = values.std(correction=0).item() if values[0] < values[-1] else 0.0
        scales.append(high - low if robust and high > low else spread)
    return {"centres": centres, "scales": scales, "gappy": numbers.isnan().any(0).nonzero().flatten().tolist()}


def fit_vocabulary(keys: Tensor, spellings: Mapping[int, str], most: int) -> list[str]:
    """The commonest categories of a column. One seen once could only be memorised."""
    found, counts = keys.unique(return_counts=True)
    ranked = sorted((-count, spellings[key]) for key, count in zip(found.tolist(), counts.tolist(), strict=True))
    return [label for count, label in ranked[:most] if -count > 1]


class Encoder(nn.Module):
    """Scaled numbers with 0 where missing, a flag per column with gaps, and one-hot categories."""

    centres: Tensor
    factors: Tensor
    gappy: Tensor
    keys: Tensor
    key_columns: Tensor

    def __init__(self, state: Mapping[str, Any], robust: bool) -> None:
        super().__init__()
        self.robust = robust
        vocabularies = state["vocabularies"]
        indices = {
            "gappy": state["gappy"],
            "keys": [key for vocabulary in vocabularies for key in category_keys(vocabulary)],
            "key_columns": [column for column, vocabulary in enumerate(vocabularies) for _ in vocabulary],
        }
        self.register_buffer("centres", torch.tensor(state["centres"]))
        self.register_buffer("factors", torch.tensor([1 / scale if scale else 0.0 for scale in state["scales"]]))
        for name, values in indices.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.long))
        self.width = len(self.centres) + len(self.gappy) + len(self.keys)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        scaled = ((numbers - self.centres) * self.factors).nan_to_num(0.0)  # (batch, numeric columns)
        flags = [numbers.isnan()[:, self.gappy], categories[:, self.key_columns] == self.keys]
        return torch.cat([scaled.asinh() if self.robust else scaled, *(flag.to(scaled.dtype) for flag in flags)], dim=1)


class PeriodicEmbedding(nn.Module):
    """The sine and cosine of each scaled number at a few learnt frequencies (Gorishniy et al., arXiv 2203.05556)."""

    def __init__(self, columns: int, frequencies: int) -> None:
        super().__init__()
        self.width = 2 * columns * frequencies
        # They start from 1 to 8 radians per standard deviation.
        self.frequencies = nn.Parameter(torch.logspace(0, 3, frequencies, base=2).repeat(columns, 1))

    def forward(self, scaled: Tensor, missing: Tensor) -> Tensor:
        angles = scaled[..., None] * self.frequencies  # (batch, columns, frequencies)
        return torch.cat([angles.sin(), angles.cos()], dim=2).masked_fill(missing[..., None], 0).flatten(1)


class Network(nn.Module):
    """Gives logits (batch, classes), or values (batch,) in the target's own units."""

    class_weights: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self, state: Mapping[str, Any], widths: list[int], dropout: float, robust: bool, frequencies: int = 0
    ) -> None:
        super().__init__()
        self.classes = state["classes"]
        self.target = state["target"]
        self.encoder = Encoder(state, robust)
        sizes = [self.encoder.width, *widths]
        self.periodic = None
        if frequencies and state["centres"]:
            self.periodic = PeriodicEmbedding(len(state["centres"]), frequencies)
            sizes[0] += self.periodic.width
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in zip(sizes, widths, strict=False))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(sizes[-1], len(self.classes) if self.classes else 1)
        for name in ("class_weights",) if self.classes else ("target_mean", "target_std"):
            self.register_buffer(name, torch.tensor(state[name]))

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        features = self.encoder(numbers, categories)
        if self.periodic is not None:
            waves = self.periodic(features[:, : numbers.shape[1]], numbers.isnan())
            features = torch.cat([features, waves], dim=1)
        for layer in self.hidden:
            features = self.dropout(nn.functional.gelu(layer(features)))
        if self.classes:
            return self.head(features)
        # Under autocast the head gives 16 bits, too few for the target's own units.
        return self.head(features).squeeze(1).to(self.target_std.dtype) * self.target_std + self.target_mean
