"""One optimiser update, with the same result however it is split over ranks and micro-batches."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainables.data.batches import Placement
from trainables.data.feed import Share
from trainables.pruning.masks import Masks
from trainables.seeds import seed_all
from trainables.task import Task
from trainables.training.metric_totals import PENALTY, MetricTotals
from trainables.training.precision import HALF, autocast
from trainables.training.quick_step import QuickStep
from trainables.training.ranks import Ranks
from trainables.training.settings import TrainSettings
from trainables.training.terms import Term, check_same_kinds, check_weights, kinds, read_terms, without_gradients

Penalty = Callable[[nn.Module, Any], Tensor]
LONE = {"loss": (False, True)}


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


class Updater:
    """Computes the gradient of a whole update, and applies it unless it is not finite."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        optimizer: Optimizer,
        settings: TrainSettings,
        ranks: Ranks,
        masks: Masks,
        tally: MetricTotals,
        penalty: Penalty | None = None,
    ) -> None:
        self.model, self.optimizer, self.settings, self.ranks = model, optimizer, settings, ranks
        self.masks, self.tally, self.penalty = masks, tally, penalty
        self.place = Placement(ranks.device, settings.precision == "fp64")
        self.loss = torch.compile(task.loss) if settings.compile else task.loss
        self.parameters: list[Tensor] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        scaled = settings.precision == "fp16" and settings.loss_scaling
        self.scaler = torch.amp.GradScaler(ranks.device.type) if scaled else None
        self.on_host = ranks.on_host
        # Off the CPU, asking whether a gradient is finite would wait for the device. Fused kernels decide there.
        self.decides_on_device = not self.on_host and bool(optimizer.defaults.get("fused"))
        self.sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
        self.step = QuickStep(optimizer)
        self.layout: dict[str, tuple[bool, bool]] | None = None
        self.weighted: list[str] = []
        self.plain = ranks.size == 1 and not (penalty or settings.loss_weights or settings.precision in HALF)
        self.ddp = None
        if ranks.size > 1:
            wrapper = _Wrapper(model, ranks.device)
            self.ddp = DistributedDataParallel(wrapper, find_unused_parameters=True, forward_sync_buffers=False)

    def update(self, share: Share, seed: int) -> None:
        batches = [self.place(batch) for batch in share.batches]
        for parameter in self.parameters:
            parameter.grad = None
        split = self.ddp is not None or len(batches) > 1
        if split and self.layout is None:
            layouts = self.ranks.gather(kinds(self._rehearse(batches[:1], seed)[0]) if batches else None)
            self._learn(layouts[0] or {})
        totals = None
        if self.weighted and self.settings.accumulation > 1 and split:
            totals = self._total_weights(self._rehearse(batches, seed))
        seed_all(seed, self.ranks.device)
        if self.plain and not split:
            self._backward(self._whole_loss(batches[0], share.rows))
        elif self.ddp is None:
            for batch, size in zip(batches, share.sizes, strict=True):
                self._backward(self._micro_loss(batch, size, share.rows, totals))
        else:
            self._distributed_backward(self.ddp, batches, share, totals)
        self._apply()

    def _whole_loss(self, batch: Any, rows: int) -> Tensor | None:
        """The commonest update, one batch and one number, without the bookkeeping of terms."""
        loss = self.loss(self.model, batch)
        if isinstance(loss, Tensor) and loss.ndim == 0 and self.layout == LONE:
            self.tally.add_loss(loss, rows)
            return loss
        return self._combined(read_terms(loss, self.ranks.device), rows, rows, None)

    def _distributed_backward(
        self, ddp: DistributedDataParallel, batches: list[Any], share: Share, totals: Mapping[str, Tensor] | None
    ) -> None:
        for index, (batch, size) in enumerate(list(zip(batches, share.sizes, strict=True)) or [(None, 0)]):
            with ddp.no_sync() if index < len(batches) - 1 else contextlib.nullcontext():
                compute = lambda batch=batch, size=size: self._micro_loss(batch, size, share.rows, totals)  # noqa: E731
                self._backward(ddp(compute, ddp.module.anchor))

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None and loss.requires_grad:
            (self.scaler.scale(loss) if self.scaler else loss).backward()

    def _terms(self, batch: Any) -> dict[str, Term]:
        with autocast(self.settings, self.ranks.device):
            terms = read_terms(self.loss(self.model, batch), self.ranks.device)
            if self.penalty:
                terms[PENALTY] = Term(self.penalty(self.model, batch), None, True)
        return terms

    def _learn(self, layout: dict[str, tuple[bool, bool]]) -> None:
        added = [name for name, (_, is_added) in layout.items() if is_added]
        check_weights(self.settings.loss_weights, added)
        self.layout, self.weighted = layout, [name for name in added if layout[name][0]]
        self.tally.name_terms(list(layout), added)

    def _rehearse(self, batches: list[Any], seed: int) -> list[dict[str, Term]]:
        """The terms that these batches will give, found without leaving a trace in the model."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers() if 0 not in buffer.stride()]

        def compute() -> list[dict[str, Term]]:
            seed_all(seed, self.ranks.device)
            return [self._terms(batch) for batch in batches]

        terms = without_gradients(compute)
        for buffer, before in buffers:
            buffer.detach().copy_(before)
        return terms

    def _total_weights(self, micro_terms: list[dict[str, Term]]) -> dict[str, Tensor]:
        """Each weighted term's weight over the whole update."""
        totals = torch.zeros(len(self.weighted), dtype=torch.float64, device=self.ranks.device)
        for terms in micro_terms:
            check_same_kinds(self.layout or {}, kinds(terms))
            totals += torch.stack([terms[name].weight.double() for name in self.weighted])  # type: ignore[union-attr]
        return dict(zip(self.weighted, self.ranks.sum(totals), strict=True))

    def _micro_loss(self, batch: Any, size: int, rows: int, totals: Mapping[str, Tensor] | None) -> Tensor | None:
        """This micro-batch's part of the update's loss, times the number of ranks, since DDP averages over them."""
        return self._combined(self._terms(batch) if size else {}, size, rows, totals)

    def _combined(
        self, terms: dict[str, Term], size: int, rows: int, totals: Mapping[str, Tensor] | None
    ) -> Tensor | None:
        if self.layout is None:
            self._learn(kinds(terms))
        if self.weighted and totals is None:
            totals = self._total_weights([terms] if size else [])
        if not size:
            return None
        check_same_kinds(self.layout or {}, kinds(terms))
        self.tally.add_terms(terms, size)
        loss = None
        for name, term in terms.items():
            if not term.added:
                continue
            value, factor = term.value, self.settings.loss_weights.get(name, 1.0) * self.ranks.size
            if totals and name in totals:
                value = value / torch.where(totals[name] == 0, 1, totals[name]).to(_wide(value))
            else:
                factor *= size / rows
            value = value if factor == 1 else value * factor
            loss = value if loss is None else loss + value
        return loss

    def _apply(self) -> None:
        settings, optimizer = self.settings, self.optimizer
        if self.scaler:
            self.scaler.unscale_(optimizer)
        if settings.l1:
            self._add_l1(settings.l1)
        if settings.clip:
            self.masks.apply_to_gradients()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self.sparse:
            gradients = self._coalesced()
        if not gradients:
            self.tally.end_update(0.0 if self.on_host else torch.zeros((), device=self.ranks.device))
            return
        norms = torch._foreach_norm(gradients)
        if self.on_host and not (settings.clip or self.scaler):
            if math.isfinite(size := math.hypot(*map(Tensor.item, norms))):
                self.step(every_gradient=len(gradients) == len(self.parameters))
            self.tally.end_update(size)
            return
        norm = torch.linalg.vector_norm(torch.stack(norms))
        if settings.clip:
            torch._foreach_mul_(gradients, (settings.clip / (norm + 1e-6)).clamp(max=1))
        if self.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
        elif self.decides_on_device:
            optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
            optimizer.step()
        elif math.isfinite(norm.item()):
            self.step(every_gradient=len(gradients) == len(self.parameters))
        self.tally.end_update(norm.item() if self.on_host else norm)

    def _coalesced(self) -> list[Tensor]:
        """The gradients' own values, so that those of a sparse embedding can be measured and clipped too."""
        values = []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
            if gradient is not None:
                values.append(gradient.values() if gradient.is_sparse else gradient)
        return values

    @torch.no_grad()
    def _add_l1(self, strength: float) -> None:
        for parameter in self.parameters:
            if parameter.ndim > 1:
                pull = parameter.sgn() * strength
                parameter.grad = pull if parameter.grad is None else parameter.grad.add_(pull)


def _wide(value: Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)
