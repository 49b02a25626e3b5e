"""Running comparisons in this process."""

import contextlib
from pathlib import Path

from sweeps.arms import read_arms
from sweeps.comparing.driver import compare_finished, run_comparison
from sweeps.config.overrides import parse_overrides
from tests.support import InlinePool


class InlinePools:
    """A new `InlinePool` for each arm and step, as each gets new worker processes on Ray. `jobs` has those of all."""

    def __init__(self, on_event=None):
        self.on_event = on_event
        self.jobs = []

    def __call__(self, config):
        return contextlib.nullcontext(self.open)

    def open(self, config, folder, supervisor):
        pool = InlinePool(on_event=self.on_event)
        pool.jobs = self.jobs
        return pool.open(config, folder, supervisor)

    def trainings(self):
        return [job for job in self.jobs if job.kind == "train"]


def compare_inline(space, *words, pools=None):
    """Run a space's `compare`, with MLflow off unless a word turns it on. Returns its folder."""
    given = [f"space={space}", f"results={Path(space).parent / 'results'}", "tracking.uri=none", *words]
    return Path(run_comparison(read_arms(parse_overrides(given)), pools or InlinePools()).root.uri)


def compare_folders(*words, pools=None):
    """Do what `sweeps compare` does. A `Path` among the words is a sweep's folder."""
    places = [str(word) for word in words if isinstance(word, Path)]
    overrides = parse_overrides([word for word in words if isinstance(word, str)])
    return Path(compare_finished(places, overrides, pools or InlinePools()).root.uri)
