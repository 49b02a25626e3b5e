"""A transformer split over unreliable devices (CATS, arXiv 2605.15694), for series and for images."""

from trainables.tasks.forecast.task import Forecast
from trainables.tasks.forecast.vit import Vit

__all__ = ["Forecast", "Vit"]
