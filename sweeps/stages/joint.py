"""The search stage when `pruning.*` keys are searched: a trial is a dense run and all its levels, scored at the last.

Trials that differ only in their pruning settings share the dense run.
"""

import time
from collections.abc import Sequence

from sweeps.protocol import Job, Outcome
from sweeps.results.pruning_files import write_experiment
from sweeps.results.records import ExperimentRecord
from sweeps.results.trial import Run, Trial
from sweeps.stages.context import Context, has_passed
from sweeps.stages.export_level import export_level
from sweeps.stages.levels import Levels, dense_level
from sweeps.stages.pareto import pareto_front
from sweeps.stages.retention import clear_run
from sweeps.stages.stage import Decision, StageTrial
from sweeps.stages.trials import Trials
from trainables.pruning.levels import Chain, Level, plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse
from trainables.storage import Location
from trainables.training.history import Report


class JointSearch:
    def __init__(self, context: Context, trials: Trials) -> None:
        self.context, self.trials, self.levels = context, trials, Levels(context)
        self.deadline = context.deadline()
        earlier = context.folder.read_experiment("search")
        started = earlier["started"] if earlier else time.time()
        self.record = ExperimentRecord(
            name="search", trial=None, settings={}, started=started, state="running", rows=[], chosen=None
        )
        self._chains: dict[int, Chain] = {}
        self._cleared: set[str] = set()
        self._open: dict[int, JointTrial] = {}
        context.needed_levels.append(self._needed)
        for trial in context.writer.trials.values():
            if not trial.final and trial.number not in context.outdated:
                self._admit(trial)
        context.on_steering.append(self._replan)

    def _replan(self) -> None:
        self.deadline = self.context.deadline()

    def run(self) -> None:
        self.context.search(self)
        self.trials.stop_the_rest("budget.hours was spent")
        self._save()

    def promote(self) -> StageTrial | None:
        """A trial is paused while another one trains a level that they share."""
        for waiting in list(self._open.values()):
            if waiting.level is None and self.advance(waiting.trial) == "CONTINUE":
                return waiting
        return None

    def suggest(self) -> StageTrial | None:
        limit = self.context.config.settings.trial_limit
        while not has_passed(self.deadline) and len(self._open) < self.context.pool.slots:
            is_full = limit and len(self.trials.summaries) >= limit and self.trials.next_given() is None
            if is_full or (trial := self.trials.start()) is None:
                break
            self._admit(trial)
            if self.advance(trial) == "CONTINUE":
                return self._open[trial.number]
        return None

    def chain(self, trial: Trial) -> Chain:
        if trial.number not in self._chains:
            recipe = self.context.config.recipe(trial.values)
            settings = parse(PruningSettings, recipe.pruning)
            self._chains[trial.number] = plan_chains(dense_level(self.context, recipe, None), settings)[0]
        return self._chains[trial.number]

    def next_level(self, trial: Trial) -> Level:
        """The first level that is not complete, or else the last."""
        levels = self.chain(trial).levels
        return next((level for level in levels if not self.levels.run(level).complete), levels[-1])

    def advance(self, trial: Trial) -> Decision:
        """Whether the trial can train a level now, must wait, or is over. In the last case its end is recorded."""
        level = self.next_level(trial)
        run = self.levels.run(level)
        if run.result is None:
            return "CONTINUE" if self.levels.ready(level) and not has_passed(self.deadline) else "PAUSE"
        trial.runs = [Run(run.history, run.result)]
        self.close(trial)
        self.trials.end(trial, run.result["state"], run.result["reason"])
        if limit := self.context.config.settings.trial_limit:
            self.context.status.done = (len(self.trials.summaries) - len(self._open)) / limit
        self._save()
        self._delete_surplus_levels()
        return "STOP"

    def close(self, trial: Trial) -> None:
        del self._open[trial.number]

    def final_weights(self, trial: Trial) -> Location:
        """If they were freed, the trial's levels train again."""
        last = self.chain(trial).levels[-1]
        if self.levels.restore(last, self.context.config.recipe(trial.values)):
            trial.runs = [Run(self.levels.run(last).history, self.levels.run(last).result)]
            self.trials.end(trial, "complete", trial.reason)
            self._save()
        return self.levels.weights(last)

    def export(self, winner: Trial) -> None:
        chain = self.chain(winner)
        self.record["chosen"] = {"trial": winner.number, "schedule": chain.schedule, "within_tolerance": None}
        recipe = self.context.config.recipe(winner.values)
        export_level(self.context, self.levels, self.record, recipe, chain.levels[-1], chain.levels)

    def _admit(self, trial: Trial) -> None:
        self._open[trial.number] = JointTrial(self, trial)
        for level in self.chain(trial).levels:
            self.levels.recover(level)
            self._cleared.discard(level.key)

    def _needed(self) -> list[Level]:
        """The levels of the trials under way, and of those that may be exported or deployed."""
        context, deploy = self.context, self.context.config.settings.deploy
        front = pareto_front(context)
        numbers = [*self._open, *front[:1]]
        if deploy.on:
            leaders = [trial.number for trial in context.ranking()[: deploy.leaders]]
            named = [number for number in context.writer.trials if number == deploy.trial]
            numbers += [*front, *leaders, *named]
        return [level for number in numbers for level in self.chain(context.writer.trials[number]).levels]

    def _delete_surplus_levels(self) -> None:
        """Only the leaders, the Pareto front and the trials under way keep their levels' weights."""
        context = self.context
        leaders = context.ranking()[: context.config.settings.keep.best]
        wanted = {trial.number for trial in leaders} | self._open.keys() | set(pareto_front(context))
        keys = {number: {level.key for level in chain.levels} for number, chain in self._chains.items()}
        kept = set().union(*(keys[number] for number in wanted & keys.keys()))
        for key in set().union(*keys.values()) - kept - self._cleared:
            clear_run(context.folder.levels / key)
            self._cleared.add(key)

    def _save(self) -> None:
        ended = [trial for trial in self.context.writer.trials.values() if trial.final and trial.runs]
        chains = [(trial, self.chain(trial)) for trial in ended if trial.number not in self.context.outdated]
        self.record["rows"] = [
            self.levels.row(trial.number, chain, level)
            for trial, chain in chains
            for level in chain.levels
            if self.levels.run(level).result
        ]
        write_experiment(self.context.writer, self.record)


class JointTrial(StageTrial):
    """One configuration, whose dense run and levels are its jobs. `level` is the one that is training."""

    reports_levels = True

    def __init__(self, search: JointSearch, trial: Trial) -> None:
        settings = {"stage": "search", "trial": trial.number} | search.context.settings_of(trial)
        super().__init__(search.context.status, f"trial-{trial.number}", settings)
        self.search, self.trial = search, trial
        self.level: Level | None = None

    def next_job(self) -> Job:
        search, trial = self.search, self.trial
        if trial.state != "running":
            search.trials.set_state(trial, "running")
        self.level = search.next_level(trial)
        recipe, label = search.context.config.recipe(trial.values), f"level {self.level.number} of trial {trial.number}"
        return search.levels.start(self.level, recipe, label, search.deadline)

    def on_reports(self, reports: Sequence[Report]) -> None:
        assert self.level is not None
        self.search.levels.extend(self.level, reports)

    def on_end(self, outcome: Outcome) -> Decision:
        search, level, self.level = self.search, self.level, None
        assert level is not None
        search.levels.end(level, outcome)
        if outcome.failure:
            search.close(self.trial)
            search.trials.fail(self.trial, outcome.failure)
            return "STOP"
        return search.advance(self.trial)
