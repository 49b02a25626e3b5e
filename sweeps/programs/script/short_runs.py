"""Short runs of a script outside any trial: to see its options, to draft a space, and for `debug=true`."""

import contextlib
import functools
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.config import keys
from sweeps.config.first_attempts import VALIDATION_NAME, ScriptDraft, script_draft
from sweeps.errors import SweepError
from sweeps.programs.failures import Unreported
from sweeps.programs.own_loop.arrival import Arrival
from sweeps.programs.own_loop.curve import Curve
from sweeps.programs.own_loop.invocation import Invocation
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.options import Option, by_name, plain_name
from sweeps.programs.script.process import ScriptProcess
from sweeps.programs.script.starting import Start, throwaway
from sweeps.redaction import redact
from trainables.errors import SettingError
from trainables.probe.sweeps_probe import DESCRIBE_VARIABLE, DESCRIBE_WORD
from trainables.settings import Objective
from trainables.training.spec import Callbacks

IDLE_SECONDS = 15
"""A script that has imported nothing for this long is past its parser, or has none."""
DRAFT_SECONDS = 120
DEBUG_REPORTS = 3
OFFLINE = {"WANDB_MODE": "disabled"}
"""A short run is no experiment, so it makes no run in W&B."""


@dataclass(frozen=True)
class Description:
    """A script's options by plain name. If it `is_complete`, the script refuses every other one."""

    options: dict[str, Option]
    is_complete: bool


class ShortListener(Listener):
    """Also keeps what the parsers have said, and when the probe last spoke."""

    def __init__(self, folder: Path, objectives: tuple[Objective, ...]) -> None:
        patterns = {one.metric: one.pattern for one in objectives if one.pattern}
        curve = Curve(folder, objectives[0], Callbacks())
        super().__init__(curve, [one.metric for one in objectives], folder / "output.log", patterns)
        self.parsers: list[dict[str, Any]] = []
        self.has_logged = False
        self.told_at = time.monotonic()

    def told(self, message: dict[str, Any]) -> None:
        self.told_at = time.monotonic()
        self.has_logged = self.has_logged or message["kind"] in ("log", "numbers")
        if message["kind"] == "parsed":
            self.parsers.append(message)
        super().told(message)


@contextlib.contextmanager
def _short_run(
    program: Mapping[str, Any], code: str, objectives: tuple[Objective, ...]
) -> Iterator[tuple[Start, ShortListener]]:
    with throwaway(program, code) as start, tempfile.TemporaryDirectory() as folder:
        yield start, ShortListener(Path(folder), objectives)


def _follow(
    start: Start, words: list[str], variables: dict[str, str], listener: Listener, is_done: Callable[[], Any]
) -> int | None:
    """Run the words until `is_done`, or to their end. Returns the exit status in that case."""

    def spawn(of_probe: dict[str, str]) -> Any:
        return start.spawn(words, of_probe | variables)

    with contextlib.closing(ScriptProcess(spawn, listener)) as process:
        while (status := process.exit_code) is None and not is_done():
            process.answer(goes_on=True)
            process.read(0.05)
            listener.release()
        process.drain()
    return status


def describe(program: Mapping[str, Any], code: str, objective: Objective, wanted: set[str]) -> Description:
    """Start the script, and end it once its parser has shown its options. It may have none that the probe knows.

    A parser that lets unknown words pass may be followed by another, so it runs until it has the `wanted` names.
    """
    # Which keys Hydra's settings have depends on the groups that are chosen.
    parsers = _parsers(program, code, objective, wanted, {} if program["args_style"] == "hydra" else None)
    # An argument of a first parser, such as `--config`, may set the options and the defaults of the next.
    of_words = [one for one in parsers if one["parser"] != "wandb"]
    if set(map(plain_name, keys.flatten(program["args"]))) & _options_of(of_words[:-1]).keys():
        parsers = _parsers(program, code, objective, wanted, _options_of(parsers))
    return Description(_options_of(parsers), len(parsers) == 1 and parsers[0].get("is_strict", False))


def _parsers(
    program: Mapping[str, Any], code: str, objective: Objective, wanted: set[str], options: dict[str, Option] | None
) -> list[dict[str, Any]]:
    """What each parser says in one start of the script. It gets its `args` if there are `options` to spell them."""
    with _short_run(program, code, (objective,)) as (start, listener):

        def is_done() -> bool:
            has_trained = listener.has_logged or listener.heard_count > 0
            has_all = wanted <= _options_of(listener.parsers).keys()
            return has_trained or has_all or time.monotonic() > listener.told_at + IDLE_SECONDS

        words = start.invocation.words([]) if options is None else start.invocation.command(options)
        with contextlib.suppress(Unreported):
            _follow(start, [*words, DESCRIBE_WORD], OFFLINE | {DESCRIBE_VARIABLE: "1"}, listener, is_done)
    return listener.parsers


def _options_of(parsers: list[dict[str, Any]]) -> dict[str, Option]:
    """Later parsers win. W&B's config is often a copy of a parser's results, so it comes last."""
    ordered = sorted(parsers, key=lambda message: message["parser"] != "wandb")
    return functools.reduce(dict.__or__, (by_name(one["options"], one["parser"]) for one in ordered), {})


def draft(path: Path) -> ScriptDraft:
    """Run a script with its own defaults until it has validated, and draft a space for it."""
    program: dict[str, Any] = {"script": [path.name], "args": {}, "args_style": "argparse", "seed_arg": None}
    unheard = Objective(metric="(none)", mode="min")
    options = describe(program, str(path.parent), unheard, {unheard.metric}).options
    required = list(dict.fromkeys(option.dest for option in options.values() if option.required))
    deadline = time.monotonic() + DRAFT_SECONDS
    with _short_run(program, str(path.parent), (unheard,)) as (start, listener):

        def is_done() -> bool:
            return any(map(VALIDATION_NAME.fullmatch, listener.names)) or time.monotonic() > deadline

        status = _follow(start, start.invocation.words([]), OFFLINE, listener, is_done)
    defaults = {option.dest: option.default for option in options.values()}
    style = "hydra" if any(option.parser == "hydra" for option in options.values()) else None
    ending = listener.last_lines.splitlines()[-1:] if status else []
    return script_draft(path, style, defaults, required, listener.names, "".join(ending))


def debug(
    program: Mapping[str, Any], code: str, options: Mapping[str, Option], objectives: tuple[Objective, ...]
) -> None:
    """Run the baseline to its first reports, and show what it was given, what it said and what it wrote."""
    with _short_run(program, code, objectives) as (start, listener):
        invocation: Invocation = start.invocation
        listener.arrival = Arrival(invocation.args)
        words = invocation.command(options)
        print(f"The command: {redact(shlex.join(redact(words)))}", flush=True)
        try:
            status = _follow(start, words, OFFLINE, listener, lambda: listener.heard_count >= DEBUG_REPORTS)
        except Unreported as error:
            raise SettingError(str(error)) from None
        written = start.written()
    _show_values(listener.arrival)
    for report in listener.curve.reports[:DEBUG_REPORTS]:
        numbers = " ".join(f"{name}={value:.6g}" for name, value in report["metrics"].items())
        print(redact(f"Report {report['step']}, from {listener.curve.source}: {numbers}"))
    print(redact(f"Files written: {', '.join(written) or 'none'}."))
    if status:
        raise SweepError(f"The script exited with status {status}.", listener.last_lines)
    if not listener.curve.reports:
        raise SettingError(str(listener.unreported()))
    print("Nothing was recorded. Drop debug=true to run the sweep.")


def _show_values(arrival: Arrival) -> None:
    for name, value in arrival.given.items():
        fate = "was passed, but no parser was seen to take it"
        for parsed, option in arrival.found(name)[:1]:
            fate = f"arrived in {parsed.parser} as {option.dest}={redact(parsed.values[option.dest], name)!r}"
        print(redact(f"  args.{name}={redact(value, name)!r} {fate}"))
