"""What a slot is told when it starts."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SlotSpec:
    """`cpus` and `gpus` are for each worker. If `local`, all of Ray is on this machine, and ranks meet on loopback."""

    workers: int
    cpus: int
    gpus: float
    local: bool
    timeout_s: float
    idle_s: float
    directory: str
    logs: str
    transfer: Any = None
    number: int = 0
    queue: Any = None
