"""The `folds.*` settings."""

from typing import Literal

from pydantic import Field

from trainables.settings import Float, Int, Settings


class FoldSettings(Settings):
    """How rows are split. A fraction left unset falls back on the task's own."""

    count: Int = Field(1, ge=1, description="Folds of cross-validation; 1 is a single split.")
    seed: Int = Field(0, ge=0, description="Seed of the split, and of a stream's validation draws.")
    split: Literal["random", "stratified", "grouped", "time"] | None = Field(
        None, description="The kind of split, in place of the task's."
    )
    val_fraction: Float | None = Field(
        None, ge=0, lt=1, description="Share of all rows that validates: the task's, or 0.2. With 0 there is none."
    )
    test_fraction: Float | None = Field(None, ge=0, lt=1, description="Share of all rows kept for the final test.")
    copies: Literal["together", "apart"] = Field(
        "together", description="Whether copies of a row stay on one side of a split, or count as independent rows."
    )
    check: bool = Field(True, description="Refuse held-out rows that are random, or that lack a class.")

    def idle_reasons(self) -> dict[str, str | bool]:
        return {"val_fraction": self.count > 1 and "folds.count=1"}
