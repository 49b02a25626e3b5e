"""The JSON records of a sweep's folder, as types. results/README.md says what each field means.

They are typed dicts, so that a field which a later release adds is carried along when a record is rewritten.
"""

from typing import Any, Literal, NotRequired, Required, TypedDict

from sweeps.identity.inputs import Fingerprints
from sweeps.results.ruler import Ruler
from trainables.identity import RowHashes
from trainables.intervals import Reading
from trainables.training.history import Report


class ObjectiveRecord(TypedDict):
    metric: str
    mode: Literal["min", "max"]


class Facts(TypedDict, total=False):
    """What was found out about the baseline. A loop of the user's own counts its reports in `total_examples`.

    It also has the `source` of those reports, and the `ruler` that converts its epochs or steps.
    """

    metrics: list[str]
    counts: dict[str, float]
    stream: bool
    steps_per_epoch: int
    epoch_examples: int
    total_examples: Required[int]
    warmup_examples: int
    validation_examples: int
    notes: list[str]
    resumes_exactly: bool
    source: str | None
    ruler: Ruler | None
    weights_bytes: int
    checkpoint_bytes: int


class Change(TypedDict):
    time: float
    differences: list[str]


class Manifest(TypedDict):
    """`sweep.json`."""

    format: int
    id: str
    created: float
    seconds: float
    writes_until: float | None
    changes: list[Change]
    name: str
    space: str
    experiment: str
    state: Literal["running", "finished", "interrupted", "failed"]
    problem: dict[str, Any]
    default_values: dict[str, Any]
    levels_by_reference: bool
    judges_rows: bool
    stops_for_front: bool
    fingerprints: Fingerprints
    objective: list[ObjectiveRecord]
    folds: int
    search: dict[str, Any]
    room: dict[str, dict[str, Any]]
    settings: dict[str, Any]
    versions: dict[str, str | None]
    git_commit: str | None
    launch: dict[str, Any]
    commanded: dict[str, str]
    rows: dict[str, RowHashes]
    test_scorings: int
    unset_score: Literal["best"] | None
    facts: NotRequired[Facts]


class RunRecord(TypedDict):
    """How a fold or a pruning level ended. `score` and `metrics` belong to the checkpoint named `weights`."""

    state: Literal["complete", "stopped", "diverged", "failed"]
    reason: str
    score: float | None
    metrics: dict[str, float]
    weights: str | None
    best_epoch: float | None
    layers: NotRequired[dict[str, list[int]]]
    reading: NotRequired[Reading | None]
    source: NotRequired[str | None]
    resumes_exactly: NotRequired[bool]


JudgedOn = Literal["new_rows", "seeds"]
RowKind = Literal["new", "searched", "unknown"]
"""Rows that the search never scored; the search's own, whose noise was measured; or rows that we know nothing of."""


class Rerun(TypedDict):
    """What a run on a fresh seed scored, by metric: on `new` rows, on those that were `searched` on, or on both.

    `learnt` is its score less that of the model which it started as.
    """

    new: dict[str, Reading]
    searched: dict[str, Reading]
    learnt: Reading | None


class LevelRecord(TypedDict):
    """`level.json`."""

    history: list[Report]
    result: RunRecord | None
    started: float


class LevelRow(TypedDict):
    """A line of `pruning.csv`."""

    trial: int | None
    schedule: str
    control: str
    seed: int
    level: int
    key: str
    state: str
    score: float | None
    sparsity: float
    nonzeros: float | None
    bytes: float | None
    latency_ms: float | None


class SparserLevel(TypedDict):
    """A level whose score is within the tolerance, while its `worst_loss` is not."""

    sparsity: float
    worst_loss: float


class ChosenLevel(TypedDict, total=False):
    """The level that `pruned/` holds. `name` is only in the summary, and `layers` only in the experiment.

    On new rows it is at most `worst_loss` worse than dense. That is missing where the noise of the rows is unknown.
    """

    name: str
    trial: int | None
    schedule: str
    within_tolerance: bool | None
    worst_loss: float
    sparser: SparserLevel
    key: str
    level: int
    seed: int
    on_all_rows: bool
    sparsity: float
    nonzeros: float
    dense_nonzeros: float
    bytes: float
    dense_bytes: float
    latency_ms: float
    dense_latency_ms: float
    speed_up: float
    score: float | None
    dense_score: float | None
    test_score: float | None
    dense_test_score: float | None
    layers: dict[str, list[int]]


class ExperimentRecord(TypedDict):
    """`experiment.json`."""

    name: str
    trial: int | None
    settings: dict[str, Any]
    started: float
    state: Literal["running", "finished"]
    rows: list[LevelRow]
    chosen: ChosenLevel | None


class Contender(TypedDict):
    """`invented` has the baseline's keys that had no value, and took the middle of their range."""

    invented: NotRequired[list[str]]
    trial: int
    state: str
    score: float | None
    score_std: float | None
    confirmed_score: float | None
    searched: dict[str, Any]
    test_score: float | None
    test_metrics: dict[str, float]


class Winner(Contender):
    settings: dict[str, Any]
    metrics: dict[str, float]
    test_of_fold_average: dict[str, float] | None
    test_scorings: NotRequired[int]


class ObjectiveDifference(TypedDict):
    """A finalist's value of one objective, less the baseline's."""

    metric: str
    outcome: Literal["better", "worse", "same", "undecided"]
    difference: float
    low: float
    high: float


class Finalist(TypedDict):
    trial: int
    mean: float
    low: float
    high: float
    behind: bool
    scores: list[float]
    objectives: NotRequired[list[ObjectiveDifference]]


class Confirmation(TypedDict):
    seeds: list[int]
    finalists: list[Finalist]
    broken: list[int]
    judged_on: JudgedOn
    rows: RowKind


class RunnerUp(TypedDict):
    trial: int
    difference: float
    low: float
    high: float


class AgainstBaseline(TypedDict, total=False):
    """The winner's score less the baseline's. If the baseline won, `runner_up` has that of the next best trial."""

    outcome: Literal["better", "same", "undecided", "baseline"]
    difference: float
    low: float | None
    high: float | None
    seeds: int
    judged_on: JudgedOn
    margin: float
    seeds_needed: int | None
    runner_up: RunnerUp


class Refitted(TypedDict):
    """The winner, trained again on the training and validation rows."""

    trial: int
    epochs: float
    test_score: float | None


class ParetoPoint(TypedDict):
    """`values` has one for each objective."""

    trial: int
    values: list[float | None]
    searched: dict[str, Any]


CANDIDATE_COLUMNS = ["trial", "sparsity", "precision", "score", "bytes", "latency_ms", "chosen", "file"]
CANDIDATE_COLUMNS += ["structure", "quantised"]


class Candidate(TypedDict):
    """A line of `deploy/candidates.csv`. Only the choice and the dense model have a test score.

    `quantised` is the share of its weights that are no longer floats. A file that could not be chosen is not timed.
    """

    trial: int | None
    sparsity: float
    precision: str
    score: float
    bytes: int
    latency_ms: float | None
    chosen: bool
    file: str
    structure: NotRequired[str]
    quantised: NotRequired[float]
    test_score: NotRequired[float | None]


class Deployed(TypedDict):
    """`deploy` in `summary.json`. A candidate may score `allowance` worse than `best_score`.

    On new rows the choice is at most `worst_loss` worse. `unsure` other files score within the allowance, but may not
    be. Both are missing where the noise of the rows is unknown. `part` names the submodule that the file holds, if a
    script has validated that and not `forward`.
    """

    goal: str
    winner: int | None
    file: str
    part: NotRequired[str]
    batch_size: int
    threads: int
    limits: NotRequired[dict[str, float]]
    best_score: float
    allowance: float
    worst_loss: NotRequired[float]
    unsure: NotRequired[int]
    on_all_rows: NotRequired[bool]
    chosen: Candidate
    dense: Candidate


class DeployRecord(Deployed):
    """`deploy/export.json`. Its latencies hold for the `processor`."""

    candidates: list[Candidate]
    processor: NotRequired[str]
    data_fields: list[str] | None
    files: dict[str, list[int]]


def candidate_name(row: Candidate) -> str:
    whose = "your checkpoint" if row["trial"] is None else f"trial {row['trial']}"
    pruned = "of its layers removed" if row.get("structure") == "layers" else "pruned"
    precision = row["precision"]
    if (quantised := row.get("quantised", 1.0)) < 0.95:
        precision += f" for {quantised:.0%} of its weights"
    return f"{whose}, {f'{share:.0%} {pruned}' if (share := row['sparsity']) else 'dense'}, {precision}"


class Summary(TypedDict, total=False):
    """`summary.json`. A command that only prunes a checkpoint has no search, and leaves its fields out."""

    format: int
    name: str
    objective: list[ObjectiveRecord]
    best: Winner | None
    baseline: Contender | None
    against_baseline: AgainstBaseline | None
    confirmation: Confirmation | None
    pareto: list[int] | None
    pareto_points: list[ParetoPoint]
    counts: dict[str, int]
    notes: list[str]
    no_effect: list[str]
    nothing_learnt: bool
    pruning: ChosenLevel | None
    deploy: Deployed
    refit: Refitted
