"""The reconstruct task: predicting whole fields from a few sampled points."""

from trainables.tasks.reconstruct.task import Reconstruct

__all__ = ["Reconstruct"]
