"""usage: sweeps compare FOLDER FOLDER... [key=value ...]

Says whether each finished sweep is better than the first, the control. Their
leaders train again on shared fresh seeds, and the outcome gets its own folder.
Sweeps that cannot be compared fairly are refused.

  sweeps compare results/adamw results/sgd name=optimisers

name, results    the comparison's folder (default: beside the control's)
finalist_seeds   how many fresh seeds (default: 6)
finalist_margin  a difference too small to matter (default: about 1%)

The control gives tracking.uri and tracking.experiment, and each sweep its own
slots, gpus and cluster.address, unless you do.
"""

from collections.abc import Sequence


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    from sweeps.comparing.driver import compare_finished
    from sweeps.config.overrides import parse_overrides
    from sweeps.config.words import folders_and_settings

    places, settings = folders_and_settings(words)
    compare_finished(places, parse_overrides(settings))
    return 0
