"""Which axes of its inputs a graph file leaves free: only those on which other sizes were tried, and agree.

A trace follows one path through the model's Python code, so a branch or a loop on a size is baked into it. Each axis is
therefore tried at a few sizes near the example's, and just beyond each condition that the tracer relied on. Where the
file and the model part, the axis is fixed and the model is exported again.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trainables.checks.files import LeftOut, brief
from trainables.data.batches import tensors_in
from trainables.export.calls import Inputs, ModelCall, Run, seeded
from trainables.models.state import leaving_no_trace
from trainables.training.comparison import output_gap, tolerance_of

Axis = tuple[str, int]
"""An input's name, and the index of one of its dimensions."""

TRIED_ROWS = 3
"""Rows in the inputs on which the other axes are tried."""
SEEN_BATCHES = 9
"""The first batches, whose shapes show which axes belong together."""
USUAL_SIZE = 256
"""An axis is only made longer than this to pass a condition of the trace."""
LARGEST_SIZE = 4200
LARGEST_INPUT = 2**23
"""What is beyond these two, in one axis and in numbers, costs too much to try."""
KERNEL_LIMIT = 2**16 - 2
"""Conditions on larger sizes are limits of kernels, not choices of the model."""


class Content(NamedTuple):
    """A graph file's bytes, and those of a second file with its weights if it needs one."""

    graph: bytes
    weights: bytes = b""


@dataclass(frozen=True)
class Graph:
    """An exported call. `run` calls the file as it was loaded from `content`.

    With `checks_sizes`, the file holds the conditions of its trace, and refuses inputs that break them.
    """

    program: ExportedProgram
    content: Content
    run: Run
    checks_sizes: bool


def row_axes(inputs: Inputs) -> set[Axis]:
    """Return the first axis of each input that is as long as the first input."""
    lengths = {name: len(tensor) for name, tensor in inputs.items() if tensor.ndim}
    rows = next(iter(lengths.values()), None)
    return {(name, 0) for name, length in lengths.items() if length == rows}


def free_axes(call: ModelCall, program: ExportedProgram) -> dict[Axis, torch.SymInt]:
    """Return the axes that the trace left free, each with its symbol."""
    return {
        (name, index): cast(torch.SymInt, size)
        for name, traced in zip(call.example, traced_inputs(program), strict=True)
        for index, size in enumerate(traced.shape)
        if is_free(size)
    }


def traced_inputs(program: ExportedProgram) -> list[Tensor]:
    """Return the stand-ins for the program's input tensors, whose shapes hold symbols."""
    names = program.graph_signature.user_inputs
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [value for value in values if isinstance(value, Tensor)]


def is_free(size: Any) -> bool:
    """Tell whether a traced size is a symbol. One that the tracer has fixed may still look like one."""
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def export_for_tried_sizes(
    call: ModelCall,
    wanted: Collection[Axis],
    batches: Callable[[], Iterable[Inputs]],
    export: Callable[[set[Axis]], Graph],
) -> Graph:
    """Export the call with as many of the `wanted` axes free as hold up. `export` makes a file with given free axes.

    Raises `LeftOut` unless the file gives the model's outputs on all of `batches()`, which need not fit into memory.
    """
    free = set(wanted)
    seen_batches = list(itertools.islice(batches(), SEEN_BATCHES))
    while True:
        graph = export(free)
        _require_same_outputs(call, graph, call.example)
        symbols = free_axes(call, graph.program)
        with leaving_no_trace(call.model):
            doubtful = _doubtful_axes(call, graph, symbols, seen_batches)
        doubtful = doubtful or _check_batches(call, graph, symbols.keys(), batches())
        if not doubtful:
            return graph
        free = symbols.keys() - doubtful


def in_batches_of(rows: int, axes: Collection[Axis], run: Run) -> Run:
    """Return a function that takes any number of rows, for a file in which these row axes are fixed."""

    def run_all(inputs: Inputs) -> list[Tensor]:
        total = len(inputs[min(axes)[0]])
        parts = [run(_resized(inputs, axes, rows, start)) for start in range(0, total, rows)]
        return [torch.cat(outputs)[:total] for outputs in zip(*parts, strict=True)]

    return run_all


def _resized(inputs: Inputs, axes: Collection[Axis], size: int, start: int = 0) -> dict[str, Tensor]:
    """Take `size` entries from `start` on along each of these axes. They repeat where there are too few."""
    resized = dict(inputs)
    for name, index in axes:
        entries = torch.arange(start, start + size) % inputs[name].size(index)
        resized[name] = resized[name].index_select(index, entries)
    return resized


def _require_same_outputs(call: ModelCall, graph: Graph, inputs: Inputs) -> None:
    expected = seeded(call, *inputs.values())
    try:
        found = seeded(graph.run, inputs)
    except Exception as error:
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in inputs.items())
        raise LeftOut(f"the file holds only for some sizes, and not for {shapes} ({brief(error)})") from error
    if (gap := output_gap(expected, found)) > tolerance_of(call.model).outputs:
        raise LeftOut(f"the file does not give the model's outputs: they differ by {gap:.2g} of their size")


def _check_batches(call: ModelCall, graph: Graph, free: Collection[Axis], batches: Iterable[Inputs]) -> set[Axis]:
    """Compare the file with the model on real batches. If one fails, return the row axes to fix, or raise."""
    rows = row_axes(call.example)
    fixed_rows = rows - set(free)
    try:
        for inputs in batches:
            if fixed_rows:
                inputs = _resized(inputs, fixed_rows, len(call.example[min(fixed_rows)[0]]))
            _require_same_outputs(call, graph, inputs)
    except LeftOut:
        if rows == fixed_rows:
            raise
        return rows - fixed_rows
    return set()


def _doubtful_axes(
    call: ModelCall, graph: Graph, symbols: Mapping[Axis, torch.SymInt], batches: Sequence[Inputs]
) -> set[Axis]:
    """Return the free axes on which the file parts from the model, or on which no other size could be tried."""
    rows = row_axes(call.example) & symbols.keys()
    small = _resized(call.example, rows, TRIED_ROWS)
    # Axes that are equally long in every batch, such as those of tokens and their mask, change together.
    groups: dict[tuple[bool, tuple[int, ...]], set[Axis]] = defaultdict(set)
    for name, index in symbols:
        seen = tuple(inputs[name].size(index) for inputs in [call.example, *batches])
        groups[index == 0, seen].add((name, index))
    doubtful: set[Axis] = set()
    for (_, seen), axes in groups.items():
        size = TRIED_ROWS if axes <= rows else seen[0]
        nearby = {1, 2, size - 1, size + 1, *(one for one in (2 * size, 4 * size + 1) if one <= USUAL_SIZE)}
        beyond = set() if graph.checks_sizes else _sizes_beyond_the_trace(symbols, axes)
        if not all(_is_affordable(small, axes, one) for one in beyond):
            doubtful |= axes
            continue
        verdicts = {_agrees_at(call, graph, small, axes, one) for one in sorted((nearby | beyond) - {0, seen[0]})}
        was_tried = True in verdicts or len(set(seen)) > 1
        if False in verdicts or not was_tried:
            doubtful |= axes
    return doubtful


def _is_affordable(inputs: Inputs, axes: Collection[Axis], size: int) -> bool:
    numbers = sum(inputs[name].numel() // inputs[name].size(index) * size for name, index in axes)
    return numbers <= LARGEST_INPUT and (size <= LARGEST_SIZE or all(index == 0 for _, index in axes))


def _agrees_at(call: ModelCall, graph: Graph, inputs: Inputs, axes: Collection[Axis], size: int) -> bool | None:
    """Tell whether the file gives the model's outputs at this size. None where either does not claim to take it."""
    # Cutting off one end may leave nothing but padding, for which no output is the right one. So both ends get a try.
    for start in (0, -size):
        resized = _resized(inputs, axes, size, start)
        try:
            expected = seeded(call, *resized.values())
        except Exception:  # each model refuses a size in its own way
            return None
        if any(tensor.isnan().any() for tensor in tensors_in(expected)):
            return None
        try:
            found = seeded(graph.run, resized)
        except Exception:
            return None if graph.checks_sizes else False
        if output_gap(expected, found) <= tolerance_of(call.model).outputs:
            return True
    return False


def _sizes_beyond_the_trace(symbols: Mapping[Axis, torch.SymInt], axes: Collection[Axis]) -> set[int]:
    """For each condition that the tracer relied on, find the nearest sizes of these axes at which it does not hold."""
    node = symbols[min(axes)].node
    changed = {symbols[axis].node.expr for axis in axes}
    others = {size.node.expr: size.node.hint for size in symbols.values() if size.node.expr not in changed}
    found: set[int] = set()
    for guard in node.shape_env.guards:
        condition = node.shape_env.replace(guard.expr).subs(others)
        if not condition.free_symbols or not condition.free_symbols <= changed:
            continue
        named = {abs(int(atom)) + step for atom in condition.atoms() if atom.is_Integer for step in (-1, 0, 1)}
        doubled = {2**power + step for power in range(16) for step in (0, 1)}
        sizes = [size for size in named | doubled if 0 < size <= KERNEL_LIMIT]
        breaking = [size for size in sizes if not condition.subs(dict.fromkeys(changed, size))]
        found |= set(sorted(size for size in breaking if size < node.hint)[-1:])
        found |= set(sorted(size for size in breaking if size > node.hint)[:1])
    return found
