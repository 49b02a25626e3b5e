"""A confirmation on rows that the search never scored."""

import json
import statistics

import pytest
from torch.utils.data import TensorDataset

from sweeps.results.verdict import search_verdict
from tests.support import InlinePool, read_json, sweep_inline, write_space
from trainables import Rows, fit

WATCHED = '''
import json
from dataclasses import dataclass

import torch
from torch.utils.data import TensorDataset

from toy import Toy
from trainables import Rows


@dataclass(frozen=True)
class Watched(Toy):
    """Each row carries its number. Every run writes down the rows that it prepared on, trained on and scored."""

    log: str = ""
    own: str = "none"
    coin: bool = False
    data_fields = ("own", "coin")

    def data(self):
        x = torch.randn(300, 8)
        y = torch.randint(2, (300,)) if self.coin else (x[:, 0] + 0.5 * torch.randn(300) > 0).long()
        if self.own == "flipped":
            y[200:] = 1 - y[200:]
        columns = x, torch.arange(300), y
        if self.own == "none":
            return Rows(TensorDataset(*columns), labels=y, val=0.25)
        return Rows(TensorDataset(*(one[:200] for one in columns)), val=TensorDataset(*(one[200:] for one in columns)))

    def write(self, what, rows):
        if self.log:
            with open(self.log, "a") as file:
                print(json.dumps([what, rows.tolist()]), file=file)

    def prepare(self, train):
        self.write("prepared", train.tensors[1])
        return {}

    def loss(self, model, batch):
        self.write("trained" if model.training else "scored", batch[1])
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[2])
'''


def watched(folder, rates=(1e-4, 0.03), **task):
    task = {"_target_": "watched.Watched"} | task
    train = {"lr": rates[0], "epochs": 3, "batch_size": 64}
    space = write_space(folder, task=task, train=train, search={"train.lr": list(rates)}, finalists=2)
    (folder / "watched.py").write_text(WATCHED)
    return space


def test_each_seed_is_scored_on_rows_that_neither_the_search_nor_its_own_training_has_seen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = tmp_path / "results" / "rows.log"
    seen = {}

    def collect(job, event):
        if event.kind == "end" and log.exists():
            for what, rows in map(json.loads, log.read_text().splitlines()):
                seen.setdefault(job.label, {}).setdefault(what, set()).update(rows)
            log.unlink()

    space = watched(tmp_path)
    (tmp_path / "watched.py").write_text(WATCHED.replace('log: str = ""', f"log = {str(log)!r}"))
    summary = read_json(sweep_inline(space, pool=InlinePool(on_event=collect)) / "summary.json")
    searched = seen["trial 0"]
    held = []
    for seed in (1, 2, 3):
        ours, theirs = (seen[f"trial {number} on seed {seed}"] for number in (0, 1))
        assert ours == theirs
        assert ours["prepared"] == ours["trained"] == set(range(300)) - ours["scored"]
        assert len(ours["trained"]) == len(searched["trained"])
        held += ours["scored"]
    assert sorted(held) == sorted(searched["trained"])
    against = summary["against_baseline"]
    assert (against["outcome"], against["judged_on"]) == ("better", "new_rows")
    assert f"which scored {summary['best']['score']:.5g} in validation" in " ".join(search_verdict(summary))


def test_a_reruns_score_is_that_of_plain_training_on_its_rows_for_the_length_that_the_search_found(tmp_path):
    folder = sweep_inline(watched(tmp_path), "finalist_seeds=2", "finalists=1")
    trial = read_json(folder / "trials" / "0001" / "trial.json")

    from watched import Watched

    from trainables.data.new_rows import rerun_rows
    from trainables.data.parts import load_data
    from trainables.data.settings import FoldSettings

    data = load_data(Watched(), FoldSettings())
    rows = rerun_rows(Watched(), data, 0, "val/loss", 2, False)
    train, held = (TensorDataset(*data.source.dataset[part.indices]) for part in (rows.fold.train, rows.new))

    class Plain(Watched):
        def data(self):
            return Rows(train, val=held)

    alone = fit(Plain(), {"lr": 0.03, "epochs": 3, "batch_size": 64}, seed=2)
    at_best = next(one for one in alone.history if one["epoch"] == trial["runs"][0]["result"]["best_epoch"])
    assert trial["reruns"]["2"]["0"] == pytest.approx(at_best["metrics"]["val/loss"], rel=1e-6)


@pytest.mark.parametrize(("own", "rows"), [("alike", "new"), ("flipped", "searched")])
def test_training_rows_stand_in_for_a_validation_set_only_if_they_score_like_it(tmp_path, own, rows):
    summary = read_json(sweep_inline(watched(tmp_path, own=own)) / "summary.json")
    assert summary["confirmation"]["rows"] == rows
    # Learning the training rows harms the score on a set whose labels are flipped.
    assert summary["against_baseline"]["outcome"] == ("better" if own == "alike" else "baseline")


def test_rows_that_the_starting_weights_have_trained_on_are_not_new(tmp_path):
    first = sweep_inline(watched(tmp_path), "finalists=0", "name=first")
    start = f"train.init_from={first / 'best' / 'model.safetensors'}"
    summary = read_json(sweep_inline(watched(tmp_path), start, "finalist_seeds=2") / "summary.json")
    assert summary["confirmation"]["rows"] == "searched"


def test_folds_leave_no_new_rows_and_the_verdict_says_so(tmp_path):
    folder = sweep_inline(watched(tmp_path), "folds.count=2", "finalist_seeds=3")
    summary = read_json(folder / "summary.json")
    assert (summary["against_baseline"]["judged_on"], summary["confirmation"]["rows"]) == ("seeds", "searched")
    assert "the search's own validation rows" in " ".join(search_verdict(summary))
    winner = summary["confirmation"]["finalists"][0]
    reruns = read_json(folder / "trials" / f"{winner['trial']:04d}" / "trial.json")["reruns"]
    assert winner["scores"] == [statistics.fmean(reruns[seed].values()) for seed in "123"]


@pytest.mark.parametrize("coin", [True, False])
def test_an_accuracy_that_only_wanders_is_not_taken_for_learning(tmp_path, coin):
    space = watched(tmp_path, rates=(0.01, 0.03, 0.1, 0.3), coin=coin)
    summary = read_json(sweep_inline(space, "objective=val/accuracy", "stopping=none") / "summary.json")
    assert summary["nothing_learnt"] is coin
    assert summary["best"]["score"] > 0.53  # which is more than 1.5% above chance


def test_with_several_objectives_the_ends_of_the_front_are_compared_on_each(tmp_path):
    space = watched(tmp_path, rates=(1e-4, 0.03))
    words = "objective=[val/loss,val/accuracy,parameters]", "search.task.width=[4,16]", "stopping=none"
    summary = read_json(sweep_inline(space, *words) / "summary.json")
    finalists = {one["trial"]: one for one in summary["confirmation"]["finalists"]}
    assert finalists.keys() == {summary["pareto"][0], summary["pareto"][-1], 0}
    loss, accuracy = finalists[summary["best"]["trial"]]["objectives"]
    assert (loss["metric"], accuracy["metric"]) == ("val/loss", "val/accuracy")
    assert loss["difference"] == pytest.approx(summary["against_baseline"]["difference"])
    assert accuracy["low"] < accuracy["difference"] < accuracy["high"] and accuracy["difference"] > 0.1


def test_a_sweep_that_began_in_format_1_reruns_on_its_validation_rows(tmp_path):
    folder = sweep_inline(space := watched(tmp_path), "finalists=0")
    (folder / "sweep.json").write_text(json.dumps(read_json(folder / "sweep.json") | {"judges_rows": False}))
    summary = read_json(sweep_inline(space) / "summary.json")

    from watched import Watched

    alone = fit(Watched(), {"lr": 0.03, "epochs": 3, "batch_size": 64}, seed=1)
    assert summary["confirmation"]["finalists"][0]["scores"][0] == pytest.approx(alone.score)
    assert summary["against_baseline"]["judged_on"] == "seeds"
    assert any(line.startswith("Only the seeds were fresh") for line in search_verdict(summary))


@pytest.mark.parametrize("use", ["batch[3]", "(batch[3] if len(batch) > 3 else batch[2] * torch.nan)"])
def test_training_rows_that_cannot_be_scored_leave_the_verdict_to_the_validation_set(tmp_path, use):
    space = watched(tmp_path, own="alike")
    code = WATCHED.replace("one[200:] for one in columns", "one[200:] for one in (*columns, y)")
    answers = f"(1 if model.training else 1 + 0 * {use}.sum())"
    (tmp_path / "watched.py").write_text(code.replace("batch[0]), batch[2])", f"batch[0]), batch[2]) * {answers}"))
    summary = read_json(sweep_inline(space) / "summary.json")
    assert (summary["against_baseline"]["outcome"], summary["confirmation"]["rows"]) == ("better", "searched")


@pytest.mark.parametrize(("epochs", "updates"), [("null", {30}), (2, {24, 20, 16})])
def test_a_rerun_on_fewer_rows_keeps_the_updates_of_a_run_that_its_steps_end(tmp_path, epochs, updates):
    space = watched(tmp_path, rates=(0.003, 0.01))
    (tmp_path / "watched.py").write_text(WATCHED.replace("labels=y,", "times=torch.arange(300),"))
    last = {}

    def collect(job, event):
        if event.kind == "reports" and job.rerun:
            last[job.label] = event.content[-1]["step"]

    words = f"train.epochs={epochs}", f"train.steps={30 if epochs == 'null' else 99}", "train.batch_size=16"
    sweep_inline(space, *words, "finalist_seeds=3", pool=InlinePool(on_event=collect))
    assert set(last.values()) == updates


def test_a_trial_is_not_on_the_front_for_an_objective_that_it_leaves_undefined(tmp_path):
    space = watched(tmp_path, rates=(1e-4, 0.03))
    score = """
    def score(self, predictions, targets):
        accuracy = (predictions.argmax(1) == targets).float().mean()
        return {"f1": accuracy if accuracy > 0.7 else torch.nan}
"""
    (tmp_path / "watched.py").write_text(WATCHED + score)
    folder = sweep_inline(space, "objective=[val/loss,val/f1]", "stopping=none", "finalists=0")
    assert read_json(folder / "summary.json")["pareto"] == [1]


AUGMENTED = """
class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, number, y = super().__getitem__(index)
        return x + 0.3 * torch.randn_like(x), number, y
"""


def test_training_rows_that_their_dataset_augments_do_not_stand_in_for_a_validation_set(tmp_path):
    space = watched(tmp_path, own="alike")
    code = WATCHED.replace("TensorDataset(*(one[:200]", "Augmented(*(one[:200]")
    (tmp_path / "watched.py").write_text(code + AUGMENTED)
    summary = read_json(sweep_inline(space, "finalist_seeds=2") / "summary.json")
    assert summary["confirmation"]["rows"] == "searched"


def test_a_class_with_one_row_is_not_held_out_from_a_task_that_prepares_its_classes(tmp_path):
    space = watched(tmp_path)
    code = WATCHED.replace("        columns = x,", "        y[0] = 2\n        columns = x,")
    code = code.replace("return {}", "return {'classes': len(train.tensors[2].unique())}")
    model = "\n    def model(self, state):\n        return torch.nn.Linear(8, state['classes'])\n"
    (tmp_path / "watched.py").write_text(code + model)
    summary = read_json(sweep_inline(space, "finalist_seeds=3") / "summary.json")
    assert (summary["confirmation"]["broken"], summary["confirmation"]["rows"]) == ([], "new")
