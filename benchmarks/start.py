"""The time from a command's start to its first trial, beside that of an earlier commit.

python benchmarks/start.py [--against c02f0c3] [--rounds 3] [--spaces pfn tabular]

That time holds the imports, the fingerprints, Ray's start and every check. The two versions run in turns.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def seconds_to_first_trial(source: Path, space: str) -> float:
    """Run a sweep on the code in `source` until its first trial has started."""
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "sweeps.run", f"space={space}", "name=start", "tracking.uri=none"]
        environment = os.environ | {"PYTHONPATH": str(source)}
        record = Path(home, "results/start/trials/0000/trial.json")
        launched = time.time()
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, cwd=home, env=environment, stdout=quiet, stderr=quiet) as driver:
            while not record.exists():
                if driver.poll() is not None:
                    raise SystemExit(f"space={space} ended before its first trial, on the code in {source}.")
                time.sleep(0.1)
            driver.send_signal(signal.SIGINT)
        return json.loads(record.read_text())["started"] - launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", default="c02f0c3")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--spaces", nargs="+", default=["pfn", "tabular"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", options.against])
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for source in (ROOT, earlier):
            packages = [Path(source, name) for name in ("sweeps", "trainables", "search_spaces")]
            subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
        for space in options.spaces:
            before = []
            now = []
            for _ in range(options.rounds):
                before.append(seconds_to_first_trial(Path(earlier), space))
                now.append(seconds_to_first_trial(ROOT, space))
            ratios = [own / other for own, other in zip(now, before, strict=True)]
            print(
                f"{space}: {statistics.median(now):.1f} s against {statistics.median(before):.1f} s, "
                f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
