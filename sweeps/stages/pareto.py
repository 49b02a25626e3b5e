"""The trials that no other beats on every objective."""

from sweeps.stages.context import Context
from sweeps.stages.progress import costs_of


def pareto_front(context: Context) -> list[int]:
    """Trial numbers, from best to worst on the first objective."""
    objectives = context.config.settings.objective
    front: list[tuple[tuple[float, ...], int]] = []
    for costs, number in sorted((costs_of(trial, objectives) or (), trial.number) for trial in context.ranking()):
        if not any(other != costs and all(a <= b for a, b in zip(other, costs, strict=True)) for other, _ in front):
            front.append((costs, number))
    return [number for _, number in front]
