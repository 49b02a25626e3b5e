"""Reading, editing and writing ONNX graphs, whose weights lie in a second file where one cannot hold them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainables.export.sizes import Content

EXTERNAL_DATA = "model.onnx.data"
LARGEST_FILE = 2**31 - 2**26
"""Protobuf ends at 2 GB, which must also hold the graph."""
SMALLEST_EXTERNAL = 1024
"""Smaller tensors stay in the graph, where shapes are worked out from them."""


def read_model(content: Content) -> Any:
    """Return the `ModelProto`, with all of its weights inside."""
    import onnx

    model = onnx.load_from_string(content.graph)
    for tensor in model.graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            start = int(place["offset"])
            tensor.raw_data = content.weights[start : start + int(place["length"])]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def model_content(model: Any) -> Content:
    """Serialise a model, which this uses up. The exporter's notes hold paths and source lines, and are left out."""
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    if sum(len(tensor.raw_data) for tensor in graph.initializer) <= LARGEST_FILE:
        return Content(model.SerializeToString())
    pieces = []
    offset = 0
    for tensor in graph.initializer:
        if len(piece := tensor.raw_data) >= SMALLEST_EXTERNAL:
            for key, value in (("location", EXTERNAL_DATA), ("offset", offset), ("length", len(piece))):
                tensor.external_data.add(key=key, value=str(value))
            tensor.data_location = tensor.EXTERNAL
            tensor.ClearField("raw_data")
            pieces += [piece, bytes(-len(piece) % 64)]  # so that a runtime can use the file's pages as they are
            offset += len(piece) + len(pieces[-1])
    return Content(model.SerializeToString(), b"".join(pieces))


def attribute(node: Any, name: str, default: Any) -> Any:
    import onnx

    return next((onnx.helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def inputs_of(node: Any) -> Iterator[str]:
    """Yield the names that a node reads, also within its branches and loops."""
    yield from node.input
    for one in node.attribute:
        for inner in one.g.node:
            yield from inputs_of(inner)
        yield from (value.name for value in one.g.output)


class GraphEditor:
    """Collects new nodes and constants for a model. `finish` puts them in, and drops what is then unused."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self.readers: dict[str, list[Any]] = defaultdict(list)
        self._makers: dict[str, Any] = {}
        for node in model.graph.node:
            self._makers |= dict.fromkeys(filter(None, node.output), node)
            for name in inputs_of(node):
                self.readers[name].append(node)
        self._numbers: dict[int | tuple[int, ...], str] = {}
        self._count = 0

    def array(self, name: str) -> np.ndarray:
        import onnx

        return onnx.numpy_helper.to_array(self.tensors[name])

    def constant(self, values: np.ndarray | Sequence[int] | int) -> str:
        """Add a constant, and return its name. Plain numbers become int64, and are stored once."""
        import onnx

        if not isinstance(values, np.ndarray):
            key = values if isinstance(values, int) else tuple(values)
            if key not in self._numbers:
                self._numbers[key] = self.constant(np.array(values, np.int64))
            return self._numbers[key]
        name = self.new_name()
        self.tensors[name] = self.model.graph.initializer.add()
        self.tensors[name].CopyFrom(onnx.numpy_helper.from_array(values, name))
        return name

    def add(self, operator: str, inputs: Iterable[str], output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return its output's name. If that name is in use, the node replaces what made it so far."""
        return self.add_node(operator, inputs, [output or self.new_name()], attributes)[0]

    def add_node(self, operator: str, inputs: Iterable[str], outputs: list[str], attributes: Mapping[str, Any]) -> Any:
        import onnx

        domain, _, name = operator.rpartition(".")
        if domain and all(one.domain != domain for one in self.model.opset_import):
            self.model.opset_import.add(domain=domain, version=1)
        node = onnx.helper.make_node(name, list(inputs), outputs, domain=domain or None, **attributes)
        self._makers |= dict.fromkeys(outputs, node)
        return outputs

    def move_output(self, node: Any) -> str:
        """Give a node's output a new name, so that other nodes can be put behind it. Returns that name."""
        node.output[0] = self.new_name()
        self._makers[node.output[0]] = node
        return node.output[0]

    def new_name(self) -> str:
        self._count += 1
        name = f"_{self._count}"
        return self.new_name() if name in self.tensors or name in self._makers else name

    def finish(self) -> Content:
        """Return the edited model's content. The editor is of no more use."""
        graph = self.model.graph
        nodes, needed = self._in_order([value.name for value in graph.output])
        copies = [type(node).FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(copies)
        del graph.value_info[:]  # runtimes work the shapes out, and these can outweigh a small model
        for index in reversed(range(len(graph.initializer))):
            if (name := graph.initializer[index].name) not in needed or name in self._makers:
                del graph.initializer[index]
        return model_content(self.model)

    def _in_order(self, outputs: list[str]) -> tuple[list[Any], set[str]]:
        """Return the nodes that the outputs need, each after those that it reads from, and all names that they read."""
        ordered: dict[int, Any] = {}
        seen: set[str] = set()
        pending = [(name, False) for name in reversed(outputs)]
        while pending:
            name, is_ready = pending.pop()
            node = self._makers.get(name)
            if is_ready:
                ordered.setdefault(id(node), node)
            elif name not in seen:
                seen.add(name)
                if node is not None:
                    pending += [(name, True), *((one, False) for one in reversed(list(inputs_of(node))))]
        return list(ordered.values()), seen
