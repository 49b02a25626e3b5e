"""A model in training: its next update, and all that a resume needs. The loop drives one, and so does the preflight."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from trainables.errors import SettingError, is_out_of_memory
from trainables.models.state import unsaved_state
from trainables.seeds import Purpose, derive
from trainables.task import Progress, overrides
from trainables.training.average import WeightAverage
from trainables.training.evaluation import Evaluator
from trainables.training.feed import Share
from trainables.training.history import Report
from trainables.training.optimizers import load_optimizer, set_momentum, set_rates, switch_to_amsgrad
from trainables.training.parallel import Ranks
from trainables.training.precision import HALF
from trainables.training.rollback import Rollback
from trainables.training.selection import Selection
from trainables.training.setup import Setup
from trainables.training.spec import Callbacks
from trainables.training.totals import MetricTotals, Totals
from trainables.training.update import Updater


@dataclass
class Position:
    """How far a run has come. `weights` names the file of its best checkpoint."""

    step: int = 0
    validations: int = 0
    seconds: float = 0.0
    joules: float | None = None
    weights: str | None = None
    history: list[Report] = field(default_factory=list)


class Training:
    """A model in training, with all that changes as it trains. `dump` and `restore` are the content of `latest.pt`."""

    def __init__(self, setup: Setup, ranks: Ranks, callbacks: Callbacks) -> None:
        task = setup.spec.task
        settings = setup.spec.train
        self.setup = setup
        self.ranks = ranks
        self.callbacks = callbacks
        self.at = Position()
        self.selection = Selection()
        self.metric_totals = MetricTotals(ranks)
        penalty = setup.pruner.penalty if setup.pruner else None
        self.updater = Updater(
            task,
            setup.model,
            setup.optimizer,
            settings,
            ranks,
            setup.parallel,
            setup.masks,
            self.metric_totals,
            penalty,
        )
        self.evaluator = Evaluator(task, setup.model, settings, ranks, callbacks.pulse, setup.parallel)
        self.average = WeightAverage(setup.model, settings.ema) if settings.ema else None
        self.rollback = None
        if settings.rollback:
            self.rollback = Rollback(settings.rollback, setup.adapted, setup.optimizer, self.average)
        self.after_update = task.after_update if overrides(task, "after_update") else None
        self.unsaved_as_built = unsaved_state(setup.model)

    def progress(self, step: int) -> Progress:
        """Return where the run stands after this many updates."""
        return Progress(step, self.setup.schedule.total, step / self.setup.feed.steps_per_epoch)

    def update(self, share: Share) -> None:
        """Make the next update. The model must be in its training modes."""
        setup = self.setup
        spec = setup.spec
        step = self.at.step
        if setup.pruner:
            setup.pruner.before_update(step, setup.schedule.total, setup.model, setup.masks)
        if spec.refit and setup.schedule.plateau:
            setup.schedule.repeat_plateau_cuts(spec.refit.rates, step)
        if spec.train.amsgrad_epoch is not None and step >= spec.train.amsgrad_epoch * setup.feed.steps_per_epoch:
            switch_to_amsgrad(setup.optimizer)
        set_rates(setup.optimizer, setup.schedule.rate(step), setup.schedule.weight_decay(step))
        if (momentum := setup.schedule.momentum(step)) is not None:
            set_momentum(setup.optimizer, momentum)
        self.updater.update(share, derive(spec.seed, Purpose.UPDATE, step, self.ranks.rank))
        setup.masks.apply()
        self.at.step += 1
        if self.after_update:
            with torch.no_grad():
                self.after_update(setup.model, self.progress(self.at.step))
            setup.masks.apply()
        if self.average:
            self.average.update()
        self.callbacks.pulse()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the weights that are scored and saved: the average of `train.ema`, or else its own."""
        if self.average is None:
            yield
            return
        # Some layers change their weights with their mode, so they are exchanged in the mode that they train in.
        self.setup.adapted.train()
        own = self.average.lend()
        self.setup.masks.apply()  # the average remembers weights from before they were cut
        try:
            yield
        finally:
            self.setup.adapted.train()
            self.average.take_back(own)

    def dump(self) -> dict[str, Any]:
        """Return all that the run needs to go on exactly where it is."""
        setup = self.setup
        scaler = self.updater.scaler
        return {
            "loop": json.dumps([vars(self.at), vars(self.selection), vars(self.metric_totals.totals)]),
            "state": json.dumps(setup.state),
            "base": setup.adapted.base,
            "model": setup.adapted.trained_state(),
            "masks": setup.masks.kept,
            "optimizer": setup.optimizer.state_dict(),
            "schedule": setup.schedule.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "rollback": self.rollback.state if self.rollback else None,
            "average": self.average.tensors if self.average else None,
        }

    def restore(self, latest: dict[str, Any], origin: object) -> None:
        """Go on from what `dump` returned."""
        setup = self.setup
        position, selection, totals = json.loads(latest["loop"])
        self.at = Position(**position)
        self.selection = Selection(**selection)
        self.metric_totals.totals = Totals(**totals)
        setup.adapted.load_trained(latest["model"], latest["base"], origin)
        setup.masks.set(latest["masks"])
        load_optimizer(setup.optimizer, latest["optimizer"])
        setup.schedule.load_state_dict(latest["schedule"])
        if self.updater.scaler:
            self.updater.scaler.load_state_dict(latest["scaler"])
        if self.rollback:
            self.rollback.state = latest["rollback"]
        if self.average:
            self.average.load(latest["average"])

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Refuse by name a first batch whose types do not fit the model's at this `train.precision`."""
        try:
            yield
        except RuntimeError as error:
            if self.at.step == 0 and not is_out_of_memory(error):
                self._refuse_use_of_shards(error)
                self._refuse_single_complex_tensors(error)
                self._refuse_half_inputs(error)
            raise

    def _refuse_use_of_shards(self, error: RuntimeError) -> None:
        """Say what sharding asks of a task whose first update has failed."""
        if self.setup.parallel.is_sharded:
            raise SettingError(
                f"With train.shard, the first update failed: {str(error).splitlines()[0].rstrip('.')}.",
                way_out="If it passes without, something uses a block's weights outside that block's forward, or "
                "train.optimizer cannot take sharded tensors. Name other blocks, or use adamw, adam or sgd.",
            ) from error

    def _refuse_single_complex_tensors(self, error: RuntimeError) -> None:
        """Name a tensor that `model.double()` left as it was. It is not converted here: a model may rely on that."""
        if self.setup.spec.train.precision != "fp64":
            return
        for name, value in self.setup.model.state_dict().items():
            if getattr(value, "dtype", None) == torch.complex64:
                raise SettingError(
                    f"With train.precision=fp64, {name} is still complex64: {error}.",
                    way_out="Build it with dtype=torch.get_default_dtype().to_complex(), or use fp32.",
                ) from error

    def _refuse_half_inputs(self, error: RuntimeError) -> None:
        """Point to autocast if the first batch fails without it, and passes with it."""
        if self.setup.spec.train.precision != "fp32" or self._first_batch_passes(None):
            return
        for precision, dtype in HALF.items():
            if self._first_batch_passes(dtype):
                raise SettingError(
                    f"The task mixes tensors in half precision with weights that are kept in fp32 to train: {error}.",
                    way_out=f"Leave them in fp32. To compute in half precision, set train.precision={precision}.",
                ) from error

    def _first_batch_passes(self, autocast_dtype: torch.dtype | None) -> bool:
        try:
            batch = self.updater.place(self.setup.feed[0].batches[0])
            with torch.autocast(self.ranks.device.type, autocast_dtype, enabled=autocast_dtype is not None):
                self.setup.spec.task.loss(self.setup.model, batch)
        except Exception:
            return False
        return True
