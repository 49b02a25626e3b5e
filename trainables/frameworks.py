"""`attach`: connecting a model, or the Trainer of Lightning or of transformers, to a sweep. It imports none of them."""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from trainables.own_loop import (
    CANNOT_RESUME,
    FOLDER_VARIABLE,
    ORDER_VARIABLE,
    RESUMABLE_VARIABLE,
    log,
    random_state,
    set_random_state,
    trial_folder,
)
from trainables.probe.sweeps_probe import LightningEvents, TransformersEvents

T = TypeVar("T")
LIGHTNING_AVERAGES = ("WeightAveraging", "StochasticWeightAveraging")
"""By name, since older releases lack the first."""


def attach(trained: T) -> T:
    """Let a sweep hold a model, so that it can save, prune and deploy it. Outside a sweep this does nothing.

    Give the model before its optimiser is built, or a Trainer before `fit` or `train`. It is returned, as the same
    object. In a pruning level, the model then holds the previous level's weights, cut.

    A Trainer also gets a callback that reports each validation. With `resumable: true`, that saves a checkpoint in the
    trial's folder before each report, and the trainer starts from the last one. A trainer that would not go on exactly
    from there is never paused.
    """
    if "torch" in sys.modules and isinstance(trained, sys.modules["torch"].nn.Module):
        _hold(trained)
        return trained
    libraries = {"lightning.pytorch": _attach_lightning, "pytorch_lightning": _attach_lightning}
    for name, connect in (libraries | {"transformers": _attach_transformers}).items():
        if name in sys.modules and isinstance(trained, sys.modules[name].Trainer):
            if FOLDER_VARIABLE in os.environ:
                connect(sys.modules[name], trained, bool(os.environ.get(RESUMABLE_VARIABLE)))
            return trained
    raise TypeError(
        f"attach takes an nn.Module, or a Trainer of Lightning or of transformers, not a {type(trained).__name__}."
    )


def _hold(model: Any, tokenizer: Any = None) -> None:
    if ORDER_VARIABLE in os.environ:
        from trainables.attached.session import hold

        hold(model, tokenizer)


def _attach_lightning(lightning: Any, trainer: Any, resumable: bool) -> None:
    checkpoint = trial_folder() / "resume.ckpt"
    events = LightningEvents()

    # Lightning calls a `Checkpoint` last, once the module has logged its metrics for the end of the epoch.
    class SweepCallback(lightning.callbacks.Checkpoint):
        reports_to_sweep = True
        random_state: Any = None
        has_resumed = False
        # Without a ModelCheckpoint, this one is `trainer.checkpoint_callback`, of which scripts ask these.
        best_model_path = last_model_path = ""
        best_model_score = dirpath = None

        def setup(self, trainer: Any, module: Any, stage: str) -> None:
            if stage != "fit":  # another instance may be tested, as one that is loaded from a checkpoint
                return
            # The module may yet build its layers. The strategy then wraps it, and builds its optimisers.
            strategy = trainer.strategy
            set_up = strategy.setup

            def hold_and_set_up(*args: Any) -> None:
                del strategy.setup
                _hold_lightning_module(trainer, module)
                set_up(*args)

            strategy.setup = hold_and_set_up

        def on_save_checkpoint(self, trainer: Any, module: Any, saved: dict[str, Any]) -> None:
            if self.random_state is not None:
                saved["sweep_random_state"] = self.random_state

        def on_load_checkpoint(self, trainer: Any, module: Any, saved: dict[str, Any]) -> None:
            self.random_state = saved.get("sweep_random_state")

        def on_train_start(self, trainer: Any, module: Any) -> None:
            self.has_resumed = self.random_state is not None
            if self.has_resumed:
                set_random_state(self.random_state[trainer.global_rank])
                self.random_state = None

        def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
            # A resumed epoch would use the order of rows that was drawn before the random state was restored.
            loop = trainer.fit_loop
            if self.has_resumed and (loop.is_resuming or loop.epoch_loop.restarting):
                iter(loop._data_fetcher)
            self.has_resumed = False

        def on_validation_end(self, trainer: Any, module: Any) -> None:
            if report := events.report_at("on_validation_end", trainer):
                # Lightning would begin the loader again after a resume in mid-epoch.
                log(report, **{CANNOT_RESUME: int(trainer.state.fn == "fit")})

        def on_test_end(self, trainer: Any, module: Any) -> None:
            log(events.report_at("on_test_end", trainer))

        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            if not (report := events.report_at("on_train_epoch_end", trainer)):
                return
            can_resume = not _has_own_randomness(trainer)
            if resumable and can_resume:
                self.random_state = _every_ranks_random_state(trainer)
                with _plateaus_stepped(trainer):
                    trainer.save_checkpoint(checkpoint, weights_only=False)
                self.random_state = None
            log(report, **{CANNOT_RESUME: int(not can_resume)})

    trainer.callbacks.append(SweepCallback())
    if resumable and checkpoint.exists():
        fit = trainer.fit

        @functools.wraps(fit)
        def resume(*args: Any, **options: Any) -> Any:
            del trainer.fit
            # The file is this run's own, and may hold any object that is among the module's hyperparameters.
            return fit(*args[:4], **options | {"ckpt_path": str(checkpoint), "weights_only": False})

        trainer.fit = resume


def _hold_lightning_module(trainer: Any, module: Any) -> None:
    """Hold the module. If that cuts it, Lightning's averaging callbacks, which have copied it, are set up again."""
    from torch.nn.parameter import is_lazy

    def sizes() -> list[Any]:
        return [weight.shape for weight in module.parameters() if not is_lazy(weight)]

    before = sizes()
    _hold(module)
    if sizes() == before:
        return
    for callback in trainer.callbacks:
        if any(kind.__name__ in LIGHTNING_AVERAGES for kind in type(callback).__mro__):
            callback.setup(trainer, module, "fit")


def _has_own_randomness(trainer: Any) -> bool:
    """Whether a training loader draws from a generator, or has lasting workers, whose state no checkpoint holds."""
    for loader in trainer.fit_loop._combined_loader.flattened:
        generators = (getattr(one, "generator", None) for one in (loader, getattr(loader, "sampler", None)))
        if getattr(loader, "persistent_workers", False) or any(one is not None for one in generators):
            return True
    return False


def _every_ranks_random_state(trainer: Any) -> list[Any]:
    import torch

    state = random_state()
    states = [state] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(states, state)
    return states


@contextlib.contextmanager
def _plateaus_stepped(trainer: Any) -> Iterator[None]:
    """Step the plateau schedulers for a while. Lightning steps them after the checkpoint, and not on a resume."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    groups = [group for scheduler in schedulers for group in scheduler.optimizer.param_groups]
    rates = [copy.deepcopy(group["lr"]) for group in groups]
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    try:
        yield
    finally:
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def _attach_transformers(transformers: Any, trainer: Any, resumable: bool) -> None:
    events = TransformersEvents()

    def handler(event: str) -> Any:
        def handle(self: Any, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
            if event == "on_evaluate" and events.is_training and resumable:
                control.should_save = True
            if report := events.report_at(event, state, metrics):
                log(report)

        return handle

    class SweepCallback(transformers.TrainerCallback):
        reports_to_sweep = True
        on_train_begin = handler("on_train_begin")
        on_step_begin = handler("on_step_begin")
        on_evaluate = handler("on_evaluate")
        on_save = handler("on_save")
        on_train_end = handler("on_train_end")

    def build_and_hold(*args: Any, **options: Any) -> Any:
        model = build(*args, **options)
        _hold(model, tokenizer)
        return model

    trainer.add_callback(SweepCallback())
    tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if trainer.model_init is None:
        _hold(trainer.model, tokenizer)
    else:  # `train` builds the model anew
        build = trainer.call_model_init
        trainer.call_model_init = build_and_hold
    if resumable:
        _resume_transformers(trainer)


def _resume_transformers(trainer: Any) -> None:
    args = trainer.args
    args.save_only_model = False  # a resume needs the optimiser, the schedule and the random state
    args.restore_callback_states_from_checkpoint = True  # such as the patience that early stopping has used
    args.ignore_data_skip = False
    if not Path(args.output_dir).resolve().is_relative_to(trial_folder().resolve()):
        args.output_dir = str(trial_folder())  # trials must not find each other's checkpoints
    if args.save_total_limit is None:
        args.save_total_limit = 2
    # The state is a checkpoint's last file, so one that has it is whole.
    whole = [state.parent for state in Path(args.output_dir).glob("checkpoint-*/trainer_state.json")]
    if whole:
        last = max(whole, key=lambda folder: int(folder.name.removeprefix("checkpoint-")))
        train = trainer.train

        @functools.wraps(train)
        def resume(resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
            return train(str(last), *rest, **options)

        trainer.train = resume
