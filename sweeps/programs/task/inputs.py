"""What every kind of job starts from."""

from dataclasses import dataclass
from typing import Any

from trainables.data.parts import Data
from trainables.settings import Objective, parse
from trainables.task import Task
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings
from trainables.training.spec import Callbacks, RunSpec


@dataclass(frozen=True)
class JobInputs:
    task: Task
    data: Data
    objective: Objective
    ranks: Ranks
    callbacks: Callbacks

    def spec(self, train: dict[str, Any], seed: int = 0, **options: Any) -> RunSpec:
        return RunSpec(self.task, parse(TrainSettings, train, "train."), self.objective, seed, **options)
