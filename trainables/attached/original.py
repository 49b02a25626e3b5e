"""Whether the model still computes what it did at `attach`, which is where it is taken to be cut and exported."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables.attached.calls import copy_of
from trainables.calling import without_caches
from trainables.data.batches import tensors_in
from trainables.models.state import in_mode
from trainables.own_loop import random_state, set_random_state
from trainables.training.comparison import output_gap


class Original:
    """The model as it was attached. It shares the parameters, so keeping it takes little memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = copy_of(model, _own_buffer)

    def outputs(
        self, model: nn.Module, state: Mapping[str, Any], path: str, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> list[Tensor]:
        """Return what the part at `path` gives in eval mode, with the model's `state` and the next random numbers.

        The list is empty if that cannot be told, since the call fails or gives something else each time.
        """
        randomness = random_state()
        calls = []
        try:
            part = self._with_state(model, state).get_submodule(path)
            for _ in range(2):
                own_args, own_kwargs = copy.deepcopy((args, kwargs))
                calls.append(_tensors(forward(part, *own_args, **own_kwargs)))
                set_random_state(randomness)
        except Exception:  # the exporters meet the same error, and report it
            return []
        finally:
            set_random_state(randomness)
        return calls[0] if output_gap(*calls) == 0 else []

    def _with_state(self, model: nn.Module, state: Mapping[str, Any]) -> nn.Module:
        with torch.inference_mode(False):
            original = copy_of(self._model, _own_buffer)
            parameter = next(model.parameters())
            for buffer in original.buffers():  # those that no state holds go where the model has gone
                buffer.data = buffer.data.to(parameter.device)
            # Its own `eval` may change weights in place, as by merging an adapter.
            original.load_state_dict(copy.deepcopy(state), assign=True)
            return in_mode(original)


def differs(expected: list[Tensor], output: Any, tolerance: float) -> bool:
    """Tell whether an output is not the expected one. Either may have more tensors, such as hidden states."""
    return any(output_gap(one, other) > tolerance for one, other in zip(expected, _tensors(output), strict=False))


def _tensors(output: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors_in(without_caches(output))]


def _own_buffer(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
