"""What users get from Tune being in control: its callbacks, its loggers and its stock schedulers."""

import itertools
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from sweeps.cluster.tune.named import named_scheduler
from sweeps.errors import SweepError
from tests.support import configure, curve, read_csv, read_json, write_space
from tests.sweeps.cluster.test_slots import assert_curves_are_undisturbed, sweep
from trainables import SettingError

SCHEDULERS = "ray.tune.schedulers."


@pytest.fixture(scope="module")
def sweep_with(warm_slots, tmp_path_factory):
    """Runs the toy space, with these changes, in the module's one slot. A user's Tune classes lie beside it."""
    home = tmp_path_factory.mktemp("tune")
    shutil.copy(Path(__file__).with_name("listener.py"), home)
    numbers = itertools.count()
    return lambda *words, **changes: sweep(write_space(home, **changes), "slots=1", f"name={next(numbers)}", *words)


@pytest.mark.slow
def test_callbacks_see_each_configuration_confirmation_run_and_pruning_level(tmp_path, sweep_with):
    callbacks = [
        {"_target_": "listener.Listener", "path": str(tmp_path / "heard.json")},
        {"_target_": "listener.Broken"},
        {"_target_": "ray.tune.logger.TBXLoggerCallback"},
    ]
    folder = sweep_with(
        "pruning=imp", "pruning.sparsity=0.5", callbacks=callbacks, trials=9, finalists=1, finalist_seeds=2
    )
    heard = read_json(tmp_path / "heard.json")
    assert [what for what, *_ in heard].count("setup") == 1
    configs, results = {}, defaultdict(list)
    for _, trial_id, config, result in (one for one in heard if one[0] == "result"):
        configs[trial_id] = config
        results[trial_id].append(result)
    assert {one[1] for one in heard if one[0] == "complete"} == configs.keys()

    rows = read_csv(folder / "trials.csv")
    searched = [trial_id for trial_id, config in configs.items() if config["stage"] == "search"]
    assert sorted(configs[trial_id]["trial"] for trial_id in searched) == list(range(9))
    assert {row["state"] for row in rows} == {"complete", "stopped"}
    for trial_id in searched:  # also those that were paused and promoted, which tell their history again
        number = configs[trial_id]["trial"]
        assert configs[trial_id]["train.lr"] == float(rows[number]["train.lr"])
        assert [result["val/loss"] for result in results[trial_id]] == curve(folder, number)
        assert all(result["training_iteration"] == result["epoch"] for result in results[trial_id])
    assert {config["seed"] for config in configs.values() if config["stage"] == "confirm"} == {1, 2}
    (levels,) = (results[trial_id] for trial_id, config in configs.items() if config["stage"] == "prune")
    assert [(level["level"], level["sparsity"], level["val/loss"]) for level in levels] == [
        (int(row["level"]), float(row["sparsity"]), float(row["score"])) for row in read_csv(folder / "pruning.csv")
    ]

    notes = read_json(folder / "summary.json")["notes"]
    assert sum("Broken failed in on_trial_result" in note and "server is down" in note for note in notes) == 1
    assert tensorboard_curve(folder, "trial-0", "ray/tune/val/loss") == pytest.approx(curve(folder, 0), rel=1e-6)


WATCHED_WANDB = """
import signal
from ray.air.integrations.wandb import WandbLoggerCallback

class Watched(WandbLoggerCallback):
    "Notes how many runs are open at each result, and presses Ctrl-C once a paused trial has gone on."

    opened, ended, seen = [], [], []

    def log_trial_start(self, trial):
        self.opened.append(trial.config["trial"])
        super().log_trial_start(trial)

    def log_trial_result(self, iteration, trial, result):
        super().log_trial_result(iteration, trial, result)
        self.seen.append(len(self.opened) - len(self.ended))
        if self.opened.count(trial.config["trial"]) == 2 and "ctrl-c" not in self.kwargs["tags"]:
            self.kwargs["tags"].append("ctrl-c")
            signal.raise_signal(signal.SIGINT)

    def log_trial_end(self, trial, failed=False):
        self.ended.append(trial.config["trial"])
        super().log_trial_end(trial, failed)
"""


@pytest.mark.slow
def test_wandb_keeps_no_run_open_for_a_paused_trial_and_none_after_ctrl_c(tmp_path, sweep_with, monkeypatch):
    pytest.importorskip("wandb")
    (tmp_path / "watched.py").write_text(WATCHED_WANDB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    callback = {"_target_": "watched.Watched", "project": "p", "mode": "offline", "dir": str(tmp_path), "tags": []}
    callback["settings"] = {"x_disable_stats": True, "x_disable_meta": True}
    with pytest.raises(SweepError, match="Interrupted"):
        sweep_with(callbacks=[callback], trials=4, task={"step_seconds": 0.05})
    from watched import Watched

    assert sorted(Watched.ended) == sorted(Watched.opened) and len(Watched.opened) > len(set(Watched.opened))
    assert max(Watched.seen) == 1
    runs = [folder.name.rpartition("-")[2] for folder in tmp_path.glob("wandb/offline-run-*")]
    assert len(set(runs)) == 4  # the trial that went on has kept its run's id


def tensorboard_curve(folder, name, tag):
    from tensorboardX.proto.event_pb2 import Event

    (file,) = folder.glob(f"tune/*/{name}/events.out.tfevents.*")
    data, values = file.read_bytes(), []
    while data:  # a record is its length, a checksum, an event and another checksum
        size = int.from_bytes(data[:8], "little")
        values += [one.simple_value for one in Event.FromString(data[12 : 12 + size]).summary.value if one.tag == tag]
        data = data[16 + size :]
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "stops_at"),
    [
        ("ASHAScheduler", {"max_t": 9, "reduction_factor": 3}, {1, 3}),
        ("HyperBandScheduler", {"max_t": 9}, {1, 3}),
        ("MedianStoppingRule", {"time_attr": "epoch", "grace_period": 3}, set(range(3, 9))),
    ],
)
def test_a_stock_scheduler_stops_trials_where_it_says_and_disturbs_no_curve(sweep_with, name, arguments, stops_at):
    folder = sweep_with(stopping={"_target_": SCHEDULERS + name, **arguments}, trials=14)
    rows = read_csv(folder / "trials.csv")
    stopped = [row for row in rows if row["state"] == "stopped"]
    assert len(rows) == 14 and rows[0]["state"] == "complete" and 3 <= len(stopped) <= 12
    assert {row["reason"] for row in stopped} == {f"stopped by {name}"}
    assert {int(row["epochs"]) for row in stopped} <= stops_at
    assert min(float(row["score"]) for row in stopped) > read_json(folder / "summary.json")["best"]["score"]
    assert_curves_are_undisturbed(folder)


@pytest.mark.slow
def test_a_scheduler_that_changes_a_trials_settings_is_refused_when_it_does(sweep_with):
    """This is the last sweep, since it leaves its job in the slot."""
    with pytest.raises(SettingError, match="Meddler changes a trial's settings"):
        sweep_with(stopping={"_target_": "listener.Meddler"})


@pytest.mark.parametrize(
    ("stopping", "message"),
    [
        ({"_target_": SCHEDULERS + "PopulationBasedTraining"}, "PopulationBasedTraining copies checkpoints"),
        ({"_target_": SCHEDULERS + "ResourceChangingScheduler"}, "changes a trial's resources"),
        ({"_target_": SCHEDULERS + "HyperBandForBOHB"}, "needs BOHB's own searcher"),
        ({"_target_": SCHEDULERS + "Asha"}, "Asha cannot be built"),
        ({"_target_": SCHEDULERS + "ASHAScheduler", "maxt": 3}, "unexpected keyword argument 'maxt'"),
        ({"_target_": SCHEDULERS + "ASHAScheduler", "time_attr": "epochs"}, "time_attr=epochs is not reported"),
        ({"_target_": SCHEDULERS + "ASHAScheduler", "mode": "max"}, "would keep the worst trials"),
        ({"_target_": SCHEDULERS + "ASHAScheduler", "metric": "val/accuracy"}, "needs a stopping.mode"),
        ({"_target_": "optuna.pruners.MedianPruner"}, "is not a Ray Tune TrialScheduler"),
    ],
)
def test_a_scheduler_that_cannot_work_is_refused_by_name(tmp_path, stopping, message):
    with pytest.raises(SettingError, match=message):
        named_scheduler(configure(write_space(tmp_path, stopping=stopping)))
