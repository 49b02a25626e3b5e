"""Full fields from sparse samples."""

from trainables.tasks.reconstruct.task import Reconstruct

__all__ = ["Reconstruct"]
