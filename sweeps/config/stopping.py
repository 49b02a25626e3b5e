"""The `stopping.*` settings."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from trainables.settings import Float, Settings


class StoppingSettings(Settings):
    """Which trials train to the end."""

    rule: Literal["halving", "asha", "median", "none"] = Field(
        "halving",
        description="halving pauses trials and promotes the best, planned around the budget; asha and median stop "
        "a trial that is behind earlier ones; none trains every trial fully.",
    )
    grace_epochs: Float | None = Field(
        None,
        ge=0,
        description="Epochs that every trial trains before it is first judged, which protects slow starters. "
        "By default this follows from the number of trials and epochs.",
    )
    factor: Float = Field(
        3.0, ge=1.5, description="Each round of halving or asha is about this many times as long as the one before."
    )
    scheduler: dict[str, Any] | None = Field(
        None,
        description="In place of a rule: a Ray Tune scheduler that stops or pauses trials. Write it as "
        "`stopping: {_target_: module.Class, ...}`, with its arguments.",
    )

    @model_validator(mode="before")
    @classmethod
    def _named_scheduler(cls, values: Any) -> Any:
        return {"scheduler": values} if isinstance(values, dict) and "_target_" in values else values

    @field_validator("scheduler")
    @classmethod
    def _has_target(cls, scheduler: dict[str, Any] | None) -> dict[str, Any] | None:
        if scheduler is not None and not isinstance(scheduler.get("_target_"), str):
            raise ValueError("Input should name a class, as `_target_: module.Class`")
        return scheduler

    @property
    def scheduler_name(self) -> str:
        return self.scheduler["_target_"].rpartition(".")[2] if self.scheduler else self.rule

    def idle_reasons(self) -> dict[str, str | bool]:
        if self.scheduler:
            return dict.fromkeys(("rule", "grace_epochs", "factor"), "a sweep without stopping._target_")
        return {
            "grace_epochs": self.rule == "none" and "a stopping.rule other than none",
            "factor": self.rule in ("median", "none") and "stopping.rule=halving or asha",
        }
