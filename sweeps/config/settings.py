"""The settings of a sweep, apart from the program's own, and building the objects that some of them describe."""

import sys
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from sweeps.config import keys
from sweeps.redaction import redact
from trainables.data.settings import FoldSettings
from trainables.errors import SettingError
from trainables.export.settings import DeploySettings
from trainables.pruning.settings import PruningSettings
from trainables.settings import Float, Int, Objective, Settings, Several, listed
from trainables.training.settings import TrainSettings

DEFAULT_TRIALS = 20


class Budget(Settings):
    epochs: Float | None = Field(None, gt=0, description="Cap on the epochs of all trials together.")
    hours: Float | None = Field(
        None, gt=0, description="Cap on the wall time of search and confirmation, over resumes."
    )


class StoppingSettings(Settings):
    """Which trials train to the end."""

    rule: Literal["halving", "asha", "median", "none"] = Field(
        "halving",
        description="halving pauses trials and promotes the best, planned around the budget; asha and median stop "
        "a trial that is behind earlier ones; none trains every trial fully.",
    )
    grace_epochs: Float | None = Field(
        None,
        ge=0,
        description="Epochs that every trial trains before it is first judged, which protects slow starters. "
        "By default this follows from the number of trials and epochs.",
    )
    factor: Float = Field(
        3.0, ge=1.5, description="Each round of halving or asha is about this many times as long as the one before."
    )
    scheduler: dict[str, Any] | None = Field(
        None,
        description="In place of a rule: a Ray Tune scheduler that stops or pauses trials. Write it as "
        "`stopping: {_target_: module.Class, ...}`, with its arguments.",
    )

    @model_validator(mode="before")
    @classmethod
    def _named_scheduler(cls, values: Any) -> Any:
        return {"scheduler": values} if isinstance(values, dict) and "_target_" in values else values

    @field_validator("scheduler")
    @classmethod
    def _has_target(cls, scheduler: dict[str, Any] | None) -> dict[str, Any] | None:
        if scheduler is not None and not isinstance(scheduler.get("_target_"), str):
            raise ValueError("Input should name a class, as `_target_: module.Class`")
        return scheduler

    @property
    def scheduler_name(self) -> str:
        return self.scheduler["_target_"].rpartition(".")[2] if self.scheduler else self.rule

    def idle_reasons(self) -> dict[str, str | bool]:
        if self.scheduler:
            return dict.fromkeys(("rule", "grace_epochs", "factor"), "a sweep without stopping._target_")
        return {
            "grace_epochs": self.rule == "none" and "a stopping.rule other than none",
            "factor": self.rule in ("median", "none") and "stopping.rule=halving or asha",
        }


class Keep(Settings):
    best: Int = Field(5, ge=1, description="Complete trials whose weights are kept, beside the finalists and baseline.")
    stopped: Int = Field(10, ge=0, description="Stopped trials whose checkpoints are kept, for a later extension.")
    gigabytes: Float | None = Field(
        None, gt=0, description="Checkpoints are freed to hold the folder under this; half the free disk if unset."
    )


class Tracking(Settings):
    uri: str | None = Field(
        None, description="MLflow's store; `sqlite:///<results>/mlflow.db` if unset, `none` for off."
    )
    experiment: str | None = Field(None, description="The MLflow experiment; the space's name if unset.")

    def idle_reasons(self) -> dict[str, str | bool]:
        return {"experiment": self.uri == "none" and "a tracking.uri"}


class Cluster(Settings):
    address: str | None = Field(None, description="A running Ray to join. If unset, `RAY_ADDRESS` or an embedded Ray.")
    idle_minutes: Float = Field(2, gt=0, description="A slot with no work for this long gives its resources back.")


class SweepSettings(Settings):
    """One sweep. `train` and `pruning` hold the baseline's values."""

    format: Literal[1, 2] = Field(
        2, description="The version of the space's format. With 1, unset keys have the defaults of that format."
    )
    description: str = Field("", description="One line about the space, for `--help`.")
    code: str | None = Field(None, description="The folder that holds the task's module; the space's own if unset.")
    script: Several[str] = Field((), description="A Python script with your own training loop, in place of a task.")
    function: str | None = Field(None, description="Likewise a function, `module.name`, which gets `args` as keywords.")
    command: Several[str] = Field((), description="Likewise any command, as a list of words. No shell reads it.")
    python: str | None = Field(None, description="The Python of a script or command, which need not hold this project.")
    args: dict[str, Any] = Field({}, description="The baseline's arguments for the script. Each can be searched.")
    args_style: Literal["argparse", "hydra", "equals"] = Field(
        "argparse", description="Whether a script gets `--lr 0.01`, `lr=0.01` or `--lr=0.01`."
    )
    env: dict[str, Any] = Field({}, description="The baseline's environment variables. Each can be searched.")
    config: dict[str, Any] = Field(
        {}, description="A YAML or JSON file, of which each trial gets a copy. `config.KEY` sets or searches a value."
    )
    shared: Several[str] = Field((), description="Paths that all trials use in place, from the script's folder.")
    private: Several[str] = Field((), description="Arguments, as `args.out`, whose absolute paths no two runs share.")
    seed_arg: str | None = Field(None, description="The argument, `env.NAME` or `config.KEY` that gets the seeds.")
    resumable: bool = Field(False, description="The script carries on from its trial folder, so it can be paused.")
    reports_per_run: Int | None = Field(
        None, ge=1, description="How often a full run of the script reports; learnt from the baseline if unset."
    )
    objective: Several[Objective] = Field(
        (Objective(),), min_length=1, description="`{metric, mode}`, or a list of them. The first picks checkpoints."
    )
    constraints: Several[str] = Field((), description="Conditions that every trial must meet.")
    compare: dict[str, Any] = Field(
        {}, description="Arms by name, each with the settings that it changes. The first is the control."
    )

    trials: Int | None = Field(None, ge=1, description="Configurations started, in all; 20 if there is no budget.")
    budget: Budget = Budget()
    also: Several[dict[str, Any]] = Field(
        (), description="Hand-picked trials, as `[{train.lr: 0.02}]`. They follow the baseline, and are never stopped."
    )
    sampler: Literal["tpe", "random", "qmc", "gp", "grid"] | dict[str, Any] = Field(
        "tpe", description="How values are suggested: any Optuna sampler as `{_target_: ...}`, or a name."
    )
    warm_start: str | None = Field(None, description="An earlier sweep's folder, for the sampler to learn from.")
    stopping: StoppingSettings = StoppingSettings()
    finalists: Int = Field(2, ge=0, description="Leaders rerun with the baseline, on new seeds and rows; 0 skips it.")
    finalist_seeds: Int | None = Field(
        None, ge=2, le=1000, description="Exactly this many seeds for each, at most 1,000, instead of rounds."
    )
    max_finalist_seeds: Int = Field(
        8, ge=3, le=100, description="Rounds of one seed each are added until the verdict is settled, up to this many."
    )
    finalist_margin: Float | None = Field(
        None, ge=0, description="A gain in the objective that is too small to matter; about 1% of its score if unset."
    )
    seed: Int = Field(0, ge=0, description="Seed of the sampler and of every trial's training.")
    folds: FoldSettings = FoldSettings()
    refit: bool = Field(False, description="Also train the winner on the training and validation rows, into `refit/`.")

    results: str = Field("results", description="Where sweeps go: a folder, or a URI such as `s3://bucket/path`.")
    name: str | None = Field(
        None, description="The sweep's folder; the space's name and a hash of the problem if unset."
    )
    accept_changes: bool = Field(False, description="Carry on a sweep although its data, code or settings changed.")
    keep: Keep = Keep()
    tracking: Tracking = Tracking()
    callbacks: Several[dict[str, Any]] = Field(
        (), description="Ray Tune callbacks, such as its TensorBoard and W&B loggers, each as `{_target_: ...}`."
    )

    slots: Int | None = Field(None, ge=1, description="Trials at once; as many as fit if unset.")
    workers: Int = Field(1, ge=1, description="DDP processes per trial.")
    cpus: Int = Field(1, ge=1, description="Cores, and torch threads, per worker.")
    gpus: Float | None = Field(None, ge=0, le=1, description="GPUs per worker, or a fraction; 1 where there are any.")
    cluster: Cluster = Cluster()
    retries: Int = Field(3, ge=0, description="Restarts of a trial whose worker keeps dying without progress.")
    timeout_minutes: Float = Field(30, gt=0, description="A trial that makes no update for this long counts as hung.")
    debug: bool = Field(False, description="Train the baseline briefly in this process, with no Ray and no record.")

    train: TrainSettings = TrainSettings()
    pruning: PruningSettings = PruningSettings()
    deploy: DeploySettings = DeploySettings()

    @field_validator("sampler", mode="before")
    @classmethod
    def _names_a_class(cls, sampler: Any) -> Any:
        if isinstance(sampler, dict) and not isinstance(sampler.get("_target_"), str):
            raise ValueError("Input should name a class, as in {_target_: optuna.samplers.TPESampler}")
        return sampler

    @field_validator("callbacks")
    @classmethod
    def _name_classes(cls, callbacks: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        if not all(isinstance(one.get("_target_"), str) for one in callbacks):
            raise ValueError("Input should name a class, as in [{_target_: ray.tune.logger.TBXLoggerCallback}]")
        return callbacks

    @field_validator("also", mode="before")
    @classmethod
    def _dotted_picks(cls, picks: Any) -> Any:
        if not all(isinstance(pick, dict) and pick for pick in listed(picks) or ()):
            raise ValueError("Input should give values by setting, as in [{train.lr:0.02}]")
        return [keys.flatten(pick) for pick in listed(picks) or ()]

    @field_validator("name")
    @classmethod
    def _one_folder(cls, name: str | None) -> str | None:
        if name is not None and (name.strip(". ") == "" or set(name) & set("/\\?\0") or len(name.encode()) > 200):
            raise ValueError("Input should be the name of one folder; `results` sets where it goes")
        return name

    @property
    def cost_objectives(self) -> tuple[str, ...]:
        """The objectives that are measured on a trained model, since the loop does not count them."""
        return tuple(one.metric for one in self.objective if one.metric in ("bytes", "latency_ms"))

    @property
    def model_objectives(self) -> tuple[str, ...]:
        """The objectives that an untrained model already shows."""
        counts = (one.metric for one in self.objective if one.metric in ("parameters", "trainable_parameters"))
        return (*counts, *self.cost_objectives)

    @property
    def trial_limit(self) -> int | None:
        return self.trials or (None if self.budget.epochs or self.budget.hours else DEFAULT_TRIALS)

    def idle_reasons(self) -> dict[str, str | bool]:
        unconfirmed = not self.finalists and "finalists above 0"
        return {
            "finalist_seeds": unconfirmed,
            "max_finalist_seeds": unconfirmed or (self.finalist_seeds is not None and "finalist_seeds unset"),
            "finalist_margin": unconfirmed,
            "warm_start": self.sampler in ("random", "qmc", "grid") and "a sampler that learns: sampler=tpe or gp",
        }


def instantiate(key: str, described: dict[str, Any], code: str) -> Any:
    """Build the object that the setting `key` describes as `{_target_: module.Class, argument: value, ...}`.

    The class may also be one in the folder of the program's `code`.
    """
    import hydra.utils

    if code not in sys.path:
        sys.path.append(code)
    try:
        return hydra.utils.instantiate(described, _convert_="all")
    except Exception as error:
        cause = error.__cause__ or error
        reason = redact(f"{type(cause).__name__}: {cause}".splitlines()[0])
        raise SettingError(f"{key}: {described['_target_']} cannot be built ({reason}).") from error
