"""Training one pruning level."""

import contextlib
import dataclasses
import fnmatch
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainables.calling import logits_of
from trainables.data.batches import Placement
from trainables.data.parts import Fold, RowPart
from trainables.errors import SettingError
from trainables.models.layers import layer_name, name_layers
from trainables.models.lora import merged_state
from trainables.models.masks import Masks, masks_of
from trainables.models.patterns import UncutPattern, matches
from trainables.models.state import copy_model, in_mode
from trainables.models.surgery import Surgery, name_after, name_before, replay_cuts
from trainables.models.weights import Weights, decode_state, read_weights
from trainables.pruning import criteria
from trainables.pruning.calibration import GRADIENT_ROWS, NORM_ROWS, batch_norms, gradient_norms, measure_norms
from trainables.pruning.channels.cutter import ChannelCutter
from trainables.pruning.channels.groups import squared_contributions, squared_loss_changes
from trainables.pruning.depth import BlockCutter
from trainables.pruning.example import Example
from trainables.pruning.levels import Cut, Level
from trainables.pruning.maskable import input_dimension, maskable, norm_gains, normalised_weight
from trainables.pruning.operands import input_norms
from trainables.pruning.sharded import cuts_by_magnitude, refuse_unshardable, sharded_masks
from trainables.seeds import Purpose, derive, generator, seed_all
from trainables.settings import Objective, parse
from trainables.storage import Location
from trainables.task import PruneGroup, Task
from trainables.training.adapting import fresh_model, frozen_modules, load_exactly, starting_model, whole_weights
from trainables.training.checkpoints import Checkpoints
from trainables.training.evaluation import predict_pair
from trainables.training.loop import train
from trainables.training.parallel import Ranks
from trainables.training.precision import HALF
from trainables.training.settings import TrainSettings
from trainables.training.setup import fit_state, is_sharded_run
from trainables.training.spec import Callbacks, Refit, RunResult, RunSpec

PATTERN_FIELDS = ("freeze", "unfreeze", "lora", "recompute", "shard")


def level_spec(task: Task, objective: Objective, level: Level) -> RunSpec:
    settings = parse(TrainSettings, level.train, "train.")
    refuse_unshardable(level, settings)
    last_step = None if level.trains and not level.source else 0
    refit = level.refit and Refit(*level.refit)
    return RunSpec(task, settings, objective, level.seed, refit, level.snapshot_step, last_step)


def train_level(
    spec: RunSpec, level: Level, fold: Fold, folder: Location, ranks: Ranks, callbacks: Callbacks
) -> RunResult:
    """`folder` holds a subfolder for each level, by key. The level's parent must have ended."""
    pruner = LevelPruner(spec, level, fold, folder, ranks)
    pruner.pulse = callbacks.pulse
    return train(spec, fold, folder / level.key, ranks, callbacks, pruner)


def level_weights(folder: Location, level: Level) -> Weights:
    result = Checkpoints(folder / level.key).read_result()
    if result is None or result.weights is None:
        raise FileNotFoundError(f"The pruning level {folder / level.key} has no weights.")
    return read_weights(folder / level.key / result.weights)


class LevelPruner:
    """Makes the level's starting model and masks from its parent's, and cuts on during a gradual run."""

    def __init__(self, spec: RunSpec, level: Level, fold: Fold, folder: Location, ranks: Ranks) -> None:
        self.task = spec.task
        self.settings = spec.train
        self.level = level
        self.fold = fold
        self.folder = folder
        self.ranks = ranks
        self.is_sharded = is_sharded_run(spec.train, ranks)
        self.device = torch.device("cpu") if self.is_sharded else ranks.device  # one device may not hold the model
        self.pulse: Callable[[], None] = lambda: None
        self.cuts: list[Surgery] = []
        self.uncut_names: list[str] = []
        self.names: list[str] = []
        self.inputs_first: set[str] = set()
        self.norms: dict[str, Tensor] | None = None
        self.rows = max(2, spec.train.batch_size // spec.train.accumulation)
        self.groups: list[PruneGroup] = []
        self.teacher: nn.Module | None = None
        self.seed = level.seed
        self.lost: float | None = None  # the share of channels, blocks or units

    @property
    def facts(self) -> dict[str, Any]:
        return {"cuts": self.cuts, "seed": self.seed} | ({} if self.lost is None else {"sparsity": self.lost})

    @property
    def dense_lr(self) -> float:
        return parse(TrainSettings, self.level.dense.train, "train.").lr

    def weights_of(self, level: Level) -> Weights:
        return level_weights(self.folder, level)

    @cached_property
    def _parent(self) -> Weights | None:
        if self.level.parent:
            return self.weights_of(self.level.parent)
        source = self.level.source
        return whole_weights(self.task, read_weights(Location(source)), source) if source else None

    def inherited_state(self) -> Any:
        return self._parent.facts.get("state") if self._parent else None

    def start(self, state: Any) -> tuple[nn.Module, dict[str, Tensor]]:
        level = self.level
        parent = self._parent
        del self._parent  # training needs no second copy of the weights
        if parent is None:
            model, pruned = starting_model(self.task, state, self.settings, level.seed)
            return model, masks_of(model.state_dict(), pruned)
        self.seed = parent.facts.get("seed", level.seed)
        self.lost = parent.facts.get("sparsity")
        model, kept = self.cut_model(self._model(state, parent), parent, state)
        if level.start == "rewind":
            rewind = self.folder / level.dense.key / "rewind.safetensors"
            if not rewind.exists():
                raise SettingError(f"The dense run ended before pruning.rewind_step={level.dense.snapshot_step}.")
            model = self._model(state, read_weights(rewind))
        elif level.start == "fresh":
            self.seed = derive(level.seed, Purpose.PRUNE, level.number)
            model, _ = starting_model(self.task, state, self.settings, self.seed)
        if level.start != "trained":
            replay_cuts(model, self.cuts)
        elif level.cut and level.cut.measure_norms and (norms := self._unfrozen_norms(model)):
            Masks(model, self.task.copies(model), kept)
            examples = self._examples(NORM_ROWS, self.rows, self.device, shuffled=True)
            measure_norms(model.to(self.device), norms, examples)
            model.cpu()
        if level.distill:
            self.teacher = in_mode(self._model(state, self.weights_of(level.dense))).to(self.device)
            self.teacher.requires_grad_(False)
        return model, kept

    def _unfrozen_norms(self, model: nn.Module) -> list[nn.Module]:
        """Return the batch norms whose statistics follow the training rows."""
        frozen = set(frozen_modules(self.task, model, self.for_cut_model(self.settings)))
        return [norm for norm in batch_norms(model) if norm not in frozen]

    def for_cut_model(self, settings: TrainSettings) -> TrainSettings:
        """Blocks are numbered anew when others go, so patterns keep going by the names in the uncut model."""
        if not any(surgery.get("blocks") for surgery in self.cuts):
            return settings

        def uncut(pattern: str) -> str:
            is_known = any(matches(name, pattern) for name in self.uncut_names)
            return UncutPattern(pattern, partial(name_before, self.cuts)) if is_known else pattern

        changes: dict[str, Any] = {name: tuple(map(uncut, getattr(settings, name))) for name in PATTERN_FIELDS}
        changes["lr_scales"] = {uncut(pattern): factor for pattern, factor in settings.lr_scales.items()}
        return settings.model_copy(update={name: patterns for name, patterns in changes.items() if patterns})

    def _model(self, state: Any, weights: Weights) -> nn.Module:
        model = fresh_model(self.task, state, self.settings, weights.facts.get("seed", self.level.seed))
        self.uncut_names = [*dict(model.named_modules()), *model.state_dict()]
        replay_cuts(model, weights.facts.get("cuts", []))
        load_exactly(model, weights, self.level.source or "The previous level")
        return model

    def cut_model(self, model: nn.Module, parent: Weights, state: Any) -> tuple[nn.Module, dict[str, Tensor]]:
        level = self.level
        cut = self.level.cut
        self.cuts = list(parent.facts.get("cuts", []))
        kept = parent.masks or masks_of(parent.tensors, parent.facts.get("pruned", []))
        if cut is None:
            return model, kept
        if cut.structure in ("channels", "layers"):
            cuts = self._shrink(model, state)
            return model, masks_of(model.state_dict(), filter(None, (name_after(cuts, name) for name in kept)))
        self.groups = list(self.task.prune_groups(model))
        if cut.structure == "groups" and not self.groups:
            raise SettingError(
                f"pruning.structure=groups needs groups, but {type(self.task).__name__}.prune_groups gives none."
            )
        self.lost = criteria.share_of_units(self.groups, level.sparsity) if cut.structure == "groups" else None
        if cut.structure != "groups":
            example = self._examples(self.rows, self.rows, self.device)[0]
            self.names = maskable(model.to(self.device), cut, self.task.copies(model), example)
            self.inputs_first = {name for name in self.names if input_dimension(model, name) == 0}
            self.norms = self._norms(model.cpu(), self.names)
            if self.norms is not None and (unseen := [name for name in self.names if name not in self.norms]):
                missing = "gradient" if criteria.CRITERIA[cut.criterion].by_gradients else "input"
                note = dict.fromkeys(map(layer_name, unseen), f"no {missing} to them was seen")
                warnings.warn(f"Some layers are pruned by magnitude alone: {name_layers(note)}.", stacklevel=1)
        return model, kept if level.gradual else self.masks_at(level.sparsity, model, kept, 0)

    def _examples(self, rows: int, size: int, device: torch.device, shuffled: bool = False) -> list[Example]:
        """Batches of this size, from rows that are spread over the training set.

        Unless `shuffled`, each may hold a single class, if the dataset is sorted.
        """
        seed_all(derive(Purpose.PRUNE))  # a dataset may draw its augmentations, and all ranks must cut alike
        part = dataclasses.replace(self.fold.sample(rows), place=Placement(device, self.settings.precision == "fp64"))
        if isinstance(part, RowPart):
            indices = _spread_rows(part, rows)
            if shuffled:
                indices = np.random.default_rng(derive(Purpose.PRUNE)).permutation(indices)
            part = dataclasses.replace(part, indices=indices)
        half = HALF.get(self.settings.precision)
        return [Example(self.task, batch, self.settings.loss_weights, self.pulse, half) for batch in part.batches(size)]

    def _calibration(self) -> list[Example]:
        """Return the batches on which the criterion measures, on the level's device."""
        cut = self.level.cut
        assert cut is not None
        size = min(self.rows, GRADIENT_ROWS) if cut.criterion == "taylor" else self.rows
        return self._examples(max(2, cut.calibration_rows), size, self.device)

    def _norms(self, model: nn.Module, names: Sequence[str]) -> dict[str, Tensor] | None:
        """Return the norms of each weight's input or gradient, if the criterion needs them. The model is on the CPU."""
        cut = self.level.cut
        assert cut is not None
        criterion = criteria.CRITERIA[cut.criterion]
        if cut.random or not (criterion.by_inputs or criterion.by_gradients):
            return None
        measure = input_norms if criterion.by_inputs else gradient_norms
        norms = measure(in_mode(model.to(self.device)), self._calibration(), names)
        model.cpu()
        # On a GPU, gradients differ in their last bits from rank to rank.
        return self.ranks.agree({name: norm.cpu() for name, norm in norms.items()})

    def _shrink(self, model: nn.Module, state: Any) -> list[Surgery]:
        """Remove the level's channels or blocks from the model, and return what was done."""
        level = self.level
        assert level.cut is not None
        if (saved := self._saved_facts()) is not None:
            cuts = saved["cuts"][len(self.cuts) :]
            self.lost = saved["sparsity"]
            replay_cuts(model, cuts)
        else:
            remove = self._remove_channels if level.cut.structure == "channels" else self._remove_blocks
            uncut = fresh_model(self.task, state, self.settings, level.seed)
            cuts, self.lost = remove(model, uncut, level.cut, generator(level.seed, Purpose.PRUNE, level.number))
        self.cuts += cuts
        return cuts

    def _remove_channels(
        self, model: nn.Module, uncut: nn.Module, cut: Cut, random: torch.Generator
    ) -> tuple[list[Surgery], float]:
        cutter = ChannelCutter(model, uncut, self._examples(2, 2, torch.device("cpu"))[0], cut)
        measured = None
        if criteria.CRITERIA[cut.criterion].by_gradients and not cut.random:
            model.to(self.device)
            gradients = (example.gradients(model) for example in self._calibration())
            measured = self.ranks.agree(squared_loss_changes(model, cutter.wiring, gradients))
            model.cpu()
        elif norms := self._norms(model, [name for name, _ in model.named_parameters()]):
            measured = squared_contributions(model, cutter.wiring, norms)
        return cutter.remove(self.level.sparsity, random, measured), cutter.share_removed()

    def _remove_blocks(
        self, model: nn.Module, uncut: nn.Module, cut: Cut, random: torch.Generator
    ) -> tuple[list[Surgery], float]:
        """Each rank tries the cuts on a copy, and all then make the leader's."""
        trial = copy_model(model).to(self.device)
        uncut.to(self.device)
        cutter = BlockCutter(trial, uncut, self.cuts, self._examples(2, 2, self.device)[0], cut)
        cuts = cutter.remove(self.level.sparsity, random, self._calibration())
        cuts, lost = self.ranks.agree((cuts, cutter.share_removed()))
        replay_cuts(model, cuts)
        return cuts, lost

    def _saved_facts(self) -> dict[str, Any] | None:
        """Those of a level that is being resumed. Its checkpoint only fits the cut that was made then."""
        folder = self.folder / self.level.key
        for name in fnmatch.filter(folder.names(), "best-*.safetensors"):
            with contextlib.suppress(SettingError):  # a damaged file says nothing, and the cut is made again
                return read_weights(folder / name).facts
        return None

    def masks_at(self, sparsity: float, model: nn.Module, kept: Mapping[str, Tensor], step: int) -> dict[str, Tensor]:
        cut = self.level.cut
        weights = merged_state(model)
        assert cut is not None
        random = generator(self.level.seed, Purpose.PRUNE, self.level.number, step)
        if cut.structure == "groups":
            return {**kept, **criteria.group_masks(weights, kept, sparsity, self.groups, cut, random)}
        chosen = {name: weights[name] for name in self.names}
        if self.is_sharded and cuts_by_magnitude(cut) and not norm_gains(model).keys() & chosen.keys():
            return {**kept, **sharded_masks(chosen, kept, sparsity, cut, random, self.ranks)}
        if self.is_sharded and self.level.gradual:
            raise SettingError("With train.shard, pruning.schedule=gradual cannot cut layers with weight norm.")
        needed = {}
        for name, gains in norm_gains(model).items():
            if name in chosen:
                chosen[name], needed[name] = normalised_weight(weights[name], weights[gains])
        for name, norm in (self.norms or {}).items():
            chosen[name] = chosen[name] * norm
        if cut.structure == "blocks":
            return {**kept, **criteria.block_masks(chosen, kept, sparsity, cut, random, self.inputs_first)}
        if criteria.CRITERIA[cut.criterion].by_inputs:
            chosen = {name: criteria.ranks_per_output(own, name in self.inputs_first) for name, own in chosen.items()}
        elif self.norms and (unseen := {name: own for name, own in chosen.items() if name not in self.norms}):
            chosen |= criteria.on_scale_of([chosen[name] for name in self.norms], unseen)
        return {**kept, **criteria.magnitude_masks(chosen, kept, sparsity, cut, random, needed)}

    def _cuts_due(self, step: int, total: int) -> int:
        """How many of a gradual run's cuts come before this update."""
        assert self.level.gradual is not None
        start, end, count = self.level.gradual
        first = round(start * total)
        last = min(total - 1, round(end * total))
        return count if step >= last else max(0, (step - first) * count // max(1, last - first))

    def before_update(self, step: int, total: int, model: nn.Module, masks: Masks) -> None:
        if self.level.gradual and (due := self._cuts_due(step, total)) > (step and self._cuts_due(step - 1, total)):
            # The cubic schedule of Zhu and Gupta (2017): fast while there is much to spare.
            sparsity = self.level.sparsity * (1 - (1 - due / self.level.gradual[2]) ** 3)
            masks.set(self.masks_at(sparsity, model, masks.kept, step))

    def settled(self, step: int, total: int) -> bool:
        return not self.level.gradual or (step > 0 and self._cuts_due(step - 1, total) == self.level.gradual[2])

    @property
    def penalty(self) -> Callable[[nn.Module, Any], Tensor] | None:
        return self._distillation if self.level.distill else None

    def _distillation(self, model: nn.Module, batch: Any) -> Tensor:
        assert self.level.distill is not None and self.teacher is not None
        weight, temperature = self.level.distill
        with torch.no_grad():
            taught = predict_pair(self.task, self.teacher, batch)[0]
        return weight * distance(logits_of(predict_pair(self.task, model, batch)[0]), logits_of(taught), temperature)


class Rehearsal(LevelPruner):
    """A level on untrained weights, so that what would go wrong with it goes wrong before the search."""

    def __init__(self, spec: RunSpec, level: Level, fold: Fold, ranks: Ranks) -> None:
        cut = level.cut and dataclasses.replace(level.cut, calibration_rows=GRADIENT_ROWS, measure_norms=False)
        level = dataclasses.replace(level, cut=cut, gradual=None, start="trained")
        super().__init__(spec, level, fold, Location(""), ranks)

    def _saved_facts(self) -> None:
        return None

    def weights_of(self, level: Level) -> Weights:
        state = fit_state(self.task, self.fold)
        return Weights(fresh_model(self.task, decode_state(state), self.settings, 0).state_dict(), {"state": state})


def _spread_rows(part: RowPart, count: int) -> np.ndarray:
    """Return at most `count` row numbers, spread evenly over the part or, if it has them, over its sampling weights."""
    count = min(count, len(part))
    if part.weights is None:
        return part.indices[np.linspace(0, len(part) - 1, count).astype(int)]
    totals = part.weights[part.indices].cumsum()
    return part.indices[np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])]


def distance(own: Any, taught: Any, temperature: float | None) -> Tensor:
    """The mean squared error; or, with a temperature, the scaled KL divergence of Hinton et al. (2015)."""
    if not (isinstance(own, Tensor) and own.is_floating_point()) or (torch.is_grad_enabled() and not own.requires_grad):
        raise SettingError("pruning.distill needs the task's predict to return one differentiable tensor.")
    if temperature is None:
        return nn.functional.mse_loss(own, taught)
    if own.ndim > 2:
        raise SettingError(
            f"pruning.distill_temperature needs logits of shape (rows, classes), not {tuple(own.shape)}. Unset it."
        )
    own, taught = (_log_probabilities(logits.reshape(len(logits), -1) / temperature) for logits in (own, taught))
    return temperature**2 * (taught.exp() * (taught - own)).sum(dim=1).mean()


def _log_probabilities(logits: Tensor) -> Tensor:
    # A single logit is that of one class against another.
    return (nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).log_softmax(dim=1)
