"""The upload, and what a job makes of it, without Ray: the tests unpack it where Ray would."""

import io
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest

from sweeps.cluster.shipping import submission
from sweeps.cluster.shipping.bundles import plan_cargo, stamp
from sweeps.commands import submit
from sweeps.identity import fingerprints, sweep_name
from sweeps.results.spaces import sweep_space
from sweeps.uploads import SUBMISSION
from tests.support import ROOT, configure, sweep_inline, write_space
from trainables import SettingError

RESULTS = "results=/shared/sweeps"
TASK = """
from dataclasses import dataclass
from pathlib import Path
from toy import Toy

@dataclass(frozen=True)
class Reader(Toy):
    path: Path = Path()
    api_key: str = ""

    def data(self):
        print("read", self.path.read_text(), repr(self.label), self.api_key[::-1])
        return super().data()
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    write_space(folder / "model", task={"_target_": "reader.Reader", "path": "../data/rows.csv"})
    write(folder, {"model/reader.py": TASK, "data/rows.csv": "1,2", "data/other.csv": "", ".gitignore": "data"})
    write(folder, {"spaces/wide.yaml": "defaults: [../model/toy.yaml, _self_]\ntrials: 3"})
    monkeypatch.chdir(folder)
    return folder


def unpack(prepared, tmp_path, name="_ray_pkg_1"):
    job = tmp_path / "runtime_resources" / "working_dir_files" / name
    zipfile.ZipFile(io.BytesIO(prepared.archive)).extractall(job)
    return job


def test_the_upload_holds_code_spaces_and_named_data_but_no_private_or_bulky_files(project):
    write(
        project / "model",
        {"vocabulary.txt": "", "a.tmp": "", ".gitignore": "*.tmp", ".rayignore": "notes/", ".env": ""},
    )
    write(project / "model", {"notes/a.txt": "", "env/pyvenv.cfg": "", "env/a.py": "", "results/old/sweep.json": ""})
    (project / "model" / "circle").symlink_to(project / "model")
    names = zipfile.ZipFile(io.BytesIO(submission.prepare(["space=spaces/wide", RESULTS]).archive)).namelist()
    expected = {"model/reader.py", "model/toy.py", "model/toy.yaml", "model/vocabulary.txt", "spaces/wide.yaml"}
    assert {name.removeprefix(f"uploaded{project}/") for name in names} == expected | {"data/rows.csv", SUBMISSION}


def test_a_job_has_the_name_fingerprints_and_recorded_paths_of_the_same_command_at_home(project, tmp_path, monkeypatch):
    home = configure("spaces/wide.yaml", RESULTS)
    expected = sweep_name(home), fingerprints(home), sweep_space(home)
    job = unpack(submission.prepare(["space=spaces/wide.yaml", RESULTS]), tmp_path)
    project.rename(tmp_path / "gone")
    monkeypatch.chdir(f"{job}/uploaded{project}")
    away = configure("spaces/wide.yaml", RESULTS)
    assert Path(away.recipe({}).program["path"]).read_text() == "1,2"
    assert (sweep_name(away), fingerprints(away), sweep_space(away)) == expected


def test_data_that_is_too_large_is_read_at_its_own_path(project, tmp_path, monkeypatch):
    write(project, {"data/rows.csv": "0" * 20_000})
    monkeypatch.setattr(submission, "LIMIT_BYTES", 10_000)
    prepared = submission.prepare(["space=model/toy.yaml", RESULTS])
    assert len(prepared.cargo.notes) == 1 and re.search("rows.csv .* is too large", prepared.cargo.notes[0])
    monkeypatch.chdir(f"{unpack(prepared, tmp_path)}/uploaded{project}")
    assert configure("model/toy.yaml").recipe({}).program["path"] == str(project / "data" / "rows.csv")
    # The code's folder is in the upload, so its parent is there in part.
    monkeypatch.chdir(project)
    (project / ".gitignore").unlink()
    prepared = submission.prepare(["space=model/toy.yaml", RESULTS, "task.path=."])
    monkeypatch.chdir(f"{unpack(prepared, tmp_path, '_ray_pkg_2')}/uploaded{project}")
    assert configure("model/toy.yaml", "task.path=.").recipe({}).program["path"] == str(project)


def test_a_code_folder_that_is_too_large_sends_its_modules_and_no_part_of_the_rest(tmp_path):
    write(tmp_path, {"task.py": "x = 1", "images/a.png": "0" * 60, "images/b.png": "0" * 60})
    cargo = plan_cargo(str(tmp_path), [], 100)
    assert list(cargo.files) == [str(tmp_path / "task.py")] and ".rayignore" in cargo.notes[0]


def test_a_stale_copy_has_another_stamp_but_a_longer_log_has_not(tmp_path):
    write(tmp_path, {"task.py": "x = 1", "slurm-1.out": ""})
    (bundle,) = plan_cargo(str(tmp_path), [], 100).bundles
    before = stamp(bundle)
    write(tmp_path, {"slurm-1.out": "trial 0 complete"})
    assert stamp(bundle) == before
    write(tmp_path, {"task.py": "x = 2"})
    assert stamp(bundle) != before


@pytest.mark.slow
def test_text_arrives_whole_and_a_secret_comes_from_the_nodes_environment(project, tmp_path):
    label = "<script>=1+1;b `true` $HOME é"
    words = ["space=spaces/wide.yaml", "debug=true", f"task.label={label}", "task.api_key=${oc.env:NODES_KEY}"]
    job = unpack(prepared := submission.prepare([*words, f"task.path={project}/data/rows.csv"]), tmp_path)
    assert "hush" not in prepared.entrypoint + (job / SUBMISSION).read_text()
    project.rename(tmp_path / "gone")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NODES_KEY": "hush-hush"}
    done = subprocess.run(prepared.entrypoint, shell=True, cwd=job, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"read 1,2 {label!r} hsuh-hsuh" in done.stdout
    assert (job / "uploaded").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("space=pfn", "results=results would land in the Ray job's temporary folder"),
        ("space=pfn results=out", "results=out would land"),
        ("space=pfn results=s3://bucket/path", "MLflow's database would land"),
        (f"space=pfn {RESULTS} tracking.uri=sqlite:///mlflow.db", "MLflow's database would land"),
        (f"space=pfn {RESULTS} cluster.address=head:6379", "cluster.address would have no effect"),
        (f"space=pfn {RESULTS} trails=3", "Did you mean 'trials'"),
        ("job=one trials=3", "trials would have no effect"),
        ("job=one detach=true", "detach would have no effect"),
        ("space=pfn stop=true", "needs the job=ID"),
        ("space=pfn detach=soon", "must be true or false"),
        ("job=one address=head:6379", "must be the URL"),
    ],
)
def test_bad_input_is_refused_before_any_connection(words, message, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it connected"))
    with pytest.raises(SettingError, match=message):
        submit.main(["address=http://127.0.0.1:8265", *words.split()])


def test_a_plain_job_refuses_records_in_its_temporary_folder(tmp_path, monkeypatch):
    space = write_space(tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1")
    monkeypatch.chdir(space.parent)
    with pytest.raises(SettingError, match="results would land in the Ray job's temporary folder"):
        sweep_inline(space, results="results")
    with pytest.raises(SettingError, match="database would land in the Ray job's temporary folder"):
        sweep_inline(space, "tracking.uri=sqlite:///mlflow.db", results=tmp_path / "kept")
    assert not (space.parent / "results").exists() and not (tmp_path / "kept").exists()
