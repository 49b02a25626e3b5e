"""The estimate of a sweep's disk use, `keep.gigabytes`, and what works after things were freed."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from sweeps.commands import clean
from tests.support import InlinePool, read_csv, read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError
from trainables.storage import Location

WIDTH = 4000
MODEL_BYTES = 4 * (11 * WIDTH + 2)
WORDS = ("name=s", "pruning=imp", "pruning.sparsity=0.8", "pruning.rate=0.2", "pruning.tolerance_abs=0.02")


def space_in(folder):
    search = {"train.lr": {"low": 1e-4, "high": 0.01, "log": True}}
    return write_space(folder, task={"width": WIDTH, "rows": 50}, train={"epochs": 3}, search=search, trials=10)


def bound(models):
    return f"keep.gigabytes={models * MODEL_BYTES / 1e9}"


def outcome(folder):
    summary = read_json(folder / "summary.json")
    return (
        [(row["state"], row["score"]) for row in read_csv(folder / "trials.csv")],
        [(row["level"], row["score"]) for row in read_csv(folder / "pruning.csv")],
        [summary[part][name] for part in ("best", "pruning") for name in ("score", "test_score")],
        [(folder / name / "model.safetensors").read_bytes()[-400:] for name in ("best", "pruned")],
    )


def watched(space, *words, slots=1):
    """The sweep's folder, and the most that it held at any write, with the old file still beside the new one."""
    results, write, peak = space.parent / "results", Location.write_with, [0]

    def write_with(self, save, durable=True):
        def save_and_measure(path):
            save(path)
            peak.append(sum(Location(str(results)).files().values()))

        write(self, save_and_measure, durable)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "write_with", write_with)
        return sweep_inline(space, *words, pool=InlinePool(slots)), max(peak)


@pytest.fixture(scope="module")
def unbounded(tmp_path_factory):
    return watched(space_in(tmp_path_factory.mktemp("disk")), *WORDS)


def copy_of(folder, tmp_path):
    return shutil.copytree(folder.parents[1], tmp_path / "copy") / "toy.yaml"


def test_the_estimate_comes_before_the_search_and_is_near_the_peak(unbounded, tmp_path, capsys):
    sweep_inline(copy_of(unbounded[0], tmp_path), *WORDS)
    before_search = capsys.readouterr().out.partition("Searching")[0]
    estimate = 1e6 * float(re.search(r"Disk: up to about ([\d.]+) MB.*half of the free", before_search)[1])
    assert unbounded[1] <= estimate <= 1.5 * unbounded[1]


def test_a_bound_holds_at_every_write_and_changes_no_result(unbounded, tmp_path):
    folder, peak = watched(space_in(tmp_path), *WORDS, bound(17))
    assert peak <= 17 * MODEL_BYTES < 0.6 * unbounded[1]
    assert outcome(folder) == outcome(unbounded[0])
    assert len(list(folder.glob("pruning/levels/*/best-*"))) < len(read_csv(folder / "pruning.csv"))
    sweep_inline(tmp_path / "toy.yaml", *WORDS, bound(17), pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]


def test_a_sweep_cut_off_after_levels_were_freed_trains_none_of_them_again(unbounded, tmp_path):
    def crash(job, event):
        if job.label.startswith("level 7"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space := space_in(tmp_path), *WORDS, bound(17), pool=InlinePool(on_event=crash))
    assert len(list(tmp_path.glob("results/s/pruning/levels/*/best-*"))) < 7
    folder = sweep_inline(space, *WORDS, bound(17), pool=(pool := InlinePool()))
    assert [job.level.number for job in pool.jobs if job.kind == "level"] == [7, 8]
    assert outcome(folder) == outcome(unbounded[0])


def test_the_default_is_half_of_what_is_free_and_uses_fewer_slots_if_it_must(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=44 * MODEL_BYTES))
    folder, peak = watched(space_in(tmp_path), "finalists=1", "finalist_seeds=2", slots=4)
    assert peak <= 22 * MODEL_BYTES
    assert "Only 2 of the 4 slots are used" in " ".join(read_json(folder / "summary.json")["notes"])


def test_a_bound_that_cannot_be_held_is_refused_before_training_with_one_that_can(tmp_path):
    with pytest.raises(SettingError, match=r"is too little: this sweep needs at least .* Set keep.gigabytes=0.003"):
        sweep_inline(space_in(tmp_path), *WORDS, bound(5), pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]


def test_a_lost_export_is_made_again_after_the_levels_were_cleaned_away(unbounded, tmp_path):
    folder = (space := copy_of(unbounded[0], tmp_path)).parent / "results/s"
    clean.main([str(folder), "delete=true"])
    assert not list(folder.glob("pruning/levels/*/*.safetensors"))
    for export in ("best", "pruned", *folder.glob("pruning/imp*/pruned")):
        shutil.rmtree(Path(folder, export))
    assert outcome(sweep_inline(space, *WORDS)) == outcome(unbounded[0])


def test_a_search_over_pruning_exports_again_after_its_levels_were_cleaned_away(tmp_path):
    space = write_space(tmp_path, train={"epochs": 2}, search={"pruning.sparsity": [0.3, 0.5]}, trials=2)
    expected = outcome(folder := sweep_inline(space, "pruning=imp"))
    clean.main([str(folder), "delete=true"])
    sweep_inline(space, "pruning=imp", pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]
    for export in ("best", "pruning/search/pruned"):
        shutil.rmtree(folder / export)
    assert outcome(sweep_inline(space, "pruning=imp")) == expected
