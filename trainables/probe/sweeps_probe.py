"""Tell the sweep what a script gives to its loggers, and what its argument parser returned.

This file runs in the script's own Python, which may be 3.8 and hold neither this project nor torch. So it needs only
the standard library, and wraps another library's functions only once the script has imported it.

Each message is a line of JSON, whose `kind` is one of these:

    log        `trainables.log` was given `numbers`, and waits for an answer
    present    a `source` of numbers is in use
    numbers    a `source` was given `numbers`, perhaps with a `step` and the name of a `writer`
    parsed     a `parser` with these `options` got `words`, and returned `values`
    handed_on  the script has read the `words` that its parser did not know
    validation an attached model is about to be validated, or trains again; it asks whether to write the last weights
    pulse      `attach` is still at work, and waits for an answer
    importing  the script is still starting; only sent while it is being described
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import importlib
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from typing import Any

CHANNEL_VARIABLE = "TRAINABLES_CHANNEL"
"""Names a folder with the named pipes `reports`, `answers` and `others`, and the trial's `values.json`."""
SILENT_VARIABLE = "TRAINABLES_SILENT"
"""Set in a process that has turned out to be a rank other than 0."""
DESCRIBE_VARIABLE = "TRAINABLES_DESCRIBE"
"""Set if the script is only started to show its options."""
DESCRIBE_WORD = "--sweeps-describe"
"""Such a script gets this word. A parser that is given it is one that reads the command line."""
WANDB_VARIABLE = "WANDB_SWEEP_PARAM_PATH"
GO_ON = b"go on\n"
STOP = b"stop\n"
DEEPEST = 8
"""Nested settings are followed this far."""

_busy: set[tuple[int, str]] = set()
"""Which threads are inside which library, so that a call that the library makes itself is not heard again."""
_parsed: dict[str, Any] = {}
"""What this process's parsers have returned."""


# The channel


def speaks() -> bool:
    """Whether this process is rank 0, or the only one. Lightning's launcher sets only the local rank."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"
    return SILENT_VARIABLE not in os.environ and rank in ("0", "-1")


def send(message: dict[str, Any], asks: bool = False) -> bool:
    """Write a message to the sweep. If it `asks`, wait for the answer. Returns whether the run goes on."""
    channel = os.environ.get(CHANNEL_VARIABLE)
    if not channel or not speaks():
        return True
    import fcntl
    import json

    with contextlib.ExitStack() as stack:
        lock = os.open(channel, os.O_RDONLY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the lock
        with open(_open_pipe(channel, "reports"), "w", encoding="utf-8") as reports:
            reports.write(json.dumps(message) + "\n")
        if not asks:
            return True
        with open(os.path.join(channel, "answers"), "rb", buffering=0) as answers:
            return answers.readline() == GO_ON


def _open_pipe(channel: str, name: str) -> int:
    """Open a named pipe for writing. This fails, where it would otherwise wait, if the sweep is gone."""
    descriptor = os.open(os.path.join(channel, name), os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The numbers, one-element tensors and arrays among the values. A nested name is written `outer/inner`."""
    found: dict[str, float] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found.update(numbers_in(value, f"{prefix}{name}/"))
        elif not isinstance(value, bool):
            with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
                found[f"{prefix}{name}"] = float(value.item() if hasattr(value, "item") else value)
    return found


def _send_numbers(source: str, values: Mapping[Any, Any], step: Any = None, writer: str = "") -> None:
    numbers = numbers_in(values)
    if numbers:
        step = numbers_in({"step": step}).get("step")
        send({"kind": "numbers", "source": source, "numbers": numbers, "step": step, "writer": writer})


def _announce(source: str) -> None:
    send({"kind": "present", "source": source})


# Wrapping


def _watch(owner: Any, name: str, library: str, before: Any = None, after: Any = None) -> None:
    """Call `before` and `after` with the arguments of each call of `owner.name`. Their errors are dropped."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def watched(*args: Any, **named: Any) -> Any:
        key = (_thread.get_ident(), library)
        if key in _busy:
            return original(*args, **named)
        if library:
            _busy.add(key)
        try:
            _quietly(before, *args, **named)
            result = original(*args, **named)
            _quietly(after, *args, **named)
            return result
        finally:
            _busy.discard(key)

    setattr(owner, name, watched)


def _quietly(function: Callable[..., Any] | None, /, *args: Any, **named: Any) -> None:
    if function is not None:
        with contextlib.suppress(Exception):
            function(*args, **named)


class _Finder:
    """Runs a hook on each module in `HOOKS`, as soon as that module has been executed."""

    def __init__(self) -> None:
        self._finding: set[str] = set()
        self._told_at = 0.0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if _is_described() and time.monotonic() > self._told_at + 1:
            self._told_at = time.monotonic()
            _quietly(send, {"kind": "importing"})
        if name not in HOOKS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            specs = (one.find_spec(name, path, target) for one in sys.meta_path if hasattr(one, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, HOOKS[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: Callable[[Any], None]) -> None:
        self._loader = loader
        self._hook = hook

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _quietly(self._hook, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def install() -> None:
    """Begin to listen in this process."""
    if CHANNEL_VARIABLE not in os.environ:
        return
    if not speaks():
        _quietly(_fall_silent)
    sys.meta_path.insert(0, _Finder())
    _lend_terminal()
    for name in HOOKS.keys() & sys.modules.keys():
        _quietly(HOOKS[name], sys.modules[name])


def _lend_terminal() -> None:
    """Let a script that asks for the size of its output, which is a pipe, have that of its input's terminal."""
    original = os.get_terminal_size

    def get_terminal_size(descriptor: int = 1, /) -> os.terminal_size:
        return original(descriptor if os.isatty(descriptor) else 0)

    os.get_terminal_size = get_terminal_size


# One voice


def _fall_silent() -> None:
    """Send no more messages, and print into the pipe whose lines are kept but not read."""
    os.environ[SILENT_VARIABLE] = "1"
    sys.stdout.flush()
    others = _open_pipe(os.environ[CHANNEL_VARIABLE], "others")
    for descriptor in (1, 2):
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.dup2(others, descriptor)
    os.close(others)


def _hook_spawn(module: Any) -> None:
    def started(function: Any, index: int, *_: Any, **__: Any) -> None:
        if index:
            _fall_silent()

    _watch(module, "_wrap", "", before=started)


def _hook_process_group(module: Any) -> None:
    def joined(*_: Any, **__: Any) -> None:
        if module.get_rank():
            _fall_silent()

    _watch(module, "init_process_group", "", after=joined)


# Loggers


def _hook_wandb(module: Any) -> None:
    def logged(data: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> None:
        _send_numbers("wandb", data, step)

    original = module.init

    @functools.wraps(original)
    def init(*args: Any, **named: Any) -> Any:
        _quietly(_configure_wandb, named.get("config"))
        run = original(*args, **named)
        _quietly(_announce, "wandb")
        # A disabled run has a `log` of its own, and `wandb.log` is bound anew by each `init`.
        _quietly(_watch, run, "log", "wandb", before=logged)
        _watch(module, "log", "wandb", before=logged)
        return run

    module.init = init


def _configure_wandb(config: Any) -> None:
    """Write the trial's values where `wandb.init` reads those of a sweep. `config` has the script's own."""
    import json

    own = _plain(config)
    own = own if isinstance(own, dict) else {}
    with open(os.path.join(os.environ[CHANNEL_VARIABLE], "values.json"), encoding="utf-8") as file:
        given = json.load(file)
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = key.lstrip("+-").replace("-", "_")
        if name in _parsed and ("." in name or _parsed[name] != value):
            continue  # the script has its parser's form of this value, which must not be replaced
        *parents, last = [key] if key in own else key.split(".")
        holder = values
        for depth, parent in enumerate(parents):
            holder = holder.setdefault(parent, {} if depth else own.get(parent) or {})
        holder[last] = value
    with open(os.environ[WANDB_VARIABLE], "w", encoding="utf-8") as file:
        entries = {name: {"value": value} for name, value in values.items()}
        text = importlib.import_module("yaml").safe_dump({"wandb_version": 1, **entries})
        file.write(text)
    defaults = {"_wandb": None, **_flat(own)}  # every config has that key, so even an empty one shows
    options = [{"dest": name, "default": value, "action": "config"} for name, value in defaults.items()]
    message = {"kind": "parsed", "parser": "wandb", "options": options, "words": [], "file": text}
    send({**message, "values": _flat({**own, **values})})


def _hook_tensorboard(module: Any) -> None:
    def name_of(writer: Any) -> str:
        return os.path.basename(os.path.normpath(getattr(writer, "log_dir", None) or writer.logdir or ""))

    def scalar(writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
        _send_numbers("tensorboard", {tag: scalar_value}, global_step, name_of(writer))

    def scalars(writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
        _send_numbers("tensorboard", {main_tag: tag_scalar_dict}, global_step, name_of(writer))

    _watch(module.SummaryWriter, "__init__", "", after=lambda *_, **__: _announce("tensorboard"))
    _watch(module.SummaryWriter, "add_scalar", "tensorboard", before=scalar)
    _watch(module.SummaryWriter, "add_scalars", "tensorboard", before=scalars)


def _hook_mlflow(module: Any) -> None:
    def metric(key: str, value: Any, step: Any = None, *_: Any, **__: Any) -> None:
        _send_numbers("mlflow", {key: value}, step)

    def metrics(metrics: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> None:
        _send_numbers("mlflow", metrics, step)

    def by_client(
        client: Any, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, *_: Any, **__: Any
    ) -> None:
        metric(key, value, step)

    _announce("mlflow")
    _watch(module, "log_metric", "mlflow", before=metric)
    _watch(module, "log_metrics", "mlflow", before=metrics)
    _watch(module.MlflowClient, "log_metric", "mlflow", before=by_client)


# Trainers. `trainables.attach` uses the same two classes, and then the probe leaves the reporting to it.


class LightningEvents:
    """Finds the reports among the hooks of Lightning's Trainer: one for each validation during `fit`."""

    def __init__(self) -> None:
        self._has_trained = False
        self._has_validated = False
        self._names: set[str] = set()

    def report_at(self, hook: str, trainer: Any) -> dict[str, Any]:
        """What to report once this hook has run, if anything."""
        if hook not in ("on_validation_end", "on_train_epoch_end", "on_test_end") or trainer.sanity_checking:
            return {}
        metrics = dict(trainer.callback_metrics)
        if trainer.state.fn != "fit":
            # This may be the test set under the validation's names, so only new names count.
            return {name: value for name, value in metrics.items() if self._has_trained and name not in self._names}
        self._has_trained = True
        if hook == "on_validation_end" and trainer.is_last_batch:
            self._has_validated = True  # the module may log more at the end of the epoch
            return {}
        if hook == "on_train_epoch_end" and trainer.enable_validation and not self._has_validated:
            return {}
        self._has_validated = False
        self._names.update(metrics)
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        share = 1 if hook == "on_train_epoch_end" else batches / trainer.num_training_batches
        return {**metrics, "step": trainer.global_step, "epoch": trainer.current_epoch + share}


class TransformersEvents:
    """Finds the reports among the events of transformers' Trainer: one for each evaluation during `train`."""

    def __init__(self) -> None:
        self._unreported: dict[str, Any] = {}
        self._names: set[str] = set()
        self.is_training = False

    def report_at(self, event: str, state: Any, metrics: Mapping[str, Any] | None) -> dict[str, Any]:
        """What to report once this event has been handled, if anything."""
        if event in ("on_train_begin", "on_train_end"):
            self.is_training = event == "on_train_begin"
        if event == "on_evaluate" and metrics and self.is_training:
            self._names.update(metrics)
            self._unreported.update(metrics, step=state.global_step)
        elif event == "on_evaluate" and metrics and state.global_step:
            # This may be the test set under the validation's names, so only new names count.
            new = {name: value for name, value in metrics.items() if name not in self._names}
            self._names.update(metrics)
            return {**new, "step": state.global_step} if new else {}
        elif event in ("on_save", "on_step_begin", "on_train_end"):
            # By now, every evaluation set has been scored and the checkpoint is written.
            report = self._unreported
            self._unreported = {}
            return report
        return {}


def _report_for(owner: Any, report: Mapping[str, Any]) -> None:
    if report and not any(getattr(one, "reports_to_sweep", False) for one in owner.callbacks):
        _send_numbers("trainer", report)


def _hook_lightning(module: Any) -> None:
    def called(trainer: Any, hook: str, *_: Any, monitoring_callbacks: bool | None = None, **__: Any) -> None:
        if hook == "on_fit_start":
            _announce("trainer")
        if monitoring_callbacks is not False:  # the end of an epoch comes twice, and the second time is the last
            _report_for(trainer, events.report_at(hook, trainer))

    events = LightningEvents()
    _watch(module, "_call_callback_hooks", "", after=called)


def _hook_transformers(module: Any) -> None:
    def called(handler: Any, event: str, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if event == "on_init_end":
            _announce("trainer")
        _report_for(handler, events.report_at(event, state, metrics))

    events = TransformersEvents()
    _watch(module.CallbackHandler, "call_event", "", after=called)


# Parsers


def _is_described() -> bool:
    return DESCRIBE_VARIABLE in os.environ


def _hook_optimizer(module: Any) -> None:
    """A script that builds an optimiser has read its arguments, so there is nothing more to describe."""
    if _is_described():
        _watch(module.Optimizer, "__init__", "", before=lambda *_, **__: os._exit(2))


def _plain(value: Any, depth: int = 0) -> Any:
    """A value as JSON holds it. Settings become a mapping, and any other object its text."""
    if hasattr(type(value), "_member_map_"):  # a member of an enumeration
        return value.value if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if depth < DEEPEST and isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value]
    if hasattr(type(value), "__dataclass_fields__") or type(value).__name__.endswith("Namespace"):
        value = vars(value)
    if depth < DEEPEST and isinstance(value, Mapping):
        return {str(name): _plain(item, depth + 1) for name, item in value.items()}
    return str(value)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        is_nested = isinstance(value, dict) and value
        flat.update(_flat(value, f"{prefix}{name}.") if is_nested else {prefix + name: value})
    return flat


def _tell(parser: str, options: list[dict[str, Any]], words: list[str], values: Mapping[str, Any]) -> None:
    """Send what a parser returned. Each option has the fields of `sweeps.programs.own_loop.options.Option`."""
    plain = {name: _plain(value) for name, value in values.items()}
    _parsed.update(plain)
    send({"kind": "parsed", "parser": parser, "options": options, "words": words, "values": plain})


def _describe(parser: str, options: list[dict[str, Any]], is_strict: bool) -> None:
    """Send a parser's options. A strict one refuses every other word, so the script need go no further."""
    send({"kind": "parsed", "parser": parser, "options": options, "words": [], "values": {}, "is_strict": is_strict})
    if is_strict:
        os._exit(2)


def _switches(option: dict[str, Any], on: list[str], off: list[str]) -> list[dict[str, Any]]:
    pairs = ((on, True), (off, False))
    return [{**option, "flags": flags, "action": "const", "const": const} for flags, const in pairs if flags]


class _Leftovers(list):
    """The words that `parse_known_args` did not know. They have only arrived if the script goes on to read them."""

    def _note(self) -> None:
        _quietly(send, {"kind": "handed_on", "words": list.copy(self)})

    def __iter__(self) -> Iterator[str]:
        self._note()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self._note()
        return super().__getitem__(index)

    def __radd__(self, other: list[str]) -> list[str]:
        return other + list(self)

    def pop(self, index: Any = -1) -> str:
        self._note()
        return super().pop(index)

    def __reduce__(self) -> Any:
        return list, (list(self),)


def _argparse_options(module: Any, parser: Any, words: list[str]) -> list[dict[str, Any]]:
    """The options of a parser, and those of the subcommand that the words name."""
    options: list[dict[str, Any]] = []
    below: list[dict[str, Any]] = []
    command = None
    for action in parser._actions:
        if isinstance(action, module._SubParsersAction):
            command = next((word for word in words if word in action.choices), None)
            if command:
                below = _argparse_options(module, action.choices[command], words[words.index(command) + 1 :])
        elif not isinstance(action, (module._HelpAction, module._VersionAction)):
            options += _argparse_option(module, action)
    return below + [{**option, "ahead_of": command or ""} for option in options]


def _argparse_option(module: Any, action: Any) -> list[dict[str, Any]]:
    flags = list(action.option_strings)
    is_stock = type(action).__module__ == module.__name__
    kinds = {None: "", int: "int", float: "float", bool: "bool", str: "str"}
    option = {"dest": action.dest, "flags": flags, "required": bool(action.required)}
    option["type"] = next((name for kind, name in kinds.items() if is_stock and action.type is kind), "other")
    if action.default is not module.SUPPRESS and not action.required:
        is_text = isinstance(action.default, str) and action.type in (int, float)
        option["default"] = action.type(action.default) if is_text else action.default
        if option["type"] == "other" and not isinstance(action.default, (bool, int, float, str, list, type(None))):
            option["default"] = None  # an object has no word, so the script is left to its default
        option["default"] = _plain(option["default"])
    if type(action).__name__ == "BooleanOptionalAction":
        off = [flag for flag in flags if flag.startswith("--no-") and f"--{flag[5:]}" in flags]
        return _switches(option, [flag for flag in flags if flag not in off], off)
    if isinstance(action, module._StoreConstAction):
        option.update(action="const", const=_plain(action.const))
    elif isinstance(action, module._CountAction):
        option["action"] = "count"
    elif action.nargs == module.REMAINDER:
        option["action"] = "rest"
    elif action.nargs == 0:
        option["action"] = "flag"
    elif isinstance(action, module._AppendAction):
        option["action"] = "append"
    option["takes_list"] = action.nargs not in (None, "?", 0)
    return [option]


def _hook_argparse(module: Any) -> None:
    original = module.ArgumentParser.parse_known_args

    def describe(parser: Any, words: list[str], is_strict: bool) -> None:
        options = _argparse_options(module, parser, words)
        commands = [action for action in parser._actions if isinstance(action, module._SubParsersAction)]
        lacks_command = any(set(action.choices).isdisjoint(words) for action in commands)
        is_open = lacks_command or any(option.get("action") == "rest" for option in options)
        _describe(_parser_name(parser), options, is_strict and not is_open and _parser_name(parser) != "extended")

    def parsed(parser: Any, words: list[str], namespace: Any) -> None:
        _tell(_parser_name(parser), _argparse_options(module, parser, words), words, vars(namespace))

    @functools.wraps(original)
    def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
        key = (_thread.get_ident(), "argparse")
        if key in _busy or getattr(parser, "_is_of_hydra", False):
            return original(parser, args, namespace)
        words = sys.argv[1:] if args is None else list(args)
        is_strict = sys._getframe(1).f_code.co_name == "parse_args" and sys._getframe(1).f_globals is vars(module)
        if DESCRIBE_WORD in words:
            _quietly(describe, parser, words, is_strict)
        _busy.add(key)
        try:
            found, rest = original(parser, words, namespace)
        finally:
            _busy.discard(key)
        if _is_described() or not (words or args is None):  # a library may ask for its own defaults with no words
            return found, rest
        _quietly(parsed, parser, words, found)
        return found, _Leftovers(rest) if rest and not is_strict else rest

    module.ArgumentParser.parse_known_args = parse_known_args


def _parser_name(parser: Any) -> str:
    """A subclass that parses in its own way may take options that it does not list."""
    if hasattr(parser, "parse_args_into_dataclasses"):
        return "HfArgumentParser"
    methods = (type(parser).parse_args, type(parser).parse_known_args)
    return "argparse" if all(method.__module__ == "argparse" for method in methods) else "extended"


def _click_options(command: Any) -> list[dict[str, Any]]:
    options: list[dict[str, Any]] = []
    for parameter in command.params:
        if not parameter.expose_value:
            continue
        is_option = parameter.param_type_name == "option"
        kinds = {"integer": "int", "float": "float", "text": "str", "str": "str"}
        option = {"dest": parameter.name, "flags": list(parameter.opts) if is_option else []}
        option["required"] = bool(parameter.required)
        # Typer's parameters have no type, and a whole number may be the default of a float.
        kind = parameter.type.name if hasattr(parameter, "type") else type(parameter.default).__name__
        option["type"] = "other" if parameter.callback else kinds.get(kind, "other")
        if not parameter.required:
            is_unset = callable(parameter.default) or type(parameter.default).__name__ == "Sentinel"
            option["default"] = None if is_unset else _plain(parameter.default)
        if getattr(parameter, "is_bool_flag", False) and parameter.secondary_opts:
            options += _switches(option, option["flags"], list(parameter.secondary_opts))
            continue
        if getattr(parameter, "is_flag", False):
            option.update(action="const", const=_plain(getattr(parameter, "flag_value", True)))
            if isinstance(option["const"], bool) and option.get("default") is None:
                option["default"] = False
        elif getattr(parameter, "count", False):
            option["action"] = "count"
        elif parameter.multiple:
            option["action"] = "append"
        options.append({**option, "takes_list": parameter.nargs != 1})
    return options


def _hook_click(module: Any) -> None:
    """Typer has its own copy of click."""
    name = module.__name__.partition(".")[0]

    def options_from(command: Any, context: Any, words: list[str]) -> tuple[list[dict[str, Any]], bool]:
        """The options of a command and of the subcommand that the words name, and whether it takes no others."""
        known = command.list_commands(context) if hasattr(command, "list_commands") else ()
        word = next((word for word in words if word in known), None)
        if word is None:
            is_open = known or command.ignore_unknown_options or command.context_settings.get("ignore_unknown_options")
            return _click_options(command), not is_open
        below, is_strict = options_from(command.get_command(context, word), context, words[words.index(word) + 1 :])
        return below + [{**option, "ahead_of": word} for option in _click_options(command)], is_strict

    original = module.Command.parse_args

    @functools.wraps(original)
    def parse_args(command: Any, ctx: Any, args: list[str]) -> Any:
        words = list(args)
        if DESCRIBE_WORD in words:
            _quietly(lambda: _describe(name, *options_from(command, ctx, words)))
        rest = original(command, ctx, args)
        if not _is_described():
            _quietly(lambda: _tell(name, _click_options(command), [w for w in words if w not in rest], ctx.params))
        return rest

    module.Command.parse_args = parse_args


def _tyro_options(target: Any, given: Any, dash: str, prefix: str = "") -> list[dict[str, Any]]:
    """The options that tyro makes of a class or a function. `given` is an instance with other defaults."""
    import dataclasses
    import inspect
    import typing

    hints = typing.get_type_hints(target)
    fields = getattr(target, "__dataclass_fields__", {})
    options: list[dict[str, Any]] = []
    for name, parameter in inspect.signature(target).parameters.items():
        default = parameter.default
        if name in fields and fields[name].default_factory is not dataclasses.MISSING:
            default = fields[name].default_factory()
        default = getattr(given, name, default)
        hint = hints.get(name)
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            options += _tyro_options(hint, default, dash, f"{prefix}{name}.")
            continue
        flag = f"--{prefix}{name}".replace("_", dash)
        option = {"dest": prefix + name, "flags": [flag], "required": default is parameter.empty}
        option["type"] = hint.__name__ if hint in (int, float, str) else "other"
        if not option["required"]:  # tyro goes by the names of an enumeration's members
            option["default"] = default.name if hasattr(type(default), "_member_map_") else _plain(default)
        if hint is bool and isinstance(default, bool):
            options += _switches(option, [flag], [f"--{prefix}no_{name}".replace("_", dash)])
        else:
            options.append({**option, "takes_list": isinstance(default, (list, tuple))})
    return options


def _hook_tyro(module: Any) -> None:
    original = module.cli

    @functools.wraps(original)
    def cli(f: Any, **named: Any) -> Any:
        import inspect

        words = list(sys.argv[1:] if named.get("args") is None else named["args"])
        options: list[dict[str, Any]] = []
        dash = "_" if named.get("use_underscores") else "-"
        _quietly(lambda: options.extend(_tyro_options(f, named.get("default"), dash)))
        if DESCRIBE_WORD in words:
            _quietly(_describe, "tyro", options, False)  # its markers can add names, so it is not known to be strict

        def parsed(values: Any) -> None:
            _tell("tyro", options, [], _flat(_plain(values)))

        if not inspect.isfunction(f):
            result = original(f, **named)
            _quietly(parsed, result[0] if named.get("return_unknown_args") else result)
            return result

        @functools.wraps(f)
        def called(*args: Any, **values: Any) -> Any:
            _quietly(lambda: parsed(inspect.signature(f).bind(*args, **values).arguments))
            return f(*args, **values)

        return original(called, **named)

    module.cli = cli


def _hook_hydra_parser(module: Any) -> None:
    """Hydra's own argparse parser only collects the overrides."""
    original = module.get_args_parser

    @functools.wraps(original)
    def get_args_parser() -> Any:
        sys.argv[:] = [word for word in sys.argv if word != DESCRIBE_WORD]
        parser = original()
        parser._is_of_hydra = True
        return parser

    module.get_args_parser = get_args_parser


def _hook_hydra_job(module: Any) -> None:
    def started(*_: Any, config: Any, **__: Any) -> None:
        tree = module.OmegaConf.to_container(config, resolve=False, enum_to_str=True)
        groups = tree.pop("hydra")["runtime"]["choices"]
        values = _flat(_plain(tree))
        values.update({name: choice for name, choice in groups.items() if not name.startswith("hydra/")})
        options = []
        for name, value in values.items():
            option = {"dest": name, "action": "config", "type": "float" if isinstance(value, float) else ""}
            # An interpolation has no value of its own, and `???` is one that must be given.
            if "${" not in str(value) and value != "???":
                option["default"] = value
            elif _is_described():
                with contextlib.suppress(Exception):
                    option["default"] = _plain(module.OmegaConf.select(config, name, throw_on_missing=True))
            options.append({**option, "required": value == "???"})
        if _is_described():
            _describe("hydra", options, False)
            os._exit(2)
        _tell("hydra", options, [], values)

    _watch(module, "run_job", "", before=started)


HOOKS: dict[str, Callable[[Any], None]] = {
    "argparse": _hook_argparse,
    "click.core": _hook_click,
    "typer._click.core": _hook_click,
    "tyro": _hook_tyro,
    "hydra._internal.utils": _hook_hydra_parser,
    "hydra.core.utils": _hook_hydra_job,
    "wandb": _hook_wandb,
    "torch.utils.tensorboard.writer": _hook_tensorboard,
    "tensorboardX.writer": _hook_tensorboard,
    "mlflow.tracking.fluent": _hook_mlflow,
    "lightning.pytorch.trainer.call": _hook_lightning,
    "pytorch_lightning.trainer.call": _hook_lightning,
    "transformers.trainer_callback": _hook_transformers,
    "torch.multiprocessing.spawn": _hook_spawn,
    "torch.distributed.distributed_c10d": _hook_process_group,
    "torch.optim.optimizer": _hook_optimizer,
}
"""By module: what is wrapped once it has been imported."""
