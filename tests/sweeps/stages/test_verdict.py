import re
from collections import Counter

import pytest

from sweeps.results.verdict import search_verdict
from tests.support import InlinePool, read_json, sweep_inline, write_space
from trainables import fit


def two_rates(folder, baseline, other, **changes):
    train = {"lr": baseline, "epochs": 4}
    return write_space(folder, train=train, search={"train.lr": [baseline, other]}, **{"finalists": 2} | changes)


def seeds_run(pool):
    return Counter(job.seed for job in pool.jobs if "seed" in job.label)


@pytest.mark.parametrize("objective", ["val/loss", "val/accuracy"])
def test_a_clear_winner_is_called_better_and_the_baseline_is_tested_once(tmp_path, objective):
    space, pool = two_rates(tmp_path, 1e-6, 0.05, task={"rows": 600}, objective=objective), InlinePool(slots=3)
    folder = sweep_inline(space, pool=pool)
    summary = read_json(folder / "summary.json")
    against, best, baseline = summary["against_baseline"], summary["best"], summary["baseline"]
    assert against["outcome"] == "better" and seeds_run(pool) == dict.fromkeys(range(1, against["seeds"] + 1), 2)
    assert against["difference"] == pytest.approx(best["confirmed_score"] - baseline["confirmed_score"])
    assert against["low"] < against["difference"] < against["high"] and against["low"] * against["high"] > 0

    from toy import Toy

    alone = fit(Toy(rows=600), {"lr": 1e-6, "epochs": 4, "batch_size": 32}, objective={"metric": objective})
    assert baseline["test_score"] == pytest.approx(alone.test()[objective.replace("val", "test")])
    lines = search_verdict(summary)
    assert f"{best['confirmed_score']:.5g} on {against['seeds']} fresh seeds" in lines[0]
    assert lines[-1].endswith(f"against {baseline['test_score']:.5g} for the baseline.")
    assert not summary["nothing_learnt"]
    shown = (folder / "report.html").read_text().split('id="metrics"')[1].split("<details>")[0]
    assert re.findall(r"val/\w+", shown) == [objective] and f"{baseline['test_score']:.5g}" in shown

    assert read_json(sweep_inline(space, pool=(again := InlinePool())) / "summary.json")["baseline"] == baseline
    assert [job.kind for job in again.jobs] == ["check"]


def test_a_baseline_that_wins_says_how_far_behind_the_other_is(tmp_path):
    against = read_json(sweep_inline(two_rates(tmp_path, 0.05, 1e-6)) / "summary.json")["against_baseline"]
    assert (against["outcome"], against["difference"], against["seeds"]) == ("baseline", 0, 3)
    assert against["runner_up"]["difference"] > 0


def test_trials_that_learn_nothing_are_reported_as_such(tmp_path):
    summary = read_json(sweep_inline(two_rates(tmp_path, 1e-7, 1e-6)) / "summary.json")
    assert any(line.startswith("Nothing seems to have learnt") for line in search_verdict(summary))


def test_two_seeds_on_request_leave_it_undecided_and_say_how_many_it_takes(tmp_path):
    space = two_rates(tmp_path, 0.003, 0.01, finalist_seeds=2, finalist_margin=0)
    summary = read_json(sweep_inline(space, pool=(pool := InlinePool())) / "summary.json")
    assert (summary["against_baseline"]["outcome"], seeds_run(pool)) == ("undecided", {1: 2, 2: 2})
    assert search_verdict(summary)[1].endswith(f"finalist_seeds={summary['against_baseline']['seeds_needed']}")


@pytest.mark.parametrize("has_test_set", [True, False])
def test_the_verdict_says_so_if_there_is_no_test_set(tmp_path, capsys, has_test_set):
    space = write_space(tmp_path, trials=1, train={"epochs": 1})
    if not has_test_set:
        (tmp_path / "toy.py").write_text((tmp_path / "toy.py").read_text().replace(", test=0.2", ""))
    folder = sweep_inline(space)
    for text in (capsys.readouterr().out, (folder / "report.html").read_text()):
        assert ("has no test set" in text) is not has_test_set
        assert ("On the test set" in text) is has_test_set
