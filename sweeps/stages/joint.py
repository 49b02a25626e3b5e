"""The search stage when `pruning.*` keys are searched: a trial is a dense run and all its levels, scored at the last.

Trials that differ only in their pruning settings share the dense run.
"""

import time
from collections.abc import Iterator

from sweeps.protocol import Outcome
from sweeps.results.pruning_files import write_experiment
from sweeps.results.trial import Run, Trial
from sweeps.stages.context import Context
from sweeps.stages.dispatch import PendingJob, Stage
from sweeps.stages.levels import Levels, dense_level
from sweeps.stages.pareto import pareto_front
from sweeps.stages.prune import export_level, level_row
from sweeps.stages.retention import clear_run
from sweeps.stages.trials import Trials
from trainables.pruning.levels import Chain, Level, plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse


class JointSearch:
    def __init__(self, context: Context, trials: Trials) -> None:
        self.context, self.trials, self.levels = context, trials, Levels(context)
        self.deadline = context.deadline()
        self._open = [trial for trial in context.writer.trials.values() if not trial.final]
        self._open = [trial for trial in self._open if trial.number not in context.outdated]
        self._chains: dict[int, Chain] = {}
        earlier = context.folder.read_experiment("search") or {"started": time.time()}
        self.record = {"name": "search", "trial": None, "settings": {}, "started": earlier["started"]}
        self.record |= {"state": "running", "rows": [], "chosen": None}
        self._cleared: set[str] = set()
        for trial in self._open:
            self._recover(trial)

    def _recover(self, trial: Trial) -> None:
        for level in self.chain(trial).levels:
            self.levels.recover(level)
            self._cleared.discard(level.key)

    def _tidy(self) -> None:
        """Only the leaders, the Pareto front and the trials under way keep their levels' weights."""
        context = self.context
        leaders = context.ranking()[: context.config.settings.keep.best]
        wanted = {trial.number for trial in (*leaders, *self._open)} | set(pareto_front(context))
        keys = {number: {level.key for level in chain.levels} for number, chain in self._chains.items()}
        kept = set().union(*(keys[number] for number in wanted & keys.keys()))
        for key in set().union(*keys.values()) - kept - self._cleared:
            clear_run(context.folder.levels / key)
            self._cleared.add(key)

    def chain(self, trial: Trial) -> Chain:
        if trial.number not in self._chains:
            recipe = self.context.config.recipe(trial.values)
            settings = parse(PruningSettings, recipe.pruning)
            self._chains[trial.number] = plan_chains(dense_level(self.context, recipe, None), settings)[0]
        return self._chains[trial.number]

    def next_order(self) -> PendingJob | None:
        limit = self.context.config.settings.trial_limit
        while self.deadline is None or time.time() < self.deadline:
            for trial in list(self._open):
                if level := self._advance(trial):
                    return self._order(trial, level)
            if len(self._open) >= self.context.slots or (limit and len(self.trials.summaries) >= limit):
                return None
            if (new := self.trials.start()) is None:
                return None
            self._open.append(new)
            self._recover(new)
        return None

    def _advance(self, trial: Trial) -> Level | None:
        """The level that the trial can run now. Ends the trial if it has none left."""
        levels = self.chain(trial).levels
        level = next((level for level in levels if not self.levels.run(level).complete), levels[-1])
        run = self.levels.run(level)
        if run.result is None:
            return level if self.levels.ready(level) else None
        trial.runs = [Run(run.history, run.result)]
        self._open.remove(trial)
        self.trials.end(trial, run.result["state"], run.result["reason"])
        if limit := self.context.config.settings.trial_limit:
            self.context.status.done = (len(self.trials.summaries) - len(self._open)) / limit
        self._save()
        self._tidy()
        return None

    def _order(self, trial: Trial, level: Level) -> PendingJob:
        def ended(outcome: Outcome) -> None:
            if outcome.failure:
                self._open.remove(trial)
                self.trials.fail(trial, outcome.failure)

        if trial.state != "running":
            self.trials.set_state(trial, "running")
        recipe, label = self.context.config.recipe(trial.values), f"level {level.number} of trial {trial.number}"
        return self.levels.order(level, recipe, label, ended, deadline=self.deadline)

    def _save(self) -> None:
        ended = [trial for trial in self.context.writer.trials.values() if trial.final and trial.runs]
        chains = [(trial, self.chain(trial)) for trial in ended if trial.number not in self.context.outdated]
        self.record["rows"] = [
            level_row(self.levels, trial.number, chain, level)
            for trial, chain in chains
            for level in chain.levels
            if self.levels.run(level).result
        ]
        write_experiment(self.context.writer, self.record)

    def finish(self) -> None:
        for trial in self._open:
            self.trials.set_state(trial, "stopped", "budget.hours was spent", interrupted=True)
        self._save()

    def export_stages(self, winner: Trial) -> Iterator[Stage]:
        chain = self.chain(winner)
        self.record["chosen"] = {"trial": winner.number, "schedule": chain.schedule, "within_tolerance": None}
        recipe = self.context.config.recipe(winner.values)
        yield from export_level(self.context, self.levels, self.record, recipe, chain.levels[-1])
