"""Field to field, at any query point."""

from trainables.tasks.operator.task import Operator

__all__ = ["Operator"]
