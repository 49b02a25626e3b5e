"""The call that a file stands for, as named tensors in and out, and a model that makes that call through the file."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainables.calling import without_caches
from trainables.data.batches import map_leaves, tensors_in
from trainables.task import Task
from trainables.training.evaluation import predict_pair

Covers = Literal["forward", "predict"]
"""A file holds the model's `forward`, or the task's whole `predict`."""
Run = Callable[[Mapping[str, Tensor]], Sequence[Tensor]]


class NotCalled(Exception):
    """The task's `predict` does not call the model's `forward`."""


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors in the order of `tensors_in`, each named by its path."""
    if isinstance(value, Tensor):
        return {name: value}
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
    found: dict[str, Tensor] = {}
    for key, item in value.items() if isinstance(value, Mapping) else ():
        found |= named_tensors(item, f"{name}_{key}" if name else str(key))
    return found


def _filled(example: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_leaves(example, lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf)


def copied(value: Any) -> Any:
    return map_leaves(value, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


class ModelCall(nn.Module):
    """The call as it is made for `batch`, with a flat list of tensors for its arguments. This is what is exported."""

    def __init__(self, task: Task, model: nn.Module, batch: Any, covers: Covers) -> None:
        super().__init__()
        self.task, self.model, self.covers = task, model, covers
        self.signature = inspect.signature(model.forward)
        self.args, self.kwargs = self._arguments(batch)
        self.example = self._named(self.args, self.kwargs)
        with torch.no_grad():
            self.output = self._call(*copied((self.args, self.kwargs)))
        named = named_tensors(self.output, "" if isinstance(self.output, Mapping) else "output")
        self.output_names = [f"output_{name}" if name in self.example else name for name in named]
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tensors_in(self._call(*_filled((self.args, self.kwargs), tensors)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def inputs(self, batch: Any) -> dict[str, Tensor]:
        """What the file takes for this batch."""
        return self._named(*self._arguments(batch))

    def predict_through(self, run: Run) -> Callable[[Any], tuple[Any, Any]]:
        """A function that gives a batch's predictions, by way of the file, and its targets.

        If the file covers `forward`, the model itself calls the file from now on, also for the task's loss. Its own
        weights become NaN, so that no score can come from them unnoticed.
        """
        task, model = self.task, self.model
        if self.covers == "predict":
            return lambda batch: (_filled(self.output, run(self.inputs(batch))), predict_pair(task, model, batch)[1])
        last_layer, own_forward = self._last_layer(), model.forward
        for weight in (weight for weight in model.parameters() if weight.is_floating_point()):
            weight.data = torch.full_like(weight, math.nan)  # not in place: the task may keep a pretrained model

        def forward(*args: Any, **kwargs: Any) -> Any:
            given = self._named(args, kwargs)
            outputs = run(given)
            if given.keys() == self.example.keys():
                return _filled(self.output, outputs)
            # Given labels too, a model works out its own loss. The file's output then replaces the last layer's.
            with last_layer.register_forward_hook(lambda *_: outputs[0]):
                return own_forward(*args, **kwargs)

        forward.__signature__ = self.signature  # type: ignore[attr-defined]
        model.forward = forward
        return lambda batch: predict_pair(task, model, batch)

    def _last_layer(self) -> nn.Module:
        """The layer whose output is the model's first one."""
        layers: list[tuple[nn.Module, Any]] = []
        with contextlib.ExitStack() as hooks, torch.no_grad():
            for layer in list(self.model.modules())[1:]:
                hooks.enter_context(layer.register_forward_hook(lambda one, _, output: layers.append((one, output))))
            first = tensors_in(self._call(*copied((self.args, self.kwargs))))[0]
        return next((layer for layer, output in layers if output is first), nn.Identity())

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.covers == "predict":
            return predict_pair(self.task, self.model, *args)[0]
        return without_caches(self.model(*args, **kwargs))

    def _arguments(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of the first call that succeeds. They are copies, which a change in place cannot reach."""
        if self.covers == "predict":
            return (copied(batch),), {}
        begun, ended = [], []
        with (
            self.model.register_forward_pre_hook(lambda _, *given: begun.append(copied(given)), with_kwargs=True),
            self.model.register_forward_hook(lambda *_: ended.append(begun.pop())),
            torch.no_grad(),
        ):
            predict_pair(self.task, self.model, copied(batch))
        if not ended:
            raise NotCalled
        return ended[0]

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if self.covers == "predict":
            return named_tensors(args[0], "" if isinstance(args[0], Mapping) else "batch")
        return named_tensors({**self.signature.bind_partial(*args).arguments, **kwargs})
