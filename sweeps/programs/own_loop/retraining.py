"""How a script or function trains after a cut: with other arguments, and with its optimiser's rates scaled."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sweeps.config import keys
from sweeps.programs.own_loop.options import plain_name
from trainables.errors import SettingError, nearest
from trainables.pruning.levels import Level, Retraining
from trainables.pruning.settings import PruningSettings

LENGTH_NAME = re.compile(r"(.*\.)?((n|num|max|total)[_-]?)?(train[_-])?(epochs?|steps|iters|iterations)")


@dataclass(frozen=True)
class ScriptRetraining(Retraining):
    """`pruning.train.NAME` stands for the argument NAME. `defaults` are those that the code declares, by plain name."""

    kind: str
    args: Mapping[str, Any]
    defaults: Mapping[str, Any]
    can_be_seeded: bool

    def refuse_unsupported(self, settings: PruningSettings) -> None:
        """Refuse what needs more than the model and its inputs, or a seed that the code does not take."""
        needs_loss = f"the loss, which a {self.kind} keeps to itself"
        needs_seed = not self.can_be_seeded and f"another seed, and the {self.kind} takes none"
        needs = {
            "pruning.distill": (settings.distill and needs_loss, "Leave it out, or write a task."),
            "pruning.criterion=taylor": (settings.criterion == "taylor" and needs_loss, "Use wanda, or write a task."),
            "pruning.structure=groups": (settings.structure == "groups" and "a task's prune_groups", "Write a task."),
        }
        seed_advice = "Let it take one as args.seed, or name its argument in seed_arg."
        needs["pruning.seeds"] = settings.seeds > 1 and needs_seed, seed_advice
        needs["pruning.after=fresh"] = settings.after == "fresh" and needs_seed, seed_advice
        needs["pruning.controls=reinit"] = "reinit" in settings.controls and needs_seed, seed_advice
        for setting, (need, way_out) in needs.items():
            if need:
                raise SettingError(f"{setting} needs {need}.", setting.partition("=")[0], way_out)
        self._changed_args(settings)
        if "reinit" in settings.controls and settings.after in ("rewind_lr", "finetune"):
            self._length_name()

    def after_cut(self, level: Level, settings: PruningSettings) -> Level:
        scale = settings.finetune_lr if settings.after == "finetune" else 1.0
        return replace(level, args=self._changed_args(settings) or None, lr_scale=scale)

    def from_scratch(self, level: Level, settings: PruningSettings) -> Level:
        args = dict(level.args or {})
        if level.start == "trained":
            name = self._length_name()
            before = self._values[name]
            args[name] = before + args.get(name, before) * level.number
        return replace(level, args=args or None, lr_scale=1.0)

    def relative_length(self, level: Level) -> float:
        """How long a level's run is, in runs of the dense one, as far as an argument such as `epochs` says."""
        changed = level.args or {}
        return next((changed[name] / self._values[name] for name in self._lengths if name in changed), 1.0)

    @property
    def _values(self) -> dict[str, Any]:
        """Each argument's value, under the name that `args` has for it."""
        given = keys.flatten(dict(self.args))
        named = set(map(plain_name, given))
        return given | {name: value for name, value in self.defaults.items() if name not in named}

    @property
    def _lengths(self) -> list[str]:
        values = self._values
        return [
            name
            for name in filter(LENGTH_NAME.fullmatch, values)
            if type(values[name]) in (int, float) and values[name] > 0
        ]

    def _length_name(self) -> str:
        if len(self._lengths) != 1:
            raise SettingError(
                f"pruning.controls=reinit adds up runs, so the {self.kind} needs one argument such as `epochs`.",
                "pruning.controls",
                "Give it one, or use pruning.after=rewind_weights.",
            )
        return self._lengths[0]

    def _changed_args(self, settings: PruningSettings) -> dict[str, Any]:
        names = {plain_name(name): name for name in self._values}
        changed = {}
        for name, value in keys.flatten(settings.train).items():
            if plain_name(name) not in names:
                problem = f"pruning.train.{name} stands for an argument of the {self.kind}, which has no such one."
                raise SettingError(problem, f"pruning.train.{name}", nearest(plain_name(name), names))
            changed[names[plain_name(name)]] = value
        return changed
