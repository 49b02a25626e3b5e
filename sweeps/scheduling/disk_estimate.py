"""How much disk a sweep takes, from the sizes of the files that the check before the search has written."""

from dataclasses import dataclass

from sweeps.config.checked import Config
from sweeps.results.records import Facts
from sweeps.results.retention import Policy
from trainables.pruning.levels import Chain

WITH_MASKS = 1.25
"""A level's weights, in whole models: each weight has a mask of one byte."""
BEST_MODELS = 2
"""`best/` or `refit/`: the weights, and perhaps `hf/`."""
PRUNED_MODELS = 8
"""`pruned/` and its original in the experiment: the weights, the compact file, `model.pt2` and perhaps `hf/`."""
CANDIDATE_MODELS = 1.25
"""A level's deploy candidates. Some levels get more files than that, and most get none."""
HOPEFUL_TRIALS = 50
"""About the most paused trials that a stopping rule may still promote."""
RECORD_BYTES = 300_000
"""The report, the plots and the tables."""


@dataclass(frozen=True)
class RunSize:
    """The bytes of a run's best weights, and of its `latest.pt`."""

    weights: float
    checkpoint: float

    @property
    def peak(self) -> float:
        """A new file is written before the old one is deleted."""
        return max(2 * self.checkpoint + 2 * self.weights, self.checkpoint + 3 * self.weights)


class DiskEstimate:
    """All figures are in bytes, for models of the baseline's size. They are 0 unless a check has measured that.

    `pruned` and `deployed` are the chains that the prune and deploy stages would train for one trial.
    """

    def __init__(self, config: Config, facts: Facts | None, pruned: list[Chain], deployed: list[Chain]) -> None:
        self._settings = settings = config.settings
        self._policy = Policy.of(config)
        self._joint = config.searches_pruning
        self._every_level = config.reads_every_level
        self._chains = pruned
        self.is_known = config.program.holds_model
        facts = facts if facts and self.is_known else Facts(total_examples=0)
        parameters = facts.get("counts", {}).get("parameters", 0)
        trained = facts.get("counts", {}).get("trainable_parameters", 0)
        weights = facts.get("weights_bytes", 0)
        self.trial = RunSize(weights, facts.get("checkpoint_bytes", 0))
        # A frozen or LoRA run saves only what trains, but is exported whole.
        self._model = weights if trained == parameters else max(weights, 4 * parameters)
        self.level = RunSize(WITH_MASKS * self._model, self.trial.checkpoint + self._model * (WITH_MASKS - 1))
        self._candidates = settings.deploy.leaders * _count_levels(deployed)
        folds = settings.folds.count
        self.best = self._model * (BEST_MODELS * (1 + settings.refit) + (folds if folds > 1 else 0))
        self.pruned = self._model * PRUNED_MODELS * settings.pruning.on

    def peak_bytes(self, slots: int) -> float:
        """The most that the folder holds if only surplus checkpoints are deleted."""
        settings = self._settings
        trials = 0 if settings.pruning.checkpoint else settings.trial_limit or HOPEFUL_TRIALS
        complete = self._policy.most_complete(trials)
        levels = _count_levels(self._chains) * self.level.weights
        deploy = self._candidates * (self.level.weights + CANDIDATE_MODELS * self._model)
        if self._joint:
            running = min(slots, trials)
            kept = min(trials, complete + running) * levels
            return kept + max(running * self.level.peak, self.best + self.pruned + deploy) + RECORD_BYTES
        stops = settings.stopping.rule != "none"
        # A paused trial takes more than a complete one, as it keeps its optimiser.
        stoppable = max(0, trials - self._policy.most_needed(trials)) if stops else 0
        paused = min(stoppable, settings.keep.stopped + HOPEFUL_TRIALS)
        kept = min(complete, trials - paused) * settings.folds.count * self.trial.weights
        each_paused = self.trial.weights + self.trial.checkpoint
        searching = kept + paused * each_paused + min(slots, trials) * self.trial.peak
        kept += min(paused, settings.keep.stopped) * each_paused + self.best + levels + deploy
        pruning = kept + max(min(slots, len(self._chains)) * self.level.peak, self.pruned)
        return max(searching, pruning) + RECORD_BYTES

    def minimum_bytes(self, slots: int) -> float:
        """The disk that is needed once every spare checkpoint is deleted."""
        settings = self._settings
        folds = settings.folds.count
        level = self.level
        levels = _count_levels(self._chains) * level.weights
        if self._joint:
            return (slots + 1) * levels + max(slots * level.peak, self.best + self.pruned) + RECORD_BYTES
        finalists = self._policy.most_needed(settings.trial_limit or HOPEFUL_TRIALS) * folds
        running = slots * (self.trial.peak + (folds - 1) * self.trial.weights)
        searching = 0 if settings.pruning.checkpoint else finalists * self.trial.weights + max(running, self.best)
        # Each chain needs the parent of its next level. Each seed needs its dense level, and one that may be chosen.
        needed = levels if self._every_level else (len(self._chains) + 2 * settings.pruning.seeds) * level.weights
        running = min(slots, len(self._chains)) * level.peak
        return max(searching, self.best + min(needed, levels) + max(running, self.pruned)) + RECORD_BYTES


def _count_levels(chains: list[Chain]) -> int:
    return len({level.key for chain in chains for level in chain.levels})
