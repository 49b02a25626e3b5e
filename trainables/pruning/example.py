"""Running the user's model on one batch, in order to watch what it does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainables.data.batches import own_copy, tensors_in
from trainables.models.state import is_half
from trainables.seeds import Purpose, derive, seed_all
from trainables.task import Task, overrides
from trainables.training.evaluation import predict_pair
from trainables.training.terms import read_terms, without_gradients


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Make attention and recurrent layers run as separate matrix products, which a fused kernel would hide."""
    backends: Any = torch.backends
    before = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mha.set_fastpath_enabled(False)
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backends.mha.set_fastpath_enabled(before[0])
        backends.mkldnn.enabled, backends.cudnn.enabled = before[1:]


def operation_name(operation: Any) -> str:
    """`add` for both aten.add.Tensor and aten.add_.Tensor."""
    return str(operation.overloadpacket.__name__).removesuffix("_")


@dataclass(frozen=True)
class Example:
    """A task and one of its batches. Every call draws the same random numbers."""

    task: Task
    batch: Any
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    pulse: Callable[[], None] = lambda: None
    autocast_dtype: torch.dtype | None = None
    """That of training. Only a model with weights in half precision runs under it, since others need no casts."""

    def losses(self, model: nn.Module) -> list[Tensor]:
        """The terms that training adds up."""
        terms = read_terms(self._call(self.task.loss, model), torch.device("cpu"))
        return [term.value for term in terms.values() if term.added]

    def mean_loss(self, model: nn.Module) -> float:
        """Return what training minimises, with each term at its weight."""
        return self._call(self._mean_loss, model).item()

    def gradients(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the loss's gradient for each parameter that it depends on, frozen or not. Overflows count as zero."""
        weights = {name: one for name, one in model.named_parameters() if one.is_floating_point() or one.is_complex()}
        self.pulse()
        frozen = [weight.requires_grad_() for weight in weights.values() if not weight.requires_grad]
        try:
            with torch.enable_grad(), plain_kernels():
                seed_all(derive(Purpose.PRUNE))
                loss = self._run(self._mean_loss, model)
                if not loss.requires_grad:
                    return {}
                found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        finally:
            for weight in frozen:
                weight.requires_grad_(False)
        pairs = zip(weights, found, strict=True)
        return {name: gradient.to_dense().nan_to_num(0, 0, 0) for name, gradient in pairs if gradient is not None}

    def _mean_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Compute what training minimises, with its graph."""
        terms = read_terms(self.task.loss(model, batch), torch.device("cpu"))
        total = torch.zeros(())
        for name, (value, weight, added) in terms.items():
            if added and (weight is None or weight):
                total = total + self.loss_weights.get(name, 1.0) * (value if weight is None else value / weight)
        return total

    def predictions(self, model: nn.Module) -> list[Tensor]:
        try:
            return tensors_in(self._call(lambda model, batch: predict_pair(self.task, model, batch)[0], model))
        except Exception:
            if overrides(self.task, "predict"):
                raise
            return []  # the default `predict` does not fit every task

    def _call(self, method: Any, model: nn.Module) -> Any:
        self.pulse()
        seed_all(derive(Purpose.PRUNE))
        with plain_kernels():
            return without_gradients(lambda: self._run(method, model))

    def _run(self, method: Any, model: nn.Module) -> Any:
        batch = own_copy(self.batch)  # a task may pop its labels from it, or work in place
        half = next(filter(is_half, model.parameters()), None) if self.autocast_dtype else None
        if half is None:
            return method(model, batch)
        with torch.autocast(half.device.type, self.autocast_dtype, cache_enabled=False):
            return method(model, batch)
