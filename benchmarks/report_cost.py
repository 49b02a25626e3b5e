"""CPU seconds of report.html and its advice, on simulated trials of 30 epochs with two searched settings.

python benchmarks/report_cost.py [TRIALS ...]
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from sweeps.reporting.page import write_report
from tests.simulated import simulated_folder, simulated_trials
from tests.support import configure, write_space


def measure(home: Path, count: int) -> str:
    config = configure(write_space(home), f"results={home}/results")
    trials = simulated_trials(
        config,
        lambda values, generator: values["train.lr"] + 0.01 * generator.random(),
        count,
        curve=lambda score: [score + 1 / epoch - 1 / 30 for epoch in range(1, 31)],
    )
    folder, started = simulated_folder(config, trials), time.process_time()
    write_report(folder)
    return f"{time.process_time() - started:.2f} s, {len((folder / 'report.html').read()):,} bytes"


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (60, 60, 2000)):  # the first also pays for the imports
        with tempfile.TemporaryDirectory() as place:
            print(count, "trials:", measure(Path(place), count), flush=True)
