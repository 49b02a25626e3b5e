"""What stored runs are recognised by, kept steady while the code changes. This module does not import torch."""

import dataclasses
from typing import Any

from pydantic import BaseModel

TASK_VERSIONS = {"forecast": 1, "lenet": 1, "operator": 1, "pfn": 1, "reconstruct": 1, "tabular": 1, "variants": 1}
"""Of each module in `trainables.tasks`. Raise one when the same settings and data would give other results.

Stored sweeps of that task then go on only with `accept_changes=true`.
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
}
"""The fields that are part of stored names and hashes even at their defaults. Never add to these lists."""


def identifying_fields(value: Any) -> dict[str, Any]:
    """The fields of a dataclass or of settings, less those that were added later and are at their defaults."""
    fields = {name: getattr(value, name) for name in _defaults(type(value))}
    if kind := _listed_base(value):
        first = FIRST_FIELDS[kind.__name__].split()
        for name, default in _defaults(kind).items():
            if name not in first and fields[name] == default:
                del fields[name]
    return fields


def describe(value: Any) -> str:
    """Like `repr`, but with only the identifying fields of the platform's own classes."""
    if type(value) is tuple and len(value) > 1:
        return f"({', '.join(map(describe, value))})"
    if not _listed_base(value):
        return repr(value)
    hidden = [] if isinstance(value, BaseModel) else [one.name for one in dataclasses.fields(value) if not one.repr]
    shown = [f"{name}={describe(item)}" for name, item in identifying_fields(value).items() if name not in hidden]
    return f"{type(value).__qualname__}({', '.join(shown)})"


def _listed_base(value: Any) -> type | None:
    """The platform's class that the value is an instance of. A user's task may extend a built-in one."""
    for kind in type(value).__mro__:
        if kind.__module__.startswith("trainables.") and kind.__name__ in FIRST_FIELDS:
            return kind
    return None


def _defaults(kind: Any) -> dict[str, Any]:
    if issubclass(kind, BaseModel):
        return {name: field.get_default(call_default_factory=True) for name, field in kind.model_fields.items()}
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(kind)
    }
