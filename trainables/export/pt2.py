"""A model as a `torch.export` program, which loads without its class."""

import io
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from trainables.calling import without_caches
from trainables.data.batches import map_leaves
from trainables.models.huggingface import is_model_output
from trainables.task import Task
from trainables.training.evaluation import predict_pair


class _Predictor(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Any) -> Any:
        return predict_pair(self.task, self.model, batch)[0]


class Call(NamedTuple):
    """What a program stands for, with what it takes and gives for one batch."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def _plain(value: Any) -> Any:
    """Dicts in place of transformers' classes, which a program could not be loaded without."""
    if is_model_output(value):
        return {key: _plain(item) for key, item in without_caches(value).items()}
    return value


def _copied(value: Any) -> Any:
    return map_leaves(value, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


def program_call(task: Task, model: nn.Module, batch: Any) -> Call:
    """The first call of the model in the task's `predict`; if there is none, the call of `predict` itself."""
    # The copies are safe from changes in place, and keep two arguments that are one tensor from becoming one input.
    arguments: list[Any] = []
    calls: list[Call] = []

    def note_output(_module: nn.Module, _args: Any, output: Any) -> None:
        args, kwargs = arguments.pop()
        calls.append(Call(model, args, kwargs, _copied(_plain(output))))

    with (
        model.register_forward_pre_hook(lambda _, *given: arguments.append(_copied(given)), with_kwargs=True),
        model.register_forward_hook(note_output),
        torch.no_grad(),
    ):
        predictions = predict_pair(task, model.eval(), _copied(batch))[0]
    if calls:
        return calls[0]
    return Call(_Predictor(task, model).eval(), (_copied(batch),), {}, _plain(predictions))


def exported_bytes(task: Task, model: nn.Module, batch: Any) -> bytes:
    """The program takes what the model's `forward` takes, with any number of rows.

    If the task's `predict` never calls that, the program takes a batch and returns its predictions.
    """
    module, args, kwargs, _ = program_call(task, model, batch)
    shapes: Any = ShapesCollection()

    def free(leaf: Any) -> None:
        if isinstance(leaf, Tensor) and leaf.ndim:
            shapes[leaf] = dict.fromkeys(range(leaf.ndim), Dim.AUTO)

    map_leaves((args, kwargs), free)
    content = io.BytesIO()
    logging.disable(logging.WARNING)
    try:
        with module.register_forward_hook(lambda _, __, output: _plain(output)):
            torch.export.save(torch.export.export(module, args, kwargs, dynamic_shapes=shapes), content)
    finally:
        logging.disable(logging.NOTSET)
    return content.getvalue()
