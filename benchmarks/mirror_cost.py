"""CPU seconds of the MLflow mirror, on copies of one trial of 10 epochs.

python benchmarks/mirror_cost.py [TRIALS ...]
"""

import contextlib
import io
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from sweeps.results.folder import SweepFolder
from sweeps.tracking.launch import rebuild_mirror
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.registry import register_models, warm_registry
from sweeps.tracking.runs import Runs
from tests.support import sweep_inline, write_space
from trainables.storage import Location


def cpu_seconds(work) -> float:
    def used() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    work()
    return round(used() - before, 3)


def measure(home: Path, trials: int) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()):
        path = sweep_inline(write_space(home, trials=1, train={"epochs": 10}))
    folder, trial = SweepFolder(Location(str(path))), json.loads((path / "trials/0000/trial.json").read_text())
    for number in range(1, trials):
        (folder.trial(number) / "trial.json").write(json.dumps(trial | {"number": number}), durable=False)
    found = {"whole process, new database": cpu_seconds(lambda: rebuild_mirror(folder, f"sqlite:///{home}/a.db"))}
    manifest = folder.require_manifest() | {"id": "another"}
    (folder / "sweep.json").write_json(manifest | {"state": "running"})
    mirror = Mirror(folder, f"sqlite:///{home}/a.db")
    warm_registry(mirror)
    found["during the sweep"] = cpu_seconds(lambda: [mirror.sync([name]) for name in mirror.names()])
    (folder / "sweep.json").write_json(manifest)
    found["closing pass"] = cpu_seconds(lambda: mirror.sync(mirror.names()))
    found["registering the winner"] = cpu_seconds(lambda: register_models(mirror, lambda text: None))
    (folder / "sweep.json").write_json(manifest | {"id": "a third", "state": "running"})
    plain = Mirror(folder, mirror.uri)
    plain.store = Runs(plain.client, plain.experiment)
    return found | {"20 trials through MLflow's client": cpu_seconds(lambda: plain.sync(plain.names()[:21]))}


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (60, 2000)):
        with tempfile.TemporaryDirectory() as place:
            print(count, "trials:", measure(Path(place), count), flush=True)
