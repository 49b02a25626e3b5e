"""A model's call as an ONNX file."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trainables.checks.files import LeftOut, brief
from trainables.errors import import_extra
from trainables.export.calls import Inputs, ModelCall, quietly
from trainables.export.graphs import EXTERNAL_DATA, model_content
from trainables.export.sizes import Content, is_free, traced_inputs


def onnx_runtime() -> ModuleType:
    """Import ONNX Runtime. It reports its use to its makers, unless this variable is set before it starts."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_extra("onnxruntime", "deploy", "deploy")


def open_session(content: Content, threads: int) -> Any:
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Threads that spin after a call would take the cores from the file whose turn is next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if weights := content.weights:
        options.add_external_initializers_from_files_in_memory([EXTERNAL_DATA], [weights], [len(weights)])
    return runtime.InferenceSession(content.graph, options, providers=["CPUExecutionProvider"])


class OnnxFile:
    """An ONNX file on the CPU. It has no inputs for the `names` that it does not use, such as the labels."""

    checks_sizes: ClassVar[bool] = False

    def __init__(self, content: Content, names: Sequence[str], threads: int) -> None:
        self.session = open_session(content, threads)
        self.shapes = {
            one.name: [size if isinstance(size, int) else None for size in one.shape]
            for one in self.session.get_inputs()
        }

    @staticmethod
    def content_of(call: ModelCall, program: ExportedProgram) -> Content:
        from onnxscript import ir

        try:
            # With gradients, attention whose mask is learnt gets another memory layout than in the trace.
            with quietly(), torch.no_grad():
                exported = torch.onnx.export(
                    program, input_names=list(call.example), output_names=call.output_names, verbose=False
                )
        except torch.onnx.OnnxExporterError as error:
            raise LeftOut(brief(_root_cause(error))) from error
        assert exported is not None
        graph = exported.model.graph
        # The exporter declares an axis as free even where the tracer has fixed it.
        for value, traced in zip(graph.inputs, traced_inputs(program), strict=True):
            declared = zip(value.shape or (), traced.shape, strict=True)
            value.shape = ir.Shape([own if is_free(size) else int(size) for own, size in declared])
        for unused in [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]:
            graph.inputs.remove(unused)
        return model_content(exported.model_proto)

    def bound(self, inputs: Inputs) -> Callable[[], Any]:
        return partial(self.session.run, None, {name: inputs[name].contiguous().numpy() for name in self.shapes})

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        return [torch.from_numpy(output) for output in self.bound(inputs)()]


def _root_cause(error: BaseException) -> BaseException:
    """Unwrap the error that names the operator, which the exporter wraps in several of its own."""
    while error.__cause__ and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    return error
