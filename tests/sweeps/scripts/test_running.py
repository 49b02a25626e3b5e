"""How a run is started and ended, and what becomes of its files."""

import os
import re
import stat
import time
from pathlib import Path

import pytest

import sweeps
from sweeps.errors import SweepError
from sweeps.programs.failures import Cancelled
from sweeps.programs.own_loop import workplace
from sweeps.programs.own_loop.runner import RunState
from sweeps.programs.script.runner import _crash
from sweeps.results.folder import SweepFolder
from sweeps.tracking.views import sweep_view, trial_view
from tests.scripted import own_space
from tests.support import InlinePool, curve, read_csv, read_json, sweep_inline
from trainables import SettingError
from trainables.storage import Location
from trainables.training.spec import Callbacks

ENTRY = "\nif __name__ == '__main__':\n    import sys\n    main(float(sys.argv[2]))\n"
KINDS = {"script": {"script": "train.py"}, "function": {"function": "train.main"}}


def space_of(folder, source, xs=(1,), kind="function", **more):
    """A sweep of `main(x)` over these values."""
    search = {"search": {"args.x": list(xs)}} if len(xs) > 1 else {}
    usual = {"args": {"x": xs[0]}, "trials": len(xs), "stopping": "none"}
    return own_space(folder, source + ENTRY, **(KINDS[kind] | usual | search | more))


def best_of(folder):
    return sweeps.load(folder).summary["best"]


# Files


@pytest.mark.parametrize("kind", KINDS)
def test_fixed_paths_leave_the_users_files_alone_and_the_winners_are_handed_out(tmp_path, kind):
    source = """import os, pathlib
def main(x):
    os.makedirs("outputs/today")  # it fails if another trial's is there
    for path in ("model.txt", "outputs/today/x.txt", pathlib.Path(__file__).resolve().parent / "beside.txt"):
        with open(path, "w") as file:
            file.write(str(int(x)))
    print(f"acc={x}")
"""
    (tmp_path / "model.txt").write_text("mine")
    folder = sweep_inline(space_of(tmp_path, source, [1, 3, 2], kind))
    assert (tmp_path / "model.txt").read_text() == "mine"
    assert not (tmp_path / "beside.txt").exists() and not (tmp_path / "outputs").exists()
    files = folder / "best" / "files"
    assert [(files / name).read_text() for name in ("model.txt", "outputs/today/x.txt", "beside.txt")] == ["3"] * 3


OVERWRITER = """import os, pathlib
def main(x, data, save, out):
    assert pathlib.Path(data, "rows.txt").read_text() == "rows"
    assert pathlib.Path(save).read_text() == "mine"
    os.makedirs(f"{out}/today")  # it fails if another trial's is there
    pathlib.Path(save).write_text(str(int(x)))
    print(f"acc={x}")
if __name__ == "__main__":
    import argparse
    parser = argparse.ArgumentParser()
    for name in ("x", "data", "save", "out"):
        parser.add_argument(f"--{name}")
    main(**vars(parser.parse_args()))
"""


@pytest.mark.parametrize(("kind", "is_guarded"), [("script", True), ("function", True), ("function", False)])
def test_paths_given_from_another_folder_are_found_and_stay_the_users(tmp_path, monkeypatch, kind, is_guarded):
    if not is_guarded:
        monkeypatch.setattr(workplace, "can_trap", lambda: False)
    code = tmp_path / "far" / "from" / "the" / "shell" / "code"
    shell = tmp_path / "shell"
    code.mkdir(parents=True)
    (shell / "data").mkdir(parents=True)
    (shell / "data" / "rows.txt").write_text("rows")
    (shell / "model.pt").write_text("mine")
    monkeypatch.chdir(shell)
    space = own_space(code, OVERWRITER, args={"x": 1}, search={"args.x": [1, 3]}, trials=2, **KINDS[kind])

    folder = sweep_inline(space, "args.data=./data", "args.save=model.pt", "args.out=.", "stopping=none")
    again = sweep_inline(folder / "best" / "space.yaml", results=tmp_path / "again")

    assert (shell / "model.pt").read_text() == "mine"
    assert sorted(os.listdir(shell)) == ["data", "model.pt"]
    assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 2
    for sweep in (folder, again):
        assert [file.read_text() for file in (sweep / "best" / "files").rglob("model.pt")] == ["3"]


def test_the_winners_space_finds_the_codes_folder_where_the_sweep_did(tmp_path):
    source = "import os\ndef main(x, data):\n    print(f'acc={len(open(os.path.join(data, \"rows\")).read())}')\n"
    (tmp_path / "rows").write_text("four")
    folder = sweep_inline(own_space(tmp_path, source, function="train.main", args={"x": 1, "data": "."}))
    again = sweep_inline(folder / "best" / "space.yaml", results=tmp_path / "again")
    assert curve(again, 0, "acc") == [4]


def test_private_names_an_argument(tmp_path):
    with pytest.raises(SettingError, match="private=args.y is none of the space's"):
        sweep_inline(space_of(tmp_path, "def main(x): pass", private="args.y"))


DOWNLOADER = """import os, time
def main(x):
    for name, content in (("data/set", b"rows"), ("cache", str(x).encode())):
        if not os.path.exists(name):
            os.makedirs(name)
            with open(f"{name}/all.bin", "wb") as file:
                file.write(content * 2**20)
            with open(os.environ["NOTES"], "a") as file:
                print(name, file=file)
    assert open("data/set/all.bin").read(4) == "rows"
    time.sleep(0.02)
    print(f"acc={open('cache/all.bin').read(1)}")
"""


@pytest.mark.parametrize(("shared", "downloads"), [([], 2), (["data"], 1)])
def test_a_download_is_not_repeated_for_each_trial_and_a_cache_of_its_values_is(tmp_path, shared, downloads):
    notes = tmp_path / "notes.log"
    folder = sweep_inline(space_of(tmp_path, DOWNLOADER, [1, 2, 3, 4, 5], env={"NOTES": str(notes)}, shared=shared))
    assert notes.read_text().split().count("data/set") == downloads
    assert all(float(row["score"]) == float(row["args.x"]) for row in read_csv(folder / "trials.csv"))
    assert (tmp_path / "data").exists() == bool(shared)


RESUMER = """import os, trainables
def main(x):
    done = int(open("ckpt/epoch").read()) if os.path.exists("ckpt/epoch") else 0
    os.makedirs("ckpt", exist_ok=True)
    for epoch in range(done + 1, 10):
        with open("ckpt/epoch", "w") as file, open("trained.txt", "a") as log:
            file.write(str(epoch))
            print(epoch, file=log)
        trainables.log(acc=x * epoch)
"""


def test_a_checkpoint_in_the_working_folder_is_there_after_a_pause(tmp_path):
    pool = InlinePool(slots=3)
    folder = sweep_inline(
        space_of(tmp_path, RESUMER, [6, 5, 4, 3, 2, 1], resumable=True, stopping="halving"), pool=pool
    )
    assert len(pool.jobs) > 6
    for number, row in enumerate(read_csv(folder / "trials.csv")):
        epochs = range(1, int(row["epochs"]) + 1)
        assert curve(folder, number, "acc") == [int(row["args.x"]) * epoch for epoch in epochs]
        assert (folder / f"trials/{number:04d}/fold-0/files/trained.txt").read_text().split() == list(map(str, epochs))


def test_a_run_whose_working_folder_was_lost_in_a_kill_starts_again(tmp_path):
    def crash(job, event):
        if event.kind == "reports" and event.content[-1]["step"] == 5:
            raise KeyboardInterrupt

    space = space_of(tmp_path, RESUMER, resumable=True, name="s")
    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space, pool=InlinePool(on_event=crash))
    run = tmp_path / "results/s/trials/0000/fold-0"
    (run / "files/ckpt/epoch").write_text("2")  # as an earlier job had left it
    RunState(is_open=True, collected=["ckpt", "trained.txt"]).write(run)
    assert curve(sweep_inline(space), 0, "acc") == list(range(1, 10))


SAVER = """import os
def main(x):
    os.makedirs("step-3/empty"); os.chmod("step-3", 0o700)
    with open("step-3/weights", "w") as file:
        file.write(str(x) * 100)
    os.chmod("step-3/weights", 0o600)
    os.symlink("step-3", "last"); os.symlink(os.path.abspath("step-3/weights"), "best.pt")
    print(f"acc={x}")
"""


def test_the_winners_links_and_modes_survive_a_new_winner_and_damage(tmp_path):
    space = space_of(tmp_path, SAVER, [1, 2], name="s")
    folder = sweep_inline(space, "trials=1")
    files = folder / "best" / "files"
    (files / "notes.txt").write_text("mine")
    sweep_inline(space)
    assert (files / "last" / "weights").read_text() == "2" * 100
    (files / "last").unlink()
    (folder / "trials/0001/fold-0/files/step-3/weights").write_text("2")  # so it must train again
    sweep_inline(space)
    assert [os.readlink(files / name) for name in ("last", "best.pt")] == ["step-3", "step-3/weights"]
    assert (files / "best.pt").read_text() == "2" * 100 and (files / "last" / "empty").is_dir()
    assert [stat.S_IMODE((files / name).stat().st_mode) for name in ("step-3", "best.pt")] == [0o700, 0o600]
    assert (files / "notes.txt").read_text() == "mine" and not (folder / "set-aside").exists()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_changed_data_folder_is_refused_and_a_cache_that_the_runs_fill_is_not(tmp_path, is_absolute):
    source = """def main(x, data, cache):
    open(f"{cache}/{x}.bin", "w").write("cached")
    return float(open(f"{data}/part/rows.bin").read())
"""
    for name in ("data/part", "cache"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "data/part/rows.bin").write_text("0.5")
    args = {name: str(tmp_path / name) if is_absolute else name for name in ("data", "cache")}
    space = space_of(tmp_path, source, [1, 2, 3], args={"x": 1} | args)
    assert sweep_inline(space, "trials=1") == sweep_inline(space, "trials=2")
    time.sleep(0.02)  # a file's clock is coarse
    (tmp_path / "data/part/rows.bin").write_text("0.6")
    with pytest.raises(SettingError, match=r"problem:\n  args.data .data. has changed\nStart"):
        sweep_inline(space)


def test_data_that_a_default_names_is_compared_too(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.bin").write_text("0.5")
    space = space_of(tmp_path, "def main(x, root='./data'):\n    return float(open(f'{root}/rows.bin').read())\n")
    sweep_inline(space)
    (tmp_path / "data/more.bin").write_text("0.6")
    with pytest.raises(SettingError, match="args.root .data. has changed"):
        sweep_inline(space)


# The score

CURVES = {1: [0.5, 0.6, 0.8, 0.7, 0.65, 0.6], 2: [0.5, 0.6, 0.7, 0.75, 0.9, 0.4], 3: [0.9, 0.8, 0.7, 0.6, 0.5, 0.45]}
SCORED = f"""import os, time
def save(name, text):
    with open(name, "w") as file:
        file.write(str(text))
def main(x):
    habit, best = os.environ["HABIT"], 0
    save("settings.json", "a long list of the settings")
    for epoch, acc in enumerate({CURVES}[x]):
        time.sleep(0.04)
        if "before" in habit and acc > best:
            save("model.pt", acc)
        if "each" in habit:
            save(f"epoch-{{epoch}}.pt" if "numbered" in habit else "last.pt", acc)
        print(f"acc={{acc}}")
        if "after" in habit and acc > best:
            save("model.pt", acc)
        best = max(best, acc)
    if "end" in habit:
        save("last.pt", acc)
"""


@pytest.mark.parametrize(
    ("kind", "habit", "words", "pick"),
    [
        ("script", "after", [], max),
        ("script", "end", [], None),
        ("function", "before each", [], max),
        ("function", "each", [], None),
        ("function", "each numbered", [], None),
        ("function", "end", ["objective.score=best"], max),
        ("function", "after", ["objective.score=last"], None),
    ],
)
def test_the_score_is_that_of_the_saved_weights_unless_it_is_set(tmp_path, kind, habit, words, pick):
    folder = sweep_inline(space_of(tmp_path, SCORED, list(CURVES), kind, env={"HABIT": habit}), *words)
    scores = {int(row["args.x"]): float(row["score"]) for row in read_csv(folder / "trials.csv")}
    assert scores == {x: pick(values) if pick else values[-1] for x, values in CURVES.items()}


# Starting and ending


def test_a_script_has_a_terminals_size_but_no_input_and_no_allocation(tmp_path, monkeypatch):
    for name in ("SLURM_NTASKS", "SLURM_JOB_ID", "SLURM_TMPDIR", "OMPI_COMM_WORLD_SIZE"):
        monkeypatch.setenv(name, "4")
    source = """import os, sys
def main(x):
    assert [name for name in os.environ if name.startswith(("SLURM", "OMPI"))] == ["SLURM_TMPDIR"]
    assert sys.stdin.read() == ""
    print("acc=" + os.popen("stty size").read().split()[1])
"""
    assert best_of(sweep_inline(space_of(tmp_path, source, kind="script")))["score"] == 120


def test_a_script_that_is_stopped_from_outside_may_clean_up(tmp_path):
    source = """import os, signal, sys, time
def main(x):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        open(os.environ["STARTED"], "w").close()
        time.sleep(100)
    finally:
        open("cleaned", "w").close()
"""
    started = tmp_path / "started"

    def pulse():
        if started.exists():
            raise Cancelled("the trial was stopped")

    class Stopping(InlinePool):
        def run(self, job, on_event):
            assert self.runner.run(job, Callbacks(pulse=pulse), print).failure.kind == "cancelled"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep_inline(
            space_of(tmp_path, source, kind="script", env={"STARTED": str(started)}, name="s"), pool=Stopping()
        )
    assert (tmp_path / "results/s/trials/0000/fold-0/files/cleaned").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_ends_the_command_and_fails_no_trial(tmp_path, kind):
    source = """import os
def main(x):
    with open("/dev/full" if x == 2 and os.path.exists("full") else "model.pt", "w") as file:
        file.write("weights")
    print(f"acc={x}")
"""
    (tmp_path / "full").touch()
    space = space_of(tmp_path, source, [1, 2], kind)
    with pytest.raises(SweepError, match="No space left on device.*the same command carries on"):
        sweep_inline(space)
    (tmp_path / "full").unlink()
    assert best_of(sweep_inline(space))["score"] == 2


FRAMES = 'Traceback (most recent call last):\n  File "train.py", line 9, in main\n    step()\n'


@pytest.mark.parametrize(
    ("output", "error", "kind"),
    [
        (
            f"Error executing job with overrides: []\n{FRAMES}KeyError: 'lr'\n\nSet HYDRA_FULL_ERROR=1.",
            "KeyError: 'lr'",
            "bug",
        ),
        (
            f"{FRAMES}RuntimeError: CUDA error: misaligned address\nCUDA kernel errors might be reported later.",
            "misaligned address",
            "device",
        ),
        (f"{FRAMES}torch.OutOfMemoryError: CUDA out of memory.\nwandb: error count 0", "CUDA out of memory.", "memory"),
        (f"{FRAMES}Bad: widths\n{FRAMES}subprocess.CalledProcessError: Command 'x' failed", "Bad: widths", "bug"),
        ("fatal error: uncorrectable ECC error encountered\nbye", "ECC error encountered", "device"),
        ("\x1b[31mError: \x1b]0;title\x07no such model\x1b[0m", "Error: no such model", "bug"),
    ],
)
def test_a_crash_is_told_by_its_real_error(output, error, kind):
    failure = _crash(1, output).failure
    assert failure.message.endswith(error) and failure.kind == kind
    assert "\x1b" not in failure.traceback


def test_a_function_keeps_its_pool_sets_its_handler_and_reads_no_input(tmp_path):
    source = """import functools, multiprocessing, signal, sys
@functools.cache
def pool():
    return multiprocessing.get_context("fork").Pool(1)
def main(x):
    signal.signal(signal.SIGTERM, lambda *_: None)
    assert sys.stdin.read() == ""
    if x == 3:
        pool().terminate()
        signal.signal(signal.SIGALRM, lambda *_: None)
    return pool().apply_async(abs, [x / 10]).get(30)
"""
    space = space_of(tmp_path, source, [1, 2, 3], also=[{"args.x": 2}, {"args.x": 3}])
    rows = read_csv(sweep_inline(space) / "trials.csv")
    assert [row["state"] for row in rows] == ["complete", "complete", "failed"]
    assert "cannot handle SIGALRM. Sweep it with `script:`" in rows[2]["reason"]


def test_the_command_is_recorded_without_secrets_and_a_metrics_name_stays_text(tmp_path, monkeypatch):
    secret, metric = "made4up7key1for9tests2", "![x](//host/a.png)<b>"
    monkeypatch.setenv("MINE", secret)
    source = f"import json\ndef main(x):\n    print(json.dumps({{{metric!r}: x}}))\n"
    settings = {"args": {"x": 1, "x_api_key": "${oc.env:MINE}"}, "env": {"HUB_TOKEN": "${oc.env:MINE}"}}
    space = space_of(tmp_path, source, kind="script", objective={"metric": metric, "mode": "max"}, **settings)
    root = sweep_inline(space)
    folder = SweepFolder(Location(str(root)))
    manifest, (trial,) = folder.require_manifest(), folder.read_trials()
    assert re.fullmatch(r"cd \S+ && HUB_TOKEN='\*\*\*' \S+ train.py --x 1 --x_api_key '\*\*\*'", trial.command)
    assert trial_view(folder, manifest, trial, None).tags["command"] == trial.command
    assert not [file for file in root.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]
    note = sweep_view(folder, manifest, read_json(root / "summary.json")).tags["mlflow.note.content"]
    assert r"!\[x\](//host/a.png)\<b\>" in note
    assert metric not in Path(root, "report.html").read_text()
