"""A pruning experiment as a tree of levels. This module does not import torch.

A level's key is a hash of all that decides its result, its parent included. So schedules, seeds and controls share the
levels that they have in common, and a finished level is never trained again.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from trainables.errors import SettingError
from trainables.identity import identifying_fields, identifying_values
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse, refuse_idle
from trainables.training.settings import DEFAULT_EPOCHS, TrainSettings

RATE_ARGUMENTS = ("max_lr", "base_lr", "eta_min", "min_lr", "lr_end")
"""Those by which the schedulers of torch and transformers take a rate, and not a factor on the optimiser's."""


@dataclass(frozen=True)
class Cut:
    """What is cut, and by which rule."""

    structure: str = "weights"
    criterion: str = "global"
    block: str = "2:4"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    floor: float = 0.0
    random: bool = False
    calibration_rows: int = 128
    allocation: str = "uniform"
    round_to: int = 1
    measure_norms: bool = False


@dataclass(frozen=True)
class Level:
    """One run. Level 0 is dense: it trains, or just scores the weights at `source`.

    `identity` stands for the task, the data and those weights. A level with no `cut` keeps its parent's masks.
    It trains on `fold` or, if that is None, on all rows, for the epochs and with the rates that `refit` gives.

    A script has no `train`. It is run with these other `args`, and its optimiser's rates are multiplied by `lr_scale`.
    """

    identity: str
    seed: int
    train: dict[str, Any]
    number: int = 0
    sparsity: float = 0.0
    source: str | None = None
    snapshot_step: int | None = None
    parent: "Level | None" = field(default=None, repr=False)
    cut: Cut | None = None
    start: Literal["trained", "rewind", "fresh"] = "trained"
    gradual: tuple[float, float, int] | None = None
    distill: tuple[float, float | None] | None = None
    trains: bool = True
    fold: int | None = 0
    refit: tuple[float, tuple[tuple[float, float], ...]] | None = None
    args: dict[str, Any] | None = None
    lr_scale: float = 1.0

    @cached_property
    def key(self) -> str:
        described = identifying_fields(self) | {"cut": self.cut and identifying_fields(self.cut)}
        # `identity` holds the content of `init_from`, whose path may move.
        described["train"] = identifying_values(TrainSettings, self.train) | {"init_from": None}
        described |= {"parent": self.parent and self.parent.key, "source": self.source is not None}
        text = json.dumps(described, sort_keys=True, default=_as_json)
        return f"{self.number:02d}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"

    @property
    def dense(self) -> "Level":
        return self.parent.dense if self.parent else self


def _as_json(value: Any) -> Any:
    """Turn numpy's values into plain ones, and refuse other objects, by which no level could be found again."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise SettingError(
        f"The train settings hold a {type(value).__name__}, and pruning can only record numbers and text.",
        way_out="Name a scheduler's function instead, as in {'_target_': 'module.function', '_partial_': True}.",
    )


@dataclass(frozen=True)
class Chain:
    """The levels of one schedule, control and seed, from the dense one on. A level needs its parent, nothing else."""

    schedule: str
    control: str
    seed: int
    levels: list[Level]


def sparsities(settings: PruningSettings, schedule: str) -> list[float]:
    """Each level's sparsity. The last is exactly the one asked for."""
    last = settings.sparsity
    rate = settings.rate
    if settings.structure == "blocks":
        kept, size = map(int, settings.block.split(":"))
        last = 1 - kept / size
        rate = 1 / size
        schedule = "linear" if schedule == "iterative" else schedule
    found: list[float] = []
    while schedule in ("iterative", "linear"):
        count = len(found) + 1
        following = round(1 - (1 - rate) ** count if schedule == "iterative" else rate * count, 12)
        if following >= last - 1e-9:
            break
        found.append(following)
    return [*found, last]


def level_training(train: dict[str, Any], settings: PruningSettings) -> dict[str, Any]:
    """The `train.*` values after a cut."""
    if settings.train.keys() & {"init_from", "init_skip"}:
        raise SettingError("pruning.train.init_from would have no effect: a level starts from the one before it.")
    values = dict(train)
    for exclusive in (("epochs", "steps"), ("warmup_epochs", "warmup_steps")):
        if settings.train.keys() & set(exclusive):
            values = {key: value for key, value in values.items() if key not in exclusive}
    values |= settings.train
    dense = parse(TrainSettings, train)
    if dense.strict and settings.train.keys() & {"batch_size", "accumulation"}:
        # A loss may depend on the rows in a batch, and a level's is compared with the dense run's.
        values.setdefault("val_batch_size", dense.validation_rows)
    checked = parse(TrainSettings, values, "pruning.train.")
    values = {key: value for key, value in values.items() if key in settings.train or key not in checked.idle()}
    refuse_idle(parse(TrainSettings, values), "pruning.train.")
    if settings.after == "finetune":
        values["lr"] = checked.lr * settings.finetune_lr
        values |= {"min_lr": checked.min_lr * settings.finetune_lr} if checked.min_lr else {}
        if isinstance(checked.schedule, dict):
            values["schedule"] = _with_scaled_rates(checked.schedule, settings.finetune_lr)
    return values


def _with_scaled_rates(described: Any, factor: float) -> Any:
    """Multiply the rates among the arguments of a scheduler, and of those inside it."""
    if isinstance(described, list):
        return [_with_scaled_rates(item, factor) for item in described]
    if not isinstance(described, dict):
        return described
    scaled = {name: _with_scaled_rates(value, factor) for name, value in described.items()}
    rates = [name for name in RATE_ARGUMENTS if isinstance(scaled.get(name), int | float)]
    return scaled | {name: scaled[name] * factor for name in rates}


class Retraining:
    """How a task trains after a cut. A program with a loop of its own has another way to say that."""

    def after_cut(self, level: Level, settings: PruningSettings) -> Level:
        """Return the level, which so far trains as the dense one does, with the changes that these settings ask for."""
        return replace(level, train=level_training(level.train, settings))

    def from_scratch(self, level: Level, settings: PruningSettings) -> Level:
        """Return the level at the full rate, for as long as its own weights have trained in all."""
        train = level_training(level.dense.train, settings.model_copy(update={"after": "fresh"}))
        if level.start == "trained":
            units = {"steps" if one.get("steps") else "epochs" for one in (level.dense.train, train)}
            if len(units) > 1 or any(one.get("steps") and one.get("epochs") for one in (level.dense.train, train)):
                raise SettingError("The reinit control adds up runs, so give all of them in epochs, or all in steps.")
            unit = units.pop()
            before, own = (one.get(unit) or DEFAULT_EPOCHS for one in (level.dense.train, train))
            train = {**train, unit: before + own * level.number}
        return replace(level, train=train)


def plan_chains(dense: Level, settings: PruningSettings, retraining: Retraining | None = None) -> list[Chain]:
    """Every chain of the experiment. `dense.source` serves the first seed, or every seed if it is the user's file."""
    retraining = retraining or Retraining()
    chains = []
    for seed in range(dense.seed, dense.seed + settings.seeds):
        rewinds = settings.after == "rewind_weights"
        adopted = settings.checkpoint or (seed == dense.seed and not rewinds)
        source = dense.source if adopted else None
        root = replace(dense, seed=seed, source=source, snapshot_step=settings.rewind_step if rewinds else None)
        for schedule in dict.fromkeys(settings.schedule):
            levels = _levels(root, settings, schedule, retraining, random=False)
            chains.append(Chain(schedule, "none", seed, levels))
            if "random" in settings.controls:
                random = _levels(root, settings, schedule, retraining, random=True)
                chains.append(Chain(schedule, "random", seed, random))
            if "reinit" in settings.controls:
                fresh = [_reinit(one, settings, retraining) for one in levels[1:]]
                chains.append(Chain(schedule, "reinit", seed, [root, *fresh]))
    return chains


def _levels(
    dense: Level, settings: PruningSettings, schedule: str, retraining: Retraining, random: bool
) -> list[Level]:
    s = settings
    first = Level(
        dense.identity,
        dense.seed,
        dense.train,
        fold=dense.fold,
        cut=Cut(
            structure=s.structure,
            criterion=s.ranking,
            block=s.block,
            include=s.include,
            exclude=s.exclude,
            floor=s.floor,
            random=random,
            calibration_rows=s.calibration_rows,
            allocation=s.allocation,
            round_to=s.round_to,
            measure_norms=s.measures_norms,
        ),
        start="rewind" if s.after == "rewind_weights" else "fresh" if s.after == "fresh" else "trained",
        gradual=(s.gradual_start, s.gradual_end, s.gradual_cuts) if schedule == "gradual" else None,
        distill=(s.distill, s.distill_temperature) if s.distill else None,
        trains=s.after != "none",
    )
    first = retraining.after_cut(first, settings)
    levels = [dense]
    for number, sparsity in enumerate(sparsities(s, schedule), start=1):
        levels.append(replace(first, number=number, sparsity=sparsity, parent=levels[-1]))
    return levels


def _reinit(level: Level, settings: PruningSettings, retraining: Retraining) -> Level:
    """The level's mask on fresh weights."""
    return replace(retraining.from_scratch(level, settings), parent=level, cut=None, start="fresh", gradual=None)
