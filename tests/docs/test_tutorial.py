"""The README's example and the tutorial, taken from their pages and run with few, short trials."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

import sweeps
from sweeps.commands.run import main, run, sweep_words
from sweeps.driver import run_sweep
from sweeps.errors import exit_status
from tests.compared import InlinePools
from tests.support import ROOT, InlinePool, read_json
from tests.trainables.export.quick import one_onnx_registry, short_timings, without_pt2  # noqa: F401

# As a function, the script spares each of its runs the import of torch.
CHEAPER = {
    "sweep.yaml": "script=null function=train.main trials=3 finalists=1 finalist_seeds=3 args.epochs=3",
    "compare.yaml": "trials=2 finalist_seeds=3 args.epochs=2",
    "results/digits/best/space.yaml": "pruning.sparsity=0.25 deploy.precisions=[fp32,int8]",
}


def blocks(page):
    """The language and the text of each code block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def add_lines(file, diff):
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if line.startswith(" "))
    assert file.read_text().count(before) == 1
    file.write_text(file.read_text().replace(before, "".join(line[1:] for line in lines)))


def run_command(line):
    program, command, space, *words = shlex.split(line)
    assert (program, command) == ("sweeps", "run")
    if space == "train.py":
        return main([space, *words])
    words = [space, *words, *CHEAPER[space].split(), "tracking.uri=none"]
    return exit_status(lambda: run(sweep_words(words), InlinePools().open))


@pytest.mark.slow
def test_the_tutorial_leads_from_a_script_to_a_verdict_a_comparison_and_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    statuses = []
    names = {}
    for language, text in blocks("docs/tutorial.md"):
        if named := re.match(r"# (\S+)\n", text):
            Path(named[1]).write_text(text)
        elif language == "diff":
            add_lines(Path("train.py"), text)
        elif language == "sh":
            statuses.append(run_command(text))
        elif language == "python":
            exec(text, names)

    shown = capsys.readouterr()
    assert statuses == [0, 0, 0, 0], shown.err
    draft = yaml.safe_load(shown.out.partition("Sweep digits")[0])
    assert draft["objective"] == {"metric": "val_acc", "mode": "max"}
    verdict = read_json("results/digits/summary.json")["against_baseline"]
    assert (verdict["outcome"], verdict["judged_on"]) == ("better", "seeds")
    [arm] = read_json("results/optimizers/summary.json")["comparison"]
    assert arm["arm"] == "sgd"
    assert arm["low"] < arm["difference"] < arm["high"]
    levels = [read_json(file)["result"] for file in Path("results/small/pruning/levels").glob("*/level.json")]
    assert len(levels) >= 2
    assert all(level["metrics"]["seconds"] > 0 for level in levels)  # on Ray, Tune's counters read it
    deployed = read_json("results/small/summary.json")["deploy"]["chosen"]
    assert names["accuracy"] == pytest.approx(deployed["score"], abs=5e-5)  # the script prints four decimals
    assert (
        Path("results/small/deploy/model.onnx").stat().st_size
        < Path("results/small/best/model.safetensors").stat().st_size
    )


@pytest.mark.usefixtures("without_pt2")
def test_the_readmes_example_leaves_models_with_the_scores_that_it_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sweeps.api.run_sweep", lambda config: run_sweep(config, InlinePool().open))
    sweep = sweeps.sweep
    cheaper = {"trials": 2, "finalists": 0, "pruning.sparsity": 0.3, "tracking.uri": "none"}
    monkeypatch.setattr(sweeps, "sweep", lambda space, **settings: sweep(space, settings | cheaper))
    Path("digits.py").write_text(next(text for language, text in blocks("README.md") if language == "python"))
    runpy.run_path("digits.py", run_name="__main__")

    summary = read_json("results/digits/summary.json")
    width = summary["best"]["settings"]["args.width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    for folder, stage in ("best", "best"), ("pruned", "pruning"):
        model.load_state_dict(load_file(f"results/digits/{folder}/model.safetensors"))
        hits = model(images[1200:].float() / 16).argmax(1) == labels[1200:]
        assert hits.float().mean().item() == summary[stage]["score"]
    weights = torch.cat([model[0].weight.flatten(), model[2].weight.flatten()])
    assert (weights == 0).sum() == round(0.3 * len(weights))
