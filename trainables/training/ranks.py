"""The processes that train one model together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place in the default process group. With one rank, nothing here needs a group."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def current(cls, device: torch.device | str | None = None) -> "Ranks":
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
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The leader's value, on every rank."""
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
