"""Loss scaling when an update reaches no weight that trains, as when LayerDrop skips every layer that has LoRA."""

import pytest

from tests.trainables.small import Disturbed, assert_same
from trainables import fit


class Skipping(Disturbed):
    def disturb(self, loss):
        return loss.detach()


@pytest.mark.parametrize("l1", [{}, {"l1": 0.1}])
@pytest.mark.parametrize("step", [0, 2])
def test_an_update_without_gradients_is_the_same_as_without_scaling(step, l1):
    settings = {"epochs": 1, "batch_size": 4, "optimizer": "sgd", "lr": 0.03, "precision": "fp16", **l1}
    expected = fit(Skipping(size=40, step=step), settings | {"loss_scaling": False})
    scaled = fit(Skipping(size=40, step=step), settings)
    assert scaled.history[-1]["metrics"]["train/skipped_updates"] == 0
    assert_same(scaled.model.state_dict(), expected.model.state_dict(), tolerance=1e-3)
