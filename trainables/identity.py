"""What stored runs are recognised by, kept steady while the code changes. This module does not import torch."""

import dataclasses
import inspect
import json
import math
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

RowHashes = dict[str, list[str] | float]
"""By the name of a set: hashes of ever more of its rows or, for a stream's draws, their weighted sum."""
WHOLE = "whole"
"""Ends the hashes of a set whose rows were all read."""
SPLIT = "<split>"
"""The entry among those for the rows' assignment to folds."""

TASK_VERSIONS = {"forecast": 1, "lenet": 1, "operator": 1, "pfn": 1, "reconstruct": 1, "tabular": 1, "variants": 1}
"""Of each module in `trainables.tasks`. Raise one when the same settings and data would give other results.

Stored sweeps of that task then go on only with `accept_changes=true`.
"""

FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "Forecast": {"statistics": "window", "curve_windows": None, "strict": False},
    "Pfn": {"prior": "calendar", "context_channel": False, "strict": False},
    "Tabular": {"strict": False},
    "Variants": {"strict": False},
    "TrainSettings": {"fp32_weights": False, "frozen_eval": True, "held_out_unseen": True, "strict": False},
    "PruningSettings": {"measure_norms": False},
    "DeploySettings": {"precisions": ["fp32", "int8"], "structures": ["channels"]},
    "FoldSettings": {"copies": "apart", "check": False},
}
"""By class: what a stored record means by leaving a field out, where that is not the field's default today.

Whoever changes a default, or adds a field whose default changes results, lists the value that keeps the old results.
"""

_TRUNK = "width heads blocks mlp_ratio dropout devices message_loss repeats control_sparsity"
FIRST_FIELDS = {
    "Forecast": f"{_TRUNK} path columns context horizon patch val_fraction test_fraction steps_per_epoch val_windows",
    "Vit": f"{_TRUNK} path size patch",
    "LeNet": "path size architecture hidden1 hidden2 channels1 channels2 dropout label_smoothing",
    "Operator": """path test_path other_path x_key y_key channels_first placement fourier_width modes patch width depth
        heads sharpness queries chunk""",
    "Pfn": """history horizon infill context held_out cap_future steps_per_epoch val_examples series series_columns
        series_windows series_stride width heads conv_layers layers mup_base_width detach_head label_smoothing
        ema_decay ema_warmup_epochs""",
    "Reconstruct": """path x_key y_key trajectories split val_fraction test_fraction window overlap x_scaler y_scaler
        architecture width depth heads channels dropout""",
    "Tabular": """path target kind features ignore group time split text sheet encoding decimal date_order width depth
        dropout scaling max_categories class_weights""",
    "Variants": """path wild_types proteins variant target classes second_target weight masked contacts features split
        labels labels_seed window width depth heads dropout sites site_dropout head inducing_points balance
        contrastive""",
    "RunSpec": "task train objective seed refit snapshot_step last_step",
    "Level": "identity seed train number sparsity source snapshot_step parent cut start gradual distill",
    "Cut": "structure criterion block include exclude floor random",
    "TrainSettings": """epochs steps hours batch_size accumulation batch_groups loader_workers precision loss_scaling
        tf32 compile deterministic optimizer lr lr_scales momentum beta1 beta2 amsgrad_epoch weight_decay
        weight_decay_end weight_decay_epochs clip l1 loss_weights schedule warmup_epochs warmup_steps warmup_start
        min_lr restart_epochs restart_decay decay_rate decay_steps plateau_metric plateau_mode plateau_factor
        plateau_patience val_steps val_batch_size extra_val_every extra_val_figures score_before smoothing patience
        stop_at give_up_at give_up_epoch rollback keep_every init_from init_skip freeze unfreeze lora lora_rank
        lora_alpha diagnostics""",
    "FoldSettings": "count seed split val_fraction test_fraction",
    "Objective": "metric mode",
    "PruningSettings": "",
    "DeploySettings": "",
}
"""The fields that are part of stored names and hashes even at their defaults. Never add to these lists."""


class ChangedDefault(str):
    """A default that differs from format 1's and leaves no trace in the weights' shapes.

    It equals the plain text, but tells a task that left the field alone from one that asked for the same value.
    """


def platform_fields(kind: type) -> set[str]:
    """The fields of a class that this project declares, and that no subclass of a user's declares anew."""
    owners: dict[str, type] = {}
    for base in reversed(kind.__mro__):
        owners |= dict.fromkeys(inspect.get_annotations(base), base)
    return {name for name in field_defaults(kind) if _is_ours(owners[name])}


def field_defaults(kind: Any) -> dict[str, Any]:
    """The default of each field of a dataclass or of settings. A field without one has `dataclasses.MISSING`."""
    if issubclass(kind, BaseModel):
        return {name: field.get_default(call_default_factory=True) for name, field in kind.model_fields.items()}
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ())
    }


def format_1_defaults(kind: type) -> dict[str, Any]:
    """The entries of `FORMAT_1_DEFAULTS` that hold for a class, which may extend one of ours."""
    if (base := _listed_base(kind)) is None:
        return {}
    ours = platform_fields(kind)
    return {name: value for name, value in FORMAT_1_DEFAULTS.get(base.__name__, {}).items() if name in ours}


def identifying_values(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Some given fields of a class, as format 1 would have written the same settings."""
    old = format_1_defaults(kind)
    values = {name: field_defaults(kind)[name] for name in old} | dict(given)
    return {name: value for name, value in values.items() if name not in old or value != old[name]}


def identifying_fields(value: Any) -> dict[str, Any]:
    """The fields of a dataclass or of settings, less those that were added later and keep things as they were."""
    fields = {name: getattr(value, name) for name in field_defaults(type(value))}
    if base := _listed_base(type(value)):
        first = FIRST_FIELDS[base.__name__].split()
        for name, implied in (field_defaults(base) | format_1_defaults(base)).items():
            if name not in first and fields[name] == implied:
                del fields[name]
    return fields


def describe(value: Any) -> str:
    """Like `repr`, but with only the identifying fields of the platform's own classes."""
    if type(value) is tuple and len(value) > 1:
        return f"({', '.join(map(describe, value))})"
    if not _listed_base(type(value)):
        return repr(value)
    hidden = [] if isinstance(value, BaseModel) else [one.name for one in dataclasses.fields(value) if not one.repr]
    shown = [f"{name}={describe(item)}" for name, item in identifying_fields(value).items() if name not in hidden]
    return f"{type(value).__qualname__}({', '.join(shown)})"


def _listed_base(kind: type) -> type | None:
    """The class of ours that `kind` is or extends, if stored runs are recognised by its fields."""
    return next((base for base in kind.__mro__ if _is_ours(base) and base.__name__ in FIRST_FIELDS), None)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("trainables.")


def task_facts(task: Any) -> dict[str, str]:
    """What a weight file must say about its task: the values of the fields that have a `ChangedDefault`."""
    defaults = field_defaults(type(task))
    return {name: str(getattr(task, name)) for name in defaults if isinstance(defaults[name], ChangedDefault)}


def as_trained(task: Any, facts: Mapping[str, Any]) -> Any:
    """The task, with the values that a weight file was trained under in the fields that it left at their defaults."""
    trained = facts.get("task", format_1_defaults(type(task)) if "state" in facts else {})
    unset = [name for name in task_facts(task) if isinstance(getattr(task, name), ChangedDefault)]
    changes = {name: trained[name] for name in unset if name in trained}
    return dataclasses.replace(task, **changes) if changes else task


def stored_defaults(kind: type) -> dict[str, Any]:
    """The defaults of a task's fields that are saved with its model, as JSON.

    Of a user's own fields, these are the numbers, switches and choices. Other text could be a secret, and other
    objects might not come back as they were. The saved code keeps those.
    """
    ours = platform_fields(kind)
    defaults = field_defaults(kind)
    found = {}
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            value = defaults[field.name]
            is_number = type(value) in (bool, int, float) and field.type in (type(value), type(value).__name__)
            is_choice = get_origin(field.type) is Literal and type(value) is str and value in get_args(field.type)
            if field.init and (field.name in ours or is_choice or (is_number and math.isfinite(value))):
                found[field.name] = value
    return json.loads(json.dumps(found))


def is_whole_reading(hashes: list[str]) -> bool:
    return hashes[-1] == WHOLE


def changed_sets(before: RowHashes, now: RowHashes) -> list[str]:
    """A sentence for each set that differs, as far as both have read it."""
    names = sorted(name for name in before if name not in now or not _agree(before[name], now[name]))
    found = [f"the rows that the task's data() returns for {name} have changed" for name in names if name != SPLIT]
    return found or ["the rows are split in another way" for _ in names]


def longest_readings(before: RowHashes, now: RowHashes) -> RowHashes:
    """For each set, whichever of two agreeing readings got further."""
    found = dict(now)
    for name, hashes in before.items():
        if isinstance(hashes, list) and isinstance(own := now[name], list) and len(hashes) > len(own):
            found[name] = hashes
    return found


def _agree(before: list[str] | float, now: list[str] | float) -> bool:
    if isinstance(before, list) and isinstance(now, list):
        return all(one == other for one, other in zip(before, now, strict=False))
    return isinstance(before, float) and isinstance(now, float) and math.isclose(before, now, rel_tol=1e-5)
