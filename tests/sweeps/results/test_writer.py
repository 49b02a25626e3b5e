"""Records are written in the background, and a kill at any moment still loses no result."""

import shutil
import threading

import pytest

from sweeps.results import writer as writer_module
from sweeps.results.folder import SweepFolder
from sweeps.results.trial import Run, Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.progress import ProgressScale
from sweeps.search.curves import TrialSummary
from tests.support import InlinePool, curve, read_csv, sweep_inline, write_space
from trainables.settings import Objective
from trainables.storage import Location, StorageError

MANIFEST = {"seconds": 0.0, "objective": [{"metric": "val/loss", "mode": "min"}], "search": {}, "folds": 1}


def report(step, score=1.0):
    return {"step": step, "epoch": step, "examples": step, "seconds": step, "score": score, "warm": step > 1}


@pytest.fixture
def writer(tmp_path):
    return ResultsWriter(SweepFolder(Location(str(tmp_path))), dict(MANIFEST), [])


def before_trial_writes(monkeypatch, action):
    write = Location.write_json

    def write_json(self, value, **options):
        if self.name == "trial.json":
            action(value)
        write(self, value, **options)

    monkeypatch.setattr(Location, "write_json", write_json)


def test_a_slow_store_holds_up_neither_the_driver_nor_other_trials(writer, monkeypatch):
    everyone = threading.Barrier(11, timeout=60)
    before_trial_writes(monkeypatch, lambda record: everyone.wait())
    for number in range(10):
        writer.save_trial(Trial(number, {}))
    everyone.wait()  # ten writes are under way at once, and the driver has gone on
    writer.flush(now=True)
    assert [trial.number for trial in writer.folder.read_trials()] == list(range(10))


def test_a_failed_write_reaches_the_driver_and_nothing_is_deleted_after_it(writer, monkeypatch):
    def full(record):
        raise StorageError("No space left")

    before_trial_writes(monkeypatch, full)
    deleted = []
    writer.save_trial(Trial(0, {}, "complete"))
    writer.after_trial(0, lambda: deleted.append(0))
    with pytest.raises(StorageError, match="No space left"):
        writer.wait()
    assert not deleted


def test_a_long_run_writes_as_much_for_its_late_validations_as_for_its_early_ones(writer, monkeypatch):
    trial, written = Trial(0, {}, runs=[Run()]), []
    monkeypatch.setattr(writer_module.time, "monotonic", lambda: began + len(history))
    began, history = writer._flushed, trial.runs[0].history
    before_trial_writes(monkeypatch, lambda record: written.append(len(record["runs"][0]["history"])))
    for step in range(1200):  # one a second
        history.append(report(step))
        writer.save_trial(trial, now=False)
        writer.flush()
        writer.wait()
    early, late = (sum(size for size in written if start <= size < start + 400) for start in (400, 800))
    assert late < 1.15 * early  # rewriting at a fixed interval would give 1.67
    assert 1200 - written[-1] <= 15


@pytest.mark.parametrize("folds", [1, 2])
def test_a_summary_that_is_kept_up_to_date_equals_a_new_one(folds):
    facts = {"total_examples": 6, "epoch_examples": 1}
    scale, trial, kept = ProgressScale.of(facts, folds), Trial(0, {}), TrialSummary(0, {})

    def compare():
        for summary in (kept, new := TrialSummary(0, {})):
            scale.update(summary, trial, (Objective(),))
        assert kept == new

    trial.runs = [Run([report(step, 9.0) for step in (1, 2, 3)])]
    compare()
    trial.runs = [Run([report(step, 1 / step) for step in (1, 2, 3, 4)])]  # it has started again
    for fold in range(folds):
        for step in (5, 6):
            compare()
            trial.runs[fold].extend([report(step, 1 / step)])
        trial.runs[fold].result = {"state": "complete", "score": 0.1}
        compare()
        trial.runs.append(Run())
    assert [progress * folds for progress, _ in kept.curve[:4]] == pytest.approx([2 / 6, 3 / 6, 4 / 6, 5 / 6])


def test_a_result_whose_record_was_not_yet_written_is_found_again_without_training(tmp_path, monkeypatch):
    def kill(record):
        if (record["number"], record["state"]) == (2, "complete"):
            shutil.copytree(tmp_path / "results/s/trials/0002", tmp_path / "killed")

    space, words = write_space(tmp_path), ("name=s", "stopping=none")
    with monkeypatch.context() as patch:
        before_trial_writes(patch, kill)
        folder = sweep_inline(space, *words, "trials=3")
    expected = read_csv(folder / "trials.csv")
    shutil.rmtree(folder / "trials/0002")
    shutil.move(tmp_path / "killed", folder / "trials/0002")
    sweep_inline(space, *words, "trials=3", pool=(pool := InlinePool()))
    assert "trial 2" in [job.label for job in pool.jobs]
    assert read_csv(folder / "trials.csv") == expected  # with the same seconds, so it has not trained again


def test_a_trial_does_not_inherit_the_checkpoint_of_one_that_was_killed_before_its_first_record(tmp_path):
    space, words = write_space(tmp_path), ("stopping=none", "train.epochs=2")
    clean = sweep_inline(space, *words, "name=clean", "trials=2")
    folder = sweep_inline(space, *words, "name=s", "trials=1")
    shutil.copytree(folder / "trials/0000/fold-0", folder / "trials/0001/fold-0")
    sweep_inline(space, *words, "name=s", "trials=2")
    assert curve(folder, 1) == curve(clean, 1) != curve(folder, 0)
