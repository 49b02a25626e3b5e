"""python -m sweeps.run space=NAME_OR_PATH [key=value ...]"""

from collections.abc import Sequence


def main(words: Sequence[str]) -> None:
    from sweeps.config.load import load_config
    from sweeps.config.overrides import parse_overrides

    if not words or {"-h", "--help"} & set(words):
        from sweeps.config.manual import help_text

        print(help_text([word for word in words if word.startswith("space=")]))
        if not words:
            raise SystemExit(2)
        return
    config = load_config(parse_overrides(words))
    if config.settings.debug:
        from sweeps.debugging import debug

        debug(config)
    else:
        from sweeps.driver import run_sweep

        run_sweep(config)
