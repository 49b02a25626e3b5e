"""Comparing tasks, whose rows the sweep holds: what is refused, and what the other commands make of the folder."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

import sweeps
from sweeps.commands import clean, predict, report, steer, ui
from sweeps.protocol import Failure, Outcome
from tests.compared import InlinePools, compare_folders, compare_inline
from tests.stored.archives import unpack
from tests.support import read_csv, read_json, sweep_inline, write_space
from tests.tracking import client, mirror_inline, new_store, series
from trainables.errors import SettingError

CODE = """
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from toy import Toy
from trainables import Rows


@dataclass(frozen=True)
class Table(Toy):
    path: Path = Path("rows.csv")
    scale: float = 1.0
    flipped: int = 0
    smoothing: float = 0.0
    penalty: float = 0.0

    data_fields = ("path", "scale", "flipped")

    def data(self):
        x = torch.tensor(np.loadtxt(self.path, delimiter=",")).float()
        y = (x[:, 2] > 0).long()
        y[: self.flipped] = 1 - y[: self.flipped]
        return Rows(TensorDataset(x * self.scale, y))

    def loss(self, model, batch):
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=self.smoothing)
        return loss + self.penalty * model.head.weight.square().sum()

    def inputs(self, table, state):
        return [torch.tensor(table.to_numpy()).float()]
"""
RATES = {"low": 0.02, "high": 0.05}
SLOW_RATES = {"low": 1e-6, "high": 2e-6}


def write_table_space(folder, **changes):
    task = {"_target_": "table_task.Table", "path": "rows.csv"}
    settings = {"trials": 3, "search": {"train.lr": RATES}, "finalists": 3, "finalist_seeds": 3} | changes
    space = write_space(folder, task=task, train={"epochs": 3}, **settings)
    (folder / "table_task.py").write_text(CODE)
    for seed, name in enumerate(("rows.csv", "other.csv")):
        np.savetxt(folder / name, np.random.default_rng(seed).normal(size=(200, 8)), delimiter=",")
    return space


class Trained(Exception):
    pass


@pytest.mark.parametrize(
    ("arm", "words", "message"),
    [
        ({"task.path": "other.csv"}, [], "returns other rows\n.*task.path=other.csv"),
        ({"task.flipped": 1}, [], "returns other rows"),
        ({"task.smoothing": 0.2}, [], "val/loss is computed in another way"),
        ({"task.penalty": 0.1}, [], "val/loss is computed in another way"),
        ({"task.wdth": 3}, [], "In the arm b: .*task.width"),
        ({"task.smoothing": 0.2}, ["objective=val/accuracy"], None),
        ({"task.scale": 2.0}, [], None),
        ({"task.width": 3, "task.dropout": 0.5, "train.precision": "bf16", "train.batch_size": 7}, [], None),
    ],
)
def test_arms_with_other_rows_or_another_loss_are_refused_before_any_training(tmp_path, arm, words, message):
    def stop(job, event):
        if job.kind != "yardstick":
            raise Trained

    with pytest.raises(SettingError if message else Trained, match=message):
        compare_inline(write_table_space(tmp_path, compare={"a": {}, "b": arm}), *words, pools=InlinePools(stop))


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    slow = {"task.label": "<script>b</script>", "search": {"train.lr": {"low": 1e-6, "high": 2e-6}}}
    space = write_table_space(tmp_path_factory.mktemp("compared"), compare={"slow": slow, "usual": {}})
    pools = InlinePools()
    return compare_inline(space, pools=pools), pools.jobs


def test_the_arms_share_their_budget_seeds_and_rows_and_are_judged_on_new_ones(compared):
    folder, jobs = compared
    summary = read_json(folder / "summary.json")
    (found,) = summary["comparison"]
    assert (found["arm"], found["outcome"], found["judged_on"]) == ("usual", "better", "new_rows")
    assert found["low"] < found["difference"] < found["high"] < 0
    assert found["difference"] == pytest.approx(summary["arms"][1]["score"] - summary["arms"][0]["score"])
    splits = [np.load(folder / "arms" / arm / "splits.npz")["val_0"].tolist() for arm in ("slow", "usual")]
    assert splits[0] == splits[1] and [arm["trials"] for arm in summary["arms"]] == [3, 3]
    for arm in ("slow", "usual"):
        seeds = [job.seed for job in jobs if job.kind == "train" and f"/reruns/{arm}/" in job.folder]
        assert sorted(seeds) == sorted(3 * summary["seeds"]) and 0 not in seeds
    assert float(read_csv(folder / "arms/usual/trials.csv")[0]["train.lr"]) == pytest.approx(0.035)


def test_the_report_and_mlflow_show_each_arms_best_score_against_its_budget(compared, tmp_path):
    folder, _ = compared
    (folder / "report.html").unlink()
    assert report.main([str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert "usual is better than slow" in page and 'href="./arms/usual/report.html"' in page
    assert "By epochs" in page and "&lt;script&gt;b" in page and "<script>" not in page

    uri = new_store(tmp_path)
    assert mirror_inline(folder, uri) == mirror_inline(folder, uri) == 0
    experiment = client(uri).get_experiment_by_name("toy")
    view = json.loads(experiment.tags[f"mlflow.sharedViewState.{read_json(folder / 'comparison.json')['id']}"])
    runs = client(uri).search_runs(
        [experiment.experiment_id], view["searchFilter"], order_by=["metrics.confirmed_score"]
    )
    assert [(run.info.run_name, run.data.tags["outcome"]) for run in runs] == [("usual", "better"), ("slow", "control")]
    scores = [float(row["score"]) for row in read_csv(folder / "arms/usual/trials.csv")]
    curve = series(uri, runs[0], "best_score_by_epochs")
    assert curve[0] == (3, scores[0]) and curve[-1] == (9, min(scores))


def test_the_other_commands_cope_with_a_comparisons_folder(compared, tmp_path, capsys):
    folder, _ = compared
    result = sweeps.load(folder)
    assert list(result.arms) == ["slow", "usual"] and list(result.trials["arm"]) == 3 * ["slow"] + 3 * ["usual"]
    assert "usual is better" in str(result) and "usual is better" in result._repr_html_()
    assert torch.equal(result.model.head.weight, result.arms["usual"].model.head.weight)

    (tmp_path / "new.csv").write_text("a,b,c,d,e,f,g,h\n1,2,3,4,5,6,7,8\n")
    tables = []
    for words in ([], ["arm=usual"], ["arm=slow"]):
        predict.main([str(folder), f"input={tmp_path}/new.csv", f"output={tmp_path}/out.csv", *words])
        tables.append(read_csv(tmp_path / "out.csv"))
    assert tables[0] == tables[1] != tables[2]

    with pytest.raises(SettingError, match="one of its arms: arms/slow, arms/usual"):
        steer.main([str(folder), "trials=9"])
    with pytest.raises(SettingError, match="tracking.uri=none"):
        ui.main([f"results={folder}"])
    assert list(folder.glob("arms/*/trials/**/*.safetensors"))
    clean.main([str(folder), "delete=true"])
    assert (
        not list(folder.glob("*/*/trials/**/*.safetensors")) and (folder / "arms/slow/best/model.safetensors").exists()
    )


def test_a_finished_task_trains_again_with_the_code_that_it_saved(tmp_path):
    space = write_table_space(tmp_path, trials=1, finalists=0, finalist_seeds=None)
    before = sweep_inline(space, "name=before", "train.lr=0.03")
    toy = tmp_path / "toy.py"
    toy.write_text(toy.read_text().replace("self.hidden(x).relu()", "self.hidden(0 * x).relu()"))
    after = sweep_inline(space, "name=after", "train.lr=0.03")
    (found,) = read_json(compare_folders(before, after, "finalist_seeds=3") / "summary.json")["comparison"]
    assert (found["arm"], found["outcome"], found["judged_on"]) == ("after", "worse", "new_rows")


@pytest.mark.slow
def test_a_script_is_compared_with_a_function_on_ray(shared_ray, tmp_path):
    (tmp_path / "run.py").write_text(
        "import random, sys\n"
        "def main(x, seed=0):\n"
        "    print(f'val_acc={x + random.Random(seed + x).random() / 100:.6f}')\n"
        "if __name__ == '__main__':\n"
        "    import argparse\n"
        "    parser = argparse.ArgumentParser()\n"
        "    parser.add_argument('--x', type=float)\n"
        "    parser.add_argument('--seed', type=int, default=0)\n"
        "    main(**vars(parser.parse_args()))\n"
    )
    (tmp_path / "helper.py").write_text(
        "import random, trainables\n"
        "def main(x, seed=0):\n"
        "    trainables.log(val_acc=x + random.Random(seed + x).random() / 100)\n"
    )
    arms = {"script": {"script": "run.py", "args.x": 0.2}, "function": {"function": "helper.main", "args.x": 0.7}}
    space = {"code": str(tmp_path), "objective": "val_acc", "finalist_seeds": 3, "compare": arms}
    result = sweeps.sweep(space, {"tracking.uri": "none"}, results=tmp_path / "results", slots=1)
    (found,) = result.summary["comparison"]
    assert (found["outcome"], found["judged_on"]) == ("better", "seeds") and found["low"] < 0.5 < found["high"]


@pytest.mark.parametrize(("case", "judged_on"), [("c02f0c3/tabular", "new_rows"), ("c02f0c3/function", "seeds")])
def test_a_sweep_of_an_earlier_release_is_the_same_as_itself(tmp_path, case, judged_on):
    if case.endswith("function") and sys.version_info[:2] != (3, 11):
        pytest.skip("its function was pickled under Python 3.11")
    stored = unpack(case, tmp_path).folder
    folder = compare_folders(stored, stored, "finalist_seeds=2", "tracking.uri=none")
    (found,) = read_json(folder / "summary.json")["comparison"]
    assert (found["difference"], found["judged_on"]) == (0, judged_on) and found["outcome"] in ("same", "undecided")


def test_a_function_that_another_python_has_pickled_is_refused_and_not_run(tmp_path, monkeypatch):
    stored = unpack("c02f0c3/function", tmp_path).folder
    monkeypatch.setattr("platform.python_version", lambda: "3.13.0")
    with pytest.raises(SettingError, match="saved under Python 3.11"):
        compare_folders(stored, stored, "tracking.uri=none")


def write_widths(folder, widths):
    arms = {"a": {}, "b": {"task.dropout": 0.1}}
    changes = {"trials": 2, "finalist_seeds": 2, "search": {"task.width": widths}, "compare": arms}
    return write_space(folder, task={"width": widths[0]}, train={"epochs": 1, "lr": 0.01}, **changes)


def widths_of(folder):
    arms = read_json(folder / "summary.json")["arms"]
    return [{one["searched"]["task.width"] for one in arm["contestants"]} for arm in arms]


def test_arms_pass_over_a_middle_of_their_ranges_that_costs_too_much(tmp_path):
    folder = compare_inline(write_widths(tmp_path, [2, 64, 128]), "constraints=['parameters < 200']")
    assert widths_of(folder) == [{2}, {2}]


def test_a_model_that_breaks_a_tightened_constraint_does_not_stand_for_its_arm(tmp_path):
    space = write_widths(tmp_path, [128, 2])
    assert widths_of(compare_inline(space)) == [{2, 128}, {2, 128}]
    folder = compare_inline(space, "constraints=['parameters < 200']")
    assert widths_of(folder) == [{2}, {2}]
    assert widths_of(compare_folders(folder / "arms/a", folder / "arms/b", "finalist_seeds=2")) == [{2}, {2}]


FRAGILE = """
from dataclasses import dataclass

from toy import Toy


@dataclass(frozen=True)
class Fragile(Toy):
    invalid: int = 0

    def model(self, state):
        if self.width == self.invalid:
            raise ValueError("an invalid width")
        return super().model(state)
"""


def write_fragile(folder, widths, **task):
    space = write_widths(folder, widths)
    (folder / "fragile.py").write_text(FRAGILE)
    space.write_text(space.read_text().replace("toy.Toy", "fragile.Fragile"))
    return space, *(f"task.{key}={value}" for key, value in task.items())


@pytest.mark.parametrize("fault", ["invalid", "memory", "nan"])
def test_a_task_that_fails_in_the_middle_of_its_ranges_starts_elsewhere(tmp_path, fault):
    task = {"invalid": 64} if fault == "invalid" else {"fault": fault, "fault_step": 0, "fault_width": 64}
    folder = compare_inline(*write_fragile(tmp_path, [2, 64, 4], **task))
    assert all(widths and widths <= {2, 4} for widths in widths_of(folder))


@pytest.mark.parametrize("widths", [[64, 128], {"low": 64, "high": 640}])
def test_an_arm_in_which_no_model_fits_is_refused_with_its_constraint(tmp_path, monkeypatch, widths):
    monkeypatch.setattr("sweeps.scheduling.trials.MOST_MISSES", 3)
    space = write_space(tmp_path, search={"task.width": widths}, compare={"a": {}, "b": {"task.dropout": 0.1}})
    with pytest.raises(SettingError, match="In the arm a: No point .* 'parameters < 20', with parameters"):
        compare_inline(space, "constraints=['parameters < 20']")


def test_the_model_is_that_of_the_runner_up_if_the_leader_broke_on_a_fresh_seed(tmp_path):
    class BreakingPools(InlinePools):
        def open(self, config, folder, supervisor):
            opened = super().open(config, folder, supervisor)
            run = opened.enter_result.runner.run

            def run_or_break(job, *rest):
                breaks = job.kind == "train" and job.rerun and job.setup.program["width"] == 128
                return Outcome(failure=Failure("bug", "unstable")) if breaks else run(job, *rest)

            opened.enter_result.runner.run = run_or_break
            return opened

    space = write_widths(tmp_path, [2, 128])
    result = sweeps.load(compare_inline(space, pools=BreakingPools()))
    assert [arm.summary["best"]["searched"] for arm in result.arms.values()] == 2 * [{"task.width": 128}]
    assert [arm["searched"] for arm in result.summary["arms"]] == 2 * [{"task.width": 2}]
    assert result.model.hidden.out_features == 2

    again = InlinePools()
    folder = compare_inline(space, pools=again)
    assert not again.trainings()
    for export in folder.glob("reruns/*/best"):
        shutil.rmtree(export)
    with pytest.raises(SettingError, match="is not that of the winner"):
        _ = result.model


def test_a_task_is_not_compared_with_a_program_that_scores_itself(tmp_path):
    (tmp_path / "own.py").write_text("import trainables\ndef main(seed=0):\n    trainables.log({'val/loss': 0.5})\n")
    space = write_space(tmp_path, trials=1, finalist_seeds=2, compare={"a": {}, "b": {"function": "own.main"}})
    pools = InlinePools()
    with pytest.raises(SettingError, match="a is scored on rows that the sweep holds out, and b scores itself"):
        compare_inline(space, pools=pools)
    assert not pools.trainings()


def test_a_finished_sweep_whose_own_values_won_is_applied_with_the_winner_that_was_compared(tmp_path):
    space = write_table_space(tmp_path, trials=2, finalists=0, finalist_seeds=None, search={"train.lr": SLOW_RATES})
    sweep = sweep_inline(space, "name=own")
    folder = compare_folders(sweep, sweep, "finalist_seeds=2")
    assert read_json(sweep / "summary.json")["best"]["trial"] == 0
    assert read_json(folder / "summary.json")["arms"][0]["trial"] == 1
    (tmp_path / "new.csv").write_text("a,b,c,d,e,f,g,h\n1,2,3,4,5,6,7,8\n")
    words = [f"input={tmp_path}/new.csv", f"output={tmp_path}/out.csv"]
    tables = []
    for place in (folder, sweep):
        predict.main([str(place), *words])
        tables.append(read_csv(tmp_path / "out.csv"))
    assert tables[0] != tables[1]
    with pytest.raises(SettingError, match="pruned model .* is not that of the winner"):
        predict.main([str(folder), *words, "model=pruned"])
