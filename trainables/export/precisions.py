"""An ONNX file with fewer bits, made with ONNX Runtime's quantisers.

    int8        weights and activations, in ranges from training rows
    w8, w4      weights alone, in blocks with a scale each: matrices, convolutions and embeddings
    int8+fp32   int8, but for the layers that cause most of its error
    w4+w8       the same for w4

Those quantisers pass over some operators in silence, so what was quantised is counted in the finished file.
"""

import importlib
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from trainables.checks.files import LeftOut
from trainables.export.calls import Inputs, quietly
from trainables.export.graphs import EXTERNAL_DATA, GraphEditor, attribute, model_content, read_model
from trainables.export.onnx import onnx_runtime, open_session
from trainables.export.sizes import Content
from trainables.export.sparse import stored_sparsely

INT8_OPERATORS = ["Conv", "Gemm", "MatMul", "Gather", "MaxPool", "Relu", "Reshape"]
"""The operators that hold weights, and those that pass int8 on unchanged. Norms, sums and softmax stay in fp32."""
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Gather", "LSTM", "GRU", "RNN")
LAYOUTS = ("Transpose", "Reshape", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze")
"""What may lie between a weight and its layer."""
BLOCK_SIZES = {4: (16, 32, 64), 8: (16, 32, 64, 128)}
"""By bits. A weight takes the one that stores it in the fewest bytes, since rows are padded to whole blocks."""
PACKING_BYTES = 300
"""About what the nodes for one packed weight take."""
FEW_WEIGHTS = 4096
"""Fewer are unpacked in every call, in microseconds, since the nodes that do it once would take what 4 bits save."""
PROBED_OUTPUTS = 1000
"""Each layer's error is measured on as many batches as give this many numbers, and on four at most."""


class Quantised(NamedTuple):
    """`share` is that of the weights which are no longer floats. The layers in `precise` were spared."""

    content: Content
    share: float
    precise: list[str]


def quantise(
    content: Content,
    precision: str,
    calibration: Callable[[], Sequence[Inputs]],
    threads: int,
    pulse: Callable[[], None] = lambda: None,
) -> Quantised:
    """Return an fp32 file in this precision, or raise `LeftOut`. `calibration` gives inputs from training rows."""
    onnx_runtime()
    source = GraphEditor(read_model(content))
    weights = find_weights(source)
    plain, _, is_mixed = precision.partition("+")
    inputs = calibration() if is_mixed or plain == "int8" else []
    precise = _most_harmed(content, plain, inputs, threads, pulse) if is_mixed else []
    if plain == "int8":
        packed = [name for name in weights if name not in precise and _needs_blocks(source, weights[name])]
        spared = [weights[name] for name in precise + packed]
        method = _int8_products if _is_transformer(source, weights) else _int8_throughout
        result = method(source, inputs, spared, pulse)
        if packed:
            editor = GraphEditor(read_model(result))
            for name, weight in find_weights(editor).items():
                if name in packed:
                    _pack(editor, weight, 8)
            result = editor.finish()
    else:
        for name, weight in weights.items():
            _pack(source, weight, 8 if name in precise else int(plain.removeprefix("w")))
            pulse()
        result = source.finish()
    floats = {tensor.name for tensor in read_graph(result).initializer if tensor.data_type == tensor.FLOAT}
    quantised = sum(weight.size for name, weight in weights.items() if name not in floats)
    if not quantised:
        raise LeftOut("none of its weights can be quantised, or is large enough to gain from it")
    share = quantised / sum(weight.size for weight in weights.values())
    return Quantised(stored_sparsely(result), share, precise)


def read_graph(content: Content) -> Any:
    """Return the graph without its external weights."""
    import onnx

    return onnx.load_from_string(content.graph).graph


@dataclass(frozen=True)
class Weight:
    """A constant that layers multiply by or look up in.

    As a matrix it has a row for each output or entry. `products` and `lookups` are the nodes that use it just so.
    """

    name: str
    shape: tuple[int, ...]
    layers: list[Any]
    products: list[Any]
    lookups: list[Any]
    is_transposed: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def as_matrix(self, array: np.ndarray) -> np.ndarray:
        if self.is_transposed:
            return array.T
        is_kernel = any(node.op_type.startswith("Conv") for node in self.layers)
        return array.reshape(len(array), -1) if is_kernel else array.reshape(-1, array.shape[-1])

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(matrix.T if self.is_transposed else matrix.reshape(self.shape), np.float32)


def find_weights(editor: GraphEditor) -> dict[str, Weight]:
    found = {}
    for name, tensor in editor.tensors.items():
        layers = _layers_of(editor, name) if tensor.data_type == tensor.FLOAT and len(tensor.dims) > 1 else []
        if not layers or not np.isfinite(editor.array(name)).all():
            continue
        products: dict[bool, list[Any]] = {False: [], True: []}
        lookups = []
        for node in editor.readers[name] if len(tensor.dims) == 2 else []:
            if node.op_type == "Gather" and attribute(node, "axis", 0) == 0:
                lookups.append(node)
            elif node.op_type == "Transpose" and attribute(node, "perm", [1, 0]) == [1, 0]:
                for reader in editor.readers[node.output[0]]:
                    if _multiplies_by(reader, node.output[0]):
                        products[bool(attribute(reader, "transB", 0))].append(reader)
            elif _multiplies_by(node, name):
                products[not attribute(node, "transB", 0)].append(node)
        is_transposed = bool(products[True] and not products[False] and not lookups)
        found[name] = Weight(name, tuple(tensor.dims), layers, products[is_transposed], lookups, is_transposed)
    return found


def _layers_of(editor: GraphEditor, name: str) -> list[Any]:
    """Return the nodes that take a tensor as their weight. The last inputs of recurrent layers are no weights."""
    layers = []
    for node in editor.readers[name]:
        if node.op_type in LAYERS and name in node.input[: 2 if node.op_type == "Gemm" else 3]:
            layers.append(node)
        elif node.op_type in LAYOUTS and (node.op_type != "Concat" or all(one in editor.tensors for one in node.input)):
            layers += [layer for output in node.output for layer in _layers_of(editor, output)]
    return layers


def _multiplies_by(node: Any, name: str) -> bool:
    """Tell whether a node is a plain product with this tensor on the right, perhaps with a bias."""
    is_plain = all(attribute(node, key, value) == value for key, value in (("alpha", 1), ("beta", 1), ("transA", 0)))
    return node.op_type in ("MatMul", "Gemm") and node.input[1] == name and node.input[0] != name and is_plain


# Weights alone


class Blocks(NamedTuple):
    """A matrix in the layout that MatMulNBits and GatherBlockQuantized both read, so that tied weights are stored once.

    `packed` is (rows, blocks, bytes), and `scales` is (rows, blocks). Without `zeros`, zero is the middle of the range.
    """

    bits: int
    size: int
    packed: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None

    @classmethod
    def of(cls, matrix: np.ndarray, bits: int) -> "Blocks":
        nbits = _nbits_quantiser()
        size = min(BLOCK_SIZES[bits], key=lambda one: math.ceil(matrix.shape[1] / one) * (one * bits / 8 + 4))
        # Pruned weights all get the same code only in a symmetric range, and can then be left out of the file.
        is_symmetric = bits == 8 or np.count_nonzero(matrix) < matrix.size / 4
        quantiser = nbits.DefaultWeightOnlyQuantizer(nbits.DefaultWeightOnlyQuantConfig(size, is_symmetric, bits=bits))
        packed, scales, zeros = quantiser.qbits_block_quant(np.ascontiguousarray(matrix.T))
        if is_symmetric and (padding := -matrix.shape[1] % size * bits // 8):
            packed[:, -1, -padding:] = 0x80 if bits == 8 else 0x88
        return cls(bits, size, packed, scales, None if is_symmetric else zeros)

    def values(self) -> np.ndarray:
        """Return the matrix that 4-bit blocks stand for, with its padding."""

        def unpacked(pairs: np.ndarray) -> np.ndarray:
            return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1).astype(np.float32)

        zeros = 8 if self.zeros is None else unpacked(self.zeros)[:, : self.scales.shape[1], None]
        return ((unpacked(self.packed) - zeros) * self.scales[..., None]).reshape(len(self.packed), -1)


def _nbits_quantiser() -> ModuleType:
    """Import it. It sets up logging for the whole process, unless the root logger has a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        return importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    finally:
        logging.root.removeHandler(handler)


def _pack(editor: GraphEditor, weight: Weight, bits: int) -> None:
    """Store a weight in blocks, if that is smaller.

    Products and lookups then read the blocks. For any other layer, the runtime unpacks them as it loads the file. So it
    does for an output layer: a product on blocks rounds its input too, and the last features may have outliers.
    """
    matrix = weight.as_matrix(editor.array(weight.name))
    rows, columns = matrix.shape
    blocks = Blocks.of(matrix, bits)
    if blocks.packed.nbytes + blocks.scales.nbytes + PACKING_BYTES >= matrix.nbytes:
        return
    packed, *ranges = (editor.constant(array) for array in blocks[2:] if array is not None)
    shared: dict[str, Any] = {"bits": bits, "block_size": blocks.size}
    for node in (node for node in weight.products if not _gives_an_output(editor, node)):
        bias = [name for name in node.input[2:] if name]
        sizes: dict[str, Any] = {"K": columns, "N": rows, "accuracy_level": 4}  # which multiplies in int8
        output = editor.new_name() if bias else node.output[0]
        editor.add("com.microsoft.MatMulNBits", [node.input[0], packed, *ranges], output, **shared, **sizes)
        if bias:
            editor.add("Add", [output, *bias], node.output[0])

    table = editor.add("Reshape", [packed, editor.constant([rows, -1])])

    def look_up(indices: str) -> str:
        inputs = [table, indices, *ranges]
        padded = editor.add("com.microsoft.GatherBlockQuantized", inputs, gather_axis=0, quantize_axis=1, **shared)
        return _without_padding(editor, padded, columns, blocks.size)

    for node in weight.lookups:
        editor.add("Identity", [look_up(node.input[1])], node.output[0])
    if weight.size < FEW_WEIGHTS:
        whole = look_up(editor.add("Range", map(editor.constant, (0, rows, 1))))
    else:
        whole = _without_padding(editor, _unpacked(editor, blocks, packed, *ranges), columns, blocks.size)
    if weight.is_transposed:
        editor.add("Transpose", [whole], weight.name)
    else:
        editor.add("Reshape", [whole, editor.constant(weight.shape)], weight.name)


def _unpacked(editor: GraphEditor, blocks: Blocks, packed: str, scales: str, zeros: str | None = None) -> str:
    """Add the padded matrix in standard operators. The runtime would run its own in every call, even on constants."""
    import onnx

    rows, count = blocks.scales.shape
    last = editor.constant([-1])

    def codes(name: str) -> str:
        if blocks.bits == 4:
            pairs = [editor.add("Unsqueeze", [name, last]), editor.constant(np.array([0, 4], np.uint8))]
            halves = editor.add("BitShift", pairs, direction="RIGHT")
            name = editor.add("BitwiseAnd", [halves, editor.constant(np.array(15, np.uint8))])
        return editor.add("Cast", [name], to=onnx.TensorProto.FLOAT)

    def reshaped(name: str, *shape: int) -> str:
        return editor.add("Reshape", [name, editor.constant(shape)])

    if zeros is None:
        zero = editor.constant(np.array(2 ** (blocks.bits - 1), np.float32))
    else:
        zero = reshaped(_without_padding(editor, reshaped(codes(zeros), rows, -1), count, 2), rows, count, -1)
    steps = editor.add("Sub", [reshaped(codes(packed), rows, count, -1), zero])
    return reshaped(editor.add("Mul", [steps, reshaped(scales, rows, count, -1)]), rows, -1)


def _without_padding(editor: GraphEditor, name: str, length: int, multiple: int) -> str:
    """Cut the last axis, which was padded to a multiple, back to its length."""
    if length % multiple == 0:
        return name
    return editor.add("Slice", [name, *map(editor.constant, ([0], [length], [-1]))])


def _gives_an_output(editor: GraphEditor, node: Any) -> bool:
    """Tell whether a node's result leaves the model, with at most a bias added or in another shape."""
    if any(value.name == node.output[0] for value in editor.model.graph.output):
        return True
    readers = editor.readers[node.output[0]]
    return len(readers) == 1 and readers[0].op_type in ("Add", *LAYOUTS) and _gives_an_output(editor, readers[0])


# Weights and activations


def _is_transformer(editor: GraphEditor, weights: Mapping[str, Weight]) -> bool:
    """Tell whether the model multiplies two activations, as attention does, and has few of its weights in kernels."""
    layers = {node.output[0] for weight in weights.values() for node in weight.layers}
    has_attention = any(node.op_type == "MatMul" and node.output[0] not in layers for node in editor.model.graph.node)
    kernels = [weight for weight in weights.values() if any(node.op_type.startswith("Conv") for node in weight.layers)]
    return has_attention and 4 * sum(one.size for one in kernels) < sum(one.size for one in weights.values())


def _needs_blocks(editor: GraphEditor, weight: Weight) -> bool:
    """Tell whether a weight must be stored as in w8, since it is tied, rearranged, or a stack of matrices.

    The quantiser would pass over it, scale the wrong axis, store it twice, or turn it into floats in every call.
    """
    readers = editor.readers[weight.name]
    ways = {(node.op_type, attribute(node, "transB", 0)) for node in readers}
    is_stack = len(weight.shape) > 2 and any(node.op_type == "MatMul" for node in readers)
    return len(ways) > 1 or is_stack or any(node.op_type in LAYOUTS for node in readers)


def _int8_throughout(
    source: GraphEditor, calibration: Sequence[Inputs], precise: Collection[Weight], pulse: Callable[[], None]
) -> Content:
    """Return the model with int8 weights, whose layers hand each other int8 in the ranges that these inputs give."""
    from onnxruntime import quantization

    graph = source.model.graph
    names = [value.name for value in graph.input]
    spared = _node_names(graph, precise)

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{name: inputs[name].numpy() for name in names} for inputs in calibration])

        def get_next(self) -> Any:
            pulse()
            return next(self.feeds, None)

    quantiser = partial(
        quantization.quantize_static,
        calibration_data_reader=Reader(),
        quant_format=quantization.QuantFormat.QOperator,
        op_types_to_quantize=INT8_OPERATORS,
        nodes_to_exclude=sorted(spared | _unfusable_relus(graph, spared)),
        activation_type=quantization.QuantType.QUInt8,
    )
    return _run_quantiser(quantiser, model_content(source.model))


def _int8_products(
    source: GraphEditor, calibration: Sequence[Inputs], precise: Collection[Weight], pulse: Callable[[], None]
) -> Content:
    """Return the model with int8 weights, whose products round only what they read, and give floats.

    Between a transformer's products lie norms, sums and attention. Rounding those too would cost time and score.
    """
    from onnxruntime import quantization

    spared = _node_names(source.model.graph, precise)
    # The quantiser turns every Gemm into a MatMul, and would copy a transposed weight under another name.
    for node in (node for weight in precise for node in weight.layers):
        for flag in node.attribute:
            if flag.name == "transB" and flag.i:
                node.input[1] = source.add("Transpose", [node.input[1]])
                flag.i = 0
    quantiser = partial(
        quantization.quantize_dynamic,
        op_types_to_quantize=["MatMul", "Gather"],
        nodes_to_exclude=sorted(spared | {f"{name}_MatMul" for name in spared}),
    )
    return _with_fixed_ranges(_run_quantiser(quantiser, source.finish()), calibration, pulse)


def _node_names(graph: Any, weights: Collection[Weight]) -> set[str]:
    """Give every node a name, and return those of these weights' layers."""
    for index, node in enumerate(graph.node):
        node.name = node.name or f"node_{index}"
    return {node.name for weight in weights for node in weight.layers}


def _run_quantiser(quantiser: Callable[..., None], content: Content) -> Content:
    """Run one of ONNX Runtime's int8 quantisers, which work on files."""
    import onnx

    with tempfile.TemporaryDirectory() as folder, quietly():
        Path(folder, "model.onnx").write_bytes(content.graph)
        Path(folder, EXTERNAL_DATA).write_bytes(content.weights)
        quantiser(
            Path(folder, "model.onnx"),
            Path(folder, "int8.onnx"),
            per_channel=True,
            reduce_range=True,  # full-range weights overflow on processors without VNNI, so scores would vary
            use_external_data_format=bool(content.weights),
        )
        return GraphEditor(onnx.load(Path(folder, "int8.onnx"))).finish()


def _with_fixed_ranges(content: Content, calibration: Sequence[Inputs], pulse: Callable[[], None]) -> Content:
    """Replace the ranges that each call would find by those of these inputs, so that no row depends on its batch."""
    editor = GraphEditor(read_model(content))
    roundings = [node for node in editor.model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    if not roundings:
        return content
    probed = read_model(content)
    names = [value.name for value in probed.graph.input]
    watched = [name for node in roundings for name in node.output[1:]]
    for name in watched:
        probed.graph.output.add(name=name)
    session = open_session(model_content(probed), threads=1)
    found = []
    for inputs in calibration:
        found.append(session.run(watched, {name: inputs[name].contiguous().numpy() for name in names}))
        pulse()

    steps, zeros = np.array(found, np.float32).reshape(len(found), -1, 2).T  # each is (rounding, batch)
    lows = (-zeros * steps).min(axis=1)
    highs = ((255 - zeros) * steps).max(axis=1)
    for node, low, high in zip(roundings, lows, highs, strict=True):
        step = (high - low) / 255
        rounded, step_name, zero_name = node.output
        editor.add("Identity", [editor.constant(np.array(step, np.float32))], step_name)
        editor.add("Identity", [editor.constant(np.array(round(-low / step), np.uint8))], zero_name)
        editor.add("QuantizeLinear", [node.input[0], step_name, zero_name], rounded)
    return editor.finish()


def _unfusable_relus(graph: Any, spared: Collection[str]) -> set[str]:
    """Name the ReLUs that the quantiser must leave alone.

    It drops each ReLU, and trusts the range of the layer before it to cut off negative values. That fails if something
    lies between the two, such as a pooling, or if the layer's output is also used elsewhere.
    """
    uses = Counter([name for node in graph.node for name in node.input] + [value.name for value in graph.output])
    layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul") and node.name not in spared]
    fusable = {node.output[0] for node in layers}
    relus = [node for node in graph.node if node.op_type == "Relu"]
    return {node.name for node in relus if node.input[0] not in fusable or uses[node.input[0]] > 1}


# Which layers stay more precise


def _most_harmed(
    content: Content, precision: str, calibration: Sequence[Inputs], threads: int, pulse: Callable[[], None]
) -> list[str]:
    """Name the weights whose share of the error is above their share of the cost of sparing them.

    With 4 bits that cost is bytes. int8 is there for speed, to which every layer counts alike.
    """
    editor = GraphEditor(read_model(content))
    weights = find_weights(editor)
    errors = _layer_errors(editor, weights, precision, calibration, threads, pulse)
    costs = {name: 1 if precision == "int8" else weights[name].size for name in errors}
    total = sum(errors.values())
    harmed = [name for name in errors if errors[name] * sum(costs.values()) > costs[name] * total]
    if sum(errors[name] for name in harmed) <= total / 2:
        raise LeftOut("no few of its layers cause most of the error")
    return harmed


def _layer_errors(
    editor: GraphEditor,
    weights: Mapping[str, Weight],
    precision: str,
    calibration: Sequence[Inputs],
    threads: int,
    pulse: Callable[[], None],
) -> dict[str, float]:
    """Return the squared error of the model's outputs with each layer alone rounded.

    One session serves all layers: a call may give it other weights, and switch on the rounding of activations.
    """
    import onnx

    graph = editor.model.graph
    names = [value.name for value in graph.input]
    arrays = {name: editor.array(name) for name in weights}
    switches = {name: _add_rounding(editor, weight) for name, weight in weights.items() if precision == "int8"}
    for name in [*weights, *filter(None, switches.values())]:
        tensor = editor.tensors[name]
        graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    session = open_session(editor.finish(), threads)

    feeds = []
    expected: list[list[np.ndarray]] = []
    for inputs in calibration[:4]:
        if sum(output.size for outputs in expected for output in outputs) < PROBED_OUTPUTS:
            feeds.append({name: inputs[name].contiguous().numpy() for name in names})
            expected.append(session.run(None, feeds[-1]))
    errors = {}
    for name, weight in weights.items():
        matrix = weight.as_matrix(arrays[name])
        rounded = _in_7_bits(matrix) if precision == "int8" else Blocks.of(matrix, 4).values()[:, : matrix.shape[1]]
        changes = {name: weight.from_matrix(rounded)}
        if switch := switches.get(name):
            changes[switch] = np.array(True)
        errors[name] = sum(
            _squared_error(one, other)
            for feed, outputs in zip(feeds, expected, strict=True)
            for one, other in zip(outputs, session.run(None, feed | changes), strict=True)
        )
        pulse()
    return errors


def _add_rounding(editor: GraphEditor, weight: Weight) -> str | None:
    """Let a new constant switch on the rounding of what a weight's layers read and write. Returns its name."""
    layers = [node for node in weight.layers if node.op_type in ("Conv", "Gemm", "MatMul")]
    if not layers:
        return None
    switch = editor.constant(np.array(False))

    def rounded(name: str, output: str | None = None) -> str:
        parts = editor.add_node("DynamicQuantizeLinear", [name], [editor.new_name() for _ in range(3)], {})
        return editor.add("Where", [switch, editor.add("DequantizeLinear", parts), name], output)

    for node in layers:
        node.input[0] = rounded(node.input[0])
        output = node.output[0]
        if [reader.op_type for reader in editor.readers[output]] != ["Relu"]:  # which would narrow the range
            rounded(editor.move_output(node), output)
    return switch


def _in_7_bits(matrix: np.ndarray) -> np.ndarray:
    step = np.abs(matrix).max(axis=1, keepdims=True).clip(min=1e-30) / 64
    return np.round(matrix / step) * step


def _squared_error(expected: np.ndarray, found: np.ndarray) -> float:
    """A shift of a whole row of logits changes no prediction, so it does not count."""
    if expected.dtype.kind != "f" or expected.shape != found.shape:
        return 0.0
    with np.errstate(invalid="ignore"):
        difference = np.nan_to_num(found - expected, posinf=0, neginf=0)
    if difference.ndim > 1 and difference.shape[-1] > 1:
        difference -= difference.mean(axis=-1, keepdims=True)
    return float(np.square(difference).sum(dtype=np.float64))
