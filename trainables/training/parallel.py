"""The processes that train one model together, and how they average their gradients.

DDP does that during the backward pass. Where it cannot, `average_gradients` does it afterwards.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place in the default process group. With one rank, nothing here needs a group."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def current(cls, device: torch.device | str | None = None) -> "Ranks":
        """Return this process's rank, on the given device or else on a GPU if there is one."""
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen.type == "cuda" and chosen.index is None:
            chosen = torch.device("cuda", torch.cuda.current_device())
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), chosen)
        return cls(device=chosen)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def on_host(self) -> bool:
        """Whether a tensor's value can be read without waiting for a device."""
        return self.device.type == "cpu"

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """Return the leader's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the leader's buffers, such as batch-norm statistics: those are the ones saved."""
        if self.size > 1:
            # A buffer that is not saved may be a cache, of another size on each rank.
            saved = model.state_dict(keep_vars=True).values()
            self._share(one for one in saved if isinstance(one, Tensor) and not isinstance(one, nn.Parameter))

    def share_start(self, model: nn.Module) -> None:
        """Give every rank the leader's parameters and buffers, in case the task builds them from a seed of its own."""
        self._share([*model.parameters(), *model.buffers()])

    def _share(self, tensors: Iterable[Tensor]) -> None:
        for tensor in (one.detach() for one in tensors if one.layout == torch.strided and one.numel()):
            dense = tensor.contiguous()
            # As bytes, since gloo and NCCL each lack some types.
            dist.broadcast(dense.reshape(-1).view(torch.uint8), src=0)
            if dense is not tensor and not self.leads and 0 not in tensor.stride():
                tensor.copy_(dense)


class _Wrapper(nn.Module):
    """What DDP wraps. Its forward is the whole loss, so a loss that calls only submodules still syncs gradients."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        # A rank that gets no row of a short batch differentiates this instead, and so still joins the exchange.
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, compute: Callable[[], Tensor | None], _: Tensor) -> Tensor:
        loss = compute()
        return self.anchor * 0 if loss is None or not loss.requires_grad else loss


def wrap_for_ddp(model: nn.Module, ranks: Ranks) -> DistributedDataParallel:
    """Wrap the model. Call the result with a function that computes the loss, and with its `module.anchor`."""
    ranks.share_start(model)
    wrapper = _Wrapper(model, ranks.device)
    wrapped = DistributedDataParallel(wrapper, find_unused_parameters=True, init_sync=False)
    wrapped.broadcast_buffers = False  # as an argument, this has another name in newer releases of torch
    return wrapped


def has_custom_backward(loss: Tensor | None) -> bool:
    """Whether the graph holds an `autograd.Function`.

    One may run a backward pass of its own, as reentrant activation checkpointing and reversible layers do. DDP cannot
    see the parameters inside it, and takes them for unused.
    """
    waiting = [loss.grad_fn if loss is not None else None]
    seen = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return False


def average_gradients(parameters: Sequence[Tensor], ranks: Ranks) -> None:
    """Average the gradients over the ranks. As with DDP, a parameter that no rank used keeps none."""
    flags = [(one.grad is not None, one.grad is not None and one.grad.is_sparse) for one in parameters]
    counts = ranks.sum(torch.tensor(flags, dtype=torch.int32, device=ranks.device)).tolist()
    for parameter, (used, sparse) in zip(parameters, counts, strict=True):
        if used:
            gradient = torch.zeros_like(parameter)
            if parameter.grad is not None:
                gradient += parameter.grad
            gradient.copy_(ranks.sum(gradient.contiguous()) / ranks.size)
            parameter.grad = gradient.to_sparse(1) if sparse else gradient
