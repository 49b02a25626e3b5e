"""A model as a `torch.export` program, which loads without its class."""

import io
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from trainables.data.batches import map_leaves
from trainables.task import Task
from trainables.training.evaluation import predict_pair


class _Predictor(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Any) -> Any:
        return predict_pair(self.task, self.model, batch)[0]


def exported_bytes(task: Task, model: nn.Module, batch: Any) -> bytes:
    """The program takes what the model's `forward` takes, with any number of rows.

    If the task's `predict` never calls that, the program takes a batch and returns its predictions.
    """
    calls: list[Any] = []
    hook = model.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    try:
        with torch.no_grad():
            task.predict(model.eval(), batch)
    finally:
        hook.remove()
    module, (args, kwargs) = (model, calls[0]) if calls else (_Predictor(task, model).eval(), ((batch,), {}))
    # Two arguments that are one tensor would be exported as one input.
    args, kwargs = map_leaves((args, kwargs), lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)
    shapes: Any = ShapesCollection()

    def free(leaf: Any) -> None:
        if isinstance(leaf, Tensor) and leaf.ndim:
            shapes[leaf] = dict.fromkeys(range(leaf.ndim), Dim.AUTO)

    map_leaves((args, kwargs), free)
    content = io.BytesIO()
    logging.disable(logging.WARNING)
    try:
        torch.export.save(torch.export.export(module, args, kwargs, dynamic_shapes=shapes), content)
    finally:
        logging.disable(logging.NOTSET)
    return content.getvalue()
