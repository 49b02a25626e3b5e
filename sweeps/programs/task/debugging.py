"""`debug=true`: one short trial in this process, where breakpoints work and exceptions come straight out."""

import tempfile

from sweeps.config.recipes import Recipe
from sweeps.config.settings import SweepSettings
from sweeps.errors import SweepError
from trainables.checks.preflight import preflight
from trainables.data.parts import load_data
from trainables.fitting import fitted
from trainables.settings import parse
from trainables.storage import Location
from trainables.task import Task
from trainables.training.evaluation import make_report
from trainables.training.loop import train
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings
from trainables.training.spec import Callbacks, RunSpec

UPDATES = 20


def debug(task: Task, settings: SweepSettings, recipe: Recipe) -> None:
    """Run the baseline's first updates under its real schedule, a validation, and the task's report."""
    fold = load_data(task, settings.folds).fold(0)
    ranks = Ranks.current("cpu" if settings.gpus == 0 else None)
    spec = RunSpec(task, parse(TrainSettings, recipe.train), settings.objective[0], settings.seed, last_step=UPDATES)
    found = preflight(spec, fold, ranks)
    for note in found.notes:
        print(f"Note: {note}")
    with tempfile.TemporaryDirectory() as folder:
        result = train(spec, fold, Location(folder), ranks, Callbacks())
        print(f"After {result.history[-1]['step']} updates of the baseline, on {ranks.device}:")
        for name, value in (result.history[-1]["metrics"] | found.counts).items():
            print(f"  {name:<32} {value:.6g}")
        if result.state == "diverged":
            raise SweepError(f"The baseline diverged: {result.reason}.")
        items = make_report(fitted(spec, fold, Location(folder), ranks, result)._evaluator, fold, with_test=False)
    if items:
        print(f"The task's report holds: {', '.join(items)}.")
    print("Nothing was recorded. Drop debug=true to run the sweep.")
