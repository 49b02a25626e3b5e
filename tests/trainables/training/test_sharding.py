"""Two real gloo workers that shard a model give what one process gives."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from tests.trainables.small import assert_same, last_weights, run
from tests.trainables.training import recipes, shard_cases
from tests.trainables.training.shard_cases import RUNS, Llama

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # on a busy machine, each exchange waits for both ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two")


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return shard_cases.observe(tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def two(folder):
    """What the leader saw."""
    run(Llama(), RUNS["full"], folder / "from one", pauses=[18], go_on=bool)
    words = [[sys.executable, "-m", shard_cases.__name__, str(rank), str(folder)] for rank in range(2)]
    ranks = [subprocess.Popen(own, cwd=ROOT, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for own in words]
    try:
        assert [process.wait(800) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return torch.load(folder / "seen-0.pt")


@pytest.mark.parametrize("kind", recipes.SCHEDULES)
def test_a_recipe_on_two_unsharded_workers_and_across_a_resume_is_the_loop_written_by_hand(two, kind):
    assert_same(two[kind], recipes.by_hand(kind)[0], tolerance=1e-6)


@pytest.mark.parametrize("case", [*RUNS, "branches", "generated"])
def test_sharding_changes_only_rounding(one, two, case):
    assert_same(two[case], one[case], tolerance=1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_sharded_run_trains_in_half_precision(one, two, precision):
    assert two[precision] == pytest.approx(one[precision], rel=5e-3)  # each rank's gradient is rounded to half


@pytest.mark.parametrize("case", shard_cases.PRUNINGS)
def test_pruning_gives_the_same_masks_and_weights(one, two, case):
    sharded, plain = (seen[f"pruned {case}"] for seen in (two, one))
    assert_same(sharded, plain, tolerance=1e-6)
    assert all(torch.equal(sharded[name] == 0, plain[name] == 0) for name in plain)
    matrices = torch.cat([weight.flatten() for name, weight in sharded.items() if "proj" in name])
    assert (matrices == 0).sum() == round(0.6 * len(matrices))


def test_the_threshold_over_shards_is_exact_also_among_ties(one, two):
    assert_same(two["masks"], one["masks"])


def test_a_rank_holds_about_half_of_the_blocks_while_it_trains(two):
    assert two["shares"] and 0.5 <= min(two["shares"]) < 0.55


def test_a_checkpoint_resumes_exactly_and_on_another_number_of_workers(one, two, folder):
    assert_same(two["resumed"], two["full"][0])
    assert_same(two["from one"], one["full"][0], tolerance=1e-6)
    told = []
    weights, result = last_weights(Llama(), RUNS["full"], folder / "for one", report=told.append)
    assert told[0][1]["step"] == 4  # it went on from the pause
    assert_same(weights, one["full"][0], tolerance=1e-6)
    left = {file.name for file in (folder / "for one").iterdir()}
    assert left == {result.weights, "result.json", "step-6.safetensors"}


def test_a_run_with_a_damaged_shard_is_trained_again(one, two, folder):
    file = next((folder / "damaged").glob("shards-*1_0.distcp"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="shards that are missing or damaged"):
        assert_same(last_weights(Llama(), RUNS["full"], folder / "damaged")[0], one["full"][0])


def test_the_check_before_a_search_works_on_shards(two):
    assert two["resumes exactly"]
    assert "not saved: centre.mean. " in two["unsaved"]


def test_a_block_that_only_some_rows_use_is_refused_by_name(two):
    assert "one worker came to rare while another came to the end" in two["chosen block"]
