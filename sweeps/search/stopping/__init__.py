"""Our stopping rules. To add one, extend `StoppingRule`, enter it in `RULES`, and allow its name in `stopping.rule`."""

from collections.abc import Sequence

from sweeps.config.settings import StoppingSettings
from sweeps.search.stopping.cutoff import Asha, Median, NoStopping
from sweeps.search.stopping.halving import Halving
from sweeps.search.stopping.rule import StoppingRule
from sweeps.search.stopping.rungs import choose_rungs

RULES: dict[str, type[StoppingRule]] = {"halving": Halving, "asha": Asha, "median": Median, "none": NoStopping}


def stopping_rule(
    settings: StoppingSettings,
    *,
    marks: Sequence[float],
    earliest: float,
    trial_limit: int | None,
    must_complete: int,
    slots: int,
    objectives: int = 1,
    can_pause: bool = True,
) -> StoppingRule:
    """Build the rule that the settings name. A trial can be judged at the `marks` from `earliest` on.

    Halving needs trials that can pause, so ASHA takes its place for others. A run too short for a rung is not stopped.
    """
    rungs = choose_rungs(settings, marks, earliest, trial_limit, objectives)
    name = "asha" if settings.rule == "halving" and not can_pause else settings.rule
    kind = RULES[name if rungs else "none"]
    return kind(name, rungs, settings.factor, trial_limit, must_complete, slots, objectives, can_pause)
