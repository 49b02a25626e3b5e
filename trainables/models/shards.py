"""Tensors of which each rank holds some rows, as FSDP2 cuts them. Any other tensor passes through unchanged.

`torch.distributed.tensor` is slow to import, so that waits until a run is sharded.
"""

import sys
from typing import Any

from torch import Tensor


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Return this rank's rows, which share their memory with the tensor."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gather all rows. Every rank must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard(tensor: Tensor, mesh: Any) -> Tensor:
    """Keep this rank's rows of a tensor that is the same on all ranks."""
    from torch.distributed.tensor import Shard, distribute_tensor

    return tensor if is_sharded(tensor) else distribute_tensor(tensor.detach(), mesh, [Shard(0)], src_data_rank=None)


def shard_like(value: Any, like: Any) -> Any:
    """Shard a whole tensor if `like` is sharded and has its shape."""
    fits = is_sharded(like) and isinstance(value, Tensor) and value.shape == like.shape
    return shard(value, like.device_mesh) if fits else value


def from_local(rows: Tensor, like: Any) -> Tensor:
    """Return the sharded tensor, of the shape of `like`, of which this rank holds these rows."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
