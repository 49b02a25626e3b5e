"""The rows that a rerun holds out, and the noise of a score over rows."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from trainables import Rows, Stream, Task
from trainables.data.new_rows import rerun_rows
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.intervals import bare, gap, jackknife, mean_of, worst_loss
from trainables.settings import Objective
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings


@dataclass(frozen=True)
class Given(Task):
    """The model is the identity, so a row's input is its logits."""

    source: object

    def data(self):
        return self.source

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def score(self, predictions, targets):
        margins = predictions[:, 1] - predictions[:, 0]
        return {
            "accuracy": (predictions.argmax(1) == targets).double().mean(),
            "auroc": (margins[targets == 1, None] > margins[targets == 0]).double().mean(),
        }


def table(rows, seed=0):
    chance = torch.Generator().manual_seed(seed)
    y = torch.arange(rows) % 2
    return TensorDataset(torch.randn(rows, 2, generator=chance) + nn.functional.one_hot(y), y)


def rows_of(source, seed, **folds):
    task = Given(source)
    data = load_data(task, FoldSettings(**folds))
    return data, rerun_rows(task, data, 0, "val/loss", seed, False)


def reading(source, metric):
    task = Given(source)
    part = load_data(task, FoldSettings()).fold(0).sets["val"]
    return Evaluator(task, nn.Identity(), TrainSettings(), Ranks()).readings("val", part, [metric])[metric]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["labels", "groups", "times", "copies"]), st.integers(500, 700), st.sampled_from([0.1, 0.2, 0.4])
)
def test_new_rows_respect_the_split_and_were_never_scored(kind, size, val):
    unit = np.arange(size) // 4
    dataset = table(size)
    if kind == "copies":
        dataset = TensorDataset(*dataset[unit])
    columns = {"labels": {"labels": dataset.tensors[1]}, "copies": {}}.get(kind, {kind: unit})
    source = Rows(dataset, val=val, test=0.1, **columns)
    data, first = rows_of(source, 1)
    held_so_far = {*data.splits.folds[0][1], *data.splits.test}
    for seed in range(1, first.turns + 1):
        rows = rerun_rows(Given(source), data, 0, "val/loss", seed, False)
        train, held = rows.fold.train.indices, rows.new.indices
        assert len(held) and held_so_far.isdisjoint(held) and not rows.fold.sets
        assert {*held, *data.splits.test}.isdisjoint(train)
        assert kind == "labels" or set(unit[train]).isdisjoint(unit[held])
        assert kind != "times" or unit[train].max() < unit[held].min()
        assert kind != "labels" or abs(np.mean(held % 2) - 0.5) <= 1 / len(held)
        held_so_far |= set(held)
    assert first.turns >= 3


def test_a_class_too_rare_for_every_set_leaves_the_rerun_on_the_validation_rows():
    x, y = table(200).tensors
    for positives, has_new_rows in ((4, False), (20, True)):
        y = (torch.arange(200) < positives).long()
        rows = rows_of(Rows(TensorDataset(x, y), labels=y), 1)[1]
        assert (rows.new is not None, rows.searched is None) == (has_new_rows, has_new_rows)


def test_marked_validation_rows_never_train():
    _, rows = rows_of(Rows(table(200), split=["train"] * 150 + ["val"] * 50), 1)
    assert sorted([*rows.fold.train.indices, *rows.new.indices]) == list(range(150))
    assert rows.searched.indices.tolist() == list(range(150, 200))


def test_a_stream_draws_other_rows_for_each_seed_unless_its_validation_set_is_its_own():
    def sample(size, generator):
        return torch.randn(size, 2, generator=generator), torch.arange(size) % 2

    data, first = rows_of(Stream(sample, val=8), 0)
    parts = [data.sets["val"], first.new, rows_of(Stream(sample, val=8), 1)[1].new]
    assert len({float(part.batch(0, 1)[0][0, 0]) for part in parts}) == 3
    assert rows_of(Stream(sample, val=table(8)), 1)[1].new is None


@pytest.mark.parametrize("metric", ["val/loss", "val/accuracy", "val/auroc"])
def test_the_noise_of_a_reading_is_the_spread_of_the_score_over_tables(metric):
    found = [reading(Rows(table(10), val=table(120, seed)), metric) for seed in range(1, 21)]
    x, y = table(120 * 400, 99).tensors
    scores = [
        Given(None).score(x, y) | {"loss": nn.functional.cross_entropy(x, y).item()}
        for x, y in zip(x.split(120), y.split(120), strict=True)
    ]
    claimed = np.sqrt(np.mean([np.square(one["effects"]).sum() for one in found]))
    # Both sides are estimates, good to about 4%.
    assert claimed == pytest.approx(np.std([one[metric[4:]] for one in scores]), rel=0.15)


def test_rows_of_one_group_count_as_one():
    group = np.arange(4000) // 20
    alike = TensorDataset(*table(200)[group])
    alike.tensors[0].add_(torch.linspace(0, 1e-2, 4000)[:, None])
    errors = [
        mean_of([reading(Rows(alike, groups=group, split=split), "val/loss")]).row_error
        for split in ("grouped", "random")
    ]
    assert 2.5 < errors[0] / errors[1] < 8  # the square root of 20, give or take the noise of both


def of_rows(values):
    left_out = [np.delete(values, row).mean() for row in range(len(values))]
    return jackknife(values.mean(), left_out, "rows", len(values))


def test_for_a_mean_over_rows_the_bound_is_that_of_a_paired_t_test():
    dense, pruned = np.random.default_rng(0).normal(size=(2, 20))
    bound = stats.ttest_rel(pruned, dense).confidence_interval(1 - 2 * 0.05 / 4).high
    assert worst_loss([of_rows(pruned)], [of_rows(dense)], Objective(), picks=4) == pytest.approx(bound, rel=1e-4)
    assert worst_loss([bare(0.7)], [bare(0.9)], Objective(metric="val/accuracy"), picks=4) == pytest.approx(0.2)


def test_two_models_that_agree_on_twenty_rows_may_still_differ():
    right = of_rows(np.arange(20) % 2.0)
    assert worst_loss([right], [right], Objective(metric="val/accuracy"), picks=1) > 0.05


def test_more_seeds_on_the_same_rows_do_not_shrink_their_noise():
    ours, theirs = map(of_rows, np.random.default_rng(0).normal(size=(2, 20)))
    assert gap([ours] * 8, [theirs] * 8).reach(0.025) == pytest.approx(gap([ours] * 2, [theirs] * 2).reach(0.025))
