"""Rows that are torch_geometric's graphs. That library is never imported here: no graph exists before it is."""

import sys
from collections.abc import Mapping
from typing import Any


def is_graph(value: Any) -> bool:
    """Whether this is a `Data`, a `HeteroData` or a batch of them."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def collate_rows(rows: list[Any]) -> Any:
    """Join rows into a batch, as torch's loader does, or torch_geometric's if they hold graphs."""
    from torch.utils.data import default_collate  # a task's file imports this module, and must not need torch

    if not _holds_graph(rows[0]):
        return default_collate(rows)
    return sys.modules["torch_geometric.loader.dataloader"].Collater(rows)(rows)


def _holds_graph(row: Any) -> bool:
    items = row.values() if isinstance(row, Mapping) else row if isinstance(row, tuple | list) else [row]
    return any(map(is_graph, items))
