"""usage: sweeps run SPACE [key=value ...]

Searches a space's ranges, confirms the winner and saves it in results/.
SPACE is a YAML file, or the name of a built-in one. The same command resumes.

  sweeps run train.py > sweep.yaml             draft a space for your script
  sweeps run sweep.yaml debug=true             try it briefly
  sweeps run sweep.yaml trials=40              search, or extend the search
  sweeps run sweep.yaml budget.hours=2         ...for a time instead
  sweeps run sweep.yaml args.lr=0.1            fix a value (a task's: train.lr)
  sweeps run sweep.yaml 'args.lr=choice(0.1,0.3)'                  set a range
  sweeps run sweep.yaml 'args.lr=tag(log,interval(1e-5,1))'
  sweeps run sweep.yaml pruning=imp            prune the winner's weights too
  sweeps run sweep.yaml workers=2 gpus=1       train each trial on two GPUs

More help:
  sweeps run --help sweep.yaml                 the settings of that space
  sweeps run --help spaces                     the built-in spaces
  sweeps run --help settings                   every setting
  sweeps run --help pruning                    one section, or one setting
"""

import atexit
import contextlib
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sweeps.redaction import redact
from sweeps.tracking.starting import started_early

if TYPE_CHECKING:
    from sweeps.arms import Arm
    from sweeps.driver import OpenPool

HELP = ("-h", "--help")
UNTRACKED = {"tracking.uri=none", "debug=true"}


def main(words: Sequence[str]) -> int:
    if len(words) == 1 and words[0].endswith(".py") and Path(words[0]).is_file():
        from sweeps.programs.kinds import draft_for

        print(redact(draft_for(Path(words[0]).resolve()).as_file()), end="")
    elif words and not set(HELP) & set(words):
        with contextlib.nullcontext() if UNTRACKED & set(words) else started_early():
            run(sweep_words(words))
    elif topics := [word for word in words if word not in HELP and ("=" not in word or word.startswith("space="))]:
        from sweeps.manual import help_on

        print(help_on(topics[0]))
    else:
        print(__doc__)
    return 0 if words else 2


def sweep_words(words: Sequence[str]) -> list[str]:
    """Return a command's words with the space named. Options such as `--lr 0.1` are answered with the right words."""
    from sweeps.config.compose import compose
    from sweeps.config.overrides import parse_overrides
    from sweeps.config.words import refuse_dashes, with_space_named, without_dashes
    from sweeps.programs.kinds import open_program

    rewritten = without_dashes(words)
    if rewritten != list(words):  # the key may need its section too, and one answer gives both
        open_program(compose(parse_overrides(with_space_named(rewritten)))).refuse_keys_without_section()
    refuse_dashes(words)
    return with_space_named(words)


def run(words: Sequence[str], open_pool: "OpenPool | None" = None) -> None:
    """Run the sweep that these `key=value` words describe: on Ray, or on the slots that `open_pool` gives."""
    from sweeps.arms import read_arms
    from sweeps.config.overrides import parse_overrides
    from sweeps.loading import load_config

    overrides = parse_overrides(words)
    if arms := read_arms(overrides):
        _run_arms(arms, open_pool)
        return
    config = load_config(overrides)
    if config.settings.debug:
        config.program.debug(config.settings, config.recipe(config.baseline))
    else:
        from sweeps.driver import open_ray_pool, run_sweep

        if not config.settings.callbacks:  # a user's callback may leave a file for the last collection to close
            atexit.register(gc.freeze)  # collecting torch and Ray would delay the exit by over a second
        run_sweep(config, open_pool or open_ray_pool)


def _run_arms(arms: Sequence["Arm"], open_pool: "OpenPool | None") -> None:
    if arms[0].composed.tree.get("debug"):
        for arm in arms:
            print(f"Arm {arm.name}:", flush=True)
            with arm.loaded() as config:
                config.program.debug(config.settings, config.recipe(config.baseline))
        return
    from sweeps.comparing.driver import open_ray_pools, run_comparison

    run_comparison(arms, (lambda _: contextlib.nullcontext(open_pool)) if open_pool else open_ray_pools)
