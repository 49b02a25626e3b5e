"""Answers to what people try first. Each refusal holds the few lines of a space that would work."""

import inspect
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, QuotedString, RangeSweep
from hydra.errors import HydraException

from sweeps.config import keys
from trainables.directions import known_mode
from trainables.errors import SettingError

UNKNOWN = "???"
"""A space is refused until each such value is filled in."""
RATE_NAME = re.compile(r"(.*[_.])?(lr|learning_rate)")
VALIDATION_NAME = re.compile(r"(.*[_/ ])?(val|valid|validation|eval|dev)[_/ ].+", re.I)
METRIC_NAME = re.compile(r"""\b((?:val|valid|eval)[_/]\w+)(?:['"]?\s?[=:]\s?[{%]|['"][,:])""")
"""A validation metric, where a function formats or logs it."""
REPORTING = "Each validation must be logged, or print a line such as `val_acc=0.93`. See docs/scripts.md."
MOST_ARGUMENTS = 12
MOST_CHOICES = 200
WIDEST_RATIO = 1.25
WANDB_SAMPLERS = {"bayes": "tpe", "random": "random", "grid": "grid"}
WANDB_STYLES = {
    "${args}": "equals",
    "${args_no_hyphens}": "hydra",
    "${args_no_boolean_flags}": "argparse",
    "${args_no_equals}": "argparse",
}
OPTUNA_SAMPLERS = {"TPESampler": "tpe", "RandomSampler": "random", "GridSampler": "grid"}


class ScriptGivenAsSpace(SettingError):
    """`space=train.py`. Whoever can run the script at `path` answers with a draft."""

    def __init__(self, path: Path) -> None:
        super().__init__(_is_code(path), "space")
        self.path = path


def _is_code(path: Path) -> str:
    return f"{path.name} is code, and a space is a YAML file that names it."


def _refusal(cause: str, space: dict[str, Any], advice: str = REPORTING) -> SettingError:
    lines = textwrap.indent(_as_yaml(space), "    ")
    return SettingError(f"{cause} Save this beside it as sweep.yaml, and run that:\n\n{lines}\n{advice}")


def _as_yaml(space: dict[str, Any]) -> str:
    given = {key: value for key, value in space.items() if value}
    return yaml.safe_dump(given, sort_keys=False, default_flow_style=None)


@dataclass(frozen=True)
class ScriptDraft:
    """A space for the script at `path`, and what its author should know about it."""

    path: Path
    space: dict[str, Any]
    advice: str

    def refusal(self) -> SettingError:
        """Offer the draft to a command that took the script for a space."""
        return _refusal(_is_code(self.path), self.space, self.advice)

    def as_file(self) -> str:
        """Return the draft as YAML, with the advice in comments."""
        text = f"A draft for {self.path.name}. Save it beside that as sweep.yaml, and run that. {self.advice}"
        return "".join(f"# {line}\n" for line in textwrap.wrap(text, 100)) + _as_yaml(self.space)


def _draft(defaults: Mapping[str, Any], metrics: Sequence[str]) -> dict[str, Any]:
    """The arguments that are numbers, a range for one of them, and one of the `metrics` as the objective."""
    args = {name: value for name, value in defaults.items() if type(value) in (int, float)}
    tunable = [name for name, value in args.items() if value > 0 and name != "seed"]
    tunable.sort(key=lambda name: (not RATE_NAME.fullmatch(name), isinstance(args[name], int)))
    search = {f"args.{name}": _around(args[name]) for name in tunable[:1]}
    if len(args) > MOST_ARGUMENTS:
        args = {name: value for name, value in args.items() if name in (*tunable[:1], "seed")}
    scores = [name for name in metrics if VALIDATION_NAME.fullmatch(name) and known_mode(name)]
    # Whoever measures an accuracy beside the loss is usually after the accuracy.
    metric = min(scores, key=lambda name: "loss" in name.lower(), default=None)
    objective = {"metric": metric, "mode": known_mode(metric)} if metric else {"metric": UNKNOWN, "mode": UNKNOWN}
    return {"args": args, "objective": objective, "search": search}


def _around(value: float) -> Any:
    if isinstance(value, int):
        return sorted({max(1, value // 2), value, 2 * value})
    return {"low": float(f"{value / 10:.3g}"), "high": float(f"{value * 10:.3g}"), "log": True}


def refuse_python_file(path: Path) -> None:
    """For `space=train.py`."""
    if path.suffix != ".py":
        return
    if task := re.search(r"^class (\w+)\((?:trainables\.)?Task\)", path.read_text(errors="replace"), re.M):
        space = {"task": {"_target_": f"{path.stem}.{task[1]}"}, "search": {"train.lr": [1e-4, 1e-3, 1e-2]}}
        raise _refusal(_is_code(path), space, "See docs/tasks.md.")
    raise ScriptGivenAsSpace(path)


def script_draft(
    path: Path,
    style: str | None,
    defaults: Mapping[str, Any],
    required: Sequence[str],
    metrics: Sequence[str],
    error: str,
) -> ScriptDraft:
    """Draft a script's space, from the arguments and the `metrics` that a short run of it has shown.

    `error` is its last line, if it crashed.
    """
    space: dict[str, Any] = {"script": path.name, "args_style": style}
    space |= _draft(defaults, metrics)
    space["args"] |= dict.fromkeys(required, UNKNOWN)
    seen = f"A short run gave numbers for: {', '.join(metrics)}." if metrics else "A short run gave no named number."
    if error:
        seen += f" It ended with: {error}"
    if not space["search"]:
        seen += " It showed no argument with a number for its default, so add the ranges to `search` yourself."
    return ScriptDraft(path, space, f"{seen} {REPORTING}" if space["objective"]["metric"] == UNKNOWN else seen)


def refuse_own_loop_as_task(target: str, found: Any) -> None:
    """For a `task._target_` that names a function or a LightningModule."""
    is_lightning = isinstance(found, type) and any(base.__name__ == "LightningModule" for base in found.__mro__)
    if not (is_lightning or inspect.isfunction(found)):
        return
    parameters = inspect.signature(found).parameters.values()
    file = Path(inspect.getfile(found))
    metrics = METRIC_NAME.findall(file.read_text()) if file.is_file() else []
    guessed = _draft({one.name: one.default for one in parameters}, metrics)
    if not is_lightning:
        required = [one for one in parameters if one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD]
        guessed["args"] |= {one.name: UNKNOWN for one in required}
        raise _refusal(f"{target} is a function, and no trainables.Task.", {"function": target} | guessed)
    advice = (
        f"Then add this function to {file.name}. See docs/scripts.md.\n\n"
        "    def fit(**args):\n"
        "        trainer = trainables.attach(lightning.Trainer(max_epochs=10))\n"
        f"        trainer.fit({found.__name__}(**args), train_loader, val_loader)"
    )
    space = {"function": f"{found.__module__}.fit"} | guessed
    raise _refusal(f"{target} is a LightningModule, which is swept with its own Trainer.", space, advice)


def refuse_foreign_sweep(content: Mapping[str, Any], path: Path) -> None:
    """For a sweep file of Weights & Biases, or of Hydra's Optuna sweeper."""
    if isinstance(content.get("parameters"), dict) and content.keys() & {"program", "method", "metric"}:
        raise _from_wandb(content, path)
    if isinstance(sweeper := keys.get(content, "hydra.sweeper"), dict) and sweeper.keys() & {"params", "search_space"}:
        raise _from_optuna_sweeper(content, sweeper, path)


def _from_wandb(content: Mapping[str, Any], path: Path) -> SettingError:
    metric = content["metric"] if isinstance(content.get("metric"), dict) else {}
    args: dict[str, Any] = {}
    search: dict[str, Any] = {}
    _convert(content["parameters"], "", args, search)
    space = _wandb_command(content) | {
        "args": args,
        "objective": {
            "metric": metric.get("name", UNKNOWN),
            "mode": "max" if metric.get("goal") == "maximize" else "min",
        },
        "search": search,
        "sampler": WANDB_SAMPLERS.get(str(content.get("method"))),
        "trials": content.get("run_cap"),
    }
    advice = (
        "The script gets its values as arguments and in wandb.config, and wandb.log is heard. The values of a list are "
        "equally likely, and a normal distribution becomes the range of two standard deviations."
    )
    return _refusal(f"{path.name} is a sweep file of Weights & Biases.", space, advice)


def _wandb_command(content: Mapping[str, Any]) -> dict[str, Any]:
    """The `script` or `command`, and the `args_style`, that start what W&B's agent would."""
    program = str(content.get("program", UNKNOWN))
    written = list(map(str, content.get("command") or ["${interpreter}", "${program}", "${args}"]))
    style = next((WANDB_STYLES[word] for word in written if word in WANDB_STYLES), "equals")
    words = [word for word in written if word not in ("${env}", *WANDB_STYLES)]
    words = [word.replace("${program}", program).replace("${interpreter}", "python") for word in words]
    words = [re.sub(r"\$\{envvar:(\w+)\}", r"${oc.env:\1}", word) for word in words]
    if any(word.startswith("${args_json") for word in words):
        words = [UNKNOWN]  # no style passes the values as JSON
    if len(words) > 1 and words[0] in ("python", "python3") and (words[1].endswith(".py") or words[1] == UNKNOWN):
        return {"script": words[1:] if words[2:] else words[1], "args_style": style}
    return {"command": UNKNOWN if UNKNOWN in words else words, "args_style": style}


def _convert(parameters: Mapping[str, Any], prefix: str, args: dict[str, Any], search: dict[str, Any]) -> None:
    for name, written in parameters.items():
        key = f"{prefix}{name}"
        if not isinstance(written, dict) or "value" in written:
            keys.put(args, key, written["value"] if isinstance(written, dict) else written)
        elif isinstance(written.get("parameters"), dict):
            _convert(written["parameters"], f"{key}.", args, search)
        else:
            search[f"args.{key}"] = written.get("values") or _wandb_range(written)


def _wandb_range(written: Mapping[str, Any]) -> Any:
    kind = str(written.get("distribution", ""))
    try:
        if "normal" in kind:  # two standard deviations hold most of it
            reach = 2.0 * written.get("sigma", 1.0)
            ends = [written.get("mu", 0.0) - reach, written.get("mu", 0.0) + reach]
        else:
            ends = [written["min"], written["max"]]
        if "log" in kind and not kind.endswith("_values"):  # the ends are exponents
            ends = sorted(float(f"{math.exp(-end if 'inv' in kind else end):.3g}") for end in ends)
        if kind.startswith("q_"):
            return _multiples(ends[0], ends[1], written.get("q", 1), "log" in kind)
        if kind not in ("", "int_uniform"):
            ends = list(map(float, ends))
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return UNKNOWN
    return {"low": ends[0], "high": ends[1]} | ({"log": True} if "log" in kind else {})


def _multiples(low: float, high: float, unit: float, is_log: bool) -> Any:
    """The range of what W&B draws between two ends and then rounds to a multiple of `unit`."""
    first = round(low / unit)
    last = round(high / unit)
    if not is_log:
        return {"low": round(first * unit, 12), "high": round(last * unit, 12), "step": unit}
    first = max(first, 1)
    if unit == 1:
        return {"low": first, "high": last, "log": True}
    # A list's values are equally likely, so they are spaced as a log scale would draw them.
    steps = max(1, math.ceil(math.log(last / first, min(1 + 1 / first, WIDEST_RATIO))))
    steps = min(steps, MOST_CHOICES)
    counts = sorted({round(first * (last / first) ** (index / steps)) for index in range(steps + 1)})
    return [round(count * unit, 12) for count in counts]


def _from_optuna_sweeper(content: Mapping[str, Any], sweeper: Mapping[str, Any], path: Path) -> SettingError:
    args: dict[str, Any] = {}
    search = {f"args.{name}": _optuna_range(one) for name, one in (sweeper.get("search_space") or {}).items()}
    for name, written in (sweeper.get("params") or {}).items():
        try:
            value = OverridesParser.create().parse_override(f"name={written}").value()
        except HydraException:
            value = UNKNOWN
        if isinstance(value, ChoiceSweep | RangeSweep | IntervalSweep):
            search[f"args.{name}"] = _hydra_range(value)
        else:
            args[name] = _unquoted(value)
    directions = sweeper.get("direction", "minimize")
    modes = [str(one)[:3].lower() for one in (directions if isinstance(directions, list) else [directions])]
    objectives = [{"metric": content.get("optimized_metric", UNKNOWN), "mode": mode} for mode in modes]
    space = {
        "script": UNKNOWN,
        "args_style": "hydra",
        "args": args,
        "objective": objectives if len(objectives) > 1 else objectives[0],
        "search": search,
        "sampler": OPTUNA_SAMPLERS.get(str(keys.get(sweeper, "sampler._target_")).rpartition(".")[2]),
        "trials": sweeper.get("n_trials"),
    }
    advice = f"What the script's main function returns is not read. {REPORTING}"
    return _refusal(f"{path.name} is a file for Hydra's Optuna sweeper.", space, advice)


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unquoted, value))
    return value.text if isinstance(value, QuotedString) else value


def _hydra_range(sweep: ChoiceSweep | RangeSweep | IntervalSweep) -> Any:
    if isinstance(sweep, ChoiceSweep):
        return _unquoted(sweep.list)
    if isinstance(sweep, RangeSweep):  # the Optuna sweeper includes the end
        return _optuna_range({"low": sweep.start, "high": sweep.stop, "step": sweep.step})
    return _optuna_range({"low": sweep.start, "high": sweep.end, "log": "log" in sweep.tags})


def _optuna_range(written: Mapping[str, Any]) -> Any:
    if "choices" in written:
        return written["choices"]
    found = {name: written[name] for name in ("low", "high", "step") if written.get(name) is not None}
    if written.get("type") == "float":
        found = {name: float(value) for name, value in found.items()}
    if step := found.get("step"):
        found["high"] = round(found["low"] + int((found["high"] - found["low"]) / step + 1e-9) * step, 12)
    return found | ({"log": True} if written.get("log") else {})
