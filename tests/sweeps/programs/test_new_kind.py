"""A kind of program that the product does not know, added in this one file."""

import json
from dataclasses import dataclass

import pytest

from sweeps.config.program import Program
from sweeps.config.recipes import Recipe
from sweeps.programs import kinds
from sweeps.protocol import Job
from tests.support import read_csv, read_json, sweep_inline
from trainables import SettingError
from trainables.storage import Location

STEPS = 4


@dataclass(frozen=True, kw_only=True)
class ParabolaJob(Job):
    kind = "train"
    runner = f"{__name__}:ParabolaRunner"
    folder: str


class ParabolaRunner:
    def __init__(self, ranks, host):
        pass

    def run(self, job, callbacks):
        x = job.setup.program["x"]
        for step in range(1, STEPS + 1):
            height = (x - 3) ** 2 + 1 / step
            counters = dict.fromkeys(("step", "epoch", "examples", "seconds", "time"), step)
            callbacks.report([counters | {"metrics": {"height": height}, "score": height, "warm": True}])
        (Location(job.folder) / "x.txt").write(str(x))
        ending = {"state": "complete", "reason": "", "weights": "x.txt", "best_epoch": STEPS}
        return ending | {"score": height, "metrics": {"height": height}}


class ParabolaRecipe(Recipe):
    def flat(self):
        return {"parabola.x": self.program["x"]}


class Parabola(Program):
    key = code_key = "parabola"
    sections = searchable = ("parabola",)

    def load_code(self, code, fresh):
        return {}

    def is_open_key(self, key):
        return key == "parabola.x"

    def recipe(self, values, searched=()):
        return ParabolaRecipe(self.resolve(values)["parabola"])

    def stored(self, recipe):
        return {"parabola": recipe.program}

    def train_job(self, setup, settings, plan):
        return ParabolaJob(label=plan.label, setup=setup, folder=plan.folder.uri)

    def output(self, run, weights):
        return run / weights if (run / weights).exists() else None

    def export(self, setup, plan, run_job):
        plan.outputs[0].copy_file_to(plan.folder / "x.txt")
        return {"test": {}, "report": {}}


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", [Parabola, *kinds.KINDS])
    content = {
        "parabola": {"x": 0},
        "objective": {"metric": "height", "mode": "min"},
        "search": {"parabola.x": [0, 1, 2, 3, 4]},
        "stopping": "none",
        "finalists": 0,
    }
    (tmp_path / "parabola.yaml").write_text(json.dumps(content))
    return tmp_path / "parabola.yaml"


def test_it_is_searched_recorded_exported_and_trained_again_from_its_own_space(space):
    folder = sweep_inline(space)
    scores = {row["parabola.x"]: float(row["score"]) for row in read_csv(folder / "trials.csv")}
    assert scores == {"0": 9.25, "1": 4.25, "2": 1.25, "3": 0.25, "4": 1.25}
    assert read_json(folder / "summary.json")["best"]["searched"] == {"parabola.x": 3}
    assert (folder / "best/x.txt").read_text() == "3" and (folder / "report.html").exists()
    again = sweep_inline(folder / "best/space.yaml", results=space.parent / "again")
    assert read_json(again / "summary.json")["best"]["score"] == 0.25


@pytest.mark.parametrize("word", ["pruning=imp", "deploy=fastest", "refit=true", "folds.count=3"])
def test_what_needs_a_model_is_refused_for_it(space, word):
    with pytest.raises(SettingError, match="is for tasks"):
        sweep_inline(space, word)
