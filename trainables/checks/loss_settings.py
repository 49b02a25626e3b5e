"""Finding a searched task setting that changes the loss by which trials are ranked.

Such a search is won by the mildest loss, such as a penalty of 0, whatever its model is worth. So the same weights are
scored on the same rows under two values of the setting. If they compute the same and their loss differs, the setting
belongs to the loss. So does one that changes only the targets. One that changes the model or its inputs is left alone.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainables.data.batches import Placement, tensors_in
from trainables.data.parts import Fold, RowPart, some_rows
from trainables.errors import SettingError
from trainables.models.state import magnitude
from trainables.models.weights import decode_state
from trainables.seeds import Purpose, derive, generator, generator_states, seed_all
from trainables.task import Progress, Task, overrides
from trainables.training.adapting import fit_state, fresh_model
from trainables.training.evaluation import predict_pair
from trainables.training.feed import Feed
from trainables.training.precision import autocast, torch_flags
from trainables.training.schedules import total_steps
from trainables.training.spec import RunSpec
from trainables.training.terms import means, read_terms, without_gradients

PREPARED_ROWS = 2048
"""Training rows that the task's state is fitted on. Only a comparison needs it, so it need not be the run's."""
SCORED_ROWS = 32
ROUNDING = 1e-6


@dataclass(frozen=True)
class _Scored:
    """What one batch showed under one value of a setting. Tensors are stood for by their magnitudes."""

    weights: dict[str, float]
    losses: dict[str, float]
    layer_outputs: set[tuple[str, tuple[float, ...]]]
    predictions: tuple[float, ...] | None
    is_random: bool


def check_loss_settings(
    spec: RunSpec,
    fold: Fold,
    metrics: Collection[str],
    alternatives: Mapping[str, Task],
    load_fold: Callable[[Task], Fold],
    device: torch.device,
    pulse: Callable[[], None] = lambda: None,
) -> None:
    """Refuse a setting that changes one of `metrics` for the very same model and rows.

    `alternatives` has, for each searched key, the task with another value of it. `load_fold` loads such a task's data,
    which is needed only before a refusal, and for a setting that its `data` names.
    """
    with torch_flags(spec.train, device):
        for metric in metrics:
            if key := _loss_setting(spec, fold, metric, alternatives, load_fold, device, pulse):
                raise SettingError(
                    f"{key} is searched, but it changes {metric} itself: one model gets two scores under two of its "
                    "values, so the mildest loss would win.",
                    way_out="Rank on what it leaves alone: a metric of the task's score, or a named term of its loss, "
                    "as objective.metric=val/NAME. Or apply it only `if model.training`.",
                )


def _loss_setting(
    spec: RunSpec,
    fold: Fold,
    metric: str,
    alternatives: Mapping[str, Task],
    load_fold: Callable[[Task], Fold],
    device: torch.device,
    pulse: Callable[[], None],
) -> str | None:
    """Return the first key that belongs to the loss behind this metric. A score of the task's has no such loss."""
    set_name, _, term = metric.partition("/")
    if not alternatives or _batch(spec, fold, set_name, device) is None:
        return None
    prepared = _with_few_rows(fold)
    baseline = _try_scoring(spec, fold, prepared, set_name, device)
    if baseline is None:  # the task's state may need every row, as a vocabulary does
        prepared = fold
        baseline = _try_scoring(spec, fold, prepared, set_name, device)
    if baseline is None or term not in baseline.losses:
        return None
    for key, task in alternatives.items():
        pulse()
        other_spec = dataclasses.replace(spec, task=task)
        first = baseline
        second = _try_scoring(other_spec, fold, prepared, set_name, device)
        is_same_model = second is not None and second.weights == first.weights
        if is_same_model and _names(task.data, key):
            on_own_rows = _try_on_own_rows(other_spec, load_fold, set_name, device)
            if on_own_rows and _has_other_targets(baseline, on_own_rows, term):
                return key
        if is_same_model and _names(task.after_update, key):
            # The setting may reach the loss through a weight that is ramped up, as a KL term's often is.
            first = _try_scoring(spec, fold, prepared, set_name, device, at_end=True) or first
            second = _try_scoring(other_spec, fold, prepared, set_name, device, at_end=True)
        if second is None or not _differs(first.losses[term], second.losses.get(term, math.nan)):
            continue
        if not _is_one_model(first, second, task):
            continue
        own_rows, other_rows = (_batch(spec, one, set_name, device) for one in (fold, load_fold(task)))
        if _magnitudes(own_rows) == _magnitudes(other_rows):
            return key
    return None


def _names(method: Callable[..., Any], key: str) -> bool:
    """Tell whether a method names this key's field. One that is slow or has effects elsewhere is not called idly."""
    code = getattr(method, "__code__", None)
    return code is not None and key.split(".")[1] in code.co_names


def _try_on_own_rows(
    spec: RunSpec, load_fold: Callable[[Task], Fold], set_name: str, device: torch.device
) -> _Scored | None:
    """Score one batch of the data that this task loads. If loading fails, that is left to the value's own trial."""
    try:
        fold = load_fold(spec.task)
    except Exception:
        return None
    return _try_scoring(spec, fold, _with_few_rows(fold), set_name, device)


def _has_other_targets(first: _Scored, second: _Scored, term: str) -> bool:
    """Tell whether every layer was seen to give the same on two tasks' rows, and the loss differs all the same."""
    is_same_pass = bool(first.layer_outputs) and first.layer_outputs == second.layer_outputs
    is_same_model = first.weights == second.weights and first.predictions == second.predictions
    return is_same_pass and is_same_model and _differs(first.losses[term], second.losses.get(term, math.nan))


def _end_of_run(spec: RunSpec, fold: Fold) -> Progress:
    steps_per_epoch = Feed(fold, spec.train, spec.seed, rank=0, ranks=1, min_rows=1).steps_per_epoch
    total = total_steps(spec.train, steps_per_epoch)
    return Progress(total, total, total / steps_per_epoch)


def _differs(first: float, second: float) -> bool:
    return math.isfinite(first) and math.isfinite(second) and not math.isclose(first, second, rel_tol=ROUNDING)


def _is_one_model(first: _Scored, second: _Scored, task: Task) -> bool:
    """Tell whether the two tasks were seen to hold the same weights, and to compute the same with them."""
    if first.weights != second.weights or first.predictions != second.predictions:
        return False
    if first.predictions is not None and overrides(task, "predict"):
        return True
    # A loss may run the model once more for a penalty, or on rows that it has disturbed at random.
    is_same_pass = first.layer_outputs <= second.layer_outputs or second.layer_outputs <= first.layer_outputs
    return is_same_pass or (first.predictions is not None and (first.is_random or second.is_random))


def _with_few_rows(fold: Fold) -> Fold:
    if not isinstance(fold.train, RowPart):
        return fold
    return dataclasses.replace(fold, train=some_rows(fold.train, PREPARED_ROWS))  # type: ignore[arg-type]


def _batch(spec: RunSpec, fold: Fold, set_name: str, device: torch.device) -> Any:
    """Return one batch from all over the named set, or None if there is no such set."""
    seed_all(derive(Purpose.EVALUATE), device)
    if set_name == "train":
        part = fold.sample(SCORED_ROWS)
    elif (name := "val" if set_name == fold.val_alias else set_name) in fold.sets:
        part = fold.sets[name]
    else:
        return None
    part = some_rows(part, min(SCORED_ROWS, spec.train.validation_rows))
    return dataclasses.replace(part, place=Placement(device, spec.train.precision == "fp64")).batch(0, len(part))


def _try_scoring(
    spec: RunSpec, fold: Fold, prepared: Fold, set_name: str, device: torch.device, at_end: bool = False
) -> _Scored | None:
    """Build the task's model and score one batch. Returns None if that fails, as it may on another value's rows.

    With `at_end`, the task's `after_update` first sets what it would at the end of a run.
    """
    try:
        model = fresh_model(spec.task, decode_state(fit_state(spec.task, prepared)), spec.train, spec.seed)
        _fill_zeros(model)
        model.to(device).train(set_name == "train")
        if at_end:
            with torch.no_grad():
                spec.task.after_update(model, _end_of_run(spec, fold))
        return without_gradients(lambda: _score(spec, model, lambda: _batch(spec, fold, set_name, device), device))
    except Exception:
        return None


@torch.no_grad()
def _fill_zeros(model: nn.Module) -> None:
    """Give weights that start at zero other values. At zero, a penalty vanishes and every class is as likely."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator(Purpose.MODEL)))
    for buffer in model.buffers():
        if buffer.is_floating_point() and buffer.numel() == 1 and not buffer.any():
            buffer.fill_(0.5)  # a ramp that has not begun


def _score(spec: RunSpec, model: nn.Module, read_batch: Callable[[], Any], device: torch.device) -> _Scored:
    """Compute the loss and the predictions of a batch, and watch what the model and its layers with weights give."""
    weights = {name: magnitude(parameter) for name, parameter in model.named_parameters()}
    outputs: set[tuple[str, tuple[float, ...]]] = set()
    hooks = [
        layer.register_forward_hook(lambda _, __, output, path=path: outputs.add((path, _magnitudes(output))))
        for path, layer in model.named_modules()
        if (layer is model or list(layer.parameters(recurse=False))) and not isinstance(layer, torch.jit.ScriptModule)
    ]
    batch = read_batch()
    before = generator_states(device)
    with autocast(spec.train, device):
        terms = read_terms(spec.task.loss(model, batch), device)
    is_random = generator_states(device) != before and not model.training
    for hook in hooks:
        hook.remove()
    added = {name: term for name, term in terms.items() if term.added}
    sums = {name: [one.value.item(), 1.0 if one.weight is None else one.weight.item()] for name, one in added.items()}
    losses = means(sums, list(added), spec.train.loss_weights)
    try:
        with autocast(spec.train, device):
            predictions = _magnitudes(predict_pair(spec.task, model, read_batch())[0])
    except Exception:  # a task needs no `predict`, and the default one may not fit its model
        predictions = None
    return _Scored(weights, losses, outputs, predictions, is_random)


def _magnitudes(value: Any) -> tuple[float, ...]:
    """Summarise the tensors that have rows. A lone number among a model's outputs is its own loss."""
    return tuple(magnitude(tensor.to_dense().nan_to_num()) for tensor in tensors_in(value) if tensor.ndim)
