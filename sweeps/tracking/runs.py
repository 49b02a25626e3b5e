"""Reading and writing a sweep's runs through MLflow's client."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sweeps.tracking.views import Point


@dataclass
class Known:
    """What a run already holds. `figures` has each metric's latest value."""

    id: str
    status: str = "RUNNING"
    ended: int | None = None
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)


class Runs:
    """The runs of one experiment, in any store. Times are in milliseconds."""

    def __init__(self, client: Any, experiment: str) -> None:
        self.client, self.experiment = client, experiment

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Group the writes of a block into one transaction, where possible. Do not use the client inside it."""
        yield

    def find(self, sweep: str) -> list[Known]:
        found, token = [], None
        while True:
            query = f"tags.`sweep.id` = '{sweep}'"
            page = self.client.search_runs([self.experiment], query, max_results=1000, page_token=token)
            for info, data in ((run.info, run.data) for run in page):
                found.append(Known(info.run_id, info.status, info.end_time, data.params, data.tags, data.metrics))
            if not (token := page.token):
                return found

    def create(self, name: str, started: int, tags: dict[str, str]) -> str:
        return self.client.create_run(self.experiment, started, tags, name).info.run_id

    def count(self, run: str, metric: str) -> int:
        return len(self.client.get_metric_history(run, metric))

    def log(self, run: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        metrics = [Metric(*point) for point in points]
        if len(metrics) > 800:
            # The client splits a large batch, and the tag that counts the points must not arrive before them.
            self.client.log_batch(run, metrics)
            metrics = []
        self.client.log_batch(run, metrics, [Param(*p) for p in params.items()], [RunTag(*t) for t in tags.items()])

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        if status == "RUNNING":
            self.client.update_run(run, status)
        else:
            self.client.set_terminated(run, status, ended)
