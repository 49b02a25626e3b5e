"""All that a run must remember to go on exactly where it stopped."""

import json
from dataclasses import dataclass, field
from typing import Any

from torch.amp import GradScaler

from trainables.training.checkpoints import FIRST_RULES
from trainables.training.history import Report
from trainables.training.metric_totals import MetricTotals, Totals
from trainables.training.optimizers import load_optimizer
from trainables.training.rollback import Rollback
from trainables.training.selection import Selection
from trainables.training.setup import Setup


@dataclass
class Position:
    step: int = 0
    validations: int = 0
    seconds: float = 0.0
    joules: float | None = None
    weights: str | None = None
    history: list[Report] = field(default_factory=list)


@dataclass
class LoopState:
    """The parts of a run that change. `dump` and `restore` are the content of `latest.pt`."""

    setup: Setup
    metric_totals: MetricTotals
    scaler: GradScaler | None
    rollback: Rollback | None
    at: Position = field(default_factory=Position)
    selection: Selection = field(default_factory=Selection)

    def dump(self) -> dict[str, Any]:
        setup = self.setup
        return {
            "loop": json.dumps([vars(self.at), vars(self.selection), vars(self.metric_totals.totals)]),
            "state": json.dumps(setup.state),
            "rules": setup.spec.train.model_dump(include=set(FIRST_RULES)),
            "base": setup.adapted.base,
            "model": setup.adapted.trained_state(),
            "masks": setup.masks.kept,
            "optimizer": setup.optimizer.state_dict(),
            "schedule": setup.schedule.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "rollback": self.rollback.state if self.rollback else None,
        }

    def restore(self, latest: dict[str, Any], origin: object) -> None:
        setup = self.setup
        position, selection, totals = json.loads(latest["loop"])
        self.at, self.selection, self.metric_totals.totals = (
            Position(**position),
            Selection(**selection),
            Totals(**totals),
        )
        setup.adapted.load_trained(latest["model"], latest["base"], origin)
        setup.masks.set(latest["masks"])
        load_optimizer(setup.optimizer, latest["optimizer"])
        setup.schedule.load_state_dict(latest["schedule"])
        if self.scaler:
            self.scaler.load_state_dict(latest["scaler"])
        if self.rollback:
            self.rollback.state = latest["rollback"]
