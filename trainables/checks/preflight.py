"""A few of a run's real updates, and all that it will do with them, before any trial is spent on it.

The model trains, is scored and is saved. A model built from the saved weights must give the same score. Then a fresh
model and optimiser load the checkpoint, and the run is known to resume exactly if they go on alike.
"""

import gc
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from trainables.data.batches import own_copy
from trainables.data.parts import Fold, some_rows
from trainables.errors import SettingError
from trainables.models.lora import plain_name
from trainables.models.state import magnitude, unsaved_state
from trainables.storage import Location, StorageError
from trainables.training import diagnostics
from trainables.training.checkpoints import Checkpoints, UnusableCheckpoint
from trainables.training.feed import Share
from trainables.training.loop import with_val_alias
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.run import Training
from trainables.training.saved_model import Claim, WarmUp, check_file, check_file_on_leader
from trainables.training.setup import Setup, is_sharded_run, set_up, trains_batch_norm
from trainables.training.spec import Callbacks, Pruner, RunSpec

SCORED_ROWS = 2048
"""Rows of each set that are scored: enough for a metric that needs every class, and still quick."""
UPDATES = 2
"""Before the checkpoint, and again after it."""


@dataclass(frozen=True)
class Preflight:
    """What the first batches show about a run. One that does not resume exactly must never be paused."""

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
    resumes_exactly: bool = True


@dataclass(frozen=True)
class _Saved:
    """What is kept of the first run, so that its memory is free for the next.

    `outcome` is where `later_shares` took it after the checkpoint.
    """

    task_state: Any
    claim: Claim | None
    calls_after_update: bool
    has_checkpoint: bool
    later_shares: list[Share]
    outcome: dict[str, float]


def preflight(
    spec: RunSpec, fold: Fold, ranks: Ranks, pulse: Callable[[], None] = lambda: None, pruner: Pruner | None = None
) -> Preflight:
    """Try a run. Raises `SettingError` if it cannot train, or if its saved model would miss its score."""
    callbacks = Callbacks(pulse=pulse)
    with torch_flags(spec.train, ranks.device), tempfile.TemporaryDirectory() as temporary:
        sharded = ranks if is_sharded_run(spec.train, ranks) else None
        checkpoints = Checkpoints(Location(ranks.agree(temporary) if sharded else temporary), sharded)
        training = Training(set_up(spec, fold, ranks, pruner), ranks, callbacks)
        with training.explaining_errors():
            found = _first_update(training, fold)
        saved = _save_and_go_on(training, fold, checkpoints)
        del training
        if saved is None:
            return found
        sizes = ranks.agree(checkpoints.folder.files())
        found = replace(found, weights_bytes=sizes.pop("model.safetensors"), checkpoint_bytes=sum(sizes.values()))
        _free_memory(found)
        check = check_file_on_leader if sharded else check_file
        check(spec, checkpoints.folder / "model.safetensors", saved.claim, ranks, pulse)

        def fresh() -> Training:
            _free_memory(found)
            return Training(set_up(spec, fold, ranks, state=saved.task_state), ranks, callbacks)

        return replace(found, resumes_exactly=_resumes_exactly(saved, checkpoints, fresh, ranks))


def _free_memory(found: Preflight) -> None:
    """Collect the reference cycles that keep a large model alive. For a small one that takes longer than the check."""
    if found.counts["parameters"] > 1e6:
        gc.collect()


def _train(training: Training, shares: list[Share]) -> None:
    """Make an update from a copy of each share. A loss may work in place, and these batches are used again."""
    training.setup.adapted.train()
    for share in shares:
        training.update(share._replace(batches=own_copy(share.batches)))
    training.metric_totals.read()


def _outcome(training: Training) -> dict[str, float]:
    """Return a number for each parameter that trains, which spares a copy of the model."""
    named = training.setup.model.named_parameters()
    return {name: magnitude(parameter) for name, parameter in named if parameter.requires_grad}


def _first_update(training: Training, fold: Fold) -> Preflight:
    """Score the untrained model and make one update, which shows every metric of the run."""
    setup = training.setup
    settings = setup.spec.train
    feed = setup.feed
    feed.refuse_repeated_draws(0, training.ranks)
    # Scoring comes first, so that a baseline whose first update blows up still shows its metrics.
    metrics: dict[str, float] = {}
    for name, part in fold.sets.items():
        if name != "test":
            metrics |= training.evaluator.metrics(name, some_rows(part, SCORED_ROWS))
    metrics = with_val_alias(metrics, fold)
    _train_watching_after_update(training, feed[0])
    metrics |= training.metric_totals.metrics(settings.loss_weights)
    counts = diagnostics.parameter_counts(setup.model)
    names = [*metrics, *counts, "seconds"]
    if diagnostics.find_counters(training.ranks.device):
        names.append("joules")
    return Preflight(
        metrics=names,
        counts=counts,
        stream=feed.is_endless,
        steps_per_epoch=feed.steps_per_epoch,
        epoch_examples=feed.epoch_rows,
        total_examples=feed.examples(setup.schedule.total),
        warmup_examples=feed.examples(setup.schedule.warmup),
        validation_examples=feed.examples(settings.val_steps or feed.steps_per_epoch),
        notes=_notes(setup, training.ranks),
    )


def _train_watching_after_update(training: Training, share: Share) -> None:
    """Make one update, and drop the task's `after_update` from later ones unless it changes what is not saved.

    It may have effects outside the model, which a check should not repeat without need.
    """
    after_update = training.after_update

    def watched(model: Any, progress: Any) -> None:
        assert after_update is not None
        before = unsaved_state(model)
        after_update(model, progress)
        training.after_update = after_update if unsaved_state(model) != before else None

    if after_update:
        training.after_update = watched
    _train(training, [share])


def _notes(setup: Setup, ranks: Ranks) -> list[str]:
    """Return facts about the first update that the user may not expect. Refuses one that trained nothing."""
    settings = setup.spec.train
    trainable = {plain_name(name): weight for name, weight in setup.model.named_parameters() if weight.requires_grad}
    unused = [name for name, parameter in trainable.items() if parameter.grad is None]
    if len(unused) == len(trainable):
        raise SettingError(f"The loss depends on no trainable parameter, such as {unused[0]}, so nothing would train.")
    notes = []
    if unused:
        more = ", ..." if len(unused) > 4 else ""
        notes.append(f"No gradient reached {', '.join(unused[:4])}{more} in the first batch.")
    if trains_batch_norm(setup.adapted) and (parts := ranks.size * settings.accumulation) > 1:
        notes.append(f"Batch norm sees one micro-batch of about {max(2, settings.batch_size // parts)} rows at a time.")
    return notes


def _save_and_go_on(training: Training, fold: Fold, checkpoints: Checkpoints) -> _Saved | None:
    """Score and save the run, and train on. Returns None if a rank's temporary folder has no room for it."""
    setup = training.setup
    total = setup.schedule.total
    _train(training, [setup.feed[step] for step in range(1, min(UPDATES, total))])
    training.updater.drop_gradients()
    training.ranks.share_buffers(setup.model)
    tries_resume = not setup.pruner and total > UPDATES  # a level resumes as its dense run does
    # Shards go to the leader's temporary folder, which other nodes lack.
    tries_resume = tries_resume and all(training.ranks.gather(checkpoints.folder.exists()))
    has_checkpoint = False
    try:
        with training.averaged():
            claim = _claim(training, fold)
            checkpoints.write_weights("model.safetensors", setup.weights())
        has_checkpoint = tries_resume and _write_latest(training, checkpoints)
        has_room = True
    except StorageError:
        has_room = False
    if not all(training.ranks.gather(has_room)):
        return None
    later = [setup.feed[step] for step in range(UPDATES, min(2 * UPDATES, total))] if tries_resume else []
    _train(training, later)
    return _Saved(setup.state, claim, training.after_update is not None, has_checkpoint, later, _outcome(training))


def _claim(training: Training, fold: Fold) -> Claim | None:
    """Score the model as it stands. There is nothing to claim without validation rows, or after a divergence."""
    if "val" not in fold.sets:
        return None
    part = some_rows(fold.sets["val"], SCORED_ROWS)
    metrics = training.evaluator.metrics("val", part)
    if not math.isfinite(metrics["val/loss"]):
        return None
    warm_up = WarmUp(training.progress(training.at.step), training.progress(_first_validation(training.setup)))
    return Claim(part, metrics, unsaved_state(training.setup.model), warm_up)


def _first_validation(setup: Setup) -> int:
    """Return the step of the run's first validation."""
    return min(setup.schedule.total, setup.spec.train.val_steps or setup.feed.steps_per_epoch)


def _write_latest(training: Training, checkpoints: Checkpoints) -> bool:
    """Write the checkpoint. Returns False if it cannot be saved, and the run needs none unless it is paused."""
    try:
        checkpoints.write_latest(training.dump(), None)
    except SettingError:
        if _first_validation(training.setup) < training.setup.schedule.total:
            raise
        return False
    return True


def _resumes_exactly(saved: _Saved, checkpoints: Checkpoints, fresh: Callable[[], Training], ranks: Ranks) -> bool:
    """Tell whether a fresh run that loads the checkpoint goes on as the first one did, but for chance."""

    def go_on() -> dict[str, float]:
        training = fresh()
        training.restore(checkpoints.read_latest() or {}, "The checkpoint")
        if not saved.calls_after_update:
            training.after_update = None
        _train(training, saved.later_shares)
        return _outcome(training)

    def gap(first: dict[str, float], second: dict[str, float]) -> float:
        return ranks.agree(max(abs(first[name] - second[name]) for name in first))

    if not saved.later_shares:
        return True
    if not saved.has_checkpoint:
        return False
    try:
        resumed = go_on()
    except UnusableCheckpoint:
        return False
    difference = gap(saved.outcome, resumed)
    if difference == 0 or math.isnan(difference):
        return True
    # Kernels on a GPU are not deterministic. A second resume shows how much differs by chance.
    return difference <= 100 * gap(resumed, go_on())
