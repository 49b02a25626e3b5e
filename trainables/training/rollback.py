"""Recovering from a loss that blows up."""

import copy
import math
from typing import Any

from torch.optim import Optimizer

from trainables.models.state import load_state
from trainables.models.weights import snapshot
from trainables.training.adapting import Adapted
from trainables.training.optimizers import load_optimizer

GOOD_FACTOR = 1.1


class Rollback:
    """Keeps the last good weights and moments, starting with the untrained ones.

    The step count does not go back. So the batches that follow are new, and every limit still ends the run.
    """

    def __init__(self, factor: float, adapted: Adapted, optimizer: Optimizer) -> None:
        self.factor, self.adapted, self.optimizer = factor, adapted, optimizer
        self.state: dict[str, Any] = {"reference": None, "count": 0}
        self._keep()

    def _keep(self) -> None:
        self.state["model"] = snapshot(self.adapted.trained_state())
        self.state["optimizer"] = copy.deepcopy(self.optimizer.state_dict())

    def _above(self, loss: float, factor: float) -> bool:
        reference = self.state["reference"]
        return reference is not None and loss - reference >= (factor - 1) * abs(reference)

    def check(self, loss: float, broken: bool) -> bool:
        """Judge the training loss since the last validation. Returns whether the run was rolled back."""
        if broken or not math.isfinite(loss) or self._above(loss, self.factor):
            load_state(self.adapted.as_built(), self.state["model"])
            load_optimizer(self.optimizer, copy.deepcopy(self.state["optimizer"]))
            self.state["count"] += 1
            return True
        if not self._above(loss, GOOD_FACTOR):
            self.state["reference"] = loss
            self._keep()
        return False
