"""Whether cost and memory stay flat over many trials: python benchmarks/scale.py [TRIALS]

Each trial is one update on eight rows, so that nearly all its cost is the platform's. MLflow is on.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from overhead import SPACE

WINDOW = 150


def run(folder: Path, *words: str) -> tuple[float, list[tuple[float, float, float]]]:
    """The command's seconds, and samples of the time, the driver's MB and its processor seconds."""
    started, samples = time.time(), []
    process = psutil.Popen([sys.executable, "-m", *words], cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            samples.append((time.time(), process.memory_info().rss / 2**20, sum(process.cpu_times()[:2])))
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{words} failed.")
    return time.time() - started, samples


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        space = SPACE | {"task": {"_target_": "mlp.Mlp", "rows": 8}, "train": {"epochs": 1}, "trials": count}
        (folder / "space.yaml").write_text(json.dumps(space))
        seconds, samples = run(folder, "sweeps.run", "space=space.yaml")
        trials = [json.loads(path.read_text()) for path in sorted(folder.glob("sweep/trials/*/trial.json"))]
        ends = sorted(trial["ended"] for trial in trials)
        print("| Trials so far | ms per trial | Driver's processor ms per trial | Driver, MB | Largest slot, MB |")
        print("|---|---|---|---|---|")
        for done in (200, 400, count):
            before, now = (min(samples, key=lambda sample: abs(sample[0] - ends[n - 1])) for n in (done - WINDOW, done))
            slot = max(
                trial["runs"][0]["history"][0]["metrics"]["speed/peak_memory_mb"] for trial in trials[done - 20 : done]
            )
            wall, processor = ends[done - 1] - ends[done - 1 - WINDOW], now[2] - before[2]
            print(
                f"| {done} | {1000 * wall / WINDOW:.0f} | {1000 * processor / WINDOW:.0f} | {now[1]:.0f} | {slot:.0f} |"
            )
        extension, _ = run(folder, "sweeps.run", "space=space.yaml", f"trials={count + 1}")
        report, _ = run(folder, "sweeps.report", "sweep")
        print(f"\nThe sweep took {seconds:.0f} s, one more trial {extension:.0f} s, and sweeps.report {report:.0f} s.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
