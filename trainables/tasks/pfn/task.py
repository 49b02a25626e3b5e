"""The settings, losses and schedules of the in-context forecaster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Generator, Tensor
from torch.nn import functional

from trainables import Metric, Progress, SettingError, Stream, Task, update_ema
from trainables.errors import nearest
from trainables.identity import ChangedDefault
from trainables.tasks.bounds import Count, CountOrZero, Positive, Share, check_bounds
from trainables.tasks.pfn import step_prior
from trainables.tasks.pfn.metrics import errors_by_method, seasonal_naive
from trainables.tasks.pfn.model import LIMIT, Forecaster, bin_of, units
from trainables.tasks.pfn.prior import RANGES, sample_prior
from trainables.tasks.pfn.series import SeriesWindows, next_points

Batch = Mapping[str, Tensor]
RESERVED_NAMES = ("train", "val", "test", "series")
SERIES_FIELDS = ("series_columns", "series_windows", "series_stride", "series_period", "more_series", "related_columns")


@dataclass(frozen=True)
class Pfn(Task):
    """Learns to forecast held-out series from their history and from related series. See docs/tasks/pfn.md."""

    history: Annotated[int, Field(ge=4)] = 24
    horizon: Count = 8
    infill: CountOrZero = 2
    context: Count = 4
    held_out: Count = 4
    cap_future: bool = True
    steps_per_epoch: Count = 80
    val_examples: Count = 128

    series: Path | None = None
    series_columns: tuple[str, ...] = ()
    series_windows: Count | None = None
    series_stride: Count | None = None

    width: Count = 32
    heads: Count = 2
    conv_layers: Count = 4
    layers: Count = 1
    mup_base_width: Count | None = None

    detach_head: bool = False
    label_smoothing: Share = 0.01
    ema_decay: Annotated[float, Field(ge=0, le=1)] = 0.9952
    ema_warmup_epochs: Positive = 9.0

    prior: Literal["calendar", "steps"] = ChangedDefault("steps")  # type: ignore[assignment]
    context_channel: bool = True
    summarised: Count | None = None
    series_period: Count | None = None

    prior_ranges: dict[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    more_series: tuple[Path, ...] = ()
    related_columns: bool = False
    identify_held_out: bool = False
    gaps: tuple[float, ...] = ()
    strict: bool = True

    scoring_fields = ("horizon", "cap_future", "val_examples")
    data_fields = (
        *("history", "horizon", "infill", "context", "held_out", "cap_future", "steps_per_epoch", "val_examples"),
        *("series", "series_columns", "series_windows", "series_stride", "series_period", "prior", "context_channel"),
        *("prior_ranges", "more_series", "related_columns", "identify_held_out", "gaps", "strict"),
    )

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.infill >= self.horizon:
            raise SettingError(
                f"task.infill={self.infill} leaves no future to train on. Keep it below task.horizon={self.horizon}."
            )
        if self.series_stride is not None and self.series_stride < self.horizon:
            raise SettingError(
                f"task.series_stride={self.series_stride} would show the context the values to be forecast. "
                f"Use task.horizon={self.horizon} or more."
            )
        if self.width % self.heads:
            raise SettingError(f"task.width={self.width} must be a multiple of task.heads={self.heads}.")
        if self.summarised is not None and self.summarised > self.context:
            raise SettingError(f"task.summarised={self.summarised} must be at most task.context={self.context}.")
        for name in SERIES_FIELDS:
            if self.series is None and getattr(self, name):
                raise SettingError(f"task.{name} would have no effect: it needs task.series=FILE.csv.")
        names = [path.stem for path in map(Path, self.more_series)]
        if len({*names, *RESERVED_NAMES}) < len(names) + len(RESERVED_NAMES):
            raise SettingError(
                f"task.more_series are named after their files: {names}. Rename them, so that they differ from each "
                f"other and from {list(RESERVED_NAMES)}."
            )
        self.ranges()

    def ranges(self) -> dict[str, tuple[float, float]]:
        """The prior's ranges, with `prior_ranges` in place of its own."""
        own = step_prior.RANGES if self.prior == "steps" else RANGES
        for name, (low, high) in self.prior_ranges.items():
            if name not in own:
                raise SettingError(f"task.prior={self.prior} has no parameter {name!r}. {nearest(name, own)}")
            positive = own[name][0] > 0
            if not -math.inf < low < high < math.inf or (positive and low <= 0):
                rule = "0 < low < high" if positive else "low < high"
                raise SettingError(f"task.prior_ranges.{name}=[{low}, {high}] must be finite, with {rule}.")
        return own | self.prior_ranges

    def data(self) -> Stream:
        val = {"val": self.val_examples, **self.real_sets()}
        return Stream(self.sample, steps_per_epoch=self.steps_per_epoch, val=val, test=4 * self.val_examples)

    def real_windows(self) -> SeriesWindows | None:
        """The zero-shot examples cut from `series`."""
        return None if self.series is None else self._windows(self.series, self.series_columns, self.series_period)

    def real_sets(self) -> dict[str, SeriesWindows]:
        """Those of every real data set, by the name that its metrics carry."""
        if (windows := self.real_windows()) is None:
            return {}
        return {"series": windows} | {path.stem: self._windows(path, (), None) for path in map(Path, self.more_series)}

    def _windows(self, path: Path, columns: tuple[str, ...], period: int | None) -> SeriesWindows:
        count = self.series_windows or 32
        reading: dict[str, Any] = {"gaps": self.gaps, "strict": self.strict}
        return SeriesWindows(
            path, columns, horizon=self.horizon, windows=count, period=period, **reading, **self._layout()
        )

    def _layout(self) -> dict[str, Any]:
        """Where a real series' history and context lie."""
        return {
            "history": self.history,
            "context": self.context,
            "stride": self.series_stride or max(self.history, self.horizon),
            "align": self.context_channel and self.series_stride is None,
            "related": self.related_columns,
        }

    def sample(self, batch_size: int, generator: Generator) -> dict[str, Tensor]:
        """Examples from the prior. `order` shuffles each held-out past: training hides its last points."""
        points = self.history + self.horizon
        series = self.context + self.held_out
        batch = {}
        arguments = batch_size, series, points, generator, self.ranges()
        if self.prior == "steps":
            values, parameters, batch["period"] = step_prior.sample_step_prior(*arguments)
        else:
            values, parameters = sample_prior(*arguments)
        if self.cap_future:
            # After a short history, one series in a thousand leaps so far that it alone would decide the mean error.
            centre, spread = units(values[..., : self.history])
            values[..., self.history :].clamp_(centre - LIMIT * spread, centre + LIMIT * spread)
        order = torch.rand(batch_size, self.held_out, self.history + self.infill, generator=generator).argsort(-1)
        return batch | {
            "context": values[:, : self.context],
            "held_out": values[:, self.context :],
            "parameters": parameters if self.identify_held_out else parameters[:, : self.context],
            "order": order,
        }

    def model(self, state: Any) -> Forecaster:
        model = Forecaster(
            horizon=self.horizon,
            width=self.width,
            heads=self.heads,
            conv_layers=self.conv_layers,
            layers=self.layers,
            width_ratio=self.width / self.mup_base_width if self.mup_base_width else None,
            context_channel=self.context_channel,
            summarised=self.summarised,
        )
        model.ema_decay.fill_(self.ema_decay)
        return model

    def positions(self, batch: Batch, training: bool) -> tuple[Tensor, Tensor, int]:
        """Indices (batch, held-out, n) of the known points and of the prompts, and the first forecast point."""
        held_out = batch["held_out"]
        index = torch.arange(held_out.shape[-1], device=held_out.device).expand_as(held_out)
        if not training:
            return index[..., : self.history], index[..., self.history :], self.history
        origin = self.history + self.infill
        known, hidden = batch["order"].split([self.history, self.infill], dim=-1)
        return known, torch.cat([hidden, index[..., origin:]], dim=-1), origin

    def loss(self, model: Forecaster, batch: Batch) -> dict[str, Any]:
        known, asked, origin = self.positions(batch, model.training)
        centre, spread = units(batch["held_out"].gather(-1, known))
        values = (batch["held_out"] - centre) / spread
        is_prompt = torch.zeros_like(values, dtype=torch.bool).scatter(-1, asked, True)

        mean = model.context_mean(batch["context"], origin)
        summaries = model.summarise(model.to_summarise(batch["context"]), origin, mean)
        examples = values.shape[:2]  # (batch, held-out), which the embedders see as one axis
        masked = model.points(values, is_prompt, origin, mean)
        prompts = model.embedder(masked, asked.flatten(0, 1)).unflatten(0, examples)
        predicted = model.answer(prompts, summaries)
        logits = model.head(predicted.detach() if self.detach_head else predicted)
        with torch.no_grad():
            whole = model.points(values, None, origin, mean)
            target = model.target(whole, asked.flatten(0, 1)).unflatten(0, examples)

        bins = bin_of(values.gather(-1, asked))
        terms = {
            "forecast": functional.cross_entropy(
                logits.flatten(0, 2), bins.flatten(), label_smoothing=self.label_smoothing
            ),
            "latent": functional.mse_loss(predicted, target),
            "prompt_to_prediction": Metric(functional.mse_loss(prompts.detach(), predicted.detach())),
            "prompt_to_target": Metric(functional.mse_loss(prompts.detach(), target)),
            "ema_decay": Metric(model.ema_decay.clone()),
        }
        if "parameters" in batch:  # real series have none
            parameters = model.to_summarise(batch["parameters"][:, : self.context])
            if self.identify_held_out:
                own_mean = model.context_mean(batch["held_out"], origin)
                summaries = torch.cat([summaries, model.summarise(batch["held_out"], origin, own_mean)], dim=1)
                parameters = torch.cat([parameters, batch["parameters"][:, self.context :]], dim=1)
            misses = (model.identifier(summaries.flatten(2)) - parameters).square().mean(dim=(0, 1))
            terms["identification"] = misses.mean()
            names = step_prior.RANGES if self.prior == "steps" else RANGES
            terms |= {f"identify_{name}": Metric(miss) for name, miss in zip(names, misses.detach(), strict=True)}
        return terms

    def after_update(self, model: Forecaster, progress: Progress) -> None:
        decay = self.ema_decay + (1 - self.ema_decay) * min(1, progress.epoch / self.ema_warmup_epochs)
        model.ema_decay.fill_(decay)
        update_ema(model.target, model.embedder, decay)

    def copies(self, model: Forecaster) -> dict[str, str]:
        return {"target": "embedder"}

    def param_groups(self, model: Forecaster) -> Sequence[Mapping[str, Any]]:
        if self.mup_base_width is None:
            return []
        ratio = self.width / self.mup_base_width
        # AdamW shrinks weights by rate * decay, which should not change with the width.
        return [{"params": model.hidden_matrices(), "lr_scale": 1 / ratio, "weight_decay_scale": ratio}]

    def predict(self, model: Forecaster, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        history, future = batch["held_out"].split([self.history, self.horizon], dim=-1)
        centre, spread = units(history)
        targets = {"future": future, "centre": centre, "spread": spread, "last": history[..., -1:]}
        if "period" in batch:  # the calendar prior has no whole number of steps in a season
            targets["seasonal"] = seasonal_naive(history, batch["period"], self.horizon)
        return model(batch["context"], history), targets

    def score(self, predictions: Tensor, targets: Batch) -> dict[str, float]:
        found = errors_by_method(predictions, targets)
        return found.pop("model") | {f"mse_{method}": errors["mse"] for method, errors in found.items()}

    def report(self, model: Forecaster, data: Any) -> dict[str, Any]:
        from trainables.tasks.pfn.report import report

        return report(self, model, data, self.real_sets())

    def forecast_columns(self, state: Any) -> tuple[str, ...]:
        return self.series_columns

    def forecast(self, model: Forecaster, series: Any, state: Any) -> dict[str, Any]:
        return next_points(model, series, period=self.series_period, **self._layout())
