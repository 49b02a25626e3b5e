"""A model as a `torch.export` program, which loads without its class. ONNX files are made from such a program too."""

import io
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from trainables.checks.files import LeftOut, brief
from trainables.data.batches import map_leaves, tensors_in
from trainables.export.calls import Arguments, Covers, Inputs, ModelCall, NotCalled, filled, plain, quietly
from trainables.export.sizes import Axis, Content, Graph, export_for_tried_sizes, is_free, traced_inputs
from trainables.task import Task


class ProgramFile:
    """A program that takes and returns flat tensors. It runs on torch's own threads."""

    checks_sizes: ClassVar[bool] = True

    def __init__(self, content: Content, names: Sequence[str], threads: int) -> None:
        program = torch.export.load(io.BytesIO(content.graph))
        self.module = program.module()
        self.shapes = {
            name: [None if is_free(size) else int(size) for size in traced.shape]
            for name, traced in zip(names, traced_inputs(program), strict=True)
        }

    @staticmethod
    def content_of(call: ModelCall, program: ExportedProgram) -> Content:
        """Save the program. Its checks of sizes need example inputs, but zeros serve, and give no rows away."""
        program.example_inputs = map_leaves(
            program.example_inputs, lambda leaf: torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf
        )
        content = io.BytesIO()
        with quietly():
            torch.export.save(program, content)
        return Content(content.getvalue())

    def bound(self, inputs: Inputs) -> Callable[[], Any]:
        return partial(self.module, *(inputs[name] for name in self.shapes))

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        return tensors_in(self.bound(inputs)())


def trace(module: nn.Module, arguments: Arguments, inputs: Inputs, free: Collection[Axis]) -> ExportedProgram:
    """Trace the module on these arguments, whose tensors `inputs` names. The tracer may fix axes that are `free`."""
    shapes: Any = ShapesCollection()
    for name, tensor in inputs.items():
        shapes[tensor] = {index: Dim.AUTO for owner, index in free if owner == name}
    with quietly():
        return torch.export.export(module, *arguments, dynamic_shapes=shapes)


class _Predictor(nn.Module):
    def __init__(self, call: ModelCall) -> None:
        super().__init__()
        self.model = call.model
        self.predict = call.call

    def forward(self, batch: Any) -> Any:
        return self.predict(batch)


def exported_bytes(task: Task, model: nn.Module, batch: Any, others: Callable[[], Iterable[Any]] = tuple) -> bytes:
    """Return a program that takes what the model's `forward` takes, and gives its outputs on `batch` and `others()`.

    If the task's `predict` never calls `forward`, the program takes a batch and returns its predictions. If `predict`
    generates, the program holds one whole pass of `forward`. Raises `LeftOut` where no program can be made.
    """
    try:
        return _program_of(task, model, batch, others, "forward")
    except NotCalled:
        pass
    except Exception as error:
        raise LeftOut(brief(error)) from error
    fallbacks: list[Covers] = ["forward_on_batch", "forward_in_loss"]
    if not any(hasattr(module, "generate") for module in model.modules()):
        fallbacks.insert(0, "predict")
    faults = []
    for covers in fallbacks:
        try:
            return _program_of(task, model, batch, others, covers)
        except NotCalled:
            continue
        except Exception as error:
            faults.append(brief(error))
    raise LeftOut(faults[0] if faults else "the task never calls the model's forward")


def _program_of(task: Task, model: nn.Module, batch: Any, others: Callable[[], Iterable[Any]], covers: Covers) -> bytes:
    call = ModelCall(task, model, batch, covers)
    module = _Predictor(call) if covers == "predict" else model
    arguments = (call.args, call.kwargs)

    def export(free: set[Axis]) -> Graph:
        with module.register_forward_hook(lambda _module, _args, output: plain(output)):
            program = trace(module, arguments, call.example, free)
        content = ProgramFile.content_of(call, program)
        loaded = torch.export.load(io.BytesIO(content.graph)).module()

        def run(inputs: Inputs) -> list[Tensor]:
            args, kwargs = filled(arguments, list(inputs.values()))
            return tensors_in(loaded(*args, **kwargs))

        return Graph(program, content, run, ProgramFile.checks_sizes)

    every_axis = [(name, index) for name, tensor in call.example.items() for index in range(tensor.ndim)]
    return export_for_tried_sizes(call, every_axis, lambda: map(call.inputs, others()), export).content.graph
