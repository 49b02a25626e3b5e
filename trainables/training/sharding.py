"""`train.shard`: FSDP2, in which each rank holds a part of every parameter, gradient and moment.

A block's parameters are gathered while it runs, and those outside all blocks for a whole micro-batch. Gathering needs
every rank, so all must call the same blocks in the same order. That is checked at each call.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from trainables.errors import SettingError
from trainables.models.shards import is_sharded
from trainables.training.parallel import Compute, Ranks

T = TypeVar("T")
END = "the end of the loss"


class _Root(nn.Module):
    """Its forward is whatever uses the model, so a loss that calls only submodules still finds their parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class Sharded:
    """A `Parallel` that shards the model in place, and moves it to the device one block at a time.

    Without `splits_scoring`, every rank scores every batch, since a `predict` that generates stops at its own time.
    """

    is_sharded = True

    def __init__(self, model: nn.Module, blocks: Mapping[str, nn.Module], ranks: Ranks, splits_scoring: bool) -> None:
        _refuse_unshardable(model)
        blocks = _untied(model, blocks)
        self.ranks = ranks
        self.splits_scoring = splits_scoring
        self.root: Any = _Root(model)
        self.places = [*blocks, END]
        # Numbers that the host needs at once go through gloo, so that reading them never waits for the device.
        self.host_group = None if ranks.on_host else _gloo_group(dist.group.WORLD)
        self.used: set[str] = set()
        self._hooked: set[str] = set()
        mesh = ranks.mesh()
        for path, block in {**blocks, "": model}.items():
            self._place(block)
            unit: Any = block if path else self.root
            unit.register_forward_hook(_without_views)
            fully_shard(unit, mesh=mesh)
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True)  # rows on one rank may skip what those on another use
            unit.register_forward_pre_hook(partial(self._watch_gradients, path, block))
            if path:
                unit.register_forward_pre_hook(partial(self._meet_at, path), prepend=True)
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def _place(self, module: nn.Module) -> None:
        """Put what is not yet sharded on the device, with the leader's values."""
        tensors = [one for one in (*module.parameters(), *module.buffers()) if not is_sharded(one)]
        for tensor in tensors:
            moved = tensor.data.to(self.ranks.device)
            tensor.data = moved.contiguous() if isinstance(tensor, nn.Parameter) else moved
        self.ranks.share(tensors)

    def backward(self, computes: Sequence[Compute], differentiate: Callable[[Tensor | None], None]) -> None:
        self.used.clear()
        for compute in computes:
            # Each micro-batch's gradient is scattered at once. To wait for the last, a rank would keep all of it.
            differentiate(self.root(partial(self._to_the_end, compute)))
            self.root.reshard()
        flags = torch.tensor([name in self.used for name in self.parameters], dtype=torch.int32)
        dist.all_reduce(flags, group=self.host_group)
        for parameter, is_used in zip(self.parameters.values(), flags.tolist(), strict=True):
            if not is_used:
                parameter.grad = None  # as in one process, so that the optimiser leaves it alone

    def call(self, compute: Callable[[], T]) -> T:
        results: list[T] = []
        self.root(lambda: results.append(self._to_the_end(compute)))
        self.root.reshard()
        return results[0]

    def deal(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        if not self.splits_scoring:
            return self.call(lambda: [function(item) for item in items])
        # A rank that would get no item in the last round repeats one, since the others need its rows of each block.
        padded = [*items, *[items[-1]] * (-len(items) % self.ranks.size)]
        return self.call(lambda: self.ranks.deal(partial(self._to_the_end, function), padded))[: len(items)]

    def gradient_norms(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        squares = torch.stack(torch._foreach_norm(list(gradients))).square()
        return self.ranks.sum(squares).sqrt().unbind()

    def _to_the_end(self, function: Callable[..., T], *arguments: Any) -> T:
        result = function(*arguments)
        self._meet_at(END)
        return result

    def _meet_at(self, place: str, *_: Any) -> None:
        """Refuse a model whose ranks have come to different blocks. They would exchange the wrong weights, or hang."""
        index = self.places.index(place)
        extremes = torch.tensor([index, -index])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self.host_group)
        last, first = extremes.abs().tolist()
        if first != last:
            raise SettingError(
                f"With train.shard, one worker came to {self.places[first]} while another came to {self.places[last]}.",
                way_out="All must call the same blocks for any rows. Name blocks that always run, around those that "
                "are chosen or dropped.",
            )

    def _watch_gradients(self, path: str, block: nn.Module, *_: Any) -> None:
        """Note which parameters get a gradient. FSDP makes the gathered ones once, at a block's first call."""
        if path in self._hooked:
            return
        self._hooked.add(path)
        for name, parameter in block.named_parameters(path):
            if parameter.requires_grad and not is_sharded(parameter):
                parameter.register_post_accumulate_grad_hook(partial(_note, self.used, name))


def _note(used: set[str], name: str, _: Tensor) -> None:
    used.add(name)


@functools.lru_cache(maxsize=1)
def _gloo_group(world: Any) -> Any:
    """Return a gloo group of all ranks. Runs in the same `world` share it."""
    return dist.new_group(backend="gloo")


def _without_views(_: nn.Module, __: Any, output: Any) -> Any:
    """Copy outputs that are views. If one were changed in place, FSDP would silently miss its gradient."""

    def own(value: Any) -> Any:
        is_view = isinstance(value, Tensor) and value.requires_grad and value._base is not None
        return value.clone() if is_view else value

    return tuple(map(own, output)) if type(output) is tuple else own(output)


def _untied(model: nn.Module, blocks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the blocks that have parameters, and share none. The others are gathered with the rest of the model."""
    holders = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    paths = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    found = {}
    for path, block in blocks.items():
        own = Counter(id(weight) for _, weight in block.named_parameters(remove_duplicate=False))
        if own and all(holders[weight] == count * paths[id(block)] for weight, count in own.items()):
            found[path] = block
    if not found:
        raise SettingError(
            f"train.shard selects no block with parameters of its own: {min(blocks)} has none, or shares one.",
            key="train.shard",
            way_out="Name the repeated blocks of the model, as in train.shard=layers.",
        )
    return found


def _refuse_unshardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise SettingError(f"train.shard cannot cut {name}, which has no dimension. Give it the shape (1,).")
        if parameter.is_complex():
            raise SettingError(f"train.shard cannot gather {name}, which is complex. Keep it as real pairs.")
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise SettingError(f"train.shard cannot scatter the sparse gradient of {path}. Build it with sparse=False.")
