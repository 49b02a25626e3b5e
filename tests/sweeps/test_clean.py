import shutil

import pytest

from sweeps.commands import clean
from sweeps.results.lock import exclusive
from tests.support import InlinePool, curve, read_csv, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError
from trainables.storage import Location

PRUNING = ("pruning=imp", "pruning.sparsity=0.36")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    space = write_space(tmp_path_factory.mktemp("clean"))
    sweep_inline(space, "name=one", *PRUNING)
    return space.parent


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy") / "results" / "one"


def test_it_deletes_exactly_what_it_showed_and_only_when_asked(folder, capsys):
    (folder / "trials.csv.1234.partial").write_text("torn")
    (folder / "trials" / "0000" / "fold-0" / "step-5.safetensors").write_text("asked for")
    before = contents(folder)
    clean.main([str(folder)])
    shown = {line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith(" ")}
    assert contents(folder) == before

    clean.main([str(folder), "delete=true"])
    after = contents(folder)
    checkpoints = {name for name in before if "/best-" in name or "/latest" in name}
    assert before.keys() - after.keys() == shown == checkpoints | {"trials.csv.1234.partial"}
    assert len(checkpoints) >= 9 and any(name.startswith("pruning/levels") for name in checkpoints)
    assert all(before[name] == content for name, content in after.items() if name != "driver.lock")


def test_a_cleaned_sweep_resumes_without_training_and_extends_like_an_untouched_one(folder, tmp_path):
    untouched = shutil.copytree(folder.parents[1], tmp_path / "untouched") / "results" / "one"
    clean.main([str(folder), "delete=true"])
    sweep_inline(folder.parents[1] / "toy.yaml", "name=one", *PRUNING, pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]

    for one in (folder, untouched):
        sweep_inline(
            one.parents[1] / "toy.yaml", "name=one", "trials=8", "stopping=none", "pruning=imp", "pruning.sparsity=0.5"
        )
    assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 8
    assert [curve(folder, number) for number in range(8)] == [curve(untouched, number) for number in range(8)]
    scores = [[row["score"] for row in read_csv(one / "pruning.csv")] for one in (folder, untouched)]
    assert scores[0] == scores[1] and len(scores[0]) >= 3


def test_an_interrupted_sweep_keeps_what_it_is_about_to_need(tmp_path):
    def crash(job, event):
        if job.label == "trial 2" and event[0] == "end":
            raise KeyboardInterrupt

    space = write_space(tmp_path, train={"epochs": 2})
    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space, "name=one", "stopping=none", pool=InlinePool(on_event=crash))
    folder = tmp_path / "results" / "one"
    clean.main([str(folder), "delete=true"])
    assert len(list(folder.glob("trials/*/fold-0/best-*"))) == 3


def test_nothing_is_deleted_while_a_driver_holds_the_sweep(folder):
    with exclusive(Location(str(folder))):
        before = contents(folder)
        with pytest.raises(SettingError, match="is in use by process"):
            clean.main([str(folder), "delete=true"])
    assert contents(folder) == before


def test_other_folders_and_words_are_refused(folder):
    with pytest.raises(SettingError, match=r"not a sweep's folder.*These inside it are: one"):
        clean.main([str(folder.parent), "delete=true"])
    with pytest.raises(SettingError, match="nothing else but delete=true"):
        clean.main([str(folder), "delete=yes"])
