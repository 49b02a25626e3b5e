"""A few updates through everything that a run will do, before any trial is spent on it.

The model trains, is scored and is saved. Then a fresh model and optimiser load it and must go on alike, and a model
built from the saved weights must give the same score.
"""

import copy
import gc
import math
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainables.data.batches import map_leaves
from trainables.data.parts import Fold, some_rows
from trainables.errors import SettingError
from trainables.models.lora import plain_name
from trainables.models.state import differing, magnitude, summaries, unsaved_state
from trainables.models.weights import read_weights
from trainables.seeds import Purpose, derive
from trainables.storage import Location, StorageError
from trainables.task import Progress, Stream
from trainables.training import diagnostics
from trainables.training.checkpoints import Checkpoints, UnusableCheckpoint
from trainables.training.energy import find_counters
from trainables.training.evaluation import Evaluator
from trainables.training.feed import Share
from trainables.training.loop_state import LoopState
from trainables.training.metric_totals import MetricTotals
from trainables.training.optimizers import set_rates
from trainables.training.precision import explained_errors, torch_flags
from trainables.training.ranks import Ranks
from trainables.training.rebuild import rebuild
from trainables.training.saved_model import KEEP_IN_BUFFERS, Claim, check_export
from trainables.training.setup import Setup, set_up, trains_batch_norm
from trainables.training.spec import Pruner, RunSpec
from trainables.training.update import Updater

SCORED_ROWS = 2048
"""Rows of each set that are scored: enough for a metric that needs every class, and still quick."""
UPDATES = 2
"""Before the checkpoint, and again after it."""


@dataclass(frozen=True)
class Preflight:
    """What the first batches show about a run."""

    metrics: list[str]
    counts: dict[str, float]
    stream: bool
    steps_per_epoch: int
    epoch_examples: int
    total_examples: int
    warmup_examples: int
    validation_examples: int
    notes: list[str]
    weights_bytes: int = 0
    checkpoint_bytes: int = 0


class _ShortRun:
    """The updates of a run, without its validations and files."""

    def __init__(self, setup: Setup, ranks: Ranks, pulse: Callable[[], None]) -> None:
        spec, penalty = setup.spec, setup.pruner.penalty if setup.pruner else None
        self.setup, self.ranks, self.pulse, self.totals = setup, ranks, pulse, MetricTotals(ranks)
        self.evaluator = Evaluator(spec.task, setup.model, spec.train, ranks, pulse)
        self.updater = Updater(
            spec.task, setup.model, setup.optimizer, spec.train, ranks, setup.masks, self.totals, penalty
        )
        self.state = LoopState(setup, self.totals, self.updater.scaler, None)
        self.calls_after_update = True

    def progress(self) -> Progress:
        step = self.state.at.step
        return Progress(step, self.setup.schedule.total, step / self.setup.feed.steps_per_epoch)

    def train(self, shares: list[Share]) -> None:
        setup, at = self.setup, self.state.at
        setup.adapted.train()
        for share in shares:
            # A loss may work in place, and these batches are used again.
            batches = map_leaves(share.batches, lambda leaf: leaf.clone() if torch.is_tensor(leaf) else copy.copy(leaf))
            set_rates(setup.optimizer, setup.schedule.rate(at.step), setup.schedule.weight_decay(at.step))
            seed = derive(setup.spec.seed, Purpose.UPDATE, at.step, self.ranks.rank)
            self.updater.update(share._replace(batches=batches), seed)
            setup.masks.apply()
            at.step += 1
            if self.calls_after_update:
                self._after_update()
            self.pulse()
        self.totals.read()

    def _after_update(self) -> None:
        """It may have effects outside the model. So it is called again only if it changes what a resume would lose."""
        model = self.setup.model
        before = unsaved_state(model)
        with torch.no_grad():
            self.setup.spec.task.after_update(model, self.progress())
        self.setup.masks.apply()
        if self.state.at.step == 1:
            self.calls_after_update = unsaved_state(model) != before

    def unsaved(self) -> dict[str, Any]:
        """What the model and the optimiser hold outside their state dicts."""
        own = {name: value for name, value in vars(self.setup.optimizer).items() if name not in _OPTIMIZER_INTERNALS}
        held = {f"train.optimizer's {name}": value for name, value in summaries(own).items()}
        return unsaved_state(self.setup.model) | held

    def outcome(self) -> dict[str, float]:
        """A number for each parameter, which spares a copy of the model."""
        return {
            plain_name(name): magnitude(one) for name, one in self.setup.model.named_parameters() if one.requires_grad
        }


_OPTIMIZER_INTERNALS = ("state", "param_groups", "defaults", "found_inf")


@dataclass(frozen=True)
class _Saved:
    """What is kept of the first run, so that its memory is free for the next."""

    task_state: Any
    claim: Claim | None
    unsaved: dict[str, Any]
    calls_after_update: bool
    later_shares: list[Share]
    outcome: dict[str, float]


def preflight(
    spec: RunSpec, fold: Fold, ranks: Ranks, pulse: Any = lambda: None, pruner: Pruner | None = None
) -> Preflight:
    """Raises `SettingError` if the run cannot train or be exported, and warns if it cannot be resumed exactly."""
    with torch_flags(spec.train, ranks.device), tempfile.TemporaryDirectory() as temporary:
        checkpoints = Checkpoints(Location(temporary))
        run = _ShortRun(set_up(spec, fold, ranks, pruner), ranks, pulse)
        with explained_errors(run.setup.model, spec.train):
            found = _first_update(run, fold)
        saved = _save_and_go_on(run, fold, checkpoints)
        del run
        if saved is None:
            return found
        sizes = checkpoints.folder.files()
        found = replace(found, weights_bytes=sizes["model.safetensors"], checkpoint_bytes=sizes.get("latest.pt", 0))
        _free_memory(found)
        weights = read_weights(checkpoints.folder / "model.safetensors")
        if saved.claim:
            check_export(spec, weights, saved.claim, ranks, pulse)
        else:
            rebuild(spec.task, weights, "The saved model")
        del weights

        def resumed() -> _ShortRun:
            _free_memory(found)
            return _ShortRun(set_up(spec, fold, ranks, state=saved.task_state), ranks, pulse)

        if saved.later_shares:
            _check_resume(saved, checkpoints, resumed, ranks)
    return found


def _free_memory(found: Preflight) -> None:
    """Reference cycles keep a model alive. Collecting them takes longer than the whole check of a small one."""
    if found.counts["parameters"] > 1e6:
        gc.collect()


def _first_update(run: _ShortRun, fold: Fold) -> Preflight:
    setup, ranks = run.setup, run.ranks
    settings, feed, schedule = setup.spec.train, setup.feed, setup.schedule
    metrics: dict[str, float] = {}
    # Scoring comes first, so that a baseline whose first update blows up still shows its metrics.
    for name, part in fold.sets.items():
        metrics |= {} if name == "test" else run.evaluator.metrics(name, some_rows(part, SCORED_ROWS))
    if fold.val_alias:
        metrics |= {fold.val_alias + key[3:]: value for key, value in metrics.items() if key.startswith("val/")}
    run.train([feed[0]])
    metrics |= run.totals.metrics(settings.loss_weights)
    counts = diagnostics.parameter_counts(setup.model)
    names = [*metrics, *counts, "seconds"]
    if find_counters(ranks.device):
        names.append("joules")
    return Preflight(
        metrics=names,
        counts=counts,
        stream=isinstance(fold.train, Stream),
        steps_per_epoch=feed.steps_per_epoch,
        epoch_examples=feed.epoch_rows,
        total_examples=feed.examples(schedule.total),
        warmup_examples=feed.examples(schedule.warmup),
        validation_examples=feed.examples(settings.val_steps or feed.steps_per_epoch),
        notes=_notes(setup, ranks),
    )


def _notes(setup: Setup, ranks: Ranks) -> list[str]:
    settings, notes = setup.spec.train, []
    trainable = {plain_name(name): weight for name, weight in setup.model.named_parameters() if weight.requires_grad}
    unused = [name for name, parameter in trainable.items() if parameter.grad is None]
    if len(unused) == len(trainable):
        raise SettingError(f"The loss depends on no trainable parameter, such as {unused[0]}, so nothing would train.")
    if unused:
        more = ", ..." if len(unused) > 4 else ""
        notes.append(f"No gradient reached {', '.join(unused[:4])}{more} in the first batch.")
    if trains_batch_norm(setup.adapted) and (parts := ranks.size * settings.accumulation) > 1:
        notes.append(f"Batch norm sees one micro-batch of about {max(2, settings.batch_size // parts)} rows at a time.")
    return notes


def _save_and_go_on(run: _ShortRun, fold: Fold, checkpoints: Checkpoints) -> _Saved | None:
    """Each rank saves to a folder of its own. None if there is no room in one, which says nothing about the run."""
    setup, ranks, total = run.setup, run.ranks, run.setup.schedule.total
    run.train([setup.feed[step] for step in range(1, min(UPDATES, total))])
    run.updater.drop_gradients()
    ranks.share_buffers(setup.model)
    claim = None
    if "val" in fold.sets:
        part = some_rows(fold.sets["val"], SCORED_ROWS)
        claim = Claim(part, run.evaluator.metrics("val", part), unsaved_state(setup.model), run.progress())
    resumes = not setup.pruner and total > UPDATES  # a level resumes as its dense run does
    try:
        checkpoints.write_weights("model.safetensors", setup.weights())
        resumes = resumes and _write_latest(run, checkpoints)
        stored = True
    except StorageError:
        stored = False
    if not all(ranks.gather(stored)):
        return None
    unsaved = run.unsaved()
    later = [setup.feed[step] for step in range(UPDATES, min(2 * UPDATES, total))] if resumes else []
    run.train(later)
    diverged = claim and not math.isfinite(claim.metrics["val/loss"])
    return _Saved(setup.state, None if diverged else claim, unsaved, run.calls_after_update, later, run.outcome())


def _write_latest(run: _ShortRun, checkpoints: Checkpoints) -> bool:
    try:
        checkpoints.write_latest(run.state.dump(), None)
    except SettingError as error:
        if run.setup.schedule.total > (run.setup.spec.train.val_steps or run.setup.feed.steps_per_epoch):
            raise
        # A run with one validation writes no checkpoint unless it is paused.
        warnings.warn(f"{error} Until then, set stopping=none.", stacklevel=2)
        return False
    return True


def _check_resume(saved: _Saved, checkpoints: Checkpoints, fresh: Callable[[], _ShortRun], ranks: Ranks) -> None:
    """Only warns, since a run that is never paused does not need to resume."""

    def go_on() -> tuple[list[str], dict[str, float]]:
        run = fresh()
        run.state.restore(checkpoints.read_latest() or {}, "The checkpoint")
        run.calls_after_update = saved.calls_after_update
        lost = differing(saved.unsaved, run.unsaved())
        run.train(saved.later_shares)
        return lost, run.outcome()

    try:
        lost, outcome = go_on()
    except UnusableCheckpoint as error:
        warnings.warn(f"A paused trial must start again, since its checkpoint {error}.", stacklevel=2)
        return
    gaps = {name: abs(value - outcome[name]) for name, value in saved.outcome.items()}
    if not ranks.agree(any(gap > 0 for gap in gaps.values())):
        return
    # Kernels on a GPU are not deterministic. A second resume shows how much differs by chance.
    again = go_on()[1]
    worst = max(gaps, key=gaps.__getitem__)
    if gaps[worst] > 100 * max(abs(again[name] - outcome[name]) for name in outcome):
        place = f" These are not saved: {', '.join(lost[:4])}." if lost else ""
        warnings.warn(
            f"A trial that is paused and resumed goes on differently, in {worst}.{place} {KEEP_IN_BUFFERS} "
            "An optimiser keeps it in self.state. With stopping=none, trials are not paused.",
            stacklevel=2,
        )
