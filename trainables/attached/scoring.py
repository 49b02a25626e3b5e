"""A run that has the script validate given weights, or a file in the model's place, and records the model's inputs.

The script trains as usual up to its first report, and whatever it then validates gets those weights. The run is thrown
away, so the model's classes can be wrapped, which also shows a direct call of `forward`.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainables.attached.calls import NOT_PLAIN, Family, Place, is_plain, is_training
from trainables.attached.copies import Copies
from trainables.attached.loading import AttachedPruner, overwrite, shrink
from trainables.attached.order import CALLS, Score
from trainables.attached.original import Original, differs
from trainables.attached.recorded import RECORDED_ROWS, TRAINING, VALIDATION, Call, RecordedTask, save_layout
from trainables.attached.watch import Watch
from trainables.checks.files import brief
from trainables.data.batches import map_leaves, tensors_in
from trainables.errors import SettingError
from trainables.export.calls import ModelCall, filled
from trainables.export.candidates import open_file
from trainables.export.sizes import in_batches_of, row_axes
from trainables.models.weights import Weights, read_weights, snapshot
from trainables.own_loop import ask
from trainables.probe.sweeps_probe import speaks
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location
from trainables.training.adapting import rebuild
from trainables.training.comparison import tolerance_of

MOST_CALLS = 256


class ScoringWatch(Watch):
    def __init__(self, model: nn.Module, scratch: Path, tokenizer: Any, order: Score) -> None:
        super().__init__(model, scratch, tokenizer)
        self._order = order
        self._weights: Weights | None = None
        self._file: _FileInPlace | None = None
        self._is_in_call = False
        self._has_been_called = False
        self._loaded: dict[int, tuple[bytes, bool]] = {}  # by model, its glance and mode since it last trained
        self._copies = Copies(model)
        self._has_updated = False
        self._borrowed: dict[nn.Module, dict[str, Any]] = {}  # the own weights of copies that may yet be teachers
        self._calls = Counter[str]()
        self._rows = Counter[str]()
        self._entry: tuple[int, str] | None = None  # the model and part with which this validation began
        self._original: Original | None = None
        self._compared: set[tuple[int, bool, bool]] = set()  # each model, in which mode, and whether it had trained

    def begin(self) -> None:
        order = self._order
        with self.unnoticed():
            if order.start and order.weights:
                self._weights = AttachedPruner(self.task(), order.start).first_weights()
                if speaks():
                    self._weights.write(Location(order.weights))
            elif order.weights:
                self._weights = read_weights(Location(order.weights))
            if order.file and self._weights:
                self._file = _FileInPlace(self.task(), self._weights, Location(order.file), order.threads)
        if self._weights:
            shrink(self.model, self._weights.facts.get("cuts", []))
        self._family = Family(self.model)
        self._averaging_norms = _averaging_norms(self.model)
        if order.records:
            with contextlib.suppress(SettingError):  # a model that cannot be copied can still be scored
                self._original = Original(self.model)
        self.undo.enter_context(torch.compiler.set_stance("force_eager"))
        self.undo.enter_context(register_optimizer_step_post_hook(self._after_step))
        kinds = {kind for part in self._family.parts.values() for kind in type(part).__mro__ if kind is not nn.Module}
        own = {kind: forward for kind in kinds if inspect.isfunction(forward := vars(kind).get("forward"))}
        self.undo.enter_context(_with_forwards({kind: self._wrapped(forward) for kind, forward in own.items()}))
        # TorchScript looks a method's names up in its globals, so it must find the method itself.
        if script := getattr(torch.jit, "script", None):  # later releases of torch have none
            torch.jit.script = _with_forwards(own)(script)
            self.undo.callback(setattr, torch.jit, "script", script)

    def _after_step(self, *_: Any) -> None:
        self._family.trains_in_eval_mode = not is_training(self.model)
        self._note_training()
        if not self._has_updated:
            self._has_updated = True
            while self._borrowed:
                overwrite(*self._borrowed.popitem())
            self._copies.note_start(self._family)

    def _note_training(self) -> None:
        self._loaded.clear()
        self._entry = None

    def _wrapped(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_own_call = os.getpid() == self.pid and not (self._is_in_call or _is_being_traced())
            if not is_own_call or (place := self._family.place_of(module)) is None:
                return forward(module, *args, **kwargs)
            self._is_in_call = True
            try:
                with self.refusing():
                    return self._on_call(place, module, forward, args, kwargs)
            finally:
                self._is_in_call = False

        return watched

    def _on_call(self, place: Place, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = Call.of(place.path, module, args, kwargs)
        if not self._has_been_called and self._order.draw:
            seed_all(derive(Purpose.EVALUATE, self._order.draw))
        self._has_been_called = True
        if not self._family.validates(place) or self._renews_statistics(place.model):
            self._note_training()
            self._record(call, TRAINING)
            return forward(module, *args, **kwargs)
        if place.model is not self.model and self._copies.is_unchanged(place.model, self._family.glance(place.model)):
            return forward(module, *args, **kwargs)  # a teacher, on which the script's score may depend

        is_first = self._entry is None
        self._load(place.model)
        self._count(place, call)
        self._record(call, VALIDATION)
        if self._file and self._file.path == place.path:
            self.answer.file_calls += 1
            output = self._from_file(self._file, call, functools.partial(forward, module), args, kwargs)
        elif self._file and not self.answer.model_calls and _has_reported():
            output = forward(module, *args, **kwargs)
        else:
            self.answer.model_calls += 1
            # A hook may have computed the weights of the part that is called, as weight norm does.
            can_compare = is_first and not module._forward_pre_hooks
            expected = self._original_outputs(place, forward, args, kwargs) if can_compare else []
            output = forward(module, *args, **kwargs)
            if expected:
                self._compare(place.model, expected, output)
        self.tell()  # the run is ended at its first report, perhaps by a signal
        return output

    def _renews_statistics(self, model: nn.Module) -> bool:
        return model.training and _averaging_norms(model) > self._averaging_norms

    def _from_file(self, file: "_FileInPlace", call: Call, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return file(call, forward, args, kwargs)
        except SettingError:
            if not _has_reported():
                raise
        return forward(*args, **kwargs)

    def _original_outputs(self, place: Place, forward: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor]:
        """Return what the model as it was attached gives for a call, unless such a validation has been compared."""
        model = place.model
        kind = id(model), is_training(model), bool(self._calls[TRAINING])
        if self._original is None or kind in self._compared:
            return []
        self._compared.add(kind)
        return self._original.outputs(model, self._family.state_of(model), place.path, forward, args, kwargs)

    def _compare(self, model: nn.Module, expected: list[Tensor], output: Any) -> None:
        """Note why a validation gives other outputs, if it does. The latest counts, since the report follows it."""
        is_other = differs(expected, output, self.answer.tolerance.outputs)
        is_in_training_mode = any(part.training for part in model.modules())
        self.answer.needs_training_mode = is_other and is_in_training_mode
        self.answer.is_of_changed_model = is_other and not is_in_training_mode

    def _load(self, model: nn.Module) -> None:
        """Give a model that validates the weights to score, unless it still has them."""
        if not is_plain(model):
            self.give_up(NOT_PLAIN)
        if self._weights and self._loaded.get(id(model)) != (self._family.glance(model), is_training(model)):
            with torch.inference_mode(False):
                if not (model is self.model or self._has_updated or model in self._borrowed):
                    self._borrowed[model] = snapshot(model.state_dict())
                overwrite(model, self._weights.tensors)
            self._loaded[id(model)] = self._family.glance(model), is_training(model)

    def _count(self, place: Place, call: Call) -> None:
        answer = self.answer
        if self._entry is None:
            self._entry = id(place.model), place.path
            self._rows["round"] = 0
            device = next(place.model.parameters()).device.type
            answer.tolerance = tolerance_of(place.model, "bf16" if torch.is_autocast_enabled(device) else "fp32")
            answer.misfit = self._family.misfit()
        if self._entry == (id(place.model), place.path):
            self._rows["round"] += call.rows
            answer.rows = max(answer.rows, self._rows["round"])

    def _record(self, call: Call, phase: str) -> None:
        """Save the first calls of a phase. A batch that is begun is saved whole."""
        if not (self._order.records and speaks()) or self._calls[phase] >= MOST_CALLS:
            return
        folder = self.scratch / CALLS
        rows = f"{phase} of {call.path}"
        if self._rows[rows] >= RECORDED_ROWS[phase]:
            return
        if phase == VALIDATION and not self._calls[phase]:
            save_layout(self._family.state_of(self.model, keep_vars=True), folder)
        try:
            with torch.inference_mode(False):
                call.save(folder, phase, self._calls[phase])
        except OSError:
            raise
        except Exception as error:  # an object refuses to be pickled in its own way
            self.give_up(f"it is called with an argument that cannot be saved ({brief(error)})")
        self._calls[phase] += 1
        self._rows[rows] += call.rows


@contextlib.contextmanager
def _with_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each of these classes another `forward` for a while."""
    with contextlib.ExitStack() as undo:
        for kind, forward in forwards.items():
            undo.callback(setattr, kind, "forward", kind.forward)
            kind.forward = forward
        yield


def _averaging_norms(model: nn.Module) -> int:
    """Count the batch norms that have no momentum. `swa_utils.update_bn` sets that while it renews them."""
    return sum(isinstance(part, _BatchNorm) and part.momentum is None for part in model.modules())


def _has_reported() -> bool:
    """Tell whether the score is out. What the script does until it is ended, such as drawing samples, is no matter."""
    return ask({"kind": "reported"})


def _is_being_traced() -> bool:
    """Tell whether the script is exporting its model or drawing its graph, which is no use of it on real rows."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


class _FileInPlace:
    """Answers the calls of the part at `path` from an exported file."""

    def __init__(self, task: RecordedTask, weights: Weights, file: Location, threads: int) -> None:
        example = task.pattern[0]
        self.path = example.path
        self._constants = example.constants
        self._name = file.name
        self._stand_in = rebuild(task, weights, file).get_submodule(self.path)
        if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in self._stand_in.parameters()):
            self._stand_in.float()
        self._dtype = next(self._stand_in.parameters()).dtype
        alone = dataclasses.replace(task, template=self._stand_in, validation=[example._replace(path="")], training=[])
        call = ModelCall(alone, self._stand_in, self._on_host(example.tensors(task.template)), "forward")
        self._names = call.example.keys()
        opened = open_file(file, list(call.example), threads)
        axes = row_axes(call.example)
        fixed_rows = next((opened.shapes[name][0] for name, _ in sorted(axes) if name in opened.shapes), None)
        call.predict_through(in_batches_of(fixed_rows, axes, opened) if fixed_rows else opened)

    def __call__(self, call: Call, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        device = next((tensor.device for tensor in tensors_in([args, kwargs])), torch.device("cpu"))
        try:
            names = call._replace(path="").tensors(self._stand_in).keys()
            if call.constants != self._constants or names != self._names:
                raise ValueError("the calls differ in more than their tensors' values")
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                output = self._stand_in.forward(*self._on_host(args), **self._on_host(kwargs))
        except Exception as error:
            raise SettingError(f"{self._name} fails in the script's own validation ({brief(error)}).") from error
        tensors = [tensor.to(device) for tensor in tensors_in(output)]
        if torch.is_grad_enabled():  # the script may go on to differentiate it
            own = tensors_in(forward(*args, **kwargs))
            tensors = [
                one + (other - other.detach()) if other.requires_grad else one
                for one, other in zip(tensors, own, strict=True)
            ]
        return filled(output, tensors)

    def _on_host(self, arguments: Any) -> Any:
        def moved(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return leaf.detach().to("cpu", self._dtype if leaf.is_floating_point() else leaf.dtype)

        return map_leaves(arguments, moved)
