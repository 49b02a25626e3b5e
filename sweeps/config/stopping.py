"""The `stopping.*` settings."""

from typing import Literal

from pydantic import Field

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

    def idle_reasons(self) -> dict[str, str | bool]:
        return {
            "grace_epochs": self.rule == "none" and "a stopping.rule other than none",
            "factor": self.rule in ("median", "none") and "stopping.rule=halving or asha",
        }
