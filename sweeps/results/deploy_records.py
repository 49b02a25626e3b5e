"""The records of the deploy stage."""

from typing import NotRequired, TypedDict

COLUMNS = ["trial", "sparsity", "precision", "score", "bytes", "latency_ms", "chosen", "file"]


class Candidate(TypedDict):
    """A line of `deploy/candidates.csv`. Only the choice and the dense model have a test score."""

    trial: int | None
    sparsity: float
    precision: str
    score: float
    bytes: int
    latency_ms: float
    chosen: bool
    file: str
    test_score: NotRequired[float | None]


class Deployed(TypedDict):
    """`deploy` in `summary.json`. A candidate may score `allowance` worse than `best_score`."""

    goal: str
    winner: int | None
    file: str
    batch_size: int
    threads: int
    best_score: float
    allowance: float
    chosen: Candidate
    dense: Candidate


class DeployRecord(Deployed):
    """`deploy/export.json`."""

    candidates: list[Candidate]
    data_fields: list[str] | None


def candidate_name(row: Candidate) -> str:
    whose = "your checkpoint" if row["trial"] is None else f"trial {row['trial']}"
    return f"{whose}, {f'{share:.0%} pruned' if (share := row['sparsity']) else 'dense'}, {row['precision']}"
