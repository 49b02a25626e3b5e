"""Classification or regression on a table."""

from trainables.tasks.tabular.task import Tabular

__all__ = ["Tabular"]
