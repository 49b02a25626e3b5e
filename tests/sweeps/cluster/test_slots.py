"""Sweeps on real Ray: Tune, TorchTrainer slots, gloo DDP, and the ways in which their processes die."""

import contextlib
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

import sweeps
from tests import toy
from tests.support import curve, read_csv, read_json, write_space
from tests.sweeps.cluster.conftest import JOINING_RAY, kept_slots
from trainables import SettingError, fit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]
TRAINABLE = "_Inner"  # the subclass that tune.with_parameters makes


def sweep(space, *words):
    return space.parent / sweeps.sweep(space, f"results={space.parent}", "tracking.uri=none", *words).folder


def traced(folder, what):
    """The (process, ranks) of each load of the data, or each first update."""
    lines = [line.split() for line in (folder / "trace").read_text().splitlines()]
    return [(int(pid), int(ranks)) for kind, pid, ranks in lines if kind == what]


def assert_curves_are_undisturbed(folder, tolerance=0.0, **task):
    for row in read_csv(folder / "trials.csv"):
        if row["state"] in ("complete", "stopped"):
            straight = fit(toy.Toy(width=int(row["task.width"]), **task), {"epochs": 9, "lr": float(row["train.lr"])})
            expected = [report["metrics"]["val/loss"] for report in straight.history][: int(row["epochs"])]
            assert curve(folder, int(row["trial"])) == pytest.approx(expected, rel=0, abs=tolerance)


def assert_nothing_stays_held():
    import ray

    deadline = time.monotonic() + 20
    while ray.available_resources().get("CPU") != 2 and time.monotonic() < deadline:
        time.sleep(0.2)
    assert ray.available_resources().get("CPU") == 2


def own_actors(name):
    """The process ids of this Ray's live actors of one class."""
    from ray._private.state import actors

    return [actor["Pid"] for actor in actors(actor_state_name="ALIVE").values() if name in actor["ActorClassName"]]


@pytest.fixture(scope="class")
def home(shared_ray, tmp_path_factory):
    """The code folder of a class's sweeps, which share their slots. A test that breaks one comes last."""
    with kept_slots():
        yield tmp_path_factory.mktemp("home")
    assert_nothing_stays_held()


class TestTwoSlots:
    def test_twenty_trials_start_one_trainer_and_load_the_data_once_per_slot(self, home, tmp_path, monkeypatch):
        from ray.train.torch import TorchTrainer

        fits, original = [], TorchTrainer.fit
        monkeypatch.setattr(TorchTrainer, "fit", lambda self: fits.append(self) or original(self))
        space = write_space(home, task={"trace": str(tmp_path / "trace"), "dropout": 0.2, "loads": 2})
        trainables, everyone, done = set(), set(), threading.Event()

        def count_actors():
            while not done.wait(0.3):
                trainables.update(own_actors(TRAINABLE))
                everyone.update(own_actors(""))

        threading.Thread(target=count_actors, daemon=True).start()
        folder = sweep(space, "name=twenty", "trials=20", "pruning=oneshot")
        done.set()
        assert len(fits) == 2
        assert len(trainables) == 2 + 1  # for the search, and for the pruning chain
        assert len(everyone - trainables) == 2 + 1  # the workers and the queue, and none of Train's helpers
        assert sorted(traced(tmp_path, "data")) == sorted(set(traced(tmp_path, "train")))
        assert len(traced(tmp_path, "train")) == 2 + 20 + 1  # the first batch, dense and pruned; the trials; the level
        assert 8 <= sum(row["state"] == "stopped" for row in read_csv(folder / "trials.csv")) < 20
        assert_curves_are_undisturbed(folder, dropout=0.2)
        assert (folder / "pruned/model.safetensors").exists()

    def test_a_slot_with_a_sticky_device_error_costs_no_trial_and_is_named(self, home, tmp_path):
        task = {"fault": "assert", "fault_slot": 1, "trace": str(tmp_path / "trace"), "loads": 2}
        folder = sweep(write_space(home, task=task), "name=sticky", "trials=20", "stopping=none")
        assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 20
        notes = read_json(folder / "summary.json")["notes"]
        assert any("failed in slot 1: AcceleratorError: CUDA error: device-side assert" in note for note in notes)
        assert (folder / "best/model.safetensors").exists()
        assert_curves_are_undisturbed(folder)


class TestOneSlotOfTwoWorkers:
    def test_two_workers_run_real_ddp_and_their_slot_survives_an_exception_on_one_rank(self, home, tmp_path):
        task = {"trace": str(tmp_path / "trace"), "fault": "bug", "fault_width": 32, "fault_rank": 1}
        space = write_space(home, task=task, search={"task.width": [8, 16, 32], "train.lr": [0.003, 0.03]})
        folder = sweep(space, "name=ddp", "workers=2", "pruning=gradual")
        rows = read_csv(folder / "trials.csv")
        assert {row["reason"] for row in rows if row["task.width"] == "32"} == {"IndexError: the user's own bug"}
        assert sum(row["state"] == "failed" for row in rows) == 2
        assert [ranks for _, ranks in set(traced(tmp_path, "train"))] == [2, 2]
        assert_curves_are_undisturbed(folder, tolerance=1e-5)  # fp32 sums in another order

    def test_a_killed_rank_costs_nothing_but_time(self, home, tmp_path):
        task = {"fault": "die", "fault_step": 10, "fault_rank": 1, "once": str(tmp_path / "once")}
        folder = sweep(write_space(home, task=task), "name=killed", "workers=2", "trials=2")
        assert (tmp_path / "once").exists()
        assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 2
        assert_curves_are_undisturbed(folder, tolerance=1e-5)


def test_two_workers_shard_a_model_and_prune_it_with_memory_that_goes_back_to_the_system(tmp_path):
    space = write_space(tmp_path, train={"shard": "hidden"}, trials=1)
    with kept_slots():
        folder = sweep(space, "workers=2", "pruning=oneshot", "pruning.sparsity=0.5")
        environments = [psutil.Process(pid).environ() for pid in own_actors("RayTrainWorker")]
    assert ["mmap_threshold" in one.get("GLIBC_TUNABLES", "") for one in environments] == [True, True]
    assert_curves_are_undisturbed(folder, tolerance=1e-5)
    assert read_json(folder / "summary.json")["pruning"]["sparsity"] == 0.5


def test_more_workers_than_cpus_are_refused_with_what_is_needed_and_what_exists(tmp_path):
    with pytest.raises(SettingError, match="workers=3 needs 3 CPUs, but this machine has 2 CPUs"):
        sweep(write_space(tmp_path), "workers=3")


def test_a_trial_that_keeps_dying_or_hanging_fails_by_name_and_the_sweep_goes_on(tmp_path):
    # Were `fault` itself searched, the check would run into it, to see whether it changes the loss.
    task = {"label": "die", "fault": "${task.label}", "trace": str(tmp_path / "trace")}
    space = write_space(tmp_path, task=task, search={"task.label": ["die", "hang", "none"]})
    rows = read_csv(sweep(space, "slots=1", "retries=1", "timeout_minutes=0.1") / "trials.csv")
    died, hung, sound = sorted(rows, key=lambda row: row["task.label"])
    assert [row["state"] for row in (died, hung, sound)] == ["failed", "failed", "complete"]
    assert died["reason"].startswith("its worker died")
    assert hung["reason"].startswith("it hung for timeout_minutes=0.1 in after_update, at toy.py line")
    assert len(traced(tmp_path, "train")) == 1 + 2 + 2 + 1


def test_a_killed_trainable_and_then_a_killed_queue_lose_nothing(tmp_path):
    space = write_space(tmp_path, task={"trace": str(tmp_path / "trace"), "step_seconds": 0.06})
    killed = []

    def kill_in_turn():
        for trial, name in ((0, TRAINABLE), (2, "JobQueue")):
            while not (list(tmp_path.glob(f"*/trials/{trial:04d}/fold-0/latest.pt")) and own_actors(name)):
                time.sleep(0.1)
            os.kill(own_actors(name)[0], signal.SIGKILL)
            killed.append(name)

    threading.Thread(target=kill_in_turn, daemon=True).start()
    folder = sweep(space, "slots=1", "trials=4", "stopping=none")
    assert killed == [TRAINABLE, "JobQueue"]
    assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 4
    assert len(traced(tmp_path, "train")) == 1 + 4  # none began again
    assert_curves_are_undisturbed(folder)
    assert_nothing_stays_held()


def test_one_ranks_error_arrives_although_destroying_the_group_waits_for_its_peer(tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.cluster.pool.PEERS_FAIL_SECONDS", 1)
    task = {"fault": "collective", "fault_width": 32, "fault_rank": 1}
    rows = read_csv(
        sweep(write_space(tmp_path, task=task, search={"task.width": [16, 32]}), "workers=2") / "trials.csv"
    )
    assert [(row["state"], row["reason"]) for row in rows[1:]] == [("failed", "IndexError: the user's own bug")]


def test_a_worker_that_fails_before_its_first_job_shows_its_error(tmp_path, monkeypatch):
    def broken(config):
        raise ImportError("libcudart.so.13 is missing on this node")

    monkeypatch.setattr("sweeps.cluster.slots.slots.serve_slot", broken)
    monkeypatch.setattr("sweeps.cluster.slots.slots.FAILED_STARTS", 2)
    with pytest.raises(sweeps.SweepError, match="(?s)libcudart.so.13 is missing.*No slot could start"):
        sweep(write_space(tmp_path), "slots=1")


def test_an_idle_slot_gives_its_resources_back(tmp_path):
    import ray

    # One trial waits for both slots to load the data. The other waits for a third load, which `watch` pretends.
    trace = tmp_path / "trace"
    space = write_space(tmp_path, task={"trace": str(trace), "loads": 2}, search={"task.loads": [2, 3]})
    free = []

    def watch():
        while not trace.exists() or len(traced(tmp_path, "data")) < 2:
            time.sleep(0.1)
        deadline = time.monotonic() + 60
        while free.count(1) <= 5 and time.monotonic() < deadline:
            free.append(ray.available_resources().get("CPU", 0))
            time.sleep(0.2)
        with trace.open("a") as file:
            file.write("data 0 0\n")

    threading.Thread(target=watch, daemon=True).start()
    sweep(space, "cluster.idle_minutes=0.02", "stopping=none")
    assert free[0] == 0
    assert free.count(1) > 5


@pytest.fixture(scope="module")
def on_a_late_node(shared_ray, tmp_path_factory):
    """A sweep whose slot fits only on a node that joins later.

    It is the module's last, since Ray takes a while to notice that the node has gone again.
    """
    import ray

    tmp_path = tmp_path_factory.mktemp("late")
    space = write_space(tmp_path, task={"rows": 300_000}, train={"steps": 3})

    def join_late():
        while not list(tmp_path.glob("*/logs")):
            time.sleep(0.2)
        words = ["start", "--block", "--address", ray.get_runtime_context().gcs_address, "--num-cpus=3"]
        words.append(f"--object-store-memory={80 * 2**20}")
        variables = {name: value for name, value in os.environ.items() if name != "RAY_OVERRIDE_RESOURCES"}
        command = [*JOINING_RAY, *words]
        nodes.append(subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, process_group=0))

    nodes = []
    threading.Thread(target=join_late, daemon=True).start()
    try:
        return sweep(space, "slots=2", "cpus=3", "trials=3", "stopping=none", "retries=0")
    finally:
        for node in nodes:
            family = psutil.Process(node.pid).children(recursive=True)
            for process in (node, *family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def test_a_slot_that_no_node_has_room_for_starts_when_one_joins(on_a_late_node):
    assert [row["state"] for row in read_csv(on_a_late_node / "trials.csv")] == ["complete"] * 3
    assert "room for 0 of slots=2 now" in read_json(on_a_late_node / "summary.json")["notes"][0]


def test_a_large_result_is_not_overtaken_by_the_next_request(on_a_late_node):
    # The splits of this many rows travel through Ray's object store, and so arrive later than a small message.
    assert (on_a_late_node / "splits.npz").stat().st_size > 200_000
