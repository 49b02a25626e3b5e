"""The logic of a sweep's Slurm job, against stand-ins for Slurm's commands. `make test-slurm` uses a real cluster."""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from sweeps.cluster.slurm import allocation, controller, following
from sweeps.cluster.slurm.submission import limit_seconds
from sweeps.commands import run, submit
from sweeps.config.overrides import parse_overrides
from sweeps.errors import SweepError
from sweeps.loading import load_config
from tests.scripted import bowl_space
from tests.support import ROOT, InlinePool, read_csv, write_space
from tests.sweeps.cluster.test_command import assert_all_end
from trainables import SettingError

STAND_IN = """#!/bin/sh
# Notes its words, and gives the next of its answers. The last one stays.
here=${0%/*}
printf '%s\\n' "${0##*/} $*" >> "$here/calls"
case "${0##*/} $1" in
"sbatch "*) cat > "$here/script"; printf '%s\\0' "$@" > "$here/options"; env > "$here/environment"; echo '77;cluster' ;;
"scontrol show") set -- "$here"/answer-*; cat "$1" || exit; [ $# = 1 ] || rm "$1" ;;
esac
"""
JOB = """JobId=77 JobName=toy
   JobState={state} Reason={reason} Dependency=(null)
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode={status}:0
   StdOut={log}
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "100% a log.out"
        folder.mkdir()
        for name in ("sbatch", "scontrol", "scancel"):
            (folder / name).write_text(STAND_IN)
            (folder / name).chmod(0o755)
        (folder / "calls").touch()

    def will_answer(self, *states, status=0):
        for index, text in enumerate(states):
            state, _, reason = text.partition(" ")
            log = str(self.log).replace("%", "%%")
            answer = JOB.format(state=state, reason=reason or "None", status=status, log=log)
            (self.folder / f"answer-{index}").write_text(answer)

    def read(self, name):
        return (self.folder / name).read_text()

    def options(self, *words):
        assert submit.main(["toy.yaml", "detach=true", *words]) == 0
        return self.read("options").split("\0")[:-1]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    stand_in = Slurm(tmp_path / "slurm")
    monkeypatch.chdir(write_space(tmp_path / "mine").parent)
    monkeypatch.setenv("PATH", f"{stand_in.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(following, "READ_SECONDS", 0)
    monkeypatch.setattr(following, "ASK_SECONDS", 0)
    return stand_in


def test_each_option_is_one_word_of_sbatch(slurm, tmp_path, capsys):
    words = ["slurm.nodes=2", "slurm.gpus_per_node=a100:4", "slurm.nodelist=n[1,2]", "slurm.comment=a b; $(id)"]
    options = slurm.options(*words, "slurm.exclusive=true", "slurm.hold=false", "results=100%")
    assert set(options) == {
        *("--nodes=2", "--gpus-per-node=a100:4", "--nodelist=n[1,2]", "--comment=a b; $(id)", "--exclusive"),
        *("--parsable", "--job-name=toy", "--requeue", "--open-mode=append", "--signal=B:USR2@120"),
        f"--output={tmp_path}/mine/100%%/slurm-%j.out",
    }
    assert (tmp_path / "mine" / "100%").is_dir()
    assert "sweeps submit job=77 stop=true" in capsys.readouterr().out


def test_the_users_text_reaches_the_job_as_text(slurm, tmp_path, monkeypatch):
    word = "task.label=a b; $(touch ran) `touch ran` 'é\" \\\nEND\ntouch ran\n#SBATCH --nodes=9"
    (python := tmp_path / "my 'python'").write_text("#!/bin/sh\ncat")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    slurm.options("slurm.nodes=1", word)
    order = json.loads(subprocess.run(["sh", slurm.folder / "script"], capture_output=True, check=True).stdout)
    assert (order["words"], order["directory"]) == (["space=toy.yaml", word], os.getcwd())
    assert not os.path.exists("ran") and "\n#SBATCH" not in slurm.read("script")


def test_a_secret_travels_only_in_the_environment(slurm, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_k3J9x2LmQ8vTz4Rw7YbN")
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    for word in (f"task.label={secret}", f"slurm.export=ALL,HF_TOKEN={secret}", "slurm.export=MY_KEY=4f9a1c7e2b8d60"):
        with pytest.raises(SettingError, match="holds a secret") as refusal:
            slurm.options("slurm.nodes=1", word)
        assert secret not in str(refusal.value) and slurm.read("calls") == ""
    slurm.options("slurm.nodes=1", "task.label=${oc.env:HF_TOKEN}")
    assert secret not in slurm.read("script") + slurm.read("options")
    assert secret in slurm.read("environment") and "SLURM_JOB_ID" not in slurm.read("environment")


@pytest.mark.parametrize(
    ("words", "expected", "absent"),
    [
        ("slurm.nodes=2 workers=2", "--nodes=2", "--cpus-per-task"),
        ("slurm.nodes=2 workers=3 cpus=4", "--cpus-per-task=8", None),
        ("slurm.time=8:00:00 slots=6", "--cpus-per-task=6", None),
        ("slurm.nodes=1 cpus=2 compare.a.workers=3 compare.b.cpus=4", "--cpus-per-task=6", None),
        ("slurm.gres=gpu:4 slots=4 cpus=4", "--mincpus=16", "--cpus-per-task"),
        ("slurm.gpus-per-node=a100:4", "--mincpus=4", "--cpus-per-task"),
        ("slurm.nodes=2 slurm.gpus=6", "--mincpus=3", None),
        ("slurm.gres=gpu:4 slurm.cpus-per-gpu=8", "--cpus-per-gpu=8", "--mincpus"),
        ("slurm.time=4", "--signal=B:USR2@60", None),
        ("slurm.signal=@300", "--signal=B:USR2@300", None),
        ("slurm.requeue=false", "--no-requeue", "--requeue"),
        ("slurm.output=mine.log", "--output=mine.log", None),
        ("slurm.nodes=1 task._target_=only.OnTheNodes check=false", "--nodes=1", None),
    ],
)
def test_the_job_is_fitted_to_the_sweep_unless_the_user_says_otherwise(slurm, words, expected, absent):
    options = slurm.options(*words.split())
    assert expected in options and absent not in [option.partition("=")[0] for option in options]


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [("90", 90), ("2:30", 3), ("1:30:00", 90), ("1-2", 1560), ("1-0:30", 1470), ("0-0:1:1", 2), ("0", math.inf)],
)
def test_time_limits_are_read_as_sbatch_reads_them(limit, minutes):
    assert limit_seconds(limit) == 60 * minutes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("toy.yaml", "slurm.nodes=2"),
        ("toy.yaml slurm.nodes=2 trails=3", "Did you mean 'trials'"),
        ("toy.yaml slurm.nodes=2 task.widht=3", "Did you mean 'task.width'"),
        ("toy.yaml slurm.nodes=2 task._target_=only.OnTheNodes", "add check=false"),
        ("toy.yaml slurm.nodes=2 cluster.address=head:6379", "a Ray of its own"),
        ("toy.yaml slurm.nodes=2 address=http://127.0.0.1:8265", "slurm.nodes would have no effect"),
        ("toy.yaml slurm.array=0-9", "One job runs all trials"),
        ("toy.yaml slurm.cluster=b", "SLURM_CLUSTERS"),
        ("toy.yaml slurm.N=2", "long name"),
        ("toy.yaml slurm.exclusive", "slurm.exclusive=true"),
        ("toy.yaml slurm.signal=TERM", "slurm.signal=@300"),
        ("job=77 slurm.time=5", "already been submitted"),
        ("job=churn-1a2b", "add address="),
    ],
)
def test_bad_input_is_refused_before_the_queue(slurm, words, message):
    with pytest.raises(SettingError, match=message):
        submit.main(words.split())
    assert slurm.read("calls") == ""


def test_what_slurm_refuses_is_shown_in_its_words(slurm, monkeypatch):
    (slurm.folder / "sbatch").write_text("#!/bin/sh\necho 'sbatch: error: invalid partition' >&2; exit 1")
    with pytest.raises(SettingError, match="invalid partition"):
        submit.main(["toy.yaml", "slurm.partition=none"])
    with pytest.raises(SettingError, match="does not show job=77"):
        submit.main(["job=77"])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SettingError, match="sbatch is not on the PATH"):
        submit.main(["toy.yaml", "slurm.nodes=1"])


@pytest.mark.parametrize(
    ("state", "status", "expected"), [("COMPLETED", 0, 0), ("FAILED", 2, 2), ("FAILED", 9, 1), ("TIMEOUT", 0, 1)]
)
def test_following_lasts_through_a_requeue_and_exits_as_the_sweep_did(slurm, capsys, state, status, expected):
    slurm.log.write_text("first é\nno end of line")
    slurm.will_answer("RUNNING", "RUNNING", "COMPLETING", "PENDING BeginTime", "RUNNING", state, status=status)
    assert submit.main(["job=77"]) == expected
    assert capsys.readouterr().out == "first é\nJob 77 waits in the queue (BeginTime).\nno end of line\n"


@pytest.mark.parametrize(("state", "cancels"), [("RUNNING", True), ("COMPLETED", False)])
def test_stopping_returns_once_the_job_has_ended(slurm, state, cancels):
    slurm.will_answer(state, state, "COMPLETING", "COMPLETING", "CANCELLED")
    assert submit.main(["job=77", "stop=true"]) == 0
    assert ("scancel 77" in slurm.read("calls")) == cancels
    assert len(list(slurm.folder.glob("answer-*"))) == (1 if cancels else 3)


@pytest.fixture
def stay(slurm, monkeypatch):
    """Runs one allocation of a job in this process. Its time is up at the first event for which `is_late` holds."""
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1")
    slurm.will_answer("RUNNING")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, allocation.TIME_IS_UP)}

    def run_until(is_late, *words):
        def on_event(job, event):
            if is_late(job, event):
                signal.raise_signal(allocation.TIME_IS_UP)
                raise KeyboardInterrupt  # on Ray the driver ends at its next tick, which here would be after the job

        pool = InlinePool(on_event=on_event)
        monkeypatch.setattr(allocation, "open_pool", lambda *arguments: pool.open(*arguments[:3]))
        order = allocation.Order(os.getcwd(), [*words, "name=s", "tracking.uri=none", "stopping=none"], 600)
        allocation.Allocation(order).run(run.run)
        return slurm.read("calls").count("scontrol requeue 77")

    yield run_until
    for number, handler in handlers.items():
        signal.signal(number, handler)


def at_epoch(epoch):
    return lambda job, event: event.kind == "reports" and event.content[-1]["epoch"] == epoch


def test_a_job_requeues_while_even_one_trial_gets_further_and_not_once_it_is_done(stay):
    words = ["space=toy.yaml", "trials=1"]
    assert [stay(at_epoch(epoch), *words) for epoch in (2, 5, None)] == [1, 2, 2]
    assert [row["state"] for row in read_csv("results/s/trials.csv")] == ["complete"]


def test_a_script_that_starts_afresh_and_never_fits_the_limit_is_not_requeued_for_ever(stay, tmp_path):
    word = f"space={bowl_space(tmp_path)}"
    assert stay(lambda job, event: event.kind == "reports", word) == 1
    with pytest.raises(SweepError, match="not requeued. Submit it again with a longer slurm.time"):
        stay(lambda job, event: event.kind == "reports", word)


def test_every_stay_of_a_job_finds_the_sweep_that_is_named_after_the_time(slurm, stay):
    slurm.options("slurm.nodes=1", "name=at-${now:%H%M%S%f}")
    order = allocation.Order(**json.loads(slurm.read("script").splitlines()[3]))
    names = []

    def note_name(words, open_pool):
        names.append(load_config(parse_overrides(words)).settings.name)

    for _ in range(2):
        allocation.Allocation(order).run(note_name)
    note_name(order.words, None)
    assert names[0] == names[1] != names[2]


def test_a_job_does_not_run_a_space_that_was_edited_while_it_waited(slurm, stay):
    slurm.options("slurm.nodes=1")
    order = allocation.Order(**json.loads(slurm.read("script").splitlines()[3]))
    with open("toy.yaml", "a") as file:
        file.write("seed: 7\n")
    with pytest.raises(SweepError, match="edited after this job was submitted"):
        allocation.Allocation(order).run(pytest.fail)


def test_a_sweeps_own_config_may_change_between_stays(stay):
    stay(at_epoch(None), "space=toy.yaml", "trials=1")
    assert allocation.space_digest(["space=toy.yaml"]) and not allocation.space_digest(["space=results/s/config.yaml"])


def test_a_controller_that_is_busy_once_still_requeues_the_job(stay, slurm, monkeypatch):
    monkeypatch.setattr(controller, "RETRY_SECONDS", 0)
    busy_once = '[ -e "$0.asked" ] || { touch "$0.asked"; echo "Socket timed out on send/recv" >&2; exit 1; }\nhere='
    (slurm.folder / "scontrol").write_text(STAND_IN.replace("here=", busy_once))
    assert stay(at_epoch(2), "space=toy.yaml") == 1


def test_a_job_is_not_sent_to_a_cluster_where_it_would_not_be_followed(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_CLUSTERS", "other")
    with pytest.raises(SettingError, match="SLURM_CLUSTERS"):
        slurm.options("slurm.nodes=1")


def test_a_job_that_was_cancelled_meanwhile_stays_so(stay, slurm):
    slurm.will_answer("COMPLETING")
    with pytest.raises(SweepError, match="was stopped"):
        stay(at_epoch(2), "space=toy.yaml")
    assert "requeue" not in slurm.read("calls")


def test_a_sweep_that_fails_is_not_requeued(stay, slurm):
    with pytest.raises(SweepError):
        stay(at_epoch(None), "space=toy.yaml", "task.fault=bug", "task.fault_step=9")
    assert "requeue" not in slurm.read("calls")


def test_waiting_for_the_nodes_ends_as_soon_as_one_cannot_join(monkeypatch):
    steps = {"n2": mock.Mock(poll=lambda: None), "n3": mock.Mock(poll=lambda: 1)}
    allocation.wait_for_nodes(steps, lambda: ["n1", "n2", "n3"], tick=pytest.fail)
    with pytest.raises(SweepError, match="n3 could not join.* slurm.exclude=n3"):
        allocation.wait_for_nodes(steps, lambda: ["n1"], tick=pytest.fail)
    monkeypatch.setattr(allocation, "JOIN_SECONDS", -1)
    with pytest.raises(SweepError, match="n2 has not joined"):
        allocation.wait_for_nodes(steps, lambda: ["n1", "n3"], tick=pytest.fail)


ON_TWO_NODES = """
import json, os, psutil
from sweeps.cluster.slurm.allocation import on_all_nodes
with on_all_nodes(None, tick=lambda: None) as runtime:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    (other,) = [node for node in ray.nodes() if node["NodeName"] == "n2"]
    there = NodeAffinitySchedulingStrategy(other["NodeID"], soft=False)
    seen = ray.get(ray.remote(scheduling_strategy=there)(lambda: dict(os.environ)).remote())
    family = psutil.Process().children(recursive=True)
    commands = {process.pid: " ".join(process.cmdline()) for process in family}
    print(json.dumps([ray.cluster_resources()["CPU"], seen, commands]))
"""


@pytest.mark.slow
@pytest.mark.every_version
def test_another_node_joins_with_a_new_token_that_no_command_line_shows_and_leaves_nothing(slurm, tmp_path):
    scripts = {
        "scontrol": 'case $2 in hostnames) echo n1 n2 ;; *) echo "NodeAddr=127.0.0.1" ;; esac',
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; SLURMD_NODENAME=n2 exec "$@"',
    }
    for name, script in scripts.items():
        (slurm.folder / name).write_text(f"#!/bin/sh\n{script}")
        (slurm.folder / name).chmod(0o755)
    (home := tmp_path / "home").mkdir()
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(ROOT), "RAY_AUTH_MODE": "disabled"}
    variables |= {"SLURM_JOB_NODELIST": "n[1-2]", "SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "1"}
    variables |= {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS": "2"}
    done = subprocess.run([sys.executable, "-c", ON_TWO_NODES], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cpus, seen, commands = json.loads(done.stdout)
    assert (cpus, seen["SLURMD_NODENAME"], seen["RAY_AUTH_MODE"]) == (2, "n2", "token")
    assert not {"SLURM_GPUS_PER_TASK", "SLURM_GPUS"} & seen.keys()
    assert seen["RAY_AUTH_TOKEN"] not in "".join(commands.values())
    folders = set(re.findall(r"--temp_dir=(\S+)", " ".join(commands.values())))
    assert len(folders) == 2 and not any(map(os.path.exists, folders)) and list(home.iterdir()) == []
    for pid in commands:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert_all_end([psutil.Process(int(pid))])
