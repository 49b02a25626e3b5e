"""Rows that are torch_geometric's graphs, with no `collate` and no `predict`."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

if not hasattr(torch.jit, "script"):
    pytest.skip("torch_geometric cannot be imported with a torch that has no TorchScript", allow_module_level=True)

from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.nn import GCNConv, global_mean_pool

from tests.levels import each_level
from tests.trainables.small import assert_same, last_weights
from trainables import Rows, Task, check_task, fit
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.row_fingerprints import rows_fingerprint


def graphs(count=40):
    generator = torch.Generator().manual_seed(0)
    found = []
    for index in range(count):
        x = torch.randn(3 + index % 4, 4, generator=generator, dtype=torch.float32)
        edges = torch.randint(len(x), (2, 6), generator=generator)
        found.append(Data(x=x, edge_index=edges, y=(x[:, 0].mean() > 0).long()[None]))
    return found


def stored(rows):
    dataset = InMemoryDataset()
    dataset._data, dataset.slices = dataset.collate(rows)
    return dataset


class Gcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GCNConv(4, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x, edge_index, batch):
        return self.head(global_mean_pool(self.conv(x, edge_index).relu(), batch))


@dataclass(frozen=True)
class Graphs(Task):
    rows: Rows

    def data(self):
        return self.rows

    def model(self, state):
        return Gcn()

    def loss(self, model, batch):
        return F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y)

    def score(self, predictions, targets):
        return {"accuracy": (predictions.argmax(1) == targets).double().mean()}


def shifted(graph):
    graph.x += torch.randn(4)
    return graph


@pytest.mark.parametrize("kind", [list, stored])
def test_graphs_train_and_are_scored_clean_after_a_transform_that_works_in_place(kind):
    task = Graphs(Rows(kind(graphs()), transform=shifted))
    check_task(task)
    best = fit(task, {"epochs": 2, "batch_size": 8, "lr": 0.05})
    held = Batch.from_data_list([graphs()[row] for row in best.data["val"].indices])
    logits = best.model(held.x, held.edge_index, held.batch)
    assert best.score == pytest.approx(F.cross_entropy(logits, held.y).item())
    assert best.metrics["val/accuracy"] == (logits.argmax(1) == held.y).double().mean()


def test_micro_batches_of_graphs_change_only_rounding(tmp_path):
    settings = {"epochs": 1, "batch_size": 8, "precision": "fp64"}
    task = Graphs(Rows(graphs()))
    whole, split = (last_weights(task, settings | {"accumulation": n}, tmp_path / str(n))[0] for n in (1, 3))
    assert_same(split, whole, tolerance=1e-12)


def test_a_graph_network_is_pruned():
    *_, level = each_level(Graphs(Rows(graphs())), {"epochs": 1}, {"schedule": "oneshot", "sparsity": 0.5})
    model = level.fitted.model
    assert model.conv.lin.weight.count_nonzero() + model.head.weight.count_nonzero() == (32 + 16) / 2


def test_copies_of_a_graph_stay_together_and_a_changed_graph_is_noticed():
    data = load_data(Graphs(Rows(graphs() + graphs())), FoldSettings())
    train, val = data.splits.folds[0]
    assert not set(train % 40) & set(val % 40)
    changed = graphs() + graphs()
    changed[3].x += 1
    changed[43].x += 1
    other = load_data(Graphs(Rows(changed)), FoldSettings())
    assert rows_fingerprint(other)["train"] != rows_fingerprint(data)["train"]
