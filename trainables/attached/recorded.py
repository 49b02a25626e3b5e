"""A script's model, with the calls that the script made of it, as a task.

The pruner, the exporters and their checks then serve a script as they serve any task. Only the score is not known here,
since that comes from the script's own validation.
"""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainables.attached.calls import copy_of, looks_alike
from trainables.calling import OTHER_TARGET_KEYS, without_caches
from trainables.data.batches import map_leaves, tensors_in
from trainables.data.parts import Fold, RowPart
from trainables.export.calls import filled, named_tensors, seeded
from trainables.models.huggingface import is_cache
from trainables.models.layers import owner
from trainables.models.state import in_mode
from trainables.task import Task

TRAINING = "training"
VALIDATION = "validation"
RECORDED_ROWS = {TRAINING: 512, VALIDATION: 64}
MOST_BATCH_ROWS = 32
LAYOUT_FILE = "layout.pt"
"""The types of the model's tensors when it was validated, and which were tied. A script may set both after `attach`."""
LOSS_ARGUMENTS = ("labels", "num_items_in_batch", *OTHER_TARGET_KEYS)
"""Optional keywords from which a model only works out its own loss."""

Batch = dict[str, Tensor]


class Call(NamedTuple):
    """An outermost call of the model's part at `path`. The model itself has the path ""."""

    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, path: str, part: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        """Return the call without what only serves the model's loss, and without attention caches."""
        parameters = inspect.signature(part.forward).parameters
        required = {name for name, one in parameters.items() if one.default is one.empty}
        unused = set(LOSS_ARGUMENTS) - required
        if getattr(getattr(part, "config", None), "is_encoder_decoder", False) and "decoder_input_ids" not in kwargs:
            unused.discard("labels")  # its decoder's input is made from them
        return cls(path, args, {name: one for name, one in kwargs.items() if name not in unused and not is_cache(one)})

    @property
    def rows(self) -> int:
        return next((len(tensor) for tensor in tensors_in([self.args, self.kwargs]) if tensor.ndim), 1)

    @property
    def constants(self) -> list[Any]:
        """The arguments that are no tensors."""
        leaves: list[Any] = []
        map_leaves([self.args, self.kwargs], leaves.append)
        return [leaf for leaf in leaves if not isinstance(leaf, Tensor)]

    def tensors(self, model: nn.Module) -> Batch:
        """Return the tensors among the arguments, under the names that `forward` has for them."""
        signature = inspect.signature(model.get_submodule(self.path).forward)
        return named_tensors({**signature.bind_partial(*self.args).arguments, **self.kwargs})

    def save(self, folder: Path, phase: str, index: int) -> None:
        def on_host(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.detach().to("cpu", copy=True)
            return copy.deepcopy(leaf).to("cpu") if hasattr(leaf, "to") else leaf

        file = folder / f"{phase}-{index:04d}.pt"
        torch.save(map_leaves(tuple(self), on_host), file.with_suffix(".part"))
        file.with_suffix(".part").rename(file)


def save_layout(state: Mapping[str, Any], folder: Path) -> None:
    """Write the `LAYOUT_FILE` of a state dict that holds the parameters themselves."""
    dtypes = {name: one.dtype for name, one in state.items() if isinstance(one, Tensor)}
    parameters = {name: one for name, one in state.items() if isinstance(one, nn.Parameter)}
    first_names = {id(one): name for name, one in reversed(parameters.items())}
    ties = {name: first_names[id(one)] for name, one in parameters.items() if first_names[id(one)] != name}
    torch.save((dtypes, ties), folder / LAYOUT_FILE)


def read_calls(folder: Path, phase: str) -> list[Call]:
    """Read the calls that an earlier run of this script has left in the slot's private folder."""
    return [Call(*torch.load(file, weights_only=False)) for file in sorted(folder.glob(f"{phase}-*.pt"))]


@dataclass(frozen=True, eq=False)
class RecordedTask(Task):
    """`template` is the script's model as it was attached, on the CPU. A batch is the tensors of its calls, by name.

    The loss stands in for the script's own. It is the size of the outputs or, where it has to say what does harm, their
    distance from those of a `reference` model.
    """

    template: nn.Module
    validation: Sequence[Call]
    training: Sequence[Call]
    tokenizer: Any = None
    pulse: Callable[[], None] = lambda: None
    reference: nn.Module | None = None

    @cached_property
    def pattern(self) -> list[Call]:
        """The calls by which the first batch was validated. There are several if the script calls parts in turn."""
        first, *later = self.validation
        return [first, *itertools.takewhile(lambda call: call.path != first.path, later)]

    def model(self, state: Any) -> nn.Module:
        return copy.deepcopy(self.template)

    def predict(self, model: Any, batch: Batch) -> Any:
        outputs = []
        tensors = iter(batch.values())
        for call in self.pattern:
            arguments = (call.args, call.kwargs)
            args, kwargs = filled(arguments, list(itertools.islice(tensors, len(tensors_in(arguments)))))
            outputs.append(without_caches(model.get_submodule(call.path)(*args, **kwargs)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs), None

    def loss(self, model: Any, batch: Batch) -> Tensor:
        outputs = tensors_in(self.predict(model, batch)[0])
        if self.reference is not None:
            with torch.no_grad():
                expected = tensors_in(self.predict(self.reference, batch)[0])
            # Hidden states of each block may follow the first output, and a shorter model has fewer.
            outputs = [outputs[0].float() - expected[0].float()]
        return _size(outputs)

    def copies(self, model: Any) -> Mapping[str, str]:
        """A part that is only validated trails one like it that trains, as a moving average inside the model does."""
        trained = dict.fromkeys(call.path for call in self.training)
        return {
            call.path: source
            for call in self.pattern
            for source in trained
            if call.path not in trained
            and looks_alike(self.template.get_submodule(call.path), self.template.get_submodule(source))
        }

    @property
    def train_settings(self) -> dict[str, Any]:
        """The `train.*` values under which the model runs as it did in the script."""
        rows = min(MOST_BATCH_ROWS, max(2, self.pattern[0].rows)) if self._has_rows else 1
        settings: dict[str, Any] = {"batch_size": rows, "fp32_weights": False}
        is_double = all(weight.dtype == torch.float64 for weight in self.template.parameters())
        return settings | ({"precision": "fp64"} if is_double else {})

    def fold(self, index: int | None = 0) -> Fold:
        """Return the recorded rows. Where the training calls are of another form, validation inputs stand in."""
        validation = self._batches(self.validation)
        training = self._batches(self.training) or validation
        return Fold(self._part(training, TRAINING), {"val": self._part(validation, VALIDATION)})

    def _batches(self, calls: Sequence[Call]) -> list[Batch]:
        """Return the batches among these calls that the first one's pattern can be made with."""
        copies = self.copies(self.template)
        paths = [copies.get(call.path, call.path) for call in self.pattern]
        first = self._tensors(self.pattern)
        batches = []
        for start in range(len(calls)):
            group = calls[start : start + len(paths)]
            if [copies.get(call.path, call.path) for call in group] == paths:
                found = self._tensors(group)
                if all(name in found and found[name].ndim == tensor.ndim for name, tensor in first.items()):
                    batches.append({name: found[name].to(tensor.dtype) for name, tensor in first.items()})
        return batches

    def _tensors(self, calls: Sequence[Call]) -> Batch:
        """Return the calls' tensors. Under autocast they may be narrower than the model's weights."""
        dtype = next((one.dtype for one in self.template.parameters() if one.is_floating_point()), torch.float32)
        return {
            f"{name}_{index}" if index else name: tensor.to(dtype) if tensor.is_floating_point() else tensor
            for index, call in enumerate(calls)
            for name, tensor in call.tensors(self.template).items()
        }

    @cached_property
    def _has_rows(self) -> bool:
        """Whether the model takes some rows of a batch, as it does not those of one graph."""
        batch = self._tensors(self.pattern)
        rows = 3 if _row_count(batch) == 2 else 2
        try:
            chosen = _gathered([(batch, row) for row in range(rows)])
            outputs = seeded(self.predict, in_mode(self.model({})), chosen)[0]
        except Exception:  # each model refuses a size in its own way
            return False
        return any(tensor.ndim and len(tensor) == rows for tensor in tensors_in(outputs))

    def _part(self, batches: list[Batch], phase: str) -> RowPart:
        if not self._has_rows:
            return RowPart(batches, np.arange(len(batches)), lambda chosen: map_leaves(chosen[0], torch.clone))
        rows = [(batch, row) for batch in batches for row in range(_row_count(batch))][: RECORDED_ROWS[phase]]
        return RowPart(rows, np.arange(max(2, len(rows))) % len(rows), _gathered)


class ScoredTask(RecordedTask):
    """A file that holds a part of the model, and not its `forward`, is checked by the task's score."""

    def score(self, predictions: Any, targets: Any) -> dict[str, float]:
        return {"size": float(_size(predictions))}


def _size(outputs: Any) -> Tensor:
    """Return the outputs' mean magnitude. Masked logits are as large as their type allows, so they are capped."""
    sizes = [one.float().nan_to_num(0, 0, 0).abs().clamp(max=1e4).mean() for one in tensors_in(outputs) if one.numel()]
    return torch.stack(sizes).sum()


def _row_count(batch: Batch) -> int:
    return next((len(tensor) for tensor in batch.values() if tensor.ndim), 1)


def _gathered(rows: Sequence[tuple[Batch, int]]) -> Batch:
    """Join rows of recorded batches. For one of another shape than the first, a row of the first one's batch serves."""
    first = rows[0][0]
    count = _row_count(first)
    by_row = [name for name, tensor in first.items() if tensor.ndim and len(tensor) == count]

    def fits(batch: Batch) -> bool:
        is_same = all(batch[name].shape[1:] == first[name].shape[1:] for name in by_row)
        return is_same and len(by_row) == len(first)

    chosen = [(batch if fits(batch) else first, row) for batch, row in rows]
    return {
        name: torch.stack([batch[name][row % len(batch[name])] for batch, row in chosen])
        if name in by_row
        else tensor.clone()
        for name, tensor in first.items()
    }


def recorded_task(model: nn.Module, folder: Path, tokenizer: Any, pulse: Callable[[], None]) -> RecordedTask:
    """Return the task of this model and of the calls in the folder. The model itself is left as it is."""
    validation = read_calls(folder, VALIDATION)
    dtypes, ties = torch.load(folder / LAYOUT_FILE)
    names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}

    def on_host(tensor: Tensor) -> Tensor:
        copied = tensor.detach().to("cpu", dtypes.get(names.get(id(tensor)), tensor.dtype), copy=True)
        return nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copied

    template = copy_of(model, on_host)
    for name, first_name in ties.items():
        setattr(*owner(template, name), getattr(*owner(template, first_name)))
    kind = RecordedTask if all(call.path == "" for call in validation) else ScoredTask
    return kind(template, validation, read_calls(folder, TRAINING), tokenizer, pulse)
