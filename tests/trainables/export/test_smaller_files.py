"""Sparse, quantised and split ONNX files, on graphs that are written by hand and checked with NumPy."""

import logging

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from sweeps.tracking.model_package import save_deployed
from trainables.checks.files import LeftOut
from trainables.export.candidates import open_file, write_content
from trainables.export.graphs import model_content, read_model
from trainables.export.onnx import onnx_runtime, open_session
from trainables.export.precisions import quantise
from trainables.export.sparse import stored_sparsely
from trainables.storage import Location


def graph(nodes, x, y_shape, **constants):
    """A file from `x` to `y`. Each node is its operator, its inputs, its output and perhaps attributes."""
    nodes = [helper.make_node(kind, inputs.split(), [output], **dict(*more)) for kind, inputs, output, *more in nodes]
    given_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [helper.make_tensor_value_info("x", given_type, x.shape)], [helper.make_tensor_value_info("y", 1, y_shape)]
    tensors = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *ends, tensors), opset_imports=[helper.make_opsetid("", 20)]
    )
    model.ir_version = 10
    return model_content(model)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run(content, x):
    return open_session(content, threads=1).run(None, {"x": x})[0]


def gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def in_precision(content, precision, x):
    return quantise(content, precision, lambda: [{"x": torch.from_numpy(x)}], threads=1)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(20, 90), st.integers(20, 90), st.sampled_from([0, 0.001, 0.02, 0.2, 0.5, 1]), st.integers(0, 9))
def test_a_sparse_file_holds_the_same_weights_in_standard_operators(rows, columns, kept, seed):
    weight = random(rows, columns) * (np.random.default_rng(seed).random((rows, columns)) < kept)
    x = np.zeros(1, np.float32)
    dense = graph([("Add", "x w", "y")], x, weight.shape, w=weight)
    sparse = stored_sparsely(dense)
    np.testing.assert_array_equal(run(sparse, x), weight)
    onnx.checker.check_model(model := read_model(sparse), full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and len(sparse.graph) <= len(dense.graph)


@pytest.mark.parametrize(("kept", "precision", "smaller"), [(0.02, None, 35), (0.5, None, 1.8), (0.02, "int8", 70)])
def test_the_zeros_take_next_to_no_room(kept, precision, smaller):
    weight = random(784, 300) * (np.random.default_rng(0).random((784, 300)) < kept)
    x = random(8, 784)
    dense = graph([("MatMul", "x w", "y")], x, (8, 300), w=weight)
    small = in_precision(dense, precision, x).content if precision else stored_sparsely(dense)
    assert len(dense.graph) / len(small.graph) > smaller
    assert gap(run(small, x), x @ weight) < (0.05 if precision else 1e-6)


LAYERS = {
    "a Gemm with a bias": (
        [("Gemm", "x w b", "h", {"transB": 1}), ("Neg", "h", "y")],
        random(3, 100),
        (70, 100),
        (3, 70),
    ),
    "a Gemm with a factor": ([("Gemm", "x w", "y", {"alpha": 2.0})], random(3, 70), (70, 100), (3, 100)),
    "a convolution": ([("Conv", "x w b", "y")], random(1, 14, 3, 3), (70, 14, 3, 3), (1, 70, 1, 1)),
    "an embedding that is also multiplied by": (
        [("Gather", "w x", "e"), ("Transpose", "w", "t"), ("MatMul", "e t", "h"), ("Neg", "h", "y")],
        np.array([[3, 69, 0]]),
        (70, 100),
        (1, 3, 70),
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("precision", "smaller", "error"), [("w8", 2.7, 0.015), ("w4", 4.5, 0.15)])
def test_every_kind_of_layer_is_stored_once_in_fewer_bits(layer, precision, smaller, error):
    nodes, x, shape, y_shape = LAYERS[layer]
    dense = graph(nodes, x, y_shape, w=random(*shape), b=random(70))
    handlers = list(logging.root.handlers)
    small = in_precision(dense, precision, x)
    assert small.share == 1 and len(dense.graph) / len(small.content.graph) > smaller
    assert error / 30 < gap(run(small.content, x), run(dense, x)) < error
    assert logging.root.handlers == handlers


def operators(content):
    return [node.op_type for node in read_model(content).graph.node]


@pytest.mark.parametrize("precision", ["w8", "w4"])
@pytest.mark.parametrize(
    ("kind", "x_shape", "shape"), [("MatMul", (2, 75), (75, 90)), ("Conv", (1, 25, 3), (90, 25, 3))]
)
def test_blocks_are_unpacked_as_the_file_loads_and_not_in_every_call(tmp_path, precision, kind, x_shape, shape):
    x = random(*x_shape)
    dense = graph([(kind, "x w", "y")], x, None, w=random(*shape))
    small = in_precision(dense, precision, x).content
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    runtime.InferenceSession(small.graph, options)
    assert [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node] == [kind]
    assert gap(run(small, x), run(dense, x)) < {"w8": 0.01, "w4": 0.12}[precision]


ATTENTION = [("Transpose", "h", "k"), ("MatMul", "h k", "s"), ("Softmax", "s", "p"), ("MatMul", "p h", "a")]
BY_ROWS = {"transB": 1}


def test_with_attention_only_products_are_rounded_and_a_spared_gemm_stays_as_it_was():
    x, weights = random(8, 64), {name: random(64, 64, seed=seed) / 8 for seed, name in enumerate("uvw")}
    x[:, 0], weights["u"][:, 0] = 0, 8
    nodes = [("Gemm", "x u b", "h", BY_ROWS), *ATTENTION, ("Gemm", "a v b", "i", BY_ROWS), ("MatMul", "i w", "y")]
    dense = graph(nodes, x, (8, 64), b=random(64), **weights)
    plain = in_precision(dense, "int8", x)
    mixed = in_precision(dense, "int8+fp32", x)
    assert (plain.share, mixed.share, mixed.precise) == (1, 2 / 3, ["u"])
    for operator in ("QuantizeLinear", "MatMulInteger"):
        assert [operators(one.content).count(operator) for one in (plain, mixed)] == [3, 2]
    assert "DynamicQuantizeLinear" not in operators(plain.content)  # it would make a row depend on its batch
    stored = map(numpy_helper.to_array, read_model(mixed.content).graph.initializer)
    (kept,) = [array for array in stored if array.dtype == np.float32 and array.ndim == 2]
    np.testing.assert_array_equal(kept, weights["u"])
    assert gap(run(mixed.content, x), run(dense, x)) < 0.03 < gap(run(plain.content, x), run(dense, x))


LOOKUP = [("Gather", "w x", "h"), *ATTENTION]
UNUSUAL = {
    "a tied embedding": ([*LOOKUP, ("Transpose", "w", "t"), ("MatMul", "a t", "y")], np.arange(8), (200, 64)),
    "an embedding tied to a Gemm": ([*LOOKUP, ("Gemm", "a w", "y", BY_ROWS)], np.arange(8), (200, 64)),
    "a tied autoencoder": ([("Gemm", "x w", "h", BY_ROWS), ("MatMul", "h w", "y")], random(8, 128), (100, 128)),
    "a layer that is used twice": (
        [("Transpose", "w", "t"), ("MatMul", "x t", "h"), *ATTENTION, ("MatMul", "a t", "y")],
        random(8, 128) / 8,
        (128, 128),
    ),
    "a stack of matrices": ([("MatMul", "x w", "y")], random(4, 3, 64), (4, 64, 64)),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_int8_stores_a_tied_or_stacked_weight_once_and_never_converts_it_in_a_call(name):
    nodes, x, shape = UNUSUAL[name]
    dense = graph(nodes, x, None, w=random(*shape) / 8)
    small = in_precision(dense, "int8", x)
    assert small.share == 1 and len(small.content.graph) < 0.3 * len(dense.graph)
    assert gap(run(small.content, x), run(dense, x)) < 0.02
    assert "DequantizeLinear" not in operators(small.content)


def test_a_layer_that_has_lost_every_weight_takes_no_room():
    x = random(2, 64)
    small = stored_sparsely(graph([("MatMul", "x w", "y")], x, (2, 500), w=np.zeros((64, 500), np.float32)))
    assert len(small.graph) < 1000 and not run(small, x).any()


def test_an_outlier_among_the_last_features_does_not_drown_the_others():
    x, weight = random(3, 128), random(128, 70)
    x[:, 0], weight[0] = 1000, 0
    small = in_precision(graph([("MatMul", "x w", "y")], x, (3, 70), w=weight), "w8", x)
    assert gap(run(small.content, x), x @ weight) < 0.015


def test_what_a_quantiser_passes_over_is_counted():
    x = random(4, 32)
    product = ("Einsum", "h v", "y", {"equation": "ri,io->ro"})
    dense = graph([("MatMul", "x w", "h"), product], x, (4, 96), w=random(32, 32), v=random(32, 96))
    assert [in_precision(dense, precision, x).share for precision in ("int8", "w8")] == [0.25, 1]
    with pytest.raises(LeftOut, match="none of its weights"):
        in_precision(graph([("Relu", "x", "y")], x, x.shape), "w4", x)


@pytest.mark.parametrize(("plain", "mixed"), [("w4", "w4+w8"), ("int8", "int8+fp32")])
def test_the_layer_that_causes_most_of_the_error_stays_more_precise(plain, mixed):
    x = random(32, 64)
    weights = {name: random(64, 64, seed=seed) / 8 for seed, name in enumerate("abc")}
    x[:, 0] = 0
    weights["a"][0] = 8  # never used, but the range of every block must hold it
    dense = graph([("MatMul", "x a", "h"), ("MatMul", "h b", "i"), ("MatMul", "i c", "y")], x, (32, 64), **weights)
    everywhere, spared = (in_precision(dense, precision, x) for precision in (plain, mixed))
    assert spared.precise == ["a"] and len(spared.content.graph) < 0.6 * len(dense.graph)
    assert gap(run(spared.content, x), run(dense, x)) < gap(run(everywhere.content, x), run(dense, x)) / 3


@pytest.mark.parametrize("precision", [None, "w4", "int8"])
def test_weights_beyond_the_limit_of_one_file_lie_beside_it(tmp_path, monkeypatch, precision):
    monkeypatch.setattr("trainables.export.graphs.LARGEST_FILE", 1000)
    x, first, second = random(4, 61), random(61, 67), random(67, 64)
    content = graph([("MatMul", "x v", "h"), ("MatMul", "h w", "y")], x, (4, 64), v=first, w=second)
    content = in_precision(content, precision, x).content if precision else content
    assert len(content.graph) < len(content.weights)
    write_content(content, file := Location(str(tmp_path / "model.onnx")))
    save_deployed(file, str(tmp_path / "package"), "m-1", "0")
    (found,) = onnx_runtime().InferenceSession(str(tmp_path / "package/model.onnx")).run(None, {"x": x})
    assert gap(found, x @ first @ second) < (0.2 if precision else 1e-6)
    np.testing.assert_array_equal(open_file(file, ["x"], threads=1)({"x": torch.from_numpy(x)})[0], found)
