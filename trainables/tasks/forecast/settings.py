"""The settings of the forecast task. docs/tasks/forecast.md describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainables import SettingError
from trainables.tasks.forecast.trunk import SplitTask


@dataclass(frozen=True, kw_only=True)
class ForecastSettings(SplitTask):
    path: Path | None = None
    columns: tuple[str, ...] = ()
    context: int = 512
    horizon: int = 96
    patch: int = 16
    val_fraction: float = 0.2
    test_fraction: float = 0.2
    steps_per_epoch: int = 60
    val_windows: int | None = 512
    covariates: tuple[str, ...] = ()
    rows: int | None = None
    statistics: Literal["window", "causal"] = "window"
    curve_windows: int | None = None

    data_fields = (
        *("path", "columns", "covariates", "rows", "context", "horizon", "patch"),
        *("val_fraction", "test_fraction", "steps_per_epoch", "val_windows"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("context", "horizon", "patch", "steps_per_epoch", "val_windows", "rows", "curve_windows")
        if self.context % self.patch or self.context == self.patch:
            raise SettingError(
                f"task.context={self.context} must be two or more whole patches of task.patch={self.patch}."
            )
        if self.val_fraction <= 0 or self.test_fraction < 0 or self.val_fraction + self.test_fraction >= 1:
            raise SettingError(
                f"task.val_fraction={self.val_fraction} must be above 0, task.test_fraction={self.test_fraction} at "
                "least 0, and their sum below 1."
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
