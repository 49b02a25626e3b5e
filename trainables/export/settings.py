"""The `deploy.*` settings."""

from typing import Literal

from pydantic import Field

from trainables.settings import Float, Int, Settings, Several

FULL = "fp32"
BITS = {FULL: 32, "w8": 8, "int8": 8, "int8+fp32": 8, "w4": 4, "w4+w8": 4}
"""The fewest bits that a weight takes in each precision. `precisions.py` describes them."""
MIXED = {"int8+fp32": "int8", "w4+w8": "w4"}
"""For each precision that spares some layers, the one that spares none."""


class DeploySettings(Settings):
    """Choosing the file to ship."""

    goal: Literal["none", "fastest", "smallest"] = Field(
        "none", description="What to choose among the files within the tolerance; `deploy=GOAL` sets it."
    )
    max_bytes: Int | None = Field(None, ge=1, description="Choose the best file of at most this size.")
    max_latency_ms: Float | None = Field(None, gt=0, description="Choose the best file that is at least this quick.")
    tolerance: Float = Field(0.01, ge=0, description="How much worse than the best candidate, relative to its score.")
    tolerance_abs: Float | None = Field(None, ge=0, description="The same in the score's own units, instead.")
    precisions: Several[Literal["fp32", "w8", "int8", "int8+fp32", "w4", "w4+w8"]] = Field(
        ("fp32", "w8", "int8", "int8+fp32", "w4", "w4+w8"), description="Those to try. `fp32` always is."
    )
    structures: Several[Literal["channels", "layers"]] = Field(
        ("channels", "layers"), min_length=1, description="What the stage removes if there is no `pruning=`."
    )
    batch_size: Int = Field(1, ge=1, description="Rows in a timed call, also for `latency_ms` in a search.")
    threads: Int = Field(1, ge=1, description="CPU threads on which the files are timed.")
    leaders: Int = Field(2, ge=1, description="Trials to make candidates from, the winner first.")
    trial: Int | None = Field(None, ge=0, description="Make the candidates from this complete trial alone.")

    @property
    def on(self) -> bool:
        """A limit alone turns the stage on, unless `deploy=none` is given."""
        return self.goal != "none" or (bool(self.limits) and not self.given("goal"))

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(include={"max_bytes", "max_latency_ms"}, exclude_none=True)

    @property
    def aim(self) -> str:
        """The goal, or `best`. A limit on what the goal would lower takes its place, unless a tolerance is given."""
        own_limit = {"smallest": self.max_bytes, "fastest": self.max_latency_ms}.get(self.goal)
        has_tolerance = self.given("tolerance") or self.given("tolerance_abs")
        return "best" if self.goal == "none" or (own_limit and not has_tolerance) else self.goal

    @property
    def needs_speed(self) -> bool:
        return self.goal == "fastest" or self.max_latency_ms is not None

    @property
    def tried_precisions(self) -> list[str]:
        """From the most precise on. A mixed one brings its plain one along."""
        wanted = {FULL, *self.precisions, *(MIXED[name] for name in self.precisions if name in MIXED)}
        return [name for name in BITS if name in wanted]

    def idle_reasons(self) -> dict[str, str | bool]:
        goal = "deploy=fastest or deploy=smallest"
        if not self.on:
            return dict.fromkeys([name for name in type(self).model_fields if name not in ("goal", "batch_size")], goal)
        return {
            "tolerance": goal if self.goal == "none" else self.tolerance_abs is not None and "no deploy.tolerance_abs",
            "tolerance_abs": self.goal == "none" and goal,
            "leaders": self.trial is not None and "no deploy.trial",
        }

    def allowance(self, best_score: float) -> float:
        """How much a score may worsen, in its own units."""
        return self.tolerance * abs(best_score) if self.tolerance_abs is None else self.tolerance_abs
