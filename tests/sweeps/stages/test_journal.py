import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from search_spaces import Space
from sweeps.scheduling.journal import journal_bytes
from sweeps.search.curves import TrialSummary

SEARCH = {
    "lr": {"low": 1e-3, "high": 1.0, "log": True},
    "depth": {"low": 1, "high": 4},
    "optimizer": ["adam", "sgd"],
    "momentum": {"low": 0.5, "high": 0.9, "when": {"optimizer": "sgd"}},
    "sizes": [[8, 8], None],
}
USUAL = {"lr": 0.1, "depth": 2, "optimizer": "adam", "sizes": None}


def study_of(trials, signs, folder):
    space = Space(SEARCH, [], lambda key: None, lambda key, values: values[key])
    (folder / "journal.log").write_bytes(journal_bytes(space, trials, signs, "mine"))
    return optuna.load_study(study_name="mine", storage=JournalStorage(JournalFileBackend(str(folder / "journal.log"))))


def test_optuna_reads_states_values_and_curves(tmp_path):
    states = ["complete", "stopped", "paused", "diverged", "failed", "running"]
    trials = [TrialSummary(n, USUAL, state, curve=[(0.25, -0.5), (0.5, -0.6)]) for n, state in enumerate(states)]
    trials[0].costs = (-0.9,)
    study = study_of(trials, [-1], tmp_path)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "PRUNED", "FAIL", "FAIL", "RUNNING"]
    assert (study.direction.name, study.best_value, study.best_params) == ("MAXIMIZE", 0.9, USUAL)
    assert study.trials[1].intermediate_values == {2500: 0.5, 5000: 0.6}


def test_inactive_values_appear_nowhere(tmp_path):
    trials = [
        TrialSummary(0, USUAL | {"momentum": 0.7}),
        TrialSummary(1, USUAL | {"optimizer": "sgd", "momentum": 0.6}),
    ]
    first, second = study_of(trials, [1], tmp_path).trials
    assert "momentum" not in first.params | first.distributions and second.params["momentum"] == 0.6


def test_values_outside_the_ranges_are_kept(tmp_path):
    odd = {"lr": 0.0, "depth": None, "optimizer": "lion", "sizes": (4, 4)}
    study = study_of(
        [TrialSummary(0, odd, "complete", costs=(1.0,)), TrialSummary(1, USUAL, "complete", costs=(2.0,))],
        [1],
        tmp_path,
    )
    assert [trial.params for trial in study.trials] == [odd | {"sizes": "[4, 4]"}, USUAL]


def test_trials_keep_their_numbers_and_all_objectives(tmp_path):
    trials = [
        TrialSummary(2, USUAL, "complete", costs=(1.0, -2.0)),
        TrialSummary(-1, USUAL),
        TrialSummary(0, USUAL, "stopped"),
    ]
    study = study_of(trials, [1, -1], tmp_path)
    assert [direction.name for direction in study.directions] == ["MINIMIZE", "MAXIMIZE"]
    assert len(study.trials) == 3 and [(trial.number, trial.values) for trial in study.best_trials] == [(2, [1.0, 2.0])]
