"""Writing a model's call as ONNX, in int8 too, or as a `torch.export` program."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from trainables.export.calls import ModelCall
from trainables.export.running import onnx_runtime

QUANTISED = ["Conv", "Gemm", "MatMul", "Gather", "MaxPool", "Relu", "Reshape"]
"""The operators that hold weights, and those that pass int8 on unchanged. Norms, sums and softmax stay in fp32."""


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters log what they skip, and print the whole graph when they fail."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def export_program(call: ModelCall, others: Sequence[Mapping[str, Tensor]]) -> Any:
    """The rows are free, as are the sizes of tokens and masks, and those that differ in the `others` inputs."""
    shapes = []
    for name, example in call.example.items():
        varying = [
            axis for axis in range(example.ndim) if any(o[name].size(axis) != example.size(axis) for o in others)
        ]
        free = {0, *varying} if example.is_floating_point() and example.ndim else range(example.ndim)
        shapes.append(dict.fromkeys(free, Dim.AUTO))
    with _quietly():
        return torch.export.export(call, tuple(call.example.values()), dynamic_shapes=(tuple(shapes),))


def program_bytes(program: Any) -> bytes:
    content = io.BytesIO()
    with _quietly():
        torch.export.save(program, content)
    return content.getvalue()


def onnx_bytes(call: ModelCall, program: Any) -> bytes:
    with _quietly():
        exported = torch.onnx.export(
            program, input_names=list(call.example), output_names=call.output_names, verbose=False
        )
    assert exported is not None
    graph = exported.model.graph
    for unused in [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]:
        graph.inputs.remove(unused)  # such as the labels
    return _stripped(exported.model_proto)


def _stripped(model: Any) -> bytes:
    """Without the exporter's notes, which hold paths and source lines, and can outweigh a small model."""
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return model.SerializeToString()


def _unfusable_relus(graph: Any) -> list[str]:
    """The quantiser drops each ReLU, and trusts the range of the layer before it to cut off negative values.

    That fails if something lies between the two, such as a pooling, or if the layer's output is also used elsewhere.
    """
    uses = Counter([name for node in graph.node for name in node.input] + [value.name for value in graph.output])
    fusable = {node.output[0] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    relus = [node for node in graph.node if node.op_type == "Relu"]
    return [node.name for node in relus if node.input[0] not in fusable or uses[node.input[0]] > 1]


def int8_bytes(content: bytes, calibration: Sequence[Mapping[str, Tensor]]) -> bytes:
    """The ONNX model with int8 weights, and activations in the ranges that these inputs give."""
    onnx_runtime()
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(content)
    names = [value.name for value in model.graph.input]

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{name: inputs[name].numpy() for name in names} for inputs in calibration])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder, _quietly():
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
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
        raise ValueError("ONNX Runtime quantises none of its weights")
    return _stripped(quantised)
