"""Answers to what people try first. Each refusal holds the few lines of a space that would work."""

import inspect
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sweeps.config import keys
from sweeps.config.code import script_files
from sweeps.config.script_options import read_options
from trainables.errors import SettingError

RATE_NAME = re.compile(r"(.*_)?(lr|learning_rate)")
METRIC_NAME = re.compile(r"""\b((?:val|valid|eval)[_/]\w+)(?:['"]?\s?[=:]\s?[{%]|['"][,:])""")
"""A validation metric, where a script formats or logs it."""
REPORTING = "Each validation must print a line such as `val_acc=0.93`, or call trainables.log. See docs/scripts.md."
WANDB_SAMPLERS = {"bayes": "tpe", "random": "random", "grid": "grid"}


def _refusal(cause: str, space: dict[str, Any], advice: str = REPORTING) -> SettingError:
    text = yaml.safe_dump(
        {key: value for key, value in space.items() if value}, sort_keys=False, default_flow_style=None
    )
    lines = "".join(f"    {line}\n" for line in text.splitlines())
    return SettingError(f"{cause} Save this beside it as sweep.yaml, and run space=sweep.yaml:\n\n{lines}\n{advice}")


def _guesses(defaults: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The arguments that are numbers, an objective that the source names, and a range for the learning rate."""
    args = {name: value for name, value in defaults.items() if type(value) in (int, float)}
    tunable = [name for name, value in args.items() if value > 0 and name != "seed"]
    name = next(filter(RATE_NAME.fullmatch, tunable), next(iter(tunable), "lr"))
    value = args.setdefault(name, 0.001)
    if isinstance(value, int):
        searched: Any = sorted({max(1, value // 2), value, 2 * value})
    else:
        searched = {"low": float(f"{value / 10:.3g}"), "high": float(f"{value * 10:.3g}"), "log": True}
    metric = found[1] if (found := METRIC_NAME.search(source)) else "val_loss"
    return {"args": args, "objective": {"metric": metric}, "search": {f"args.{name}": searched}}


def refuse_python_file(path: Path) -> None:
    """For `space=train.py`."""
    if path.suffix != ".py":
        return
    cause, source = f"{path.name} is code, and a space is a YAML file that names it.", path.read_text(errors="replace")
    if task := re.search(r"^class (\w+)\((?:trainables\.)?Task\)", source, re.M):
        space = {"task": {"_target_": f"{path.stem}.{task[1]}"}, "search": {"train.lr": [1e-4, 1e-3, 1e-2]}}
        raise _refusal(cause, space, "See docs/tasks.md.")
    try:
        options = read_options(script_files(path, path.parent).values())
    except SyntaxError:
        options = {}
    guessed = _guesses({option.dest: option.default for option in options.values()}, source)
    guessed["args"] |= {option.dest: "???" for option in options.values() if option.required}
    raise _refusal(cause, {"script": path.name} | guessed)


def refuse_own_loop_as_task(target: str, found: Any) -> None:
    """For a `task._target_` that names a function or a LightningModule."""
    is_lightning = isinstance(found, type) and any(base.__name__ == "LightningModule" for base in found.__mro__)
    if not (is_lightning or inspect.isfunction(found)):
        return
    parameters = inspect.signature(found).parameters.values()
    file = Path(inspect.getfile(found))
    guessed = _guesses({one.name: one.default for one in parameters}, file.read_text() if file.is_file() else "")
    if not is_lightning:
        required = [one for one in parameters if one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD]
        guessed["args"] |= {one.name: "???" for one in required}
        raise _refusal(f"{target} is a function, and no trainables.Task.", {"function": target} | guessed)
    advice = (
        f"Then add this function to {file.name}. See docs/scripts.md.\n\n"
        "    def fit(**args):\n"
        "        trainer = trainables.attach(lightning.Trainer(max_epochs=10))\n"
        f"        trainer.fit({found.__name__}(**args), train_loader, val_loader)"
    )
    space = {"function": f"{found.__module__}.fit"} | guessed
    raise _refusal(f"{target} is a LightningModule, which is swept with its own Trainer.", space, advice)


def refuse_wandb_sweep(content: Mapping[str, Any], path: Path) -> None:
    """For a sweep file of Weights & Biases."""
    if not (isinstance(content.get("parameters"), dict) and content.keys() & {"program", "method", "metric"}):
        return
    metric = content["metric"] if isinstance(content.get("metric"), dict) else {}
    args: dict[str, Any] = {}
    search: dict[str, Any] = {}
    _convert(content["parameters"], "", args, search)
    space = {
        "script": content.get("program", "train.py"),
        "args": args,
        "args_style": "hydra" if "${args_no_hyphens}" in str(content.get("command")) else None,
        "objective": {
            "metric": metric.get("name", "val_loss"),
            "mode": "max" if metric.get("goal") == "maximize" else "min",
        },
        "search": search,
        "sampler": WANDB_SAMPLERS.get(str(content.get("method"))),
        "trials": content.get("run_cap"),
    }
    advice = f"The script gets its values as arguments, not in wandb.config, and wandb.log is not read. {REPORTING}"
    raise _refusal(f"{path.name} is a sweep file of Weights & Biases.", space, advice)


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
    kind = str(written.get("distribution"))
    try:
        if "normal" in kind:  # two standard deviations hold most of it
            middle, reach = written.get("mu", 0.0), 2.0 * written.get("sigma", 1.0)
            ends = [middle - reach, middle + reach]
        else:
            ends = [written["min"], written["max"]]
        if "log" in kind and not kind.endswith("_values"):  # the ends are exponents
            ends = sorted(float(f"{math.exp(-end if 'inv' in kind else end):.3g}") for end in ends)
        elif kind in ("uniform", "log_uniform_values"):
            ends = list(map(float, ends))
    except (KeyError, TypeError, ValueError, OverflowError):
        return "???"
    found = {"low": ends[0], "high": ends[1]}
    if "log" in kind:
        return found | {"log": True}
    return found | {"step": written.get("q", 1)} if kind.startswith("q_") else found
