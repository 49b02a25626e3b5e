"""Following every channel through the operations that a model really runs."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainables.data.batches import tensors_in
from trainables.models.state import copy_model, in_mode
from trainables.models.surgery import named_tensors
from trainables.pruning.channels.labels import Labels, carries_channels
from trainables.pruning.channels.rules import STATISTICS, Rules
from trainables.pruning.channels.wiring import Axis, Wiring, varying
from trainables.pruning.example import Example, operation_name


def tensor_aliases(model: nn.Module, copies: Mapping[str, str]) -> dict[str, str]:
    """For each tensor, the one that is cut in its name: the first of tied weights, or a trailing copy's source."""
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if carries_channels(tensor)}
    first: dict[int, str] = {}
    aliases = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    for trailing, source in copies.items():
        for name in tensors:
            original = source + name.removeprefix(trailing)
            if name.startswith(f"{trailing}.") and original in tensors:
                aliases[name] = aliases[original]
    return aliases


def trace(model: nn.Module, example: Example) -> Wiring:
    """Run a copy of the model as the task does: to predict, to validate and to train."""
    model = in_mode(copy_model(model))
    tensors = named_tensors(model)
    aliases = tensor_aliases(model, example.task.copies(model))
    wiring = Wiring(tensors)
    tracer = _Tracer(Labels(wiring, tensors, aliases))
    with tracer.watching(model):
        predictions = example.predictions(model)
        example.losses(model)
        with contextlib.suppress(ValueError):  # batch norm refuses to train on a single row
            example.losses(in_mode(model, training=True))
            wiring.trains = True
    wiring.predicted = [labels for labels in map(tracer.labels.channels, predictions) if labels is not None]
    for path, module in model.named_modules():
        name = aliases.get(f"{path}.out_proj.weight".lstrip("."))
        if isinstance(module, nn.MultiheadAttention) and name:
            # This layer has one `embed_dim` for its heads, its queries and its result.
            queries = aliases[f"{path}.{'q' if module.in_proj_weight is None else 'in'}_proj_weight".lstrip(".")]
            for axis in (Axis(name, 0), Axis(queries, 1)):
                wiring.join(wiring.axis(axis), wiring.axis(Axis(name, 1)))
    return wiring


class _Tracer(TorchDispatchMode):
    def __init__(self, labels: Labels) -> None:
        super().__init__()
        self.labels = labels
        self.wiring = labels.wiring
        self.rules = Rules(labels)
        self.running = [""]

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self.running.pop()

        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda *_, path=path: self.running.append(path))
                module.register_forward_hook(leave, always_call=True)
        with self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(func, **kwargs or {})
        name = operation_name(func)
        returned = run(*args)
        if name in STATISTICS:
            self.wiring.statistics.append(None)
        results = [result for result in tensors_in(returned) if carries_channels(result)]
        if not results:
            return returned
        if not _is_view(func, args, results[0]):
            labels = self.rules.follow(name, run, args, results[0])
            if labels is None:
                return returned
            results = [result for result in results if result.shape == results[0].shape]
            for result in results:
                self.labels.write(result, labels)
        for result in results:
            self._note(result)
        return returned

    def _note(self, result: Tensor) -> None:
        labels = None if self.labels.is_own(result) else self.labels.read(result)
        if labels is not None and labels.min() >= 0 and varying(labels := self.wiring.compact(labels)):
            seen = self.wiring.seen[self.running[-1]]
            if not any(labels.equal(earlier) for earlier in seen[-8:]):
                seen.append(labels)


def _is_view(func: Any, args: Any, result: Tensor) -> bool:
    if func.overloadpacket.__name__.endswith("_") or not args or not carries_channels(args[0]):
        return False
    return result.dtype == args[0].dtype and result.untyped_storage() is args[0].untyped_storage()
