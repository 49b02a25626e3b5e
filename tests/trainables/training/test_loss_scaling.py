"""Loss scaling when an update reaches no weight that trains, as when LayerDrop skips every layer that has LoRA."""

import dataclasses

import pytest

from tests.trainables.small import Small, assert_same
from trainables import fit


@dataclasses.dataclass(frozen=True)
class Skipping(Small):
    step: int = 0
    calls: list = dataclasses.field(default_factory=list, repr=False)

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if model.training:
            self.calls.append(None)
        return loss.detach() if len(self.calls) == self.step + 1 else loss


@pytest.mark.parametrize("l1", [{}, {"l1": 0.1}])
@pytest.mark.parametrize("step", [0, 2])
def test_an_update_without_gradients_is_the_same_as_without_scaling(step, l1):
    settings = {"epochs": 1, "batch_size": 4, "optimizer": "sgd", "lr": 0.03, "precision": "fp16", **l1}
    expected = fit(Skipping(size=40, step=step), settings | {"loss_scaling": False})
    scaled = fit(Skipping(size=40, step=step), settings)
    assert scaled.history[-1]["metrics"]["train/skipped_updates"] == 0
    assert_same(scaled.model.state_dict(), expected.model.state_dict(), tolerance=1e-3)
