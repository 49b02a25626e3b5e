"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass.

Nothing is wrapped or renamed. The second run starts from the first one's arguments, buffers and generators, and leaves
no trace.
"""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainables.data.batches import map_leaves, tensors_in
from trainables.models.huggingface import is_transformers_model
from trainables.models.state import is_dense

Buffers = list[tuple[nn.Module, str, Any]]


def recompute(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """Make these blocks of the model recompute their activations."""
    for block in dict.fromkeys(blocks):
        block.forward = partial(_forward, block, block.forward)
    for module in filter(is_transformers_model, model.modules()):
        config: Any = module.config
        if getattr(config, "use_cache", False):
            config.use_cache = False  # a second run would add the same keys to the attention cache again


def _forward(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # the compiler itself keeps the second run from changing anything
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    second_run = _Rerun(block)
    # The block or its caller may go on to change a dict, list or graph among the arguments.
    given = [(args, kwargs)]
    before = _new_containers(given[0])

    def run(*_: Tensor) -> Any:
        own_args, own_kwargs = given.pop() if given else _new_containers(before)
        return forward(*own_args, **own_kwargs)

    return checkpoint(
        run, *tensors_in(before), use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), second_run)
    )


def _new_containers(arguments: Any) -> Any:
    return map_leaves(arguments, lambda leaf: leaf)


class _Rerun:
    """A context in which a block finds what it found at its first run. Torch itself only restores its generators."""

    def __init__(self, block: nn.Module) -> None:
        self.before = [(module, name, buffer.clone()) for module, name, buffer in _saved_buffers(block)]
        self.generators = random.getstate(), np.random.get_state()

    def __enter__(self) -> None:
        self.after = [(module, name, getattr(module, name)) for module, name, _ in self.before]
        self.later_generators = random.getstate(), np.random.get_state()
        # A loss that differentiates twice runs the block a third time, so these are copied again.
        _restore([(module, name, buffer.clone()) for module, name, buffer in self.before], self.generators)

    def __exit__(self, *_: object) -> None:
        _restore(self.after, self.later_generators)


def _saved_buffers(block: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in block.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if is_dense(buffer) and name not in module._non_persistent_buffers_set:
                yield module, name, buffer


def _restore(buffers: Buffers, generators: tuple[Any, Any]) -> None:
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
    random.setstate(generators[0])
    np.random.set_state(generators[1])
