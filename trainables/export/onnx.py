"""A model's call as an ONNX file, in int8 too."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trainables.checks.files import LeftOut, brief
from trainables.errors import import_extra
from trainables.export.calls import Inputs, ModelCall, quietly
from trainables.export.sizes import is_free, traced_inputs

QUANTISED = ["Conv", "Gemm", "MatMul", "Gather", "MaxPool", "Relu", "Reshape"]
"""The operators that hold weights, and those that pass int8 on unchanged. Norms, sums and softmax stay in fp32."""


def onnx_runtime() -> ModuleType:
    """Import ONNX Runtime. It reports its use to its makers, unless this variable is set before it starts."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_extra("onnxruntime", "deploy", "deploy")


class OnnxFile:
    """An ONNX file on the CPU. It has no inputs for the `names` that it does not use, such as the labels."""

    checks_sizes: ClassVar[bool] = False

    def __init__(self, content: bytes, names: Sequence[str], threads: int) -> None:
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # Threads that spin after a call would take the cores from the file whose turn is next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self.shapes = {
            one.name: [size if isinstance(size, int) else None for size in one.shape]
            for one in self.session.get_inputs()
        }

    @staticmethod
    def content_of(call: ModelCall, program: ExportedProgram) -> bytes:
        from onnxscript import ir

        try:
            with quietly():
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
        return _stripped(exported.model_proto)

    def bound(self, inputs: Inputs) -> Callable[[], Any]:
        return partial(self.session.run, None, {name: inputs[name].contiguous().numpy() for name in self.shapes})

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        return [torch.from_numpy(output) for output in self.bound(inputs)()]


def _root_cause(error: BaseException) -> BaseException:
    """Unwrap the error that names the operator, which the exporter wraps in several of its own."""
    while error.__cause__ and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    return error


def _stripped(model: Any) -> bytes:
    """Serialise without the exporter's notes, which hold paths and source lines, and can outweigh a small model."""
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return model.SerializeToString()


def _unfusable_relus(graph: Any) -> list[str]:
    """Name the ReLUs that the quantiser must leave alone.

    It drops each ReLU, and trusts the range of the layer before it to cut off negative values. That fails if something
    lies between the two, such as a pooling, or if the layer's output is also used elsewhere.
    """
    uses = Counter([name for node in graph.node for name in node.input] + [value.name for value in graph.output])
    fusable = {node.output[0] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    relus = [node for node in graph.node if node.op_type == "Relu"]
    return [node.name for node in relus if node.input[0] not in fusable or uses[node.input[0]] > 1]


def int8_bytes(content: bytes, calibration: Sequence[Inputs]) -> bytes:
    """Return the ONNX model with int8 weights, and activations in the ranges that these inputs give."""
    onnx_runtime()
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(content)
    names = [value.name for value in model.graph.input]

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{name: inputs[name].numpy() for name in names} for inputs in calibration])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder, quietly():
        source = Path(folder, "fp32.onnx")
        target = Path(folder, "int8.onnx")
        source.write_bytes(content)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=QUANTISED,
            nodes_to_exclude=_unfusable_relus(model.graph),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # full-range weights overflow on processors without VNNI, so scores would vary
        )
        quantised = onnx.load(target)
    if not any(tensor.data_type == onnx.TensorProto.INT8 for tensor in quantised.graph.initializer):
        raise LeftOut("ONNX Runtime quantises none of its weights")
    return _stripped(quantised)
