import os
from dataclasses import dataclass

import pytest

from tests.trainables.small import Small, Trailed
from trainables import SettingError, Task, check_task


@dataclass(frozen=True)
class Dishonest(Small):
    data_fields = ("kind", "val_size")


@dataclass(frozen=True)
class Unseeded(Small):
    def loss(self, model, batch):
        return super().loss(model, (batch[0] + int.from_bytes(os.urandom(2)) / 2**16, batch[1]))


@dataclass(frozen=True)
class Forgetful(Small):
    def after_update(self, model, progress):
        model.updates = getattr(model, "updates", 0) + 1  # not a buffer
        model.head.bias += model.updates * 0.01


@dataclass(frozen=True)
class Unsaveable(Small):
    def prepare(self, train):
        return {"scaler": object()}


@pytest.mark.parametrize("task", [Small(kind="masked", dropout=0.5), Trailed(kind="stream", norm=True)])
def test_a_sound_task_passes(task):
    assert check_task(task) is None


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task(), "frozen=True"),
        (Dishonest(), "reads the field 'size'"),
        (Unseeded(), "Two runs of Unseeded with one seed differ"),
        (Forgetful(), "A resumed run of Forgetful differs"),
        (Unsaveable(), "JSON values and tensors only"),
    ],
)
def test_each_broken_promise_is_named(task, message):
    with pytest.raises(SettingError, match=message):
        check_task(task)
