"""The processes that train one model together, and the `Parallel` protocol by which they do.

With `Replicated`, each holds the whole model. With `Sharded`, in sharding.py, each holds a part.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from trainables.errors import SettingError
from trainables.storage import StorageError

T = TypeVar("T")
Compute = Callable[[], Tensor | None]
"""Returns a micro-batch's part of the loss, times the number of ranks. None stands for no rows."""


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

    def deal(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Deal the items to the ranks, and call the function on each. Every rank gets all the results, in order."""
        shares = self.gather([function(item) for item in items[self.rank :: self.size]])
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def together(self, action: Callable[[], object]) -> None:
        """Do something on each rank. If it is refused on one, or finds no room there, all raise that error."""
        failure = None
        try:
            action()
        except (SettingError, StorageError) as error:
            failure = error
        for found in filter(None, self.gather(failure)):
            raise failure or found

    def mesh(self) -> Any:
        """Return the ranks as FSDP and sharded tensors take them."""
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the leader's buffers, such as batch-norm statistics: those are the ones saved."""
        if self.size > 1:
            # A buffer that is not saved may be a cache, of another size on each rank.
            saved = model.state_dict(keep_vars=True).values()
            self.share(one for one in saved if isinstance(one, Tensor) and not isinstance(one, nn.Parameter))

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors the leader's values, on every rank."""
        for tensor in (one.detach() for one in tensors if one.layout == torch.strided and one.numel()):
            dense = tensor.contiguous()
            # As bytes, since gloo and NCCL each lack some types.
            dist.broadcast(dense.reshape(-1).view(torch.uint8), src=0)
            if dense is not tensor and not self.leads and 0 not in tensor.stride():
                tensor.copy_(dense)


class Parallel(Protocol):
    """How the ranks use one model together. Every rank must call each method at the same time."""

    is_sharded: bool

    def backward(self, computes: Sequence[Compute], differentiate: Callable[[Tensor | None], None]) -> None:
        """Differentiate the loss of each of this rank's micro-batches, and average the gradients over the ranks."""

    def call(self, compute: Callable[[], T]) -> T:
        """Run something that calls the model, with no backward pass to follow."""

    def deal(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`Ranks.deal`, for a function that calls the model."""

    def gradient_norms(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the norm of each whole gradient, from this rank's part of it."""


class Replicated:
    """A `Parallel` in which each rank has the whole model, which is moved to its device.

    DDP averages the gradients during the backward pass. Where it cannot, `average_gradients` does so afterwards.
    """

    is_sharded = False

    def __init__(self, model: nn.Module, ranks: Ranks, is_compiled: bool) -> None:
        self.ranks = ranks
        model.to(ranks.device)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.ddp = wrap_for_ddp(model, ranks) if ranks.size > 1 else None
        # A compiled graph is one custom function, which DDP can see through.
        self.graph_is_checked = is_compiled or self.ddp is None

    def backward(self, computes: Sequence[Compute], differentiate: Callable[[Tensor | None], None]) -> None:
        for index, compute in enumerate(computes):
            if not self.graph_is_checked:
                compute = self._check_graph(compute())
            if self.ddp is None:
                differentiate(compute())
                continue
            with self.ddp.no_sync() if index < len(computes) - 1 else contextlib.nullcontext():
                differentiate(self.ddp(compute, self.ddp.module.anchor))
        if self.ddp is None and self.ranks.size > 1:
            average_gradients(self.parameters, self.ranks)

    def _check_graph(self, loss: Tensor | None) -> Compute:
        """Give up DDP if the first loss shows that it would fail. Returns a function that gives that loss again."""
        self.graph_is_checked = True
        if any(self.ranks.gather(has_custom_backward(loss))):
            self.ddp = None
        return lambda: loss

    def call(self, compute: Callable[[], T]) -> T:
        return compute()

    def deal(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        return self.ranks.deal(function, items)

    def gradient_norms(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return torch._foreach_norm(list(gradients))


class _Wrapper(nn.Module):
    """What DDP wraps. Its forward is the whole loss, so a loss that calls only submodules still syncs gradients."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        # A rank that gets no row of a short batch differentiates this instead, and so still joins the exchange.
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, compute: Compute, _: Tensor) -> Tensor:
        loss = compute()
        return self.anchor * 0 if loss is None or not loss.requires_grad else loss


def wrap_for_ddp(model: nn.Module, ranks: Ranks) -> DistributedDataParallel:
    """Wrap the model. Call the result with a function that computes the loss, and with its `module.anchor`."""
    ranks.share([*model.parameters(), *model.buffers()])  # in case the task builds them from a seed of its own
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
