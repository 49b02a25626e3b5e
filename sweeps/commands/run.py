"""python -m sweeps.run space=NAME_OR_PATH [key=value ...]"""

from collections.abc import Sequence


def main(words: Sequence[str]) -> None:
    from sweeps.config.overrides import parse_overrides
    from sweeps.loading import load_config

    if not words or {"-h", "--help"} & set(words):
        from sweeps.manual import help_text

        print(help_text([word for word in words if word.startswith("space=")]))
        if not words:
            raise SystemExit(2)
        return
    config = load_config(parse_overrides(words))
    if config.settings.debug:
        config.program.debug(config.settings, config.recipe(config.baseline))
    else:
        from sweeps.driver import run_sweep

        run_sweep(config)
