"""Replacing an export loses nothing that is the user's, and never leaves a record beside other files than its own."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps.commands import clean
from sweeps.results.exports import ExportFolder
from tests.scripted import own_space
from tests.support import read_json, sweep_inline
from trainables.storage import Location

OLD = {"model": "old weights", "hf/config": "old config", "same": "unchanged"}
NEW = {"model": "new weights", "adapter/config": "new config", "same": "unchanged"}
SAVING = """
import os, sys
args = dict(zip(sys.argv[1::2], sys.argv[2::2]))
for name in ("model.pt", "key.pem", "weights.0123abcd.partial"):
    with open(os.path.join(args["--out"], name), "w") as file:
        file.write(args["--x"])
os.chmod(os.path.join(args["--out"], "key.pem"), 0o600)
print("acc=" + args["--x"])
"""


def export(root, files, notes=None):
    def build(building):
        for name, text in files.items():
            (building / name).write(text)
        return {"about": files["model"]}

    return ExportFolder(Location(str(root)), "best").replace(build, [].append if notes is None else notes.append)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "export.json")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_our_old_files_go_and_the_users_own_stay_in_place(tmp_path):
    export(tmp_path, OLD)
    (tmp_path / "best/NOTES.md").write_text("mine")
    export(tmp_path, NEW, notes := [])
    assert contents(tmp_path) == {f"best/{name}": text for name, text in (NEW | {"NOTES.md": "mine"}).items()}
    assert not notes and not (tmp_path / "best/hf").exists()


@pytest.mark.parametrize("name", ["model", "hf/config", "adapter/config"])
def test_a_file_that_the_user_changed_or_that_is_in_the_way_is_set_aside(tmp_path, name):
    export(tmp_path, OLD)
    Location(str(tmp_path / "best" / name)).write("fine-tuned by hand")
    export(tmp_path, NEW, notes := [])
    assert contents(tmp_path / "best") == NEW
    (kept,) = tmp_path.glob(f"set-aside/*/best/{name}")
    assert kept.read_text() == "fine-tuned by hand" and name in notes[0]


def test_without_the_old_record_nothing_is_deleted_and_nothing_stale_stays(tmp_path):
    export(tmp_path, OLD)
    (tmp_path / "best/export.json").unlink()
    export(tmp_path, NEW)
    assert contents(tmp_path / "best") == NEW
    assert sorted(contents(tmp_path / "set-aside").values()) == ["old config", "old weights"]


def test_a_build_that_fails_leaves_the_old_export_as_it_was(tmp_path):
    record = export(tmp_path, OLD)
    folder = ExportFolder(Location(str(tmp_path)), "best")

    def build(building):
        (building / "model").write("half of the new")
        raise MemoryError

    with pytest.raises(MemoryError):
        folder.replace(build, print)
    assert contents(tmp_path / "best") == OLD and folder.record() == record and folder.damage() is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=3))
def test_a_kill_at_any_step_leaves_a_true_record_or_none_and_loses_nothing(kills):
    class Killed(BaseException):
        pass

    with tempfile.TemporaryDirectory() as home:
        root = Path(home)
        export(root, OLD)
        (root / "best/NOTES.md").write_text("mine")
        for survived in kills:
            steps = iter(range(survived))

            def mortal(call, steps=steps):
                def step(*arguments, **options):
                    if next(steps, None) is None:
                        raise Killed
                    return call(*arguments, **options)

                return step

            patched = {name: mortal(getattr(os, name)) for name in ("replace", "remove")}
            with mock.patch.multiple(os, **patched), contextlib.suppress(Killed):
                export(root, NEW)
            if record := ExportFolder(Location(home), "best").record():
                expected = OLD if record["about"] == OLD["model"] else NEW
                assert {name: (root / "best" / name).read_text() for name in record["files"]} == expected
        export(root, NEW)
        assert contents(root / "best") == NEW | {"NOTES.md": "mine"}


@pytest.fixture
def script_space(tmp_path):
    space = {"args": {"x": 0.1, "out": "${trial_folder}"}, "search": {"args.x": [0.1, 0.2]}, "stopping": "none"}
    return own_space(tmp_path, SAVING, **space)


def test_a_new_winner_keeps_the_users_files_and_the_modes_of_its_own(script_space):
    folder = sweep_inline(script_space)
    (folder / "best/files/mine.txt").write_text("mine")
    sweep_inline(script_space, "trials=2")
    assert (folder / "best/files/model.pt").read_text() == "0.2"
    assert (folder / "best/files/mine.txt").read_text() == "mine"
    assert stat.S_IMODE((folder / "best/files/key.pem").stat().st_mode) == 0o600


def test_a_scripts_files_survive_cleaning_and_come_back_after_damage(script_space):
    folder = sweep_inline(script_space)
    before = contents(folder / "best/files")
    clean.main([str(folder), "delete=true"])
    assert contents(folder / "best/files") == contents(folder / "trials/0000/fold-0/files") == before
    (folder / "best/files/model.pt").write_text("")
    Location(str(folder / "trials/0000/fold-0")).delete()
    sweep_inline(script_space)
    assert contents(folder / "best/files") == before
    assert read_json(folder / "summary.json")["best"]["score"] == 0.1
