"""Starting weights are never scored on rows that trained them, and a transfer from other data is left alone."""

import dataclasses
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.support import InlinePool, read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import Rows, SettingError, Task, fit
from trainables.models.weights import read_weights
from trainables.storage import Location

SEEN = "was trained on rows that are now held out"
PRUNE = ("pruning=oneshot", "pruning.after=none", "pruning.sparsity=0.2")
COINS = {"_target_": f"{__name__}.Coins"}


@dataclass(frozen=True)
class Coins(Task):
    """Labels that are coin flips, and few enough rows to learn by heart."""

    source: int = 0
    size: int = 60
    arrangement: str = "plain"

    def tensors(self):
        generator = torch.Generator().manual_seed(self.source)
        x = torch.randn(100, 64, generator=generator)
        y = torch.randint(2, (100,), generator=generator)
        return x[: self.size], y[: self.size]

    def data(self):
        x, y = self.tensors()
        match self.arrangement:
            case "reversed":
                return Rows(TensorDataset(x.flip(0), y.flip(0)), test=0.2)
            case "own":
                return Rows(TensorDataset(x[:48], y[:48]), val=TensorDataset(x[48:], y[48:]))
            case "column":
                return Rows(TensorDataset(x, y), split=["train"] * 48 + ["val"] * 12)
        return Rows(TensorDataset(x, y), test=0.2)

    def model(self, state):
        return nn.Linear(64, 2)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Weights from the user's own loop, which held out the last 12 rows."""
    torch.manual_seed(0)
    model = Coins().model({})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        Coins().loss(model, Coins(size=48).tensors()).backward()
        optimizer.step()
    file = tmp_path_factory.mktemp("foreign") / "mine.pt"
    torch.save(model.state_dict(), file)
    return str(file)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    space = write_space(tmp_path_factory.mktemp("swept"), task=COINS, train={"epochs": 2}, search={})
    return sweep_inline(space, "trials=1")


@pytest.fixture(scope="module")
def unrecorded(swept, tmp_path_factory):
    """That sweep as it would be if weight files did not record their rows."""
    folder = shutil.copytree(swept, tmp_path_factory.mktemp("unrecorded") / "sweep")
    file = Location(str(folder / "best" / "model.safetensors"))
    weights = read_weights(file)
    del weights.facts["trained_rows"]
    weights.write(file)
    return folder


def start(task, path, folds=None, **settings):
    return fit(task, {"steps": 1, "init_from": str(path), **settings}, folds=folds)


@pytest.mark.parametrize(
    ("task", "folds"),
    [(Coins(), {"seed": 1}), (Coins(), {"count": 3}), (Coins(size=80), None), (Coins(arrangement="reversed"), None)],
    ids=["another seed", "folds", "more rows", "another order"],
)
def test_a_copied_weight_file_is_refused_on_another_split_of_its_rows(swept, tmp_path, task, folds):
    file = shutil.copy(swept / "best" / "model.safetensors", tmp_path / "copy.safetensors")
    with pytest.raises(SettingError, match=f"{SEEN}.*train.held_out_unseen=true"):
        start(task, file, folds)


@pytest.mark.parametrize("task", [Coins(), Coins(source=1), Coins(source=1, size=90)])
def test_it_starts_a_run_on_its_own_split_or_on_other_data(swept, task):
    best = start(task, swept)
    trained = np.load(swept / "splits.npz")["train_0"]
    assert task.source or not np.isin(best.data["val"].indices, trained).any()


@pytest.mark.parametrize("inner", ["", "best/model.safetensors"])
def test_a_sweep_whose_weights_record_no_rows_is_judged_by_its_split(unrecorded, inner):
    assert start(Coins(), unrecorded / inner).history
    with pytest.raises(SettingError, match=SEEN):
        start(Coins(), unrecorded / inner, {"seed": 1})


def test_foreign_weights_that_know_the_held_out_rows_by_heart_are_refused_until_vouched_for(foreign):
    with pytest.raises(SettingError, match="already fits the held-out rows"):
        start(Coins(), foreign)
    assert start(Coins(), foreign, held_out_unseen=True).history


@pytest.mark.parametrize("task", [Coins(source=1), Coins(arrangement="own"), Coins(arrangement="column")])
def test_foreign_weights_start_a_run_on_other_data_or_with_the_users_own_held_out_rows(foreign, task):
    assert start(task, foreign).score > 0.5  # nothing beats a coin on rows that are new


@dataclass(frozen=True)
class Skewed(Coins):
    """One row in eight is positive."""

    def tensors(self):
        return super().tensors()[0], (torch.arange(self.size) % 8 == 0).long()

    def data(self):
        x, y = self.tensors()
        return Rows(TensorDataset(x, y), labels=y, test=0.2)


@dataclass(frozen=True)
class Offset(Coins):
    """Targets that lie far from zero."""

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0])[:, 0], 20.0 + batch[1])


@pytest.mark.parametrize("task", [Skewed(), Offset()])
def test_foreign_weights_that_know_only_the_usual_target_are_told_from_those_that_know_each_row(task, tmp_path):
    x, y = task.tensors()
    bias = torch.tensor([20.5, 0.0] if isinstance(task, Offset) else [5.0, 0.0])
    torch.save({"weight": torch.zeros(2, 64), "bias": bias}, tmp_path / "usual.pt")
    assert start(task, tmp_path / "usual.pt").history
    wanted = torch.stack([y - 0.5, 0 * y], 1) if isinstance(task, Offset) else torch.stack([0 * y, 10.0 * y], 1)
    torch.save({"weight": (x.pinverse() @ wanted).T.contiguous(), "bias": bias}, tmp_path / "each.pt")
    with pytest.raises(SettingError, match="already fits the held-out rows"):
        start(task, tmp_path / "each.pt")


def prune_checkpoint(folder, checkpoint, *words, task=Coins(), pool=None):
    space = write_space(folder, task=COINS | dataclasses.asdict(task), train={"epochs": 2}, search={})
    return sweep_inline(space, *PRUNE, f"pruning.checkpoint={checkpoint}", *words, pool=pool or InlinePool())


def test_a_foreign_checkpoint_is_not_pruned_on_a_split_of_ours(foreign, tmp_path):
    pool = InlinePool()
    with pytest.raises(SettingError, match="pruning.checkpoint=.*may have seen the rows"):
        prune_checkpoint(tmp_path, foreign, pool=pool)
    assert [job.kind for job in pool.jobs] == ["check"]


def test_it_is_pruned_on_the_users_own_rows_and_scores_as_on_new_ones(foreign, tmp_path):
    folder = prune_checkpoint(tmp_path, foreign, task=Coins(arrangement="own"))
    model = Coins().model({})
    model.load_state_dict(torch.load(foreign))
    expected = Coins().loss(model, [tensor[48:] for tensor in Coins().tensors()]).item()
    dense = next(folder.glob("pruning/levels/00-*/result.json"))
    assert read_json(dense)["score"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("origin", ["swept", "unrecorded"])
def test_a_sweeps_checkpoint_is_pruned_on_its_own_split_and_on_no_other(request, tmp_path, origin):
    checkpoint = request.getfixturevalue(origin)
    assert (prune_checkpoint(tmp_path, checkpoint) / "pruned" / "model.safetensors").exists()
    with pytest.raises(SettingError, match=SEEN):
        prune_checkpoint(tmp_path, checkpoint, "folds.seed=1")


def test_a_sweep_checks_its_starting_weights_against_every_fold(swept, tmp_path):
    space = write_space(tmp_path, task=COINS, train={"epochs": 2, "init_from": str(swept)}, search={})
    with pytest.raises(SettingError, match=f"train.init_from=.*{SEEN}"):
        sweep_inline(space, "folds.count=2")


def test_each_searched_start_is_checked(swept, foreign, tmp_path):
    search = {"train.init_from": [str(swept), foreign]}
    space = write_space(tmp_path, task=COINS, train={"epochs": 2, "init_from": str(swept)}, search=search)
    with pytest.raises(SettingError, match="mine.pt already fits"):
        sweep_inline(space)
