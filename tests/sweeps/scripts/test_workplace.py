"""A run's working folder: whatever a program does there, the user's files stay, and the next run starts clean."""

import contextlib
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps.programs.own_loop import mirror, workplace
from sweeps.programs.own_loop.workplace import Workplace
from trainables import SettingError

LARGE = b"weights of last week " * 60_000  # more than is ever copied in advance
FILES = {
    "code/small.txt": b"small\n",
    "code/model.pt": LARGE,
    "code/runs/old/best.pt": LARGE,
    "code/runs/log.txt": b"first\n",
    "data/train/rows.bin": LARGE,
    "data/labels.txt": b"labels\n",
}
needs_trap = pytest.mark.skipif(not workplace.can_trap(), reason="this system has no seccomp listener")


def make_project(root):
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    (root / "code" / "corpus").symlink_to(root / "data")
    return root


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "project")


@pytest.fixture(params=["guarded", "copied"])
def guard(request, monkeypatch):
    if request.param == "copied":
        monkeypatch.setattr(workplace, "can_trap", lambda: False)
    elif not workplace.can_trap():
        pytest.skip("this system has no seccomp listener")


def state_of(folder, with_times=True):
    """Everything below a folder, through its links too."""
    found = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        found |= {os.path.relpath(os.path.join(parent, name), folder): None for name in folders}
        for path in (Path(parent, name) for name in names):
            status = path.stat()
            found[str(path.relative_to(folder))] = path.read_bytes(), status.st_mode, with_times and status.st_mtime_ns
    return found


@contextlib.contextmanager
def opened(project, **options):
    with contextlib.closing(Workplace(str(project / "code"), nearby=["../data"], **options)) as place:
        place.prepare()
        yield place


def shell(place, line):
    command = [*place.site.launcher, "sh", "-ec", line]
    return subprocess.run(command, cwd=place.site.folder, check=True, capture_output=True, text=True).stdout


def python(source):
    return f'{sys.executable} -S -c "{source}"'


def kept(files):
    return {str(path.relative_to(files)): path.read_bytes() for path in files.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("echo new > model.pt", {"model.pt": b"new\n"}),
        ("echo more >> runs/old/best.pt", {"runs/old/best.pt": LARGE + b"more\n"}),
        ("echo second >> runs/log.txt", {"runs/log.txt": b"first\nsecond\n"}),
        ("echo new > draft && mv draft model.pt", {"model.pt": b"new\n"}),
        ("rm -r runs ../data && mkdir runs && echo new > runs/a", {"runs/a": b"new\n"}),
        ("cd ../data/train && echo new > rows.bin", {"_parent/data/train/rows.bin": b"new\n"}),
        ("mkdir ../out && echo new > ../out/a", {"_parent/out/a": b"new\n"}),
        ("echo new > corpus/labels.txt", {"corpus/labels.txt": b"new\n"}),
        ('echo new > "$(realpath model.pt)"', {"model.pt": b"new\n"}),
        ("ln -s model.pt latest && echo new > latest", {"model.pt": b"new\n", "latest": b"new\n"}),
        ("cp -r ../data/train staged && tar cf - model.pt | tar xOf - > out", {"staged/rows.bin": LARGE, "out": LARGE}),
        ("cp small.txt ../data", {"_parent/data/small.txt": b"small\n"}),
        ("tar cf - small.txt | tar xf - -C ../data", {"_parent/data/small.txt": b"small\n"}),
        ("find ../data/ runs -name '*.*' -delete; sed -i s/w/W/ small.txt", {"small.txt": b"small\n"}),
        ("chmod 600 model.pt && touch model.pt", {"model.pt": LARGE}),
        (python("import os; os.truncate('model.pt', 7)"), {"model.pt": b"weights"}),
        (python("import shutil; shutil.rmtree('../data/train')"), {}),
        (
            python("import pathlib; pathlib.Path('../data/labels.txt').resolve().write_text('new')"),
            {"_parent/data/labels.txt": b"new"},
        ),
        (python("open('../data/train/rows.bin', 'r+b').read()"), {}),
    ],
)
def test_what_a_program_changes_is_its_own_and_is_gone_for_the_next_run(project, tmp_path, guard, line, expected):
    before = state_of(project)
    with opened(project) as place:
        shell(place, line)
        place.collect(tmp_path / "files")
        assert state_of(project) == before
        assert kept(tmp_path / "files") == expected
        place.prepare()
        assert state_of(Path(place.site.folder).parent, with_times=False) == state_of(project, with_times=False)
        assert place.written() == {}


PATHS = st.sampled_from(
    ["small.txt", "model.pt", "runs", "runs/old", "runs/old/best.pt", "../data", "../data/train", "new"]
)
STEPS = st.builds(
    str.format,
    st.sampled_from(
        ["echo x > {0}", "echo x >> {0}", "rm -r {0}", "mv {0} {1}", "cp -r {0} {1}", "mkdir {0}", "echo x > {0}/y"]
    ),
    PATHS,
    PATHS,
).filter(lambda step: not re.match(r"cp -r (\S+) \1", step))  # a copy into itself fails at no fixed point


@needs_trap
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(STEPS, min_size=1, max_size=5))
def test_any_commands_do_in_the_image_what_they_do_in_a_copy(tmp_path_factory, steps):
    home = tmp_path_factory.mktemp("steps")
    project, copy = make_project(home / "project"), make_project(home / "copy")
    for root in (project, copy):
        (root / "code" / "corpus").unlink()
    before, line = state_of(project), "".join(f"{step} || true; " for step in steps)
    subprocess.run(["sh", "-c", line], cwd=copy / "code", check=True, capture_output=True)
    with opened(project) as place:
        shell(place, line)
        image = Path(place.site.folder).parent
        assert state_of(image, with_times=False) == state_of(copy, with_times=False)
        place.collect(home / "files")
        place.prepare()
        assert state_of(image, with_times=False) == state_of(project, with_times=False)
    assert state_of(project) == before


def test_torch_save_in_this_process_does_not_reach_the_users_model(project, tmp_path, guard):
    with opened(project) as place:
        place.call(lambda: torch.save(torch.ones(2), os.path.join(place.site.folder, "model.pt")))
        place.collect(tmp_path / "files")
    assert (project / "code" / "model.pt").read_bytes() == LARGE
    assert torch.load(tmp_path / "files" / "model.pt").tolist() == [1, 1]


@needs_trap
def test_data_is_read_in_place_and_a_walk_finds_all_of_it(project, monkeypatch):
    monkeypatch.setattr(mirror, "FULL_FOLDER_ENTRIES", 1)
    with opened(project) as place:
        assert shell(place, "cat model.pt ../data/train/rows.bin | wc -c").strip() == str(2 * len(LARGE))
        shell(place, python("import os; os.listdir('../data/train')"))
        assert Path(place.site.folder).with_name("data").is_symlink()
        walk = python("import pathlib; print(sorted(map(str, pathlib.Path('runs').rglob('*.*'))))")
        assert (
            shell(place, f"echo > runs/new.txt; {walk}").strip()
            == "['runs/log.txt', 'runs/new.txt', 'runs/old/best.pt']"
        )
        sizes = [
            os.lstat(os.path.join(parent, name)).st_size
            for parent, _, names in os.walk(place.scratch)
            for name in names
        ]
        assert sum(sizes) < len(LARGE) / 2


@needs_trap
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without privileges")
def test_the_trap_needs_no_privilege(project):
    with opened(project) as place:
        without = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
        line = "grep CapEff /proc/self/status; echo new > model.pt"
        done = subprocess.run(
            [*without, *place.site.launcher, "sh", "-ec", line], cwd=place.site.folder, capture_output=True
        )
        assert done.stdout.split() == [b"CapEff:", b"0" * 16]
        assert list(place.written()) == ["model.pt"]
    assert (project / "code" / "model.pt").read_bytes() == LARGE


def test_shared_paths_are_used_in_place_also_if_the_first_run_makes_them(project, tmp_path, guard):
    with opened(project, shared=["runs/old", "../data", "cache", "count.txt"]) as place:
        for _ in range(2):
            shell(place, "echo x >> runs/old/a; echo x >> ../data/b; echo x >> count.txt; test -d cache || mkdir cache")
            shell(place, "echo x >> cache/c")
            assert place.collect(tmp_path / "files") == []
            place.prepare()
    for name in ("code/runs/old/a", "data/b", "code/count.txt", "code/cache/c"):
        assert (project / name).read_text() == "x\nx\n"


def test_the_next_run_sees_what_the_user_has_changed_and_never_the_sweep(project, guard):
    (project / "code" / "results" / "mine").mkdir(parents=True)
    with opened(project, hidden=[str(project / "code" / "results" / "mine")]) as place:
        (project / "code" / "small.txt").write_text("edited\n")
        (project / "code" / "runs" / "log.txt").rename(project / "code" / "moved.txt")
        assert place.written() == {}
        place.prepare()
        assert shell(place, "cat small.txt moved.txt; ls runs; ls results").split() == ["edited", "first", "old"]


def test_a_run_that_resumes_gets_its_files_back_with_their_links_and_modes(project, tmp_path, guard):
    files = tmp_path / "files"
    with opened(project) as place:
        shell(place, 'mkdir -m 700 ckpt; echo 1 > ckpt/one; ln -s "$PWD/ckpt/one" last; echo 1 > ../data/train/note')
        names = place.collect(files)
    with opened(project) as place:
        place.put_back(files, names)
        assert shell(place, "cat last ../data/train/note; mv ckpt/one ckpt/two; rm last") == "1\n1\n"
        place.collect(files, names)
    assert kept(files) == {"ckpt/two": b"1\n", "_parent/data/train/note": b"1\n"}
    assert stat.S_IMODE((files / "ckpt").stat().st_mode) == 0o700


def test_a_link_to_the_users_file_is_still_safe_to_write_to_after_a_pause(project, tmp_path, guard):
    with opened(project) as place:
        shell(place, "ln -s model.pt latest")
        names = place.collect(tmp_path / "files")
        place.prepare()
        place.put_back(tmp_path / "files", names)
        shell(place, "echo new > latest")
    assert (project / "code" / "model.pt").read_bytes() == LARGE


def test_without_the_trap_data_that_is_too_large_to_copy_must_be_shared(project, monkeypatch):
    monkeypatch.setattr(workplace, "can_trap", lambda: False)
    monkeypatch.setattr(mirror, "UNGUARDED_BYTES", 1.5 * len(LARGE))
    (project / "code" / "corpus").unlink()
    (project / "code" / "runs" / "old" / "best.pt").write_bytes(2 * LARGE)
    with pytest.raises(SettingError, match=r"runs is too large to copy.*shared=\[runs\]"), opened(project):
        pass
    with opened(project, shared=["runs", "../data"]) as place:
        assert shell(place, "cat runs/log.txt ../data/labels.txt") == "first\nlabels\n"


@needs_trap
@pytest.mark.parametrize(("line", "status"), [("exit 3", 3), ("kill -KILL $$", -9), ("kill -SEGV $$", -11)])
def test_the_trap_ends_as_its_program_ended(project, line, status):
    with opened(project) as place, pytest.raises(subprocess.CalledProcessError) as caught:
        shell(place, line)
    assert caught.value.returncode == status
