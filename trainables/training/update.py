"""One optimiser update, with the same result however it is split over ranks and micro-batches."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainables.data.batches import Placement, own_copy
from trainables.errors import SettingError, is_out_of_memory
from trainables.models.masks import Masks
from trainables.models.shards import local
from trainables.models.state import leaving_no_trace
from trainables.seeds import seed_all
from trainables.task import Task
from trainables.training.feed import Share
from trainables.training.optimizers import QuickStep, moment_strides
from trainables.training.parallel import Parallel, Ranks
from trainables.training.precision import HALF, autocast
from trainables.training.settings import TrainSettings
from trainables.training.terms import Term, check_same_kinds, check_weights, kinds, read_terms, without_gradients
from trainables.training.totals import PENALTY, MetricTotals

Penalty = Callable[[nn.Module, Any], Tensor]
LONE = {"loss": (False, True)}
"""The layout of a loss that is one plain number."""


class Updater:
    """Computes the gradient of a whole update, and applies it unless it is not finite."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        optimizer: Optimizer,
        settings: TrainSettings,
        ranks: Ranks,
        parallel: Parallel,
        masks: Masks,
        metric_totals: MetricTotals,
        penalty: Penalty | None = None,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.settings = settings
        self.ranks = ranks
        self.parallel = parallel
        self.masks = masks
        self.metric_totals = metric_totals
        self.penalty = penalty
        self.place = Placement(ranks.device, settings.precision == "fp64")
        self.loss = torch.compile(task.loss) if settings.compile else task.loss
        self.parameters: list[Tensor] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        scaled = settings.precision == "fp16" and settings.loss_scaling
        self.scaler = torch.amp.GradScaler(ranks.device.type) if scaled else None
        if self.scaler:  # its first use sets it up, and a rank with no rows gets gradients without a loss to scale
            self.scaler.scale(torch.zeros((), device=ranks.device))
        self.on_host = ranks.on_host
        fused = bool(optimizer.defaults.get("fused"))
        self.fused_strides = list(map(moment_strides, self.parameters)) if fused else []
        # Off the CPU, asking whether a gradient is finite would wait for the device. Fused kernels decide there.
        self.decides_on_device = not self.on_host and fused
        self.sparse = False
        self.quick_step = QuickStep(optimizer)
        self.layout: dict[str, tuple[bool, bool]] | None = None
        self.weighted: list[str] = []
        self.plain = ranks.size == 1 and not (penalty or settings.loss_weights or settings.precision in HALF)

    def update(self, share: Share, seed: int) -> None:
        """Compute the gradient of this rank's share, join it with those of the others, and apply it."""
        batches = [self.place(batch) for batch in share.batches]
        self.drop_gradients()
        if self.fused_strides and self.fused_strides != list(map(Tensor.stride, self.parameters)):
            self._restore_layouts()
        split = self.ranks.size > 1 or len(batches) > 1
        if split and self.layout is None:
            layouts = self.ranks.gather(kinds(self._rehearse(batches[:1], seed)[0]) if batches else None)
            self._learn(layouts[0] or {})
        totals = None
        if self.weighted and self.settings.accumulation > 1 and split:
            rehearsed = zip(self._rehearse(batches, seed), share.sizes, strict=True)
            totals = self._total_weights([terms for terms, size in rehearsed if size])
        seed_all(seed, self.ranks.device)
        if self.plain and not split:
            self._backward(self._whole_loss(batches[0], share.rows))
        else:
            parts = list(zip(batches, share.sizes, strict=True)) or [(None, 0)]  # a rank with no rows still takes part
            computes = [partial(self._micro_loss, batch, size, share.rows, totals) for batch, size in parts]
            self.parallel.backward(computes, self._backward)
        self._apply()

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _whole_loss(self, batch: Any, rows: int) -> Tensor | None:
        """Return the loss of an update that is one batch. One plain number skips the bookkeeping of terms."""
        loss = self.loss(self.model, batch)
        if isinstance(loss, Tensor) and loss.ndim == 0 and self.layout == LONE:
            self.metric_totals.add_loss(loss, rows)
            return loss
        return self._combined(read_terms(loss, self.ranks.device), rows, rows, None)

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
        """Remember which terms the loss has, from its first batch."""
        added = [name for name, (_, is_added) in layout.items() if is_added]
        check_weights(self.settings.loss_weights, added)
        self.layout = layout
        self.weighted = [name for name in added if layout[name][0]]
        self.metric_totals.name_terms(list(layout), added)

    def _rehearse(self, batches: list[Any], seed: int) -> list[dict[str, Term]]:
        """Return the terms that these batches will give, without leaving a trace in them or in the model."""

        def compute() -> list[dict[str, Term]]:
            seed_all(seed, self.ranks.device)
            return [self._terms(own_copy(batch)) for batch in batches]

        with leaving_no_trace(self.model):
            return without_gradients(partial(self.parallel.call, compute))

    def _total_weights(self, micro_terms: list[dict[str, Term]]) -> dict[str, Tensor]:
        """Return each weighted term's weight over the whole update."""
        totals = torch.zeros(len(self.weighted), dtype=torch.float64, device=self.ranks.device)
        for terms in micro_terms:
            check_same_kinds(self.layout or {}, kinds(terms))
            totals += torch.stack([terms[name].weight.double() for name in self.weighted])  # type: ignore[union-attr]
        return dict(zip(self.weighted, self.ranks.sum(totals), strict=True))

    def _micro_loss(self, batch: Any, size: int, rows: int, totals: Mapping[str, Tensor] | None) -> Tensor | None:
        """Return this micro-batch's part of the update's loss, times the number of ranks, which they average over."""
        terms = {} if batch is None else self._terms(batch)
        loss = self._combined(terms if size else {}, size, rows, totals)
        if terms and not size:  # a stand-in, whose gradient is zero
            return 0 * torch.stack([term.value.float() for term in terms.values() if term.added]).sum()
        return loss

    def _combined(
        self, terms: dict[str, Term], size: int, rows: int, totals: Mapping[str, Tensor] | None
    ) -> Tensor | None:
        """Record a micro-batch's terms, and return their weighted sum."""
        if self.layout is None:
            self._learn(kinds(terms))
        if self.weighted and totals is None:
            totals = self._total_weights([terms] if size else [])
        if not size:
            return None
        check_same_kinds(self.layout or {}, kinds(terms))
        self.metric_totals.add_terms(terms, size)
        loss = None
        for name, term in terms.items():
            if not term.added:
                continue
            value = term.value
            factor = self.settings.loss_weights.get(name, 1.0) * self.ranks.size
            if totals and name in totals:
                value = value / torch.where(totals[name] == 0, 1, totals[name]).to(_wide(value))
            else:
                factor *= size / rows
            value = value if factor == 1 else value * factor
            loss = value if loss is None else loss + value
        return loss

    def _apply(self) -> None:
        """Unscale, penalise and clip the gradients, and step the optimiser if they are finite."""
        settings = self.settings
        optimizer = self.optimizer
        if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in self.parameters):
            self._settle_sparse_gradients()
        # LayerDrop can skip every layer that trains, and the scaler refuses an update without gradients.
        scaler = self.scaler if self.scaler and any(one.grad is not None for one in self.parameters) else None
        if scaler:
            scaler.unscale_(optimizer)
        if settings.l1:
            self._add_l1(settings.l1)
        if settings.clip:
            self.masks.apply_to_gradients()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self.parallel.is_sharded:
            gradients = list(map(local, gradients))
        if self.sparse:
            gradients = self._coalesced()
        if not gradients:
            self.metric_totals.end_update(0.0 if self.on_host else torch.zeros((), device=self.ranks.device))
            return
        norms = self.parallel.gradient_norms(gradients)
        if self.on_host and not (settings.clip or scaler):
            if math.isfinite(size := math.hypot(*map(Tensor.item, norms))):
                self._step(len(gradients) == len(self.parameters))
            self.metric_totals.end_update(size)
            return
        norm = torch.linalg.vector_norm(torch.stack(tuple(norms)))
        if settings.clip:
            torch._foreach_mul_(gradients, (settings.clip / (norm + 1e-6)).clamp(max=1))
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        elif self.decides_on_device:
            optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
            optimizer.step()
        elif math.isfinite(norm.item()):
            self._step(len(gradients) == len(self.parameters))
        self.metric_totals.end_update(norm.item() if self.on_host else norm)

    def _step(self, every_gradient: bool) -> None:
        try:
            self.quick_step(every_gradient)
        except RuntimeError as error:
            names = [name for name, one in self.model.named_parameters() if one.grad is not None and one.grad.is_sparse]
            wants_sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
            if is_out_of_memory(error) or not (names or wants_sparse):
                raise
            raise SettingError(
                f"train.optimizer cannot take these gradients, which are sparse for {', '.join(names) or 'none'}: "
                f"{str(error).splitlines()[0].rstrip('.')}. Use adamw, adam or sgd, which take both kinds."
            ) from error

    def _restore_layouts(self) -> None:
        """Lay each parameter out like its moments, as fused kernels need. `weight.data = qr(weight).Q` undoes that."""
        for parameter, strides in zip(self.parameters, self.fused_strides, strict=True):
            if parameter.stride() != strides:
                parameter.data = parameter.new_empty_strided(parameter.shape, strides).copy_(parameter.detach())
        self.masks.set(self.masks.kept)

    def _settle_sparse_gradients(self) -> None:
        """Make sparse gradients dense for the built-in optimisers. The user's own gets them as they are."""
        self.sparse = isinstance(self.settings.optimizer, dict)
        if self.sparse:
            return
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()

    def _coalesced(self) -> list[Tensor]:
        """Return the gradients' own values, so that those of a sparse embedding can be measured and clipped too."""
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
                pull = parameter.sgn().mul_(strength)
                parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)


def _wide(value: Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)
