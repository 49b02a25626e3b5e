"""Whether the driver keeps many slots busy on a slow store: python benchmarks/slots.py [--slots 500] [SETTING...]

The driver is the real one, with its sampler, stopping rule, records and retention, and it runs in real time. Ray and
the training are simulated: a job is a timer, and the driver is held up for what Tune's loop costs. Every write, read,
listing and deletion takes `--write-ms` more. A slot counts from its first job on.
"""

import argparse
import contextlib
import heapq
import io
import itertools
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from sweeps.protocol import Event, Job, Outcome
from sweeps.scheduling.stage import Stage, StageTrial
from tests.support import InlinePool, sweep_inline, write_space
from trainables.storage import Location

TUNE_JOB_SECONDS, TUNE_MESSAGE_SECONDS = 0.02, 0.003
"""The first is all that the driver spends on a job in benchmarks/scale.py, so the driver's own part counts twice."""
EPOCH_ROWS = 128
METRICS = ("train/loss", "train/lr", "val/accuracy", *(f"speed/{number}" for number in range(6)))


class Measured(Exception):
    """Ends the sweep, as there are no trained weights to export."""


class SimulatedPool(InlinePool):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options.slots)
        self.options = options
        self.epochs_done: dict[str, int] = {}  # by the run's folder

    def events(self, job: Job) -> Iterator[tuple[float, Event]]:
        """What a slot would send, each after so many seconds of training."""
        folder, epochs = job.folder, self.options.validations
        seconds, floor = self.options.seconds / epochs, abs(math.log10(job.setup.train["lr"]) + 2)
        for epoch in range(self.epochs_done.get(folder, 0) + 1, epochs + 1):
            self.epochs_done[folder], score = epoch, floor + 1 / epoch
            metrics = dict.fromkeys((*METRICS, "val/loss"), score)
            report = {"step": epoch, "epoch": epoch, "examples": epoch * EPOCH_ROWS, "seconds": epoch * seconds}
            report |= {"time": time.time(), "metrics": metrics, "score": score, "warm": True}
            yield seconds, Event("reports", [report])
            if epoch * EPOCH_ROWS in job.pauses:
                yield 0, Event("rung")
        result = {"state": "complete", "reason": "", "score": score, "metrics": metrics, "weights": "best"}
        yield 0, Event("end", Outcome(result | {"best_epoch": epochs}))

    def tune(self, stage: Stage) -> None:
        running: list[tuple[float, int, Event, StageTrial, Iterator[tuple[float, Event]]]] = []
        order, free_since = itertools.count(), []
        unused, jobs, idle, slot_seconds, ticked = self.slots, 0, 0.0, 0.0, 0.0
        began, processor = time.monotonic(), time.process_time()
        all_busy = math.nan

        def schedule(start: float, trial: StageTrial, events: Iterator[tuple[float, Event]]) -> None:
            seconds, event = next(events)
            heapq.heappush(running, (start + seconds, next(order), event, trial, events))

        while (now := time.monotonic()) < began + self.options.minutes * 60:
            if now - ticked > 0.1:
                self.tick()
                ticked = now
            # As in Tune's loop, a step gives out one job and takes in one message.
            if (unused or free_since) and (trial := stage.promote() or stage.suggest()):
                events = self.events(trial.next_job())
                time.sleep(TUNE_JOB_SECONDS)
                now, jobs = time.monotonic(), jobs + 1
                if free_since:
                    idle += now - free_since.pop(0)
                else:
                    unused -= 1
                    slot_seconds += began + self.options.minutes * 60 - now
                    all_busy = math.nan if unused else now - began
                schedule(now, trial, events)
            if running and running[0][0] <= now:
                sent, _, event, trial, events = heapq.heappop(running)
                time.sleep(TUNE_MESSAGE_SECONDS)
                if trial.on_event(event) != "CONTINUE":
                    free_since.append(sent)
                elif event.kind == "rung":  # the slot has waited for the answer
                    idle += time.monotonic() - sent
                    schedule(time.monotonic(), trial, events)
                else:
                    schedule(sent, trial, events)
            elif not (unused or free_since):
                time.sleep(min(0.1, running[0][0] - now))
        idle += sum(now - since for since in free_since)
        for sent, _, event, _, events in running:  # slots that have reached a stop of which the driver has yet to hear
            while event.kind == "reports" and sent < now:
                seconds, event = next(events)
                sent += seconds
            idle += max(0, now - sent)
        raise Measured(
            f"{self.slots - unused} slots, {jobs} jobs: idle {idle / slot_seconds:.1%}; all had a job after "
            f"{all_busy:.0f} s; the driver used {(time.process_time() - processor) / (now - began):.1%} of a core"
        )


def slowed(method: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        time.sleep(seconds)
        return method(*arguments, **keywords)

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=60, help="of a full training")
    parser.add_argument("--validations", type=int, default=10, help="in a full training")
    parser.add_argument("--write-ms", type=float, default=50)
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    for name in ("write_with", "read", "names", "delete"):
        setattr(Location, name, slowed(getattr(Location, name), options.write_ms / 1000))
    with tempfile.TemporaryDirectory() as folder:
        space = write_space(Path(folder), train={"epochs": options.validations}, trials=1_000_000)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                sweep_inline(space, "stopping=none", *options.settings, pool=SimulatedPool(options))
        except Measured as figures:
            print(figures)


if __name__ == "__main__":
    main()
