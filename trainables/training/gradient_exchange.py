"""Averaging gradients over the ranks: by DDP during the backward pass, or after it where DDP cannot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from trainables.training.ranks import Ranks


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
    """Call the result with a function that computes the loss, and with its `module.anchor`."""
    ranks.share_start(model)
    wrapper = _Wrapper(model, ranks.device)
    return DistributedDataParallel(wrapper, find_unused_parameters=True, forward_sync_buffers=False, init_sync=False)


def has_custom_backward(loss: Tensor | None) -> bool:
    """Whether the graph holds an `autograd.Function`.

    One may run a backward pass of its own, as reentrant activation checkpointing and reversible layers do. DDP cannot
    see the parameters inside it, and takes them for unused.
    """
    waiting, seen = [loss.grad_fn if loss is not None else None], set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return False


def average_gradients(parameters: Sequence[Tensor], ranks: Ranks) -> None:
    """As with DDP, a parameter that no rank used keeps no gradient."""
    flags = [(one.grad is not None, one.grad is not None and one.grad.is_sparse) for one in parameters]
    counts = ranks.sum(torch.tensor(flags, dtype=torch.int32, device=ranks.device)).tolist()
    for parameter, (used, sparse) in zip(parameters, counts, strict=True):
        if used:
            gradient = torch.zeros_like(parameter)
            if parameter.grad is not None:
                gradient += parameter.grad
            gradient.copy_(ranks.sum(gradient.contiguous()) / ranks.size)
            parameter.grad = gradient.to_sparse(1) if sparse else gradient
