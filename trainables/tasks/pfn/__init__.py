"""In-context forecasting, trained on a synthetic prior alone (LaT-PFN, arXiv 2405.10093)."""

from trainables.tasks.pfn.task import Pfn

__all__ = ["Pfn"]
