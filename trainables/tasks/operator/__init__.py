"""The operator task: predicting one 2D field from another, at any point."""

from trainables.tasks.operator.task import Operator

__all__ = ["Operator"]
