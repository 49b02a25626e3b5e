import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from trainables import Rows, SettingError
from trainables.data.parts import Fold, RowPart
from trainables.data.settings import FoldSettings
from trainables.data.splits import split_rows
from trainables.training.feed import Feed
from trainables.training.settings import TrainSettings

RNG = np.random.default_rng(0)
GROUPS, LABELS, TIMES = RNG.integers(20, size=103), RNG.random(103) < 0.15, RNG.integers(40, size=103)


def split(val=0.2, test=0.0, count=1, seed=0, **columns):
    return split_rows(Rows(range(103), **columns), FoldSettings(count=count, seed=seed), val, test)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["random", "stratified", "grouped", "time"]),
    st.integers(1, 5),
    st.sampled_from([0, 0.1, 0.3]),
    st.integers(0, 99),
)
def test_no_row_group_or_moment_is_on_two_sides(kind, count, test, seed):
    splits = split(0.2, test, count, seed, split=kind, labels=LABELS, groups=GROUPS, times=TIMES)
    unit = {"grouped": GROUPS, "time": TIMES}.get(kind, np.arange(103))
    for train, val in splits.folds:
        sides = [set(unit[part]) for part in (train, val, splits.test)]
        assert sum(map(len, sides)) == len(set.union(*sides))
        assert len(train) and len(val) and bool(len(splits.test)) == bool(test)
        if kind == "time":
            assert TIMES[train].max() < TIMES[val].min() <= TIMES[val].max() < TIMES[splits.test].min(initial=99)
    train, val = splits.folds[-1]
    assert len(train) + len(val) + len(splits.test) == 103
    if count > 1 and kind != "time":
        assert sorted(np.concatenate([val for _, val in splits.folds] + [splits.test])) == list(range(103))


def test_grouped_imbalanced_folds_depend_on_their_own_seed_alone_and_all_hold_the_rare_class():
    first, again, other = (split(count=5, seed=seed, groups=GROUPS, labels=LABELS).folds for seed in (0, 0, 1))
    assert (
        [val.tolist() for _, val in first] == [val.tolist() for _, val in again] != [val.tolist() for _, val in other]
    )
    assert all(LABELS[val].any() for _, val in first)


def test_a_stratified_split_gives_each_class_its_share():
    labels = np.array([0] * 80 + [1] * 20 + [2] * 3)
    splits = split(0.2, 0.2, labels=labels)
    for part in (splits.folds[0][1], splits.test):
        assert len(part) == 21
        assert np.abs(np.bincount(labels[part], minlength=3) - [16, 4, 0.6]).max() <= 1


def test_a_column_decides_the_split():
    splits = split(split=["Train"] * 100 + [" valid", "test", "TEST"])
    assert (splits.folds[0][1].tolist(), splits.test.tolist()) == ([100], [101, 102])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": ["train"] * 102 + ["dev"]}, "holds 'dev'"),
        ({"split": "grouped"}, "groups="),
        ({"labels": [0, 1]}, "one value for each of the 103 rows"),
        ({"groups": [0] * 103}, "leaves none to train on"),
        ({"groups": [0] * 100 + [1] * 3, "count": 5}, "folds.count=5 does not fit"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(arguments, message):
    with pytest.raises(SettingError, match=message):
        split(**arguments)


@pytest.mark.parametrize(("order", "groups_per_batch"), [("distinct", 4), ("together", 1)])
def test_batches_can_be_drawn_by_group(order, groups_per_batch):
    groups = np.arange(32) % 8
    fold = Fold(RowPart(TensorDataset(torch.arange(32)), np.arange(32)), {}, groups)
    feed = Feed(fold, TrainSettings(batch_size=4, batch_groups=order), seed=0, rank=0, ranks=1, min_rows=1)
    batches = [feed[step].batches[0][0].tolist() for step in range(8)]
    assert sorted(row for batch in batches for row in batch) == list(range(32))
    assert {len(set(groups[batch])) for batch in batches} == {groups_per_batch}
