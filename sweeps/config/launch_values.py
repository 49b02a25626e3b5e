"""`${now:...}` and `${hydra:...}`: values of the command that started a sweep, which its resumes keep."""

import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from sweeps.config import keys
from sweeps.config.compose import Composed
from sweeps.uploads import located
from trainables.errors import SettingError

LAUNCH_CALL = re.compile(r"(?<!\\)\$\{\s*(?:now\s*:|hydra\s*:\s*([\w.]+)\s*\})")
NODE = "_launch"
"""Where the values stand in the tree while it is interpolated."""
OUTPUT_KEYS = ("runtime.output_dir", "run.dir")

_launch_time: ContextVar[float | None] = ContextVar("launch_time", default=None)


@contextlib.contextmanager
def launched_at(time: float | None) -> Iterator[None]:
    """Within the block, `${now:...}` is this Unix time, and not the clock's."""
    token = _launch_time.set(time)
    try:
        yield
    finally:
        _launch_time.reset(token)


def launch_values(composed: Composed) -> dict[str, Any]:
    """This command's values of those that the space uses: `now`, and Hydra's keys such as `runtime.cwd`."""
    time = _launch_time.get()
    now = (datetime.now() if time is None else datetime.fromtimestamp(time)).astimezone()
    cwd = os.getcwd()
    name = composed.path.stem
    known: dict[str, Any] = {"now": now.isoformat(), "runtime.cwd": cwd, "job.name": name, "job.config_name": name}
    known |= dict.fromkeys(OUTPUT_KEYS, os.path.join(cwd, f"outputs/{now:%Y-%m-%d/%H-%M-%S}"))
    values = {}
    for key in (key or "now" for key in LAUNCH_CALL.findall(repr([composed.tree, composed.search]))):
        if key != "now" and HydraConfig.initialized():  # `sweeps.sweep` was called from a Hydra application
            found = OmegaConf.select(HydraConfig.get(), key)  # type: ignore[arg-type]
            known[key] = OmegaConf.to_container(found) if OmegaConf.is_config(found) else found
        if key not in known:
            offered = ", ".join(name for name in known if name != "now")
            raise SettingError(f"${{hydra:{key}}} has no value in a sweep. Write it out, or use one of: {offered}.")
        values[key] = known[key]
    return values


def constant_values(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the time and the directories with constants, so that a sweep's name does not depend on them."""
    constants = {"now": "2001-01-01T01:01:01+00:00", "runtime.cwd": "/"} | dict.fromkeys(OUTPUT_KEYS, "/outputs")
    return {key: constants.get(key, value) for key, value in values.items()}


def kept_values(values: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The values that a sweep has stored, but for a directory that has gone, as when the project was moved."""
    kept = values | stored
    for key in values.keys() & {"runtime.cwd", *OUTPUT_KEYS}:
        kept[key] = located(kept[key]) if os.path.isdir(located(kept[key])) else values[key]
    return kept


def pinned(tree: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A copy of the tree whose interpolations read these values, instead of the clock and Hydra's state."""
    OmegaConf.register_new_resolver("sweeps.now", _format_time, replace=True)

    def reference(call: re.Match[str]) -> str:
        return f"${{{NODE}.{call[1].replace('.', '_')}}}" if call[1] else f"${{sweeps.now:${{{NODE}.now}},"

    redirected = keys.map_texts(tree, lambda text: LAUNCH_CALL.sub(reference, text))
    return redirected | {NODE: {key.replace(".", "_"): value for key, value in values.items()}}


def _format_time(time: str, pattern: str) -> str:
    return datetime.fromisoformat(time).strftime(pattern)
