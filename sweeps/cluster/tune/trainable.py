"""Tune's trainable: a thin proxy that relays one job's events. The training itself happens in a slot."""

from typing import Any

import ray
from ray import tune

POLL_SECONDS = 5


class Proxy(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """No CPU, which would be taken from the slots: only a place on the driver's node."""
        return tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.0001}])

    def setup(self, config: dict[str, Any]) -> None:
        self._name: str | None = None
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        if config["mailbox"] != self._name:
            self._name, self._mailbox = config["mailbox"], ray.get_actor(config["mailbox"])
        self._token, self._seen = config["token"], config["seen"]
        return True

    def step(self) -> dict[str, Any]:
        answer: Any = ray.get(self._mailbox.read.remote(self._token, self._seen, POLL_SECONDS))
        events, ended = answer
        self._seen += len(events)
        return {"events": events, "done": ended}
