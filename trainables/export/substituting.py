"""Letting a model work out its own loss from given outputs, wherever in its `forward` those arise."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainables.data.batches import tensors_in


class Origin(NamedTuple):
    """Where a tensor arises: in the `nth` call of a torch `function` since a `layer` last returned.

    Without a function, it is what that layer returns.
    """

    layer: nn.Module | None
    function: Callable[..., Any] | None
    nth: int


def origins_of_outputs(model: nn.Module, call: Callable[[], Any]) -> dict[Origin, int]:
    """Make a call of the model, and return where each of its output tensors arose, with that tensor's index."""
    arisen: dict[Origin, Tensor] = {}

    def note(origin: Origin, tensor: Tensor) -> Tensor:
        arisen[origin] = tensor
        return tensor

    outputs = tensors_in(_visiting(model, call, note))
    indices = {id(tensor): index for index, tensor in enumerate(outputs)}
    return {origin: indices[id(tensor)] for origin, tensor in arisen.items() if id(tensor) in indices}


def with_outputs(
    model: nn.Module, call: Callable[[], Any], origins: Mapping[Origin, int], outputs: Sequence[Tensor]
) -> Any:
    """Make a call of the model in which these outputs take the place of its own, from where those arise."""

    def substitute(origin: Origin, tensor: Tensor) -> Tensor:
        if origin in origins and (output := outputs[origins[origin]]).shape == tensor.shape:
            return output.clone()
        return tensor

    return _visiting(model, call, substitute)


def _visiting(model: nn.Module, call: Callable[[], Any], visit: Callable[[Origin, Tensor], Tensor]) -> Any:
    """Make a call, and pass each tensor that arises in it through `visit`."""
    mode = _Visiting(visit)
    with contextlib.ExitStack() as hooks:
        for layer in list(model.modules())[1:]:
            hooks.enter_context(layer.register_forward_hook(mode.after_layer))
        with mode:
            return call()


class _Visiting(TorchFunctionMode):
    def __init__(self, visit: Callable[[Origin, Tensor], Tensor]) -> None:
        super().__init__()
        self._visit = visit
        self._layer: nn.Module | None = None
        self._calls = Counter[Callable[..., Any]]()

    def after_layer(self, layer: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            output = self._visit(Origin(layer, None, 0), output)
        self._layer = layer
        self._calls.clear()
        return output

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        self._calls[function] += 1
        return self._visit(Origin(self._layer, function, self._calls[function]), result)
