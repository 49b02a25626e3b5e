"""`train.rollback`: going back to the last good weights when the loss blows up."""

import copy
import math
from typing import Any

from torch.optim import Optimizer

from trainables.models.state import load_state
from trainables.models.weights import snapshot
from trainables.training.adapting import Adapted
from trainables.training.average import WeightAverage
from trainables.training.optimizers import load_optimizer

GOOD_FACTOR = 1.1
"""With `train.rollback`, a training loss below this many times the reference makes new good weights."""


class Rollback:
    """Keeps the last good weights and moments, starting with the untrained ones, for when the loss blows up.

    The step count does not go back. So the batches that follow are new, and every limit still ends the run.
    """

    def __init__(self, factor: float, adapted: Adapted, optimizer: Optimizer, average: WeightAverage | None) -> None:
        self.factor = factor
        self.adapted = adapted
        self.optimizer = optimizer
        self.average = average
        self.state: dict[str, Any] = {"reference": None, "count": 0}
        self._keep()

    def check(self, loss: float, broken: bool) -> bool:
        """Judge the training loss since the last validation. Returns whether the run was rolled back."""
        if broken or not math.isfinite(loss) or self._is_above(loss, self.factor):
            load_state(self.adapted.as_built(), self.state["model"])
            load_optimizer(self.optimizer, copy.deepcopy(self.state["optimizer"]))
            if self.average:
                self.average.load(self.state["average"])
            self.state["count"] += 1
            return True
        if not self._is_above(loss, GOOD_FACTOR):
            self.state["reference"] = loss
            self._keep()
        return False

    def _keep(self) -> None:
        self.state["model"] = snapshot(self.adapted.trained_state())
        self.state["optimizer"] = copy.deepcopy(self.optimizer.state_dict())
        if self.average:
            self.state["average"] = snapshot(self.average.tensors)

    def _is_above(self, loss: float, factor: float) -> bool:
        reference = self.state["reference"]
        return reference is not None and loss - reference >= (factor - 1) * abs(reference)
