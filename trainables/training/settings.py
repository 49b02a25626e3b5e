"""The `train.*` settings. This module does not import torch, so that a typing error is refused at once."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainables.settings import Float, Int, Settings, Several

DEFAULT_EPOCHS = 10
BUILT_IN_OPTIMIZERS = ("adamw", "adam", "sgd")
BUILT_IN_SCHEDULES = ("constant", "linear", "cosine", "restarts", "exponential", "plateau", "onecycle")
NOT_SHARDED = {
    "compile": "the loss is compiled as a whole, and its blocks are gathered one by one",
    "rollback": "it keeps a copy of the model and its optimiser",
    "diagnostics": "it reads whole weights",
    "extra_val_figures": "one worker makes the report alone",
}
"""The settings that a sharded run refuses, and why."""
SHARDED_ON_CPU = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=1048576:glibc.malloc.hugetlb=1"}
"""The environment in which to start such a worker.

Each gathered block leaves a hole in glibc's heap that the next cannot use, until the worker is as large as under DDP.
Mapped memory goes back to the system instead, and huge pages make it quick to get again.
"""


class TrainSettings(Settings):
    """How one model is trained."""

    epochs: Int | None = Field(None, ge=1, description="Passes over the training data; 10 if `steps` is not set.")
    steps: Int | None = Field(None, ge=1, description="Optimiser updates. With `epochs`, the lower limit holds.")
    hours: Float | None = Field(None, gt=0, description="Ends the run after this much training time.")

    batch_size: Int = Field(32, ge=1, description="Rows per optimiser update, over all workers.")
    accumulation: Int = Field(1, ge=1, description="Micro-batches per update on each worker.")
    batch_groups: Literal["distinct", "together"] | None = Field(
        None, description="Order rows so that a batch holds different groups, or runs of one group."
    )
    loader_workers: Int = Field(0, ge=0, description="Processes that load batches ahead, pinned on a GPU.")

    recompute: Several[str] = Field((), description="Name patterns of blocks that recompute their activations.")
    shard: Several[str] = Field((), description="Name patterns of blocks by which FSDP2 splits the model over workers.")

    precision: Literal["fp32", "fp64", "bf16", "fp16"] = Field("fp32", description="bf16 and fp16 use autocast.")
    fp32_weights: bool = Field(True, description="Keep what trains in fp32, also if the model comes in bf16 or fp16.")
    loss_scaling: bool = Field(True, description="Dynamic loss scaling, for fp16.")
    tf32: bool | None = Field(None, description="Allow or forbid TF32 on a GPU; torch's own choice if unset.")
    compile: bool = Field(False, description="Compile the training loss with `torch.compile`.")
    deterministic: bool = Field(False, description="Use only deterministic kernels.")

    optimizer: str | dict[str, Any] = Field(
        "adamw", description="`adamw`, `adam`, `sgd`, or `{_target_: my.Optimizer, ...}` with its arguments."
    )
    lr: Float = Field(1e-3, gt=0, description="The peak learning rate.")
    lr_scales: dict[str, Float] = Field({}, description="Factors on the rate, by parameter name pattern.")
    momentum: Float = Field(0.9, ge=0, lt=1, description="SGD's momentum.")
    beta1: Float = Field(0.9, ge=0, lt=1, description="Adam's first-moment decay.")
    beta2: Float = Field(0.999, ge=0, lt=1, description="Adam's second-moment decay.")
    eps: Float = Field(1e-8, gt=0, description="The term that Adam adds to its denominator.")
    amsgrad_epoch: Int | None = Field(None, ge=0, description="Switch Adam to AMSGrad after this many epochs.")
    weight_decay: Float = Field(0.0, ge=0, description="Weight decay, decoupled for AdamW.")
    weight_decay_end: Float | None = Field(None, ge=0, description="Ramp the decay linearly to this value.")
    weight_decay_epochs: Float | None = Field(None, gt=0, description="Length of that ramp; the whole run if unset.")
    clip: Float | None = Field(None, gt=0, description="Largest gradient norm.")
    l1: Float | None = Field(None, ge=0, description="Penalty on the L1 norm of trainable matrices and kernels.")
    loss_weights: dict[str, Float] = Field({}, description="Weights of named loss terms; 1 for the rest.")
    ema: Float | None = Field(
        None, gt=0, lt=1, description="Decay of a moving average of the weights, which is then scored and saved."
    )

    schedule: str | dict[str, Any] = Field(
        "constant",
        description="How the rate moves after the warm-up: `constant`, `linear`, `cosine`, `restarts`, `exponential`, "
        "`plateau`, `onecycle`, or `{_target_: a.Scheduler, ...}` with its arguments.",
    )
    schedule_interval: Literal["update", "epoch"] = Field("update", description="When a `_target_` scheduler steps.")
    warmup_epochs: Float | None = Field(None, ge=0, description="Length of a linear warm-up, in epochs.")
    warmup_steps: Int | None = Field(None, ge=0, description="The same, in updates.")
    warmup_start: Float = Field(0.01, ge=0, le=1, description="The first rate, as a fraction of `lr`.")
    min_lr: Float = Field(0.0, ge=0, description="The floor of a falling schedule.")
    restart_epochs: Float = Field(9, gt=0, description="Length of one cosine cycle.")
    restart_decay: Float = Field(1.0, gt=0, le=1, description="Factor on the peak at each restart.")
    decay_rate: Float = Field(0.9, gt=0, le=1, description="The exponential schedule's factor per `decay_steps`.")
    decay_steps: Int | None = Field(None, ge=1, description="Updates per factor; one epoch if unset.")
    plateau_metric: str | None = Field(None, description="What the plateau schedule watches; `val/loss` if unset.")
    plateau_mode: Literal["min", "max"] | None = Field(
        None, description="Its direction. Required unless it is the objective, or its name leaves no doubt."
    )
    plateau_factor: Float = Field(0.5, gt=0, lt=1, description="Factor on the rate at a plateau.")
    plateau_patience: Int = Field(2, ge=0, description="Validations without improvement that are tolerated.")

    val_steps: Int | None = Field(None, ge=1, description="Validate every N updates instead of every epoch.")
    log_every: Int | None = Field(
        None,
        ge=1,
        description="Log the training loss and rate every N updates; if unset, every 50 in a long epoch.",
    )
    val_batch_size: Int | None = Field(
        None,
        ge=1,
        description="Rows per validation batch; `batch_size / accumulation` if unset, the same for all trials.",
    )
    extra_val_every: Int = Field(1, ge=1, description="Score the extra sets at every Nth validation, and the last.")
    extra_val_figures: bool = Field(False, description="Also save the task's `report` each time they are scored.")
    score_before: bool = Field(False, description="Validate before the first update too; that model can be the best.")
    smoothing: Float = Field(0.0, ge=0, lt=1, description="Pick checkpoints by s * old + (1 - s) * new.")
    patience: Int | None = Field(None, ge=1, description="End after this many validations without a new best.")
    stop_at: Float | None = Field(None, description="End, complete, once the smoothed objective is this good.")
    give_up_at: Float | None = Field(None, description="End, stopped, if the smoothed objective is worse than this.")
    give_up_epoch: Float = Field(0, ge=0, description="Apply `give_up_at` only from this epoch on.")
    rollback: Float | None = Field(
        None, gt=1.1, description="Return to the last good weights when the training loss grows by this factor."
    )
    keep_every: Int | None = Field(None, ge=1, description="Also keep the weights of every Nth validation.")

    init_from: str | None = Field(None, description="Starting weights: a `.safetensors` or `.pt` file, or a sweep.")
    init_skip: Several[str] = Field((), description="Name patterns that keep their fresh weights, such as a new head.")
    held_out_unseen: bool = Field(
        False, description="Your word that `init_from` and `pruning.checkpoint` never trained on the held-out rows."
    )
    freeze: Several[str] = Field((), description="Name patterns to freeze, with their norm statistics.")
    frozen_eval: bool = Field(False, description="Keep frozen modules wholly in eval mode, without their dropout.")
    unfreeze: Several[str] = Field((), description="Exceptions to `freeze`; with LoRA, what trains beside adapters.")
    lora: Several[str] = Field((), description="Name patterns of layers that get adapters. The rest is frozen.")
    lora_rank: Int = Field(8, ge=1, description="The adapters' rank.")
    lora_alpha: Float | None = Field(None, gt=0, description="Adapters are scaled by alpha / rank; 1 if unset.")

    strict: bool = Field(
        True, description="Refuse a searched setting that changes the ranking loss, and draws that processes repeat."
    )
    diagnostics: Literal["stats", "histograms"] | None = Field(
        None, description="Log each parameter's weight and gradient statistics; `histograms` also saves those."
    )

    @field_validator("optimizer")
    @classmethod
    def _known_optimizer(cls, value: str | dict[str, Any]) -> str | dict[str, Any]:
        if not ("_target_" in value if isinstance(value, dict) else value in BUILT_IN_OPTIMIZERS):
            raise ValueError("Input should be 'adamw', 'adam', 'sgd' or a mapping with _target_")
        if isinstance(value, dict) and (taken := {"lr", "weight_decay"} & set(value)):
            raise ValueError(f"Set train.{min(taken)} instead of giving it to the optimiser")
        return value

    @field_validator("schedule")
    @classmethod
    def _known_schedule(cls, value: str | dict[str, Any]) -> str | dict[str, Any]:
        if not ("_target_" in value if isinstance(value, dict) else value in BUILT_IN_SCHEDULES):
            raise ValueError(f"Input should be {', '.join(map(repr, BUILT_IN_SCHEDULES))} or a mapping with _target_")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.warmup_epochs is not None and self.warmup_steps is not None:
            raise ValueError("Set train.warmup_epochs or train.warmup_steps, not both.")
        if self.min_lr > self.lr:
            raise ValueError(f"train.min_lr={self.min_lr} is above train.lr={self.lr}.")
        if self.accumulation > self.batch_size:
            raise ValueError(
                f"train.accumulation={self.accumulation} exceeds train.batch_size={self.batch_size}, "
                "which counts the rows of a whole update."
            )
        for name, reason in NOT_SHARDED.items():
            if self.shard and getattr(self, name):
                raise ValueError(f"train.{name} cannot be used with train.shard: {reason}. Drop one of them.")
        return self

    @property
    def validation_rows(self) -> int:
        return self.val_batch_size or -(-self.batch_size // self.accumulation)

    def idle_reasons(self) -> dict[str, str | bool]:
        adam = self.optimizer not in ("adam", "adamw") and "train.optimizer=adamw or adam"
        is_own_schedule = isinstance(self.schedule, dict)
        has_no_floor = is_own_schedule or self.schedule == "constant"
        one_cycle = self.schedule == "onecycle" and "another train.schedule than onecycle, which has its own"
        reasons: dict[str, str | bool] = {
            "loss_scaling": self.precision != "fp16" and "train.precision=fp16",
            "tf32": bool(self.tf32) and self.precision == "fp64" and "a precision below fp64",
            "momentum": self.optimizer != "sgd" and "train.optimizer=sgd",
            "beta1": adam,
            "beta2": adam,
            "eps": adam,
            "amsgrad_epoch": adam,
            "schedule_interval": not is_own_schedule and "a train.schedule with _target_",
            "warmup_epochs": bool(self.warmup_epochs) and one_cycle,
            "warmup_steps": bool(self.warmup_steps) and one_cycle,
            "weight_decay_epochs": self.weight_decay_end is None and "train.weight_decay_end",
            "warmup_start": not (self.warmup_epochs or self.warmup_steps) and "a warm-up",
            "min_lr": one_cycle or (has_no_floor and "a train.schedule that falls to it"),
            "give_up_epoch": self.give_up_at is None and "train.give_up_at",
            "init_skip": self.init_from is None and "train.init_from",
            "freeze": bool(self.lora) and "no train.lora, which freezes everything already",
            "unfreeze": not (self.freeze or self.lora) and "train.freeze or train.lora",
            "lora_rank": not self.lora and "train.lora",
            "lora_alpha": not self.lora and "train.lora",
        }
        for prefix, schedule in (("restart_", "restarts"), ("decay_", "exponential"), ("plateau_", "plateau")):
            for name in type(self).model_fields:
                if name.startswith(prefix):
                    reasons[name] = self.schedule != schedule and f"train.schedule={schedule}"
        return reasons
