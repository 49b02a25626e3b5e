"""The settings of the forecast task. docs/tasks/forecast.md describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainables import SettingError
from trainables.identity import ChangedDefault
from trainables.tasks.bounds import Count, PositiveShare, Share
from trainables.tasks.forecast.trunk import SplitTask


@dataclass(frozen=True, kw_only=True)
class ForecastSettings(SplitTask):
    path: Path | None = None
    columns: tuple[str, ...] = ()
    context: Count = 512
    horizon: Count = 96
    patch: Count = 16
    val_fraction: PositiveShare = 0.2
    test_fraction: Share = 0.2
    steps_per_epoch: Count = 60
    val_windows: Count | None = 512
    covariates: tuple[str, ...] = ()
    rows: Count | None = None
    statistics: Literal["window", "causal"] = ChangedDefault("causal")  # type: ignore[assignment]
    curve_windows: Count | None = 128
    gaps: tuple[float, ...] = ()
    strict: bool = True

    scoring_fields = ("message_loss", "horizon", "columns", "val_fraction", "test_fraction", "val_windows")
    data_fields = (
        *("path", "columns", "covariates", "rows", "context", "horizon", "patch"),
        *("val_fraction", "test_fraction", "steps_per_epoch", "val_windows", "gaps", "strict"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.context % self.patch or self.context == self.patch:
            raise SettingError(
                f"task.context={self.context} must be two or more whole patches of task.patch={self.patch}."
            )
        if self.val_fraction + self.test_fraction >= 1:
            raise SettingError(
                f"task.val_fraction={self.val_fraction} and task.test_fraction={self.test_fraction} leave nothing to "
                "train on. Keep their sum below 1."
            )
        for name in ("columns", "covariates"):
            if getattr(self, name) and self.path is None:
                raise SettingError(f"task.{name} would have no effect: it needs task.path=FILE.csv.")
        if len(set(self.covariates)) < len(self.covariates) or set(self.columns) & set(self.covariates):
            raise SettingError(
                f"task.covariates={list(self.covariates)} must name each column once, and none of task.columns."
            )

    def forecast_columns(self, state: Any) -> tuple[str, ...]:
        return (*self.columns, *self.covariates) if self.columns else ()
