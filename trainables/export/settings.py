"""The `deploy.*` settings."""

from typing import Literal

from pydantic import Field

from trainables.settings import Float, Int, Settings


class DeploySettings(Settings):
    """Choosing the file to ship."""

    goal: Literal["none", "fastest", "smallest"] = Field(
        "none", description="What to choose among the files within the tolerance; `deploy=GOAL` sets it."
    )
    tolerance: Float = Field(0.01, ge=0, description="How much worse than the best candidate, relative to its score.")
    tolerance_abs: Float | None = Field(None, ge=0, description="The same in the score's own units, instead.")
    batch_size: Int = Field(1, ge=1, description="Rows in a timed call, also for `latency_ms` in a search.")
    threads: Int = Field(1, ge=1, description="CPU threads on which the files are timed.")
    leaders: Int = Field(2, ge=1, description="Trials to make candidates from, the winner first.")
    trial: Int | None = Field(None, ge=0, description="Make the candidates from this complete trial alone.")

    @property
    def on(self) -> bool:
        return self.goal != "none"

    def idle_reasons(self) -> dict[str, str | bool]:
        if not self.on:
            names = [name for name in type(self).model_fields if name not in ("goal", "batch_size")]
            return dict.fromkeys(names, "deploy=fastest or deploy=smallest")
        return {
            "tolerance": self.tolerance_abs is not None and "no deploy.tolerance_abs",
            "leaders": self.trial is not None and "no deploy.trial",
        }

    def allowance(self, best_score: float) -> float:
        """How much a score may worsen, in its own units."""
        return self.tolerance * abs(best_score) if self.tolerance_abs is None else self.tolerance_abs
