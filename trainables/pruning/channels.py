from typing import Any


def replay_cuts(model: Any, cuts: Any) -> None:
    assert not cuts
