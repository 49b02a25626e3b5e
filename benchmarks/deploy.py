"""What `deploy=` ships, against the dense ONNX file.

python benchmarks/deploy.py cnn RESULTS FASHION_MNIST [SEED...]   the small CNN, with both goals
python benchmarks/deploy.py time RESULTS                          the table again, with the kept files timed anew
python benchmarks/deploy.py encoder RESULTS PYTHON                MiniLM; PYTHON's venv has only onnxruntime

Every choice is made on validation rows. `time` trains nothing and takes seconds, so run it on a quiet machine.
"""

import json
import runpy
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import sweeps
from trainables.export.candidates import time_files
from trainables.storage import Location

GOALS = ("smallest", "fastest")
ONE_CORE = ("slots=1", "finalists=0", "tracking.uri=none")
CNN = ("task.architecture=cnn", "train.epochs=4", "train.lr=3e-3", "trials=1", "deploy.tolerance_abs=0.01")
BARE_RUN = """
import importlib.util, os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np, onnxruntime
assert not any(map(importlib.util.find_spec, ["torch", "transformers", "onnx"]))
session = onnxruntime.InferenceSession(sys.argv[1])
for shape in [(1, 5), (7, 40)]:
    (logits,) = session.run(None, {"ids": np.full(shape, 2000), "mask": np.ones(shape, np.int64)})
    assert np.isfinite(logits).all()
    print(f"With only onnxruntime: tokens {shape} give logits {logits.shape}")
"""


def cnn(results: str, data: str, *seeds: str) -> None:
    for seed in seeds or ("1", "2", "3"):
        for goal in GOALS:
            place = {"results": results, "name": f"cnn-{seed}", "task.path": data}
            found = sweeps.sweep("lenet", *CNN, *ONE_CORE, place, seed=int(seed), deploy=goal)
            Path(results, f"cnn-{seed}.{goal}.json").write_text(json.dumps(found.summary["deploy"]))
    time(results)


def time(results: str) -> None:
    for goal in GOALS:
        figures = []
        for file in sorted(Path(results).glob(f"cnn-*.{goal}.json")):
            record, folder = json.loads(file.read_text()), Path(results, file.name.partition(".")[0], "deploy")
            dense, chosen = record["dense"], record["chosen"]
            paths = [folder / row["file"] for row in (dense, chosen)]
            dense_ms, own_ms = time_files([(Location(str(p.parent)), p.name) for p in paths], threads=1)
            smaller, scores = dense["bytes"] / chosen["bytes"], [100 * row["test_score"] for row in (chosen, dense)]
            figures.append([smaller, dense_ms / own_ms, *scores])
            name = f"{folder.parent.name}, {chosen['sparsity']:.0%} of channels removed, {chosen['precision']}"
            print(f"{goal}, {name}, {1000 * own_ms:.1f} against {1000 * dense_ms:.1f} us: {_line(*figures[-1])}")
        print(f"{goal}, mean of {len(figures)}: {_line(*map(statistics.fmean, zip(*figures, strict=True)))}")


def _line(smaller: float, faster: float, own: float, dense: float) -> str:
    return f"{smaller:.1f}x smaller, {faster:.2f}x faster, test {own:.2f} against {dense:.2f} ({own - dense:+.2f})"


def encoder(results: str, python: str) -> None:
    example = Path(results, "example")
    shutil.copytree(Path(__file__).parent.parent / "docs/examples/encoder", example, dirs_exist_ok=True)
    runpy.run_path(str(example / "make_data.py"))
    words = ("train.lr=5e-3", "trials=1", "deploy=smallest", "deploy.tolerance_abs=0.05", "objective=val/accuracy")
    found = sweeps.sweep(example / "encoder.yaml", *words, *ONE_CORE, results=results)
    subprocess.run([python, "-I", "-c", BARE_RUN, f"{found.folder}/deploy/model.onnx"], check=True)


if __name__ == "__main__":
    {"cnn": cnn, "time": time, "encoder": encoder}[sys.argv[1]](*sys.argv[2:])
