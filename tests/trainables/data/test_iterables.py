"""Data that is read in order, from torch and from Hugging Face's `datasets`."""

import itertools
import random
from dataclasses import dataclass, field

import datasets
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.trainables.small import run
from trainables import Rows, SettingError, Task, fit
from trainables.data import iterables


class Generated(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"x": torch.tensor([number + 0.0, 1])} for number in self.numbers())


class Sized(Generated):
    def __len__(self):
        return 10


VAL = Generated(lambda: range(-5, 0))


@dataclass(frozen=True)
class Noting(Task):
    """Notes the numbers in each batch that it trains on."""

    rows: Rows
    norm: bool = False
    seen: list = field(default_factory=list)

    def data(self):
        return self.rows

    def model(self, state):
        return nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1) if self.norm else nn.Identity())

    def loss(self, model, batch):
        if model.training:
            self.seen.append(batch["x"][:, 0].long().tolist())
        return model(batch["x"]).square().mean()


def batches(dataset, settings, folder, pause=None, **fields):
    task = Noting(Rows(dataset, val=VAL), **fields)
    if pause:
        assert run(task, settings, folder, pauses=[pause], go_on=bool).state == "paused"
    run(task, settings, folder)
    return task.seen


def hub_rows(count):
    table = datasets.Dataset.from_dict({"x": [[number + 0.0, 1.0] for number in range(count)]})
    return table.to_iterable_dataset(num_shards=3).with_format("torch")


@pytest.mark.parametrize("length", [{"epochs": 3}, {"steps": 18}])
def test_a_shuffled_hub_dataset_gives_a_loaders_batches_also_across_a_resume(tmp_path, length):
    dataset = hub_rows(22).shuffle(seed=1, buffer_size=8)
    expected = []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        expected += [batch["x"][:, 0].long().tolist() for batch in DataLoader(dataset, 4)]
    assert expected[:6] != expected[6:12]
    assert batches(dataset, {"batch_size": 4} | length, tmp_path, pause=30) == expected


def test_endless_data_that_draws_from_the_global_generators_resumes_at_its_place(tmp_path):
    endless = Generated(lambda: (random.randrange(10**6) for _ in itertools.count()))
    settings = {"steps": 9, "batch_size": 3}
    straight = batches(endless, settings, tmp_path / "a")
    assert len({number for batch in straight for number in batch}) == 27
    assert batches(endless, settings, tmp_path / "b", pause=10) == straight


def test_under_batch_norm_a_last_single_row_joins_the_batch_before_it(tmp_path):
    seen = batches(Sized(lambda: range(10)), {"epochs": 2, "batch_size": 3}, tmp_path, norm=True)
    assert seen == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]] * 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (Rows(Generated(itertools.count), val=VAL), "an epoch has no known end.*train.steps"),
        (Rows(Sized(lambda: range(10)), val=Generated(itertools.count)), "val data is iterable, and goes on"),
        (Rows(Sized(lambda: range(7)), val=VAL), "fewer than the 10 rows"),
        (Rows(Sized(itertools.count), val=VAL), "more than the 10 rows"),
        (Rows(Generated(lambda once=iter(range(900)): once), val=VAL), "must start from the beginning"),  # noqa: B008
        (Rows(Sized(lambda: range(10)), val=VAL, weights=[1] * 10), r"Rows\(weights=\) cannot be used"),
        (Rows(Sized(lambda: range(10)), val=VAL, test=0.1), "No test rows can be split off"),
    ],
)
def test_what_iterable_data_cannot_do_is_refused(monkeypatch, rows, message):
    monkeypatch.setattr(iterables, "MOST_COUNTED_ROWS", 1000)
    monkeypatch.setattr(iterables, "MOST_HELD_OUT_ROWS", 1000)
    with pytest.raises(SettingError, match=message):
        fit(Noting(rows), {"epochs": 2, "batch_size": 4})


def test_held_out_rows_that_also_train_are_refused():
    rows = hub_rows(100)
    fit(Noting(Rows(rows.skip(20).shuffle(seed=0), val=rows.take(20))), {"steps": 1})
    with pytest.raises(SettingError, match="are also val rows"):
        fit(Noting(Rows(rows.shuffle(seed=0), val=rows.take(20))), {"steps": 1})


def test_a_chain_of_iterables_without_a_len_is_counted():
    task = Noting(Rows(Generated(lambda: range(3)) + Generated(lambda: range(3, 5)), val=VAL))
    fit(task, {"epochs": 1})
    assert task.seen == [[0, 1, 2, 3, 4]]


def test_collate_may_take_the_held_out_rows_of_an_iterable_apart():
    def collate(rows):
        return {"x": torch.stack([row.pop("x") for row in rows])}

    assert len(fit(Noting(Rows(Generated(lambda: range(5)), val=VAL, collate=collate)), {"epochs": 2}).history) == 2
