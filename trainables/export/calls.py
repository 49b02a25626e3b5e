"""The call that a file stands for, as named tensors in and out, and a model that makes that call through the file."""

import contextlib
import dataclasses
import inspect
import io
import logging
import math
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainables.calling import call_model, without_caches
from trainables.data.batches import map_leaves, tensors_in
from trainables.export.substituting import origins_of_outputs, with_outputs
from trainables.models.huggingface import is_cache, is_model_output, is_transformers_model
from trainables.seeds import Purpose, derive, seed_all
from trainables.task import Task
from trainables.training.evaluation import predict_pair
from trainables.training.terms import without_gradients

Covers = Literal["forward", "predict", "forward_on_batch", "forward_in_loss"]
"""What a file holds: the model's `forward` as the task's `predict` calls it, or all of `predict`. Where `predict`
generates, it holds `forward` as it is called on a batch's own entries, or as the task's loss calls it."""
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Inputs = Mapping[str, Tensor]
Run = Callable[[Inputs], Sequence[Tensor]]


class NotCalled(Exception):
    """The task makes no call of the model's `forward` that a file could stand for."""


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """Return the tensors in the order of `tensors_in`, each named by its path."""
    if isinstance(value, Tensor):
        return {name: value}
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
    found: dict[str, Tensor] = {}
    if isinstance(value, Mapping):
        for key, item in value.items():
            found |= named_tensors(item, f"{name}_{key}" if name else str(key))
    return found


def filled(example: Any, tensors: Sequence[Tensor]) -> Any:
    """Return the example's structure around these tensors."""
    remaining = iter(tensors)
    return map_leaves(example, lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf)


def copied(value: Any) -> Any:
    """Copy the tensors, so that no change in place reaches them, and one that is given twice becomes two."""
    return map_leaves(value, lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf)


def plain(output: Any) -> Any:
    """Put dicts in place of transformers' output classes, which a file could not be loaded without."""
    if is_model_output(output):
        return {key: plain(item) for key, item in without_caches(output).items()}
    return output


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence exporters and loaders. They log at length, also about attempts that are then dropped."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


@torch.no_grad()
def seeded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function on copies of its arguments, with the same random numbers every time."""
    seed_all(derive(Purpose.EVALUATE))
    return function(*copied(args), **copied(kwargs))


def first_call(module: nn.Module, run: Callable[[], Any]) -> Arguments:
    """Call `run`, and return the arguments of the first call of the module that succeeds in it.

    The steps of a generation do not count: their arguments are of no use without the loop around them.
    """
    begun: list[Arguments] = []
    ended: list[Arguments] = []
    with (
        module.register_forward_pre_hook(lambda _, *given: begun.append(copied(given)), with_kwargs=True),
        module.register_forward_hook(lambda *_: ended.append(begun.pop())),
    ):
        without_gradients(run)
    if not ended:
        raise NotCalled
    args, kwargs = ended[0]
    is_step = is_transformers_model(module) and "use_cache" in kwargs and len(ended) > 1
    if is_step or any(map(is_cache, [*args, *kwargs.values()])):
        raise NotCalled
    return args, kwargs


class ModelCall(nn.Module):
    """The call as it is made for `batch`. As a module, it takes and returns flat tensors."""

    def __init__(self, task: Task, model: nn.Module, batch: Any, covers: Covers) -> None:
        super().__init__()
        self.task = task
        self.model = model
        self.covers = covers
        self.eval()
        self.signature = inspect.signature(model.forward)
        self.args, self.kwargs = self._arguments(batch)
        self.example = self._named(self.args, self.kwargs)
        # torch.export walks through a module's containers, and cannot do so with the outputs of transformers 4.
        self._hidden = types.SimpleNamespace(output=seeded(self.call, *self.args, **self.kwargs))
        named = named_tensors(self.output, "" if isinstance(self.output, Mapping) else "output")
        self.output_names = [f"output_{name}" if name in self.example else name for name in named]
        self.forward = self._flat_forward()

    @property
    def output(self) -> Any:
        """What the call returns for the batch."""
        return self._hidden.output

    def _flat_forward(self) -> Callable[..., Any]:
        """Make `forward`. It names each parameter, since torch 2.9 exports a broken program from `*tensors`."""

        def forward(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
            args, kwargs = filled((self.args, self.kwargs), tensors)
            outputs = tensors_in(self.call(*args, **kwargs))
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(f"tensors_{index}", kind) for index in range(len(self.example))]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return forward

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Make the call with arguments in their own structure."""
        if self.covers == "predict":
            return predict_pair(self.task, self.model, *args)[0]
        return without_caches(self.model(*args, **kwargs))

    def inputs(self, batch: Any) -> dict[str, Tensor]:
        """Return what the file takes for this batch."""
        return self._named(*self._arguments(batch))

    def predict_through(self, run: Run) -> Callable[[Any], tuple[Any, Any]]:
        """Return a function that gives a batch's predictions, by way of the file, and its targets.

        If the file covers `forward`, the model itself calls the file from now on, also for the task's loss. Its own
        weights become NaN, so that no score can come from them unnoticed.
        """
        task = self.task
        model = self.model
        if self.covers == "predict":
            return lambda batch: (filled(self.output, run(self.inputs(batch))), predict_pair(task, model, batch)[1])
        origins = origins_of_outputs(model, lambda: seeded(self.call, *self.args, **self.kwargs))
        own_forward = model.forward
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data = torch.full_like(weight, math.nan)  # not in place: the task may keep a pretrained model

        def forward(*args: Any, **kwargs: Any) -> Any:
            given = self._named(args, kwargs)
            outputs = run(given)
            if given.keys() == self.example.keys():
                return filled(self.output, outputs)
            # Given labels too, a model works out its own loss.
            return with_outputs(model, lambda: own_forward(*args, **kwargs), origins, outputs)

        forward.__signature__ = self.signature  # type: ignore[attr-defined]
        model.forward = forward
        return lambda batch: predict_pair(task, model, batch)

    def _arguments(self, batch: Any) -> Arguments:
        if self.covers == "predict":
            return (copied(batch),), {}
        callers = {"forward": self.task.predict, "forward_on_batch": call_model, "forward_in_loss": self.task.loss}
        return first_call(self.model, lambda: callers[self.covers](self.model, copied(batch)))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if self.covers == "predict":
            return named_tensors(args[0], "" if isinstance(args[0], Mapping) else "batch")
        return named_tensors({**self.signature.bind_partial(*args).arguments, **kwargs})
