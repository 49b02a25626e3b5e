"""The range language, and one YAML space per built-in task. Nothing here needs torch, Ray or Optuna."""

from search_spaces.errors import SpaceError
from search_spaces.space import Space

__all__ = ["Space", "SpaceError"]
