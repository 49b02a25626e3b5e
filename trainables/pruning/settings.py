"""The `pruning.*` settings."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainables.settings import Float, Int, Settings, Several


class PruningSettings(Settings):
    """A pruning experiment."""

    preset: str = Field("none", description="Starting values for the rest; `pruning=NAME` sets it. `none` is off.")
    checkpoint: str | None = Field(None, description="Prune these weights, with the space's own values, and no search.")
    sparsity: Float = Field(0.9, gt=0, le=1, description="The last level's share of weights, channels or units cut.")
    schedule: Several[Literal["iterative", "linear", "oneshot", "gradual"]] = Field(
        ("iterative",), min_length=1, description="One schedule, or several side by side."
    )
    rate: Float = Field(
        0.3, ge=0.01, lt=1, description="Cut per level: of what is left (iterative), or of all (linear)."
    )
    gradual_start: Float = Field(0.0, ge=0, lt=1, description="Share of its run before a gradual schedule starts.")
    gradual_end: Float = Field(0.7, gt=0, le=1, description="Share of its run by which it reaches `sparsity`.")
    gradual_cuts: Int = Field(50, ge=1, description="How many cuts it makes on the way.")

    after: Literal["rewind_lr", "finetune", "rewind_weights", "fresh", "none"] = Field(
        "rewind_lr", description="How training goes on after a cut, if at all."
    )
    finetune_lr: Float = Field(0.1, gt=0, description="Fine-tuning's factor on the dense run's rate.")
    rewind_step: Int = Field(0, ge=0, description="The dense run's update that weights are rewound to.")
    train: dict[str, Any] = Field({}, description="`train.*` settings that differ after a cut, such as `epochs`.")
    distill: Float | None = Field(
        None, gt=0, description="Weight of a term that pulls predictions to the dense model's."
    )
    distill_temperature: Float | None = Field(
        None, gt=0, description="Treat predictions as logits, at this temperature; mean squared error if unset."
    )

    structure: Literal["weights", "blocks", "channels", "layers", "groups"] = Field(
        "weights",
        description="Single weights, N:M blocks, channels and heads, repeated layers, or the task's `prune_groups`.",
    )
    criterion: Literal["global", "layer", "lamp", "wanda", "taylor"] = Field(
        "global", description="How magnitudes are compared. `wanda` weighs them by inputs, and `taylor` by gradients."
    )
    calibration_rows: Int = Field(
        128, ge=1, description="Training rows on which inputs, gradients or losses are taken."
    )
    measure_norms: bool = Field(True, description="Measure batch norm's statistics again after a cut.")
    allocation: Literal["uniform", "global", "parameters"] = Field(
        "uniform", description="Every layer loses the same share, or all channels compete: as equals, or by their size."
    )
    round_to: Int = Field(1, ge=1, description="A wider layer keeps a multiple of this many channels.")
    block: str = Field("2:4", description="N:M keeps N of every M neighbouring inputs.")
    include: Several[str] = Field(
        (), description="Name patterns to prune; if unset, all weights that multiply activations."
    )
    exclude: Several[str] = Field((), description="Name patterns to leave whole.")
    floor: Float = Field(0.0, ge=0, lt=1, description="Share that every layer keeps. It always keeps one weight.")

    controls: Several[Literal["random", "reinit"]] = Field((), description="Controls to run at the same budget.")
    seeds: Int = Field(1, ge=1, description="Repeats of the whole experiment, each with its own dense run.")
    tolerance: Float = Field(0.01, ge=0, description="How much worse than dense still counts, relative to its score.")
    tolerance_abs: Float | None = Field(None, ge=0, description="The same in the score's own units, instead.")
    stop_early: bool = Field(False, description="End a schedule at its first level outside the tolerance.")

    @field_validator("block")
    @classmethod
    def _block_form(cls, value: str) -> str:
        found = re.fullmatch(r"(\d+):(\d+)", value)
        if not found or not 0 < int(found[1]) < int(found[2]):
            raise ValueError("Input should be N:M with N below M, such as 2:4")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sparsity == 1 and self.structure != "groups":
            raise ValueError("pruning.sparsity=1 would leave nothing. Choose a value below 1.")
        if self.sparsity == 1 and "iterative" in self.schedule:
            raise ValueError("An iterative schedule never reaches pruning.sparsity=1. Use pruning.schedule=linear.")
        if self.structure in ("weights", "channels") and self.floor > 1 - self.sparsity + 1e-12:
            raise ValueError(f"pruning.floor={self.floor} keeps more than pruning.sparsity={self.sparsity} leaves.")
        if self.gradual_start >= self.gradual_end:
            raise ValueError("pruning.gradual_start must be below pruning.gradual_end.")
        if self.changes_shapes and "gradual" in self.schedule:
            raise ValueError(
                f"{self.structure.capitalize()} cannot be removed in mid-run. Use pruning.schedule=iterative, linear "
                "or oneshot."
            )
        if self.checkpoint and self.after == "rewind_weights":
            raise ValueError("pruning.checkpoint has no earlier weights to rewind to. Choose another pruning.after.")
        if "gradual" in self.schedule and self.after == "none":
            raise ValueError("A gradual schedule cuts while it trains. With pruning.after=none, use another schedule.")
        if "gradual" in self.schedule and self.criterion in ("wanda", "taylor"):
            raise ValueError(
                f"pruning.criterion={self.criterion} measures inputs between runs. Use another schedule than gradual."
            )
        if "reinit" in self.controls and self.after == "none":
            raise ValueError("The reinit control trains its weights afresh. Choose another pruning.after than none.")
        return self

    @property
    def on(self) -> bool:
        return self.preset != "none"

    @property
    def changes_shapes(self) -> bool:
        return self.structure in ("channels", "layers")

    @property
    def ranking(self) -> str:
        """The criterion in effect. `loss` ranks layers by the loss without each."""
        return "loss" if self.structure == "layers" and self.criterion != "taylor" else self.criterion

    @property
    def measures_norms(self) -> bool:
        return self.measure_norms and self._keeps_stale_norms

    @property
    def _keeps_stale_norms(self) -> bool:
        """Zeroed weights shift the statistics little, and training soon corrects them."""
        return self.after == "none" or (self.changes_shapes and self.after in ("rewind_lr", "finetune"))

    def described(self) -> dict[str, Any]:
        """Return the settings that name an experiment: those that differ from the first release's defaults."""
        found = self.model_dump(mode="json", exclude_defaults=True, exclude={"checkpoint", "measure_norms"})
        return found | ({"measure_norms": True} if self.measures_norms else {})

    def idle_reasons(self) -> dict[str, str | bool]:
        if not self.on:
            return {
                name: "a pruning preset, such as pruning=imp" for name in type(self).model_fields if name != "preset"
            }
        stepwise = not {"iterative", "linear"} & set(self.schedule) and "pruning.schedule=iterative or linear"
        gradual = "gradual" not in self.schedule and "pruning.schedule=gradual"
        blocks = self.structure == "blocks" and "another pruning.structure: pruning.block decides it"
        named = self.structure == "groups" and "another pruning.structure: the task's groups decide what is cut"
        untrained = self.after == "none" and "another pruning.after than none"
        measures = self.ranking in ("wanda", "taylor", "loss")
        return {
            "sparsity": blocks,
            "rate": stepwise or blocks,
            "stop_early": self.stop_early and stepwise,
            "gradual_start": gradual,
            "gradual_end": gradual,
            "gradual_cuts": gradual,
            "finetune_lr": self.after != "finetune" and "pruning.after=finetune",
            "rewind_step": self.after != "rewind_weights" and "pruning.after=rewind_weights",
            "distill_temperature": self.distill is None and "pruning.distill",
            "train": untrained,
            "distill": untrained,
            "criterion": named or self._criterion_needs(),
            "calibration_rows": not measures and "pruning.criterion=wanda or taylor",
            "measure_norms": not self._keeps_stale_norms and "pruning.after=none, or trained channels or layers to cut",
            "allocation": self.structure != "channels" and "pruning.structure=channels",
            "round_to": self.structure != "channels" and "pruning.structure=channels",
            "block": self.structure != "blocks" and "pruning.structure=blocks",
            "include": named,
            "exclude": named,
            "floor": named or blocks or (self.structure == "layers" and "another pruning.structure than layers"),
            "tolerance": self.tolerance_abs is not None and "no pruning.tolerance_abs",
        }

    def _criterion_needs(self) -> str | bool:
        structures = {
            "global": ("weights", "channels"),
            "wanda": ("weights", "blocks", "channels"),
            "taylor": ("weights", "blocks", "channels", "layers"),
        }.get(self.criterion, ("weights",))
        return self.structure not in structures and f"pruning.structure={' or '.join(structures)}"

    def allowance(self, dense_score: float) -> float:
        """How much a score may worsen, in its own units."""
        return self.tolerance * abs(dense_score) if self.tolerance_abs is None else self.tolerance_abs
