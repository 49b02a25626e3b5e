"""Tables for interpreting a model: its embeddings, and what it attends to."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trainables.tasks.variants.proteins import Protein
from trainables.tasks.variants.tokens import LETTERS, NEW, SITE, WILD, first_sites

BATCH_SIZE = 32


@torch.no_grad()
def explain(
    model: Any, tokens: Tensor, proteins: Sequence[Protein], most_layer_rows: float = math.inf
) -> dict[str, pd.DataFrame]:
    """Each variant's embedding, the attention that pooling pays to its residues, and that of every layer and head.

    The last table ends with the variant that takes it past `most_layer_rows`.
    """
    pieces = [model.embed(batch.to(model.means.device)) for batch in tokens.split(BATCH_SIZE)]
    embeddings, attention = (torch.cat(column).float().cpu() for column in zip(*pieces, strict=True))
    starts = first_sites(proteins)
    names = []
    weights = []
    layers = []
    layer_rows = 0
    for row, paid in zip(tokens, attention.tolist(), strict=True):
        number = int(np.searchsorted(starts, int(row[0, SITE]), side="right")) - 1
        protein = proteins[number]
        positions = row[:, SITE].numpy() - starts[number] + protein.first_position
        residues = sorted(
            (position, LETTERS[token[WILD]], token[NEW], weight)
            for position, token, weight in zip(positions.tolist(), row.tolist(), paid, strict=True)
            if token[WILD]
        )
        variant = ",".join(f"{old}{position}{LETTERS[new]}" for position, old, new, _ in residues if new) or "WT"
        names.append((protein.name, variant))
        weights += [(protein.name, variant, position, old, weight) for position, old, _, weight in residues]
        if layer_rows < most_layer_rows:
            layers.append(_layer_attention(model, row, positions, {"protein": protein.name, "variant": variant}))
            layer_rows += len(layers[-1])
    vectors = pd.DataFrame(embeddings.numpy()).add_prefix("embedding_")
    return {
        "embeddings": pd.concat([pd.DataFrame(names, columns=["protein", "variant"]), vectors], axis=1),
        "attention": pd.DataFrame(weights, columns=["protein", "variant", "position", "residue", "attention"]),
        "layer_attention": pd.concat(layers, ignore_index=True),
    }


def _layer_attention(model: Any, tokens: Tensor, positions: np.ndarray, names: dict[str, str]) -> pd.DataFrame:
    """For one variant, a row for each layer, head and pair of residues with any attention between them."""
    maps: dict[str, Tensor] = {}
    model.embed(tokens[None].to(model.means.device), maps)
    real = tokens[:, WILD].numpy() > 0
    tables = []
    for layer, batch in maps.items():
        attention = batch[0].float().cpu().numpy()
        head, source, target = np.nonzero((attention > 0) & real & real[:, None])
        pairs = {"head": head, "position": positions[source], "attended": positions[target]}
        tables.append(pd.DataFrame(names | {"layer": layer} | pairs | {"attention": attention[head, source, target]}))
    return pd.concat(tables)
