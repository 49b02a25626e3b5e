"""Real multi-process DDP gives what one process gives."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from tests.trainables.small import assert_same
from tests.trainables.training import ddp_cases

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By the number of ranks, what each rank saw. Only several ranks use accumulation."""
    found = {1: [ddp_cases.observe(tmp_path_factory.mktemp("one"), accumulation=1)]}
    for size in (2, 3):
        folder = tmp_path_factory.mktemp(f"ranks{size}")
        words = [[sys.executable, "-m", ddp_cases.__name__, str(rank), str(size), str(folder)] for rank in range(size)]
        ranks = [subprocess.Popen(one, cwd=ROOT, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for one in words]
        try:
            assert [process.wait(200) for process in ranks] == [0] * size
        finally:
            for process in ranks:
                process.kill()
        found[size] = [torch.load(folder / f"seen-{rank}.pt") for rank in range(size)]
    return found


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("case", [*ddp_cases.KINDS, "weighted whole", "recomputed"])
def test_workers_and_micro_batches_change_only_rounding(seen, case, size):
    assert_same(seen[size][0][case], seen[1][0][case], tolerance=1e-9)


@pytest.mark.parametrize("rows", [21, 1])
def test_each_validation_row_counts_once_on_any_number_of_workers(seen, rows):
    for ranks in seen.values():
        for rank in ranks:
            metrics = rank[f"val {rows}"]
            assert metrics["val/rows"] == rows
            assert metrics["val/loss"] == seen[1][0][f"val {rows}"]["val/loss"]


def test_a_worker_that_runs_out_of_rows_does_not_hang_and_each_row_trains_once(seen):
    first, second = (rank["rows"] for rank in seen[2])
    assert (len(first), len(second)) == (6, 4)  # the 33rd row goes to one rank alone
    epochs = [
        first[0] + second[0] + first[1] + second[1] + first[2],
        first[3] + second[2] + first[4] + second[3] + first[5],
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(33))
    assert epochs[0] != epochs[1]
    assert epochs[0] + epochs[1] == [row for batch in seen[1][0]["rows"] for row in batch]


def test_every_rank_cuts_the_rate_when_one_process_would_also_after_a_resume_in_mid_patience(seen):
    # The gain rises until epoch 4. Patience 2 runs out at epochs 7 and 10.
    expected = [0.1] * 7 + [0.05] * 3 + [0.025] * 2
    assert all(rank["rates"] == expected for ranks in seen.values() for rank in ranks)


def test_the_check_before_a_search_gives_every_rank_the_same_verdict(seen):
    for sound, broken in (rank["checks"] for ranks in seen.values() for rank in ranks):
        assert sound == []
        assert "not saved: centre.mean" in broken[0]


def test_a_generator_of_the_datas_own_is_refused_only_where_the_ranks_draw_alike(seen):
    assert seen[1][0]["draws"] == [[], []]
    for alike, apart in (rank["draws"] for size in (2, 3) for rank in seen[size]):
        assert "every process repeats the same draws" in alike[0]
        assert apart == []


def test_a_resume_with_dropout_and_batch_norm_is_exact_under_ddp(seen):
    assert_same(*seen[2][0]["resume"])


def test_pruned_weights_are_zero_at_every_step_on_every_rank_and_in_the_ema_copy(seen):
    mask = seen[2][0]["zeros"][0][0]
    assert 0.3 < mask.float().mean() < 0.9
    steps = [zeros for rank in seen[2] for zeros in rank["zeros"]]
    assert len(steps) == 12
    assert all(torch.equal(zeros, torch.stack([mask, mask])) for zeros in steps)
