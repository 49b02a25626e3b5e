"""Tune's trainable. The training itself happens in a warm slot, whose validations become this trial's results."""

from collections import deque
from typing import Any

import ray
from ray import tune

from sweeps.protocol import Event

WAIT_SECONDS = 2
"""A step returns after this long even without news, so that Tune can always stop the actor."""


class SlotTrainable(tune.Trainable):
    """Reads a trial's events from the queue, and gives them to Tune as results.

    A result holds under `event` what the scheduler is to act on, if anything. If the trial `is_followed` by a
    scheduler or callback of the user's, each validation is a result of its own, with its metrics. Tune takes a
    millisecond over each of those.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """No CPU, which would be taken from the slots: only a place on the driver's node."""
        return tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.0001}])

    def setup(self, config: dict[str, Any], queue: Any = None, is_followed: bool = False) -> None:
        self._queue = queue
        self._is_followed = is_followed
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._events: deque[Event] = deque()
        self._metrics: dict[str, Any] = {}
        return True

    def step(self) -> dict[str, Any]:
        """Return the next event with the latest metrics, or those alone if there is no news."""
        if not self._events:
            self._read()
        event = self._events.popleft() if self._events else None
        if not self._is_followed:
            return {"event": event}
        if event and event.kind == "reports":
            report = event.content[0]
            self._metrics = report["metrics"] | {name: report[name] for name in ("epoch", "step", "examples")}
        elif event and event.kind == "end" and event.content.result:
            self._metrics = self._metrics | event.content.result["metrics"]  # those of the best checkpoint
        return self._metrics | {"event": event}

    def train_buffered(self, buffer_time_s: float, max_buffer_length: int = 1000) -> list[dict[str, Any]]:
        """Send everything that has arrived to the driver in one message.

        Tune documents no such override. Users gain trials with short epochs that never wait for the driver.
        """
        results = [self.train()]
        while self._events:
            results.append(self.train())
        return results

    def _read(self) -> None:
        """Fetch the trial's new events."""
        events: Any = ray.get(self._queue.read.remote(self.trial_id, WAIT_SECONDS))
        for event in events:
            if event.kind == "reports" and self._is_followed:
                self._events.extend(Event("reports", [report]) for report in event.content)
            else:
                self._events.append(event)
