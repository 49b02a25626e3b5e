"""Storing an ONNX file's pruned weights without their zeros.

The file rebuilds each such tensor exactly, with standard operators on constants. A runtime does that once, as it loads
the file, so the model is as fast as the dense one.
"""

import math

import numpy as np

from trainables.export.graphs import GraphEditor, read_model
from trainables.export.sizes import Content

NODE_BYTES = 600
"""About what the nodes that rebuild one tensor take."""
LONGEST_GAP = 255


def stored_sparsely(content: Content) -> Content:
    """Return the same model with each tensor in its smallest form: dense, a bitmap with values, or gaps with values."""
    editor = GraphEditor(read_model(content))
    changed = [_store(editor, name) for name in list(editor.tensors)]
    return editor.finish() if any(changed) else content


def _store(editor: GraphEditor, name: str) -> bool:
    """Replace a tensor by its smallest form. Returns whether that is another than the dense one."""
    array = editor.array(name)
    if array.dtype not in (np.float32, np.float64, np.int8, np.uint8) or array.nbytes < 2 * NODE_BYTES:
        return False
    flat = array.reshape(-1)
    # A quantised weight's zero is the middle of its range.
    zero = np.array([np.bincount(flat[: 2**20]).argmax() if array.dtype == np.uint8 else 0], array.dtype)
    present = flat != zero
    present[0] |= not present.any()  # so that no constant is empty
    count = int(present.sum())
    if count * array.itemsize + min(count, len(flat) / 8) + NODE_BYTES > 0.95 * array.nbytes:
        return False
    places = _within_reach(np.flatnonzero(present))
    if len(places) * (1 + array.itemsize) < len(flat) / 8 + count * array.itemsize:
        rebuilt = _from_gaps(editor, flat, places, zero)
    else:
        rebuilt = _from_bitmap(editor, flat, present, zero)
    editor.add("Reshape", [rebuilt, editor.constant(array.shape)], name)
    return True


def _within_reach(places: np.ndarray) -> np.ndarray:
    """Add places until no gap is too long for a byte, as Han et al. (2016) do. The first counts from 0."""
    gaps = np.diff(places, prepend=0)
    long = np.flatnonzero(gaps > LONGEST_GAP)
    fillers = [np.arange(places[index] - gaps[index] + LONGEST_GAP, places[index], LONGEST_GAP) for index in long]
    return np.sort(np.concatenate([places, *fillers]))


def _from_gaps(editor: GraphEditor, flat: np.ndarray, places: np.ndarray, zero: np.ndarray) -> str:
    import onnx

    gaps = editor.constant(np.diff(places, prepend=0).astype(np.uint8))
    indices = editor.add("CumSum", [editor.add("Cast", [gaps], to=onnx.TensorProto.INT64), editor.constant(0)])
    zeros = editor.add("ConstantOfShape", [editor.constant([len(flat)])], value=onnx.numpy_helper.from_array(zero))
    return editor.add("ScatterElements", [zeros, indices, editor.constant(flat[places])])


def _from_bitmap(editor: GraphEditor, flat: np.ndarray, present: np.ndarray, zero: np.ndarray) -> str:
    """Each set bit's running count is the place of its value. Place 0 holds the zero."""
    import onnx

    bitmap = editor.constant(np.packbits(present, bitorder="little")[:, None])
    powers = editor.constant(2 ** np.arange(8, dtype=np.uint8))
    is_set = editor.add("Cast", [editor.add("BitwiseAnd", [bitmap, powers])], to=onnx.TensorProto.BOOL)
    bits = editor.add("Reshape", [editor.add("Cast", [is_set], to=onnx.TensorProto.INT32), editor.constant([-1])])
    if len(flat) < 8 * math.ceil(len(flat) / 8):
        bits = editor.add("Slice", [bits, editor.constant([0]), editor.constant([len(flat)])])
    indices = editor.add("Mul", [editor.add("CumSum", [bits, editor.constant(0)]), bits])
    return editor.add("Gather", [editor.constant(np.concatenate([zero, flat[present]])), indices])
