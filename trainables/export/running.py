"""Running and timing exported files on the CPU."""

import io
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trainables.data.batches import tensors_in
from trainables.errors import import_extra
from trainables.storage import Location

TURNS, FEWEST_TURNS = 60, 5
TURN_SECONDS, TIMING_SECONDS = 0.005, 30
HELD_BYTES = 2**30
"""Files that are larger than this together are opened anew for each turn."""


def onnx_runtime() -> ModuleType:
    """ONNX Runtime reports its use to its makers, unless this variable is set before it starts."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_extra("onnxruntime", "deploy", "deploy")


class OnnxFile:
    def __init__(self, content: bytes, threads: int) -> None:
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Threads that spin after a call would take the cores from the file whose turn is next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self.names = [one.name for one in self.session.get_inputs()]

    def bound(self, inputs: Mapping[str, Tensor]) -> Callable[[], Any]:
        """The bare call, which is what is timed."""
        return partial(self.session.run, None, {name: inputs[name].contiguous().numpy() for name in self.names})

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [torch.from_numpy(output) for output in self.bound(inputs)()]


class ProgramFile:
    """A `torch.export` program. It runs on torch's own threads."""

    def __init__(self, content: bytes, names: Sequence[str]) -> None:
        self.module, self.names = torch.export.load(io.BytesIO(content)).module(), list(names)

    def bound(self, inputs: Mapping[str, Tensor]) -> Callable[[], Any]:
        return partial(self.module, *(inputs[name] for name in self.names))

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return tensors_in(self.bound(inputs)())


def open_file(file: Location, names: Sequence[str], threads: int) -> OnnxFile | ProgramFile:
    return OnnxFile(file.read(), threads) if file.name.endswith(".onnx") else ProgramFile(file.read(), names)


@torch.no_grad()
def latencies_ms(
    files: Sequence[tuple[Location, Mapping[str, Tensor]]], threads: int, pulse: Callable[[], None] = lambda: None
) -> list[float]:
    """Each file's median call on its inputs, in its quietest turn. Turns let other load hit all files alike."""
    calls: dict[int, Callable[[], Any]] = {}
    holds = sum(len(file.read()) for file, _ in files) <= HELD_BYTES
    turns: list[list[float]] = [[] for _ in files]
    started = time.perf_counter()
    while len(turns[0]) < (TURNS if time.perf_counter() - started < TIMING_SECONDS else FEWEST_TURNS):
        for index, (file, inputs) in enumerate(files):
            call = calls.get(index) or open_file(file, list(inputs), threads).bound(inputs)
            if holds:
                calls[index] = call
            turns[index].append(_turn_ms(call))
            pulse()
    return [min(one) for one in turns]


def _turn_ms(call: Callable[[], Any]) -> float:
    call()  # the other files have pushed this one out of the processor's caches
    seconds: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (before := time.perf_counter()) < end or not seconds:
        call()
        seconds.append(time.perf_counter() - before)
    return 1000 * statistics.median(seconds)
