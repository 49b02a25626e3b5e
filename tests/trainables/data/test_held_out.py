"""Held-out rows are clean, have no copy in training, and hold every class."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets, metrics
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from trainables import Rows, SettingError, Stream, Task, check_task, fit
from trainables.data.copies import find_copies
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.data.splits import split_rows
from trainables.training.feed import Feed
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
CLEAN = TensorDataset(X, Y)
OTHER = TensorDataset(X + 1, Y)
OWN_GENERATOR = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclass(frozen=True)
class Given(Task):
    make: object

    def data(self):
        return self.make()

    def prepare(self, train):
        return {"largest": max(float(x.abs().max()) for x, _ in train)}

    def model(self, state):
        return torch.nn.Linear(4, 2)

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    def score(self, predictions, targets):
        return {"accuracy": (predictions.argmax(1) == targets).float().mean()}


class Balanced(Given):
    def score(self, predictions, targets):
        return {"f1": metrics.f1_score(targets, predictions.argmax(1), average="macro")}


class Regression(Given):
    def score(self, predictions, targets):
        return {"rmse": (predictions.squeeze(1) - targets).square().mean().sqrt()}


def load(source, task=Given, **folds):
    return load_data(task(lambda: source), FoldSettings(**folds))


class Changed:
    def __init__(self, change, dataset=CLEAN):
        self.change = change
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        x, y = self.dataset[index]
        return self.change(x), y


AUGMENTATIONS = {
    "torch": lambda x: x + torch.randn(4),
    "numpy": lambda x: x.numpy() * np.random.rand(),
    "random": lambda x: x.flip(0) if random.random() < 0.5 else x,
    "own generator": lambda x: x + OWN_GENERATOR.normal(),
    "seldom": lambda x: x * 0 if random.random() < 0.02 else x,
    "dropped tokens": lambda x: (x * 100).long() * (torch.rand(4) > 0.1),
}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_random_held_out_rows_are_refused_wherever_they_come_from(name):
    augmented = Changed(AUGMENTATIONS[name])
    for rows, part in (
        (Rows(augmented), "val"),
        (Rows(augmented, val=OTHER, test=0.2), "test"),
        (Rows(OTHER, val=augmented), "val"),
        (Rows(OTHER, test=augmented), "test"),
    ):
        with pytest.raises(SettingError, match=rf"The {part} rows are random.*Rows\(transform=\)"):
            load(rows)


@dataclass(frozen=True)
class Ragged(Task):
    noise: float = 0.0

    def __len__(self):
        return 60

    def __getitem__(self, row):
        return row / 60 + self.noise * torch.randn(1 + row % 3, 1)

    def data(self):
        return Rows(self)

    def model(self, state):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()


def test_rows_of_different_sizes_are_checked_one_at_a_time():
    assert fit(Ragged(), {"steps": 2, "batch_size": 1}).score > 0
    with pytest.raises(SettingError, match="rows are random"):
        fit(Ragged(noise=0.1), {"steps": 2, "batch_size": 1})


def test_augmenting_in_collate_is_refused():
    with pytest.raises(SettingError, match="rows are random"):
        load(Rows(CLEAN, collate=lambda rows: default_collate([(x + torch.randn(4), y) for x, y in rows])))


def test_augmented_rows_that_are_not_collated_into_tensors_are_refused():
    with pytest.raises(SettingError, match="rows are random"):
        load(Rows(Changed(AUGMENTATIONS["numpy"]), collate=list))


def masked(rows):
    tokens = torch.stack(rows)
    hidden = torch.rand(tokens.shape) < 0.15
    return {"input_ids": tokens.masked_fill(hidden, 0), "labels": tokens.masked_fill(~hidden, -100)}


@pytest.mark.parametrize(
    "source",
    [
        Rows(Changed(lambda x: x * 2), test=0.2),
        Rows(Changed(lambda x: x + 0 * torch.randn(4))),
        Rows(Changed(lambda x: SimpleNamespace(x=x.clone(), name="a")), collate=list),
        Rows(Changed(AUGMENTATIONS["torch"]), val=CLEAN),
        Rows(Changed(AUGMENTATIONS["torch"]), noisy=True),
        Rows(list(torch.arange(1, 801).view(100, 8)), collate=masked),
        Stream(lambda size, generator: (torch.randn(size, 4, generator=generator), Y[:size])),
    ],
)
def test_steady_rows_masked_tokens_declared_noise_and_streams_are_accepted(source):
    assert len(load(source).fold(0).sets["val"]) >= 20


def shifted_in_place(row):
    row[0].add_(100 + torch.rand(4))
    return row


@pytest.mark.parametrize("fold_index", [0, 2, None])
def test_a_transform_reaches_the_training_batches_and_nothing_else(fold_index):
    fold = load(Rows(TensorDataset(X.clone(), Y), test=0.2, transform=shifted_in_place), count=3).fold(fold_index)
    rows = torch.from_numpy(fold.train.indices)
    assert (fold.train.fetch(rows)[0] - X[rows]).min() >= 99.99
    assert torch.equal(fold.for_prepare().tensors[0], X[rows])
    for part in (fold.sample(8), *fold.for_report(lambda batch: batch).values()):
        assert torch.equal(part.batch(0, len(part))[0], X[part.indices])


@pytest.mark.parametrize(("start", "batch_size"), [(0, 7), (45, 3), (2, 30)])
def test_batches_that_are_fetched_ahead_are_those_of_their_steps(start, batch_size):
    fold = load(Rows(TensorDataset(X[:40], Y[:40]))).fold(0)
    feed = Feed(fold, TrainSettings(batch_size=batch_size), seed=0, rank=0, ranks=1, min_rows=1)
    for step, share in zip(range(start, 100), feed.shares(start, 100, Ranks()), strict=True):
        assert share.rows == feed[step].rows and all(map(torch.equal, share.batches[0], feed[step].batches[0]))


def test_each_worker_transforms_its_own_rows_with_its_own_repeatable_draws():
    fold = load(Rows(TensorDataset(torch.zeros(40, 4), Y[:40]), transform=shifted_in_place)).fold(0)
    feeds = [Feed(fold, TrainSettings(batch_size=8), seed=0, rank=rank, ranks=2, min_rows=1) for rank in (0, 1, 0)]
    first, second, again = (feed[3].batches[0][0] for feed in feeds)
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert min(first.min(), second.min()) >= 100


def test_a_transformed_run_resumes_exactly_and_is_scored_on_clean_rows():
    task = Given(lambda: Rows(CLEAN, transform=lambda row: (row[0] + torch.randn(4), row[1])))
    check_task(task)
    run, plain = (fit(one, {"epochs": 2, "lr": 0.05}) for one in (task, Given(lambda: Rows(CLEAN))))
    assert not torch.equal(run.model.weight, plain.model.weight)
    held = run.data["val"].indices
    assert run.metrics["val/accuracy"] == (run.model(X[held]).argmax(1) == Y[held]).float().mean()
    assert run.state == plain.state


def test_a_transform_that_rows_need_to_form_a_batch_is_refused():
    unready = [(range(index, index + 4).__iter__, 0) for index in range(40)]
    with pytest.raises(SettingError, match="no batch without Rows.transform.*in the dataset"):
        load(Rows(unready, transform=lambda row: (torch.tensor(list(row[0]())), row[1])))


@pytest.mark.parametrize("transform", [lambda x: x.flip(0), lambda row: row[0], lambda row: None])
def test_a_transform_of_less_than_a_row_is_refused(transform):
    with pytest.raises(SettingError, match=r"Rows\.transform .* whole row"):
        load(Rows(CLEAN, transform=transform))


class Counted(IterableDataset):
    def __len__(self):
        return 200

    def __iter__(self):
        return iter(CLEAN)


def test_data_that_cannot_be_read_by_row_number_is_refused():
    with pytest.raises(SettingError, match=r"No val rows can be split off.*iterable.*list\(dataset\)"):
        load(Rows(Counted()))
    with pytest.raises(SettingError, match="indexed by name"):
        load(Rows({"x": X, "y": Y}))


ORIGINS = np.random.default_rng(0).permutation(np.r_[np.arange(200), np.repeat(np.arange(30), 4)])
COPIED = {
    "tensors": TensorDataset(X[ORIGINS], Y[ORIGINS]),
    "subset": Subset(CLEAN, ORIGINS.tolist()),
    "texts": [{"text": f"sentence {origin}", "label": int(Y[origin])} for origin in ORIGINS],
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(list(COPIED)), st.booleans(), st.sampled_from([1, 3]), st.integers(0, 99))
def test_copies_stay_on_one_side_and_no_row_is_lost(kind, stratified, count, seed):
    rows = Rows(COPIED[kind], labels=Y[ORIGINS] if stratified else None, test=0.2)
    splits = load(rows, count=count, seed=seed).splits
    for train, val in splits.folds:
        assert sum(len(set(ORIGINS[part])) for part in (train, val, splits.test)) == 200
        assert sorted([*train, *val, *splits.test]) == list(range(len(ORIGINS)))


def test_copies_can_count_as_independent_rows():
    rows = Rows(COPIED["tensors"])
    train, val = load(rows, copies="apart").splits.folds[0]
    assert val.tolist() == split_rows(rows, FoldSettings(), 0.2, 0.0).folds[0][1].tolist()
    assert set(ORIGINS[train]) & set(ORIGINS[val])


@pytest.mark.parametrize(
    "sides", [{"times": range(203)}, {"groups": np.arange(203) // 3}, {"split": ["train"] * 160 + ["val"] * 43}]
)
def test_where_the_sides_are_given_a_few_copies_leave_training(sides):
    held = split_rows(Rows(range(203), **sides), FoldSettings(), 0.2, 0.0).folds[0]
    values = torch.randn(203, 4, generator=torch.Generator().manual_seed(1))
    values[held[0][:3]] = values[held[1][:3]]
    with pytest.warns(UserWarning, match="3 training row"):
        train, val = load(Rows(TensorDataset(values), **sides)).splits.folds[0]
    assert (train.tolist(), val.tolist()) == (held[0][3:].tolist(), held[1].tolist())


def test_an_own_set_that_shares_rows_with_training_does_not_score_them_from_memory():
    with pytest.warns(UserWarning, match="5 training row"):
        fold = load(Rows(Subset(CLEAN, range(150)), val=Subset(CLEAN, range(145, 200)))).fold(0)
    assert fold.train.indices.tolist() == list(range(145))
    with pytest.raises(SettingError, match=r"50 of the 150 training rows.*folds\.copies=apart"):
        load(Rows(Subset(CLEAN, range(150)), val=Subset(CLEAN, range(100, 200))))
    assert len(load(Rows(CLEAN, val=Subset(CLEAN, range(50)))).fold(0).train) == 200


def discrete(rows, columns, levels, seed=0):
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(rows, 1))
    x = np.digitize(hidden + rng.normal(size=(rows, columns)), np.linspace(-1, 2, levels - 1))
    return torch.tensor(x), torch.tensor(hidden[:, 0] > 0).long()


@pytest.mark.parametrize("shape", [(2000, 3, 2), (500, 4, 4), (900, 6, 3), (435, 16, 2), (5000, 8, 3), (300, 1, 60)])
def test_rows_that_are_equal_by_chance_are_no_copies(shape):
    x, y = discrete(*shape)
    assert len(torch.cat([x, y[:, None]], 1).unique(dim=0)) < len(x)
    assert find_copies([TensorDataset(x, y)]) is None


def test_the_one_pair_of_equal_irises_is_chance_and_an_oversampled_discrete_table_is_not():
    assert find_copies([TensorDataset(*map(torch.tensor, datasets.load_iris(return_X_y=True)))]) is None
    x = torch.randint(4, (660, 6), generator=torch.Generator().manual_seed(0))
    origins = np.r_[np.arange(660), np.repeat(np.arange(60), 9)]
    copies = find_copies([TensorDataset(x[origins], torch.tensor(origins < 60))])
    assert (copies == copies[origins]).all()


def test_rounded_measurements_that_follow_each_other_are_no_copies_and_repeated_exact_ones_are():
    generator = torch.Generator().manual_seed(0)
    age = 60 * torch.rand(2000, 1, generator=generator)
    height = age[:, 0] + 3 * torch.randn(2000, generator=generator)
    assert find_copies([TensorDataset(age.round(), height.round())]) is None
    copies = find_copies([TensorDataset(age.repeat(2, 1), height.repeat(2))])
    assert (copies[:2000] == copies[2000:]).all()


def test_blank_rows_are_no_copies():
    assert find_copies([TensorDataset(X * (torch.arange(200) % 4 > 0)[:, None])]) is None


def labelled(rare_rows, classes=3):
    labels = torch.arange(200) % (classes - 1)
    labels[rare_rows] = classes - 1
    return TensorDataset(X, labels)


@pytest.mark.parametrize(
    ("rows", "folds", "where"),
    [
        (Rows(labelled([5, 6, 190]), times=range(200), test=0.2), {}, "validation rows"),
        (Rows(labelled([5, 6, 150]), times=range(200), test=0.2), {}, "test rows"),
        (Rows(labelled([5, 60, 190]), times=range(200)), {"count": 3}, "validation rows of fold 1"),
        (Rows(labelled([0, 1, 2]), groups=np.arange(200) // 10), {"count": 2}, "validation rows of fold ."),
        (Rows(labelled([5, 6]), val=OTHER), {}, "validation rows"),
    ],
)
def test_an_absent_class_is_refused_where_a_score_weighs_classes(rows, folds, where):
    with pytest.raises(SettingError, match=f"The {where} hold no row of class 2,"):
        load(rows, Balanced, **folds)
    assert load(rows, Balanced, check=False, **folds).splits.test.tolist() == load(rows, **folds).splits.test.tolist()


def test_accuracy_on_one_class_is_refused_and_whole_numbers_in_a_regression_are_not():
    labels = np.where(np.arange(200) < 9, "failed", "fine")
    with pytest.raises(SettingError, match="no row of class 'failed'"):
        load(Rows(CLEAN, labels=labels, times=range(200)))
    ages = torch.arange(200) // 3
    assert len(load(Rows(TensorDataset(X, ages), labels=ages), Regression).fold(0).sets["val"]) == 40
