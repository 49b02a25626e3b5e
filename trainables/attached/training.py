"""A run that trains in the script's own loop: its masks, and the weights of each validation.

The hooks are torch's global ones, so the model carries nothing of ours, and can be copied, pickled and wrapped.
"""

import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import optimizer as optimizers

from trainables.attached.calls import NOT_PLAIN, Family, Place, copy_of, is_plain, is_training
from trainables.attached.copies import Copies
from trainables.attached.loading import AttachedPruner, shrink
from trainables.attached.order import Train
from trainables.attached.watch import Watch
from trainables.checks.files import brief
from trainables.data.batches import map_leaves
from trainables.errors import SettingError
from trainables.models.layers import owner
from trainables.models.masks import Masks
from trainables.models.weights import Weights, snapshot
from trainables.own_loop import ask
from trainables.probe.sweeps_probe import speaks
from trainables.storage import Location


class TrainingWatch(Watch):
    """Copies the weights as each validation begins, and writes those that the sweep turns out to want.

    The validations between two stretches of training are a *round*. Its copies are kept until the next round begins,
    since a script may report late.
    """

    def __init__(self, model: nn.Module, scratch: Path, tokenizer: Any, order: Train) -> None:
        super().__init__(model, scratch, tokenizer)
        self._order = order
        self._pruner: AttachedPruner | None = None
        self._first: Weights | None = None  # until training has begun with them
        self._facts: dict[str, Any] = {}
        self._masks = Masks(model, {}, {})
        self._view = model
        self._copies = Copies(model)

        self._has_begun = False
        self._is_updating = False  # since an optimiser's step, the model has not been validated
        self._steps_under_way = 0  # an optimiser may call another
        self._owns: dict[int, bool] = {}
        self._rates: list[Any] = []
        self._masked_at = b""

        self._is_in_round = False
        self._unwritten: dict[str, Weights] = {}
        self._entries: dict[int, str] = {}  # by model, the part with which its batches begin
        self._validated: dict[int, tuple[bytes, bool]] = {}  # by model, its last glance and mode
        self._untrained: dict[int, bytes] = {}  # the copies that were called before any training

    def begin(self) -> None:
        if start := self._order.start:
            with self.unnoticed():
                self._pruner = AttachedPruner(self.task(), start)
                self._first = self._pruner.first_weights()
            self._facts = self._first.facts
            shrink(self.model, self._facts["cuts"])
            self._copies.replace_weights(Family(self.model), self._first.tensors, self._first.masks)
            # It shares the parameters, and keeps their names when the script wraps parts of its own model.
            self._view = copy_of(self.model, lambda tensor: tensor)
            self._masks = Masks(self._view, self._pruner.task.copies(self.model), self._first.masks)
            self._keep_pruned_gradients_out_of_norms()
        self._family = Family(self.model)
        self._notice = torch.compiler.disable(self._on_call)
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        self.undo.enter_context(nn.modules.module.register_module_forward_pre_hook(self._before_call))
        self.undo.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
        self.undo.enter_context(optimizers.register_optimizer_step_post_hook(self._after_step))

    def end(self) -> None:
        if os.getpid() == self.pid:
            self._write_round()
        super().end()

    def give_up(self, problem: str) -> None:
        """A trial trains on without a model being held. A level cannot."""
        if self._order.start or self._order.snapshot:
            super().give_up(problem)
        self.answer.problem = problem
        self._unwritten.clear()
        self.undo.close()
        self.tell()

    # Calls of modules

    def _before_call(self, module: nn.Module, args: Any) -> None:
        """Every module of the process passes here at every call, so an ordinary update leaves at once."""
        if torch.compiler.is_compiling():
            return
        if self._is_updating and torch.is_grad_enabled() and (module.training or self._family.trains_in_eval_mode):
            return
        self._notice(module)

    def _on_call(self, module: nn.Module) -> None:
        if os.getpid() != self.pid or torch.jit.is_tracing() or (place := self._family.place_of(module)) is None:
            return
        validates = self._family.validates(place)
        if not (validates or torch.is_grad_enabled()):
            return
        is_entry = self._entries.setdefault(id(place.model), place.path) == place.path or not place.path
        if not is_entry and validates == self._is_in_round:
            return
        with self.refusing(), torch.inference_mode(False), torch.no_grad():
            try:
                if not self._has_begun:
                    self._restore_first_weights()
                if validates:
                    self._on_validation(place)
                elif place.model is self.model:
                    self._on_training()
            except (SettingError, OSError):
                raise
            except Exception as error:  # such as a state that cannot be copied, which is no reason to fail a trial
                self.give_up(f"its weights cannot be read ({brief(error)})")

    def _watch_compiled_call(self) -> None:
        """`model.compile()` hides even the outermost call from hooks, so that call is announced."""
        for part in self._family.parts.values():
            compiled = part._compiled_call_impl
            if compiled is not None and not isinstance(compiled, _Announced):
                self._family.is_compiled = True
                part._compiled_call_impl = _Announced(self, part, compiled)
                self.undo.callback(setattr, part, "_compiled_call_impl", compiled)

    # Training

    def _restore_first_weights(self) -> None:
        """Undo what the script has initialised or loaded since `attach`, which was meant for its dense run."""
        if self._first is not None:
            self._copies.replace_weights(self._family, self._first.tensors, self._first.masks)

    def _on_training(self) -> None:
        if not self._has_begun:
            self._begin_training()
        if self._is_in_round:
            self._is_in_round = False
            self._entries.clear()
            self._family.forget_others()
            self._offer(None)
            self._refuse_new_weights()
        # A script may update its weights by hand, with no optimiser.
        if self._masks.kept and not self.answer.updates and self._family.glance(self.model) != self._masked_at:
            self._apply_masks()
            self._masked_at = self._family.glance(self.model)

    def _begin_training(self) -> None:
        self._has_begun = True
        self._facts = self._facts | {"first": hashlib.sha256(self._family.glance(self.model)).hexdigest()[:16]}
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        order = self._order
        if self.answer.updates != order.snapshot_step:
            return
        file = order.snapshot or os.path.join(order.folder, "rewind.safetensors")
        if speaks():
            Weights(snapshot(self._family.state_of(self.model)), self._facts).write(Location(file))
        if order.snapshot:
            self.end_run()

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Returns the step's arguments, if they are to change."""
        if not self._updates_model(optimizer):
            return None
        self._steps_under_way += 1
        if self._steps_under_way > 1:
            return None
        if not self._is_updating:
            with self.refusing():
                self._resume_updates(optimizer)
        if self.answer.updates.bit_count() == 1:  # ever more rarely, since a teacher never changes
            self._copies.restart_averages(self._family)
        start = self._order.start
        if start and start.level.lr_scale != 1:
            # The script's scheduler keeps its own rates, and only the step sees the scaled ones.
            self._rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * start.level.lr_scale
        if self._masks.kept and isinstance(optimizer, torch.optim.LBFGS):
            return map_leaves((args, kwargs), lambda one: self._masked(one) if callable(one) else one)
        return None

    def _masked(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """L-BFGS makes many updates in one step, and would otherwise fit the pruned weights too."""

        def masked() -> Any:
            self._apply_masks()
            loss = closure()
            with torch.no_grad():
                self._masks.apply_to_gradients()
            return loss

        return masked

    def _resume_updates(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.answer.updates:
            self._restore_first_weights()  # also if it was called once before it was initialised
            self._first = None
            self._copies.note_start(self._family)
            self._follow_replaced_parameters()
            self._watch_compiled_call()
            self._refuse_stale_state(optimizer)
        with torch.no_grad():
            self._on_training()

    def _follow_replaced_parameters(self) -> None:
        """Loading with `assign=True` puts new parameters in the place of those that were attached."""
        if self._view is not self.model:
            for name, tensor in self._family.state_of(self.model, keep_vars=True).items():
                if isinstance(tensor, nn.Parameter):
                    setattr(*owner(self._view, name), tensor)
            self._masks.set(self._masks.kept)

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not self._updates_model(optimizer):
            return
        self._steps_under_way -= 1
        if self._steps_under_way:
            return
        for group, rate in zip(optimizer.param_groups, self._rates, strict=False):
            group["lr"] = rate
        self._is_updating = True
        self._family.trains_in_eval_mode = not is_training(self.model)
        self.answer.updates += 1
        if (start := self._order.start) and self._pruner and start.level.gradual:
            # A script's next forward pass comes before its next step, so the cuts of that step are made now.
            with self.refusing():
                self._cut_on(self._pruner, start.updates)
        self._apply_masks()
        self._take_snapshot()

    def _cut_on(self, pruner: AttachedPruner, total: int) -> None:
        step = self.answer.updates
        for due in (0, 1) if step == 1 else (step,):
            pruner.before_update(due, total, self._view, self._masks)

    def _updates_model(self, optimizer: torch.optim.Optimizer) -> bool:
        if id(optimizer) not in self._owns:
            own = set(map(id, self.model.parameters()))
            held = (weight for group in optimizer.param_groups for weight in group["params"])
            self._owns[id(optimizer)] = any(id(weight) in own for weight in held)
            self.undo.callback(id, optimizer)  # holding it keeps its id from being reused
        return self._owns[id(optimizer)]

    def _refuse_stale_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuse an optimiser that has sized its state before the model lost channels."""
        if not self._facts.get("cuts"):
            return
        for weight, state in optimizer.state.items():
            sized = [one for one in state.values() if isinstance(one, Tensor) and one.ndim == weight.ndim > 0]
            if any(one.numel() > weight.numel() for one in sized):
                raise SettingError(
                    f"The script's {type(optimizer).__name__} was built before channels were cut, for the uncut model.",
                    way_out="Call trainables.attach before the optimiser is built.",
                )

    def _refuse_new_weights(self) -> None:
        if self._has_fixed_masks():
            self._copies.refuse_new_weights(self._family.state_of(self.model))

    def _has_fixed_masks(self) -> bool:
        """Tell whether an optimiser has trained the model under masks that stay as they are."""
        start = self._order.start
        return bool(self.answer.updates and self._masks.kept and start and not start.level.gradual)

    def _apply_masks(self) -> None:
        self._masks.follow()
        self._masks.apply()

    def _keep_pruned_gradients_out_of_norms(self) -> None:
        """Mask the gradients before they are clipped. Doing so at every update would double the masks' cost."""
        total_norm = clip_grad._get_total_norm

        def masked_norm(*args: Any, **options: Any) -> Tensor:
            self._masks.follow()
            self._masks.apply_to_gradients()
            return total_norm(*args, **options)

        clip_grad._get_total_norm = masked_norm
        self.undo.callback(setattr, clip_grad, "_get_total_norm", total_norm)

    # Validating

    def _on_validation(self, place: Place) -> None:
        model = place.model
        if not is_plain(model):
            self.give_up(NOT_PLAIN)
            return
        self._copies.restart_averages(self._family)
        glance = self._family.glance(model)
        if model is not self.model and self._is_teacher(model, glance):
            return
        may_be_teacher = model is not self.model and not self.answer.updates
        if may_be_teacher:
            self._untrained[id(model)] = glance
        starts_round = not self._is_in_round
        if starts_round:
            self._is_in_round = True
            self._is_updating = False
            self._validated.clear()
            self._entries = {id(model): place.path}
            if self._has_fixed_masks():
                self._copies.note_trained(self._family.state_of(self.model))
        if self._validated.get(id(model)) == (glance, is_training(model)):
            return
        if self._masks.kept and not may_be_teacher and not self._has_zeros(model):
            # An average still holds what was pruned since it began.
            state = self._family.state_of(model)
            self._copies.refuse_outdated_average(state)
            self._refuse_new_weights()
            for name, kept in self._masks.kept.items():
                state[name].data.mul_(kept.to(state[name].device))
        self._validated[id(model)] = self._family.glance(model), is_training(model)
        if speaks():
            self._offer(model, starts_round)

    def _is_teacher(self, copy: nn.Module, glance: bytes) -> bool:
        """Tell whether a copy has weights that do not come from this run's training."""
        if self._untrained.get(id(copy)) == glance or self._copies.is_unchanged(copy, glance):
            return True
        # Whatever is made of the model in mid-training has its zeros, unless more are cut as it trains.
        cuts_on = self._order.start is not None and self._order.start.level.gradual
        return bool(self.answer.updates) and not cuts_on and self._copies.is_new(copy) and not self._has_zeros(copy)

    def _has_zeros(self, model: nn.Module) -> bool:
        state = self._family.state_of(model)
        masks = self._masks.kept.items()
        return not any((state[name].bool() & ~kept.to(state[name].device)).any() for name, kept in masks)

    def _are_masks_final(self) -> bool:
        start = self._order.start
        updates = self.answer.updates
        return not (start and self._pruner) or self._pruner.settled(updates and updates + 1, start.updates)

    def _offer(self, model: nn.Module | None, starts_round: bool = False) -> None:
        """Write the round's weights if the sweep wants them, and then announce those that `model` now validates."""
        if model is None and not self._unwritten:
            return
        name = None if model is None else f"validated-{uuid.uuid4().hex[:12]}.safetensors"
        counts = model is not None and self._are_masks_final() and self._has_zeros(model)
        message = {"name": name, "starts_round": starts_round, "counts": counts, "updates": self.answer.updates}
        if ask({"kind": "validation"} | message):
            self._write_round()
        if starts_round:
            self._unwritten.clear()
        if model is not None and name and counts:
            kept = {name: mask.cpu() for name, mask in self._masks.kept.items()}
            facts = self._facts | {"pruned": list(kept), "state": {}}
            if all(weight.dtype == torch.float64 for weight in model.parameters()):
                facts["precision"] = "fp64"
            if self._family.is_compiled:
                facts["compiled"] = True
            self._unwritten[name] = Weights(snapshot(self._family.state_of(model)), facts, kept)

    def _write_round(self) -> None:
        try:
            for name, weights in self._unwritten.items():
                weights.write(Location(self._order.folder) / name)
        except SettingError as error:
            self.answer.problem = error.problem.rstrip(".")
        self._unwritten.clear()


class _Announced:
    """A module's compiled call, which first tells the watch."""

    def __init__(self, watch: TrainingWatch, module: nn.Module, compiled: Any) -> None:
        self._watch = watch
        self._module = module
        self._compiled = compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watch._before_call(self._module, args)
        return self._compiled(*args, **kwargs)
