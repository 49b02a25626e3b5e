"""Connecting the Trainer of Lightning or of transformers to a sweep. Neither library is imported until it is used."""

import functools
import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from trainables.own_loop import FOLDER_VARIABLE, RESUMABLE_VARIABLE, log, trial_folder

T = TypeVar("T")


def attach(trainer: T) -> T:
    """Add a callback that reports each validation. Call it before `fit` or `train`. Outside a sweep it adds nothing.

    With `resumable: true`, the callback also saves a checkpoint in the trial's folder before each report, and the
    trainer starts from the last one.
    """
    libraries = {"lightning.pytorch": _attach_lightning, "pytorch_lightning": _attach_lightning}
    for name, connect in (libraries | {"transformers": _attach_transformers}).items():
        if name in sys.modules and isinstance(trainer, sys.modules[name].Trainer):
            if FOLDER_VARIABLE in os.environ:
                connect(sys.modules[name], trainer, bool(os.environ.get(RESUMABLE_VARIABLE)))
            return trainer
    raise TypeError(f"attach takes a Trainer of Lightning or of transformers, not a {type(trainer).__name__}.")


def _attach_lightning(lightning: Any, trainer: Any, resumable: bool) -> None:
    checkpoint = trial_folder() / "resume.ckpt"

    # Lightning calls a `Checkpoint` last, once the module has logged its metrics for the end of the epoch.
    class SweepCallback(lightning.callbacks.Checkpoint):
        has_validated = False

        def on_fit_end(self, trainer: Any, module: Any) -> None:
            if trainer.ckpt_path == str(checkpoint):
                trainer.ckpt_path = None  # or a later `test` would load it

        def on_validation_end(self, trainer: Any, module: Any) -> None:
            if trainer.state.fn == "fit" and not trainer.sanity_checking:
                self.has_validated = True
                if not trainer.is_last_batch:
                    self.report(trainer)

        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            if self.has_validated or not trainer.enable_validation:
                self.report(trainer)

        def report(self, trainer: Any) -> None:
            self.has_validated = False
            if resumable:
                trainer.save_checkpoint(checkpoint)
            log(trainer.callback_metrics, step=trainer.global_step)

    trainer.callbacks.append(SweepCallback())
    if resumable and checkpoint.exists():
        trainer.ckpt_path = str(checkpoint)


def _attach_transformers(transformers: Any, trainer: Any, resumable: bool) -> None:
    class SweepCallback(transformers.TrainerCallback):
        def __init__(self) -> None:
            self.unreported: dict[str, Any] = {}
            self.training = self.has_evaluated = False

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.training = True

        def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
            # An evaluation after the training is often of the test set, so it only counts if there was no other.
            if self.training or (state.global_step and not self.has_evaluated):
                self.has_evaluated = True
                self.unreported |= metrics | {"step": state.global_step}
                control.should_save = control.should_save or resumable
                if not self.training:
                    self.report()

        def on_train_end(self, *_: Any, **__: Any) -> None:
            self.training = False
            self.report()

        def report(self, *_: Any, **__: Any) -> None:
            metrics, self.unreported = self.unreported, {}
            if metrics:
                log(metrics)

        # By then, every evaluation set has been scored and the checkpoint is written.
        on_save = on_step_begin = report

    trainer.add_callback(SweepCallback())
    if resumable:
        _resume_transformers(trainer)


def _resume_transformers(trainer: Any) -> None:
    args = trainer.args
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
