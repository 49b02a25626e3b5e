"""Which numbers of a run are its reports, how far it has come, and whether its values arrived."""

import ast
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sweeps
from sweeps.commands.run import main as run_command
from sweeps.programs.failures import Unreported
from sweeps.programs.own_loop.curve import Curve
from sweeps.programs.own_loop.listener import Listener
from sweeps.results.ruler import position, ruler_of
from tests.scripted import own_space
from tests.support import InlinePool, configure, curve, read_csv, read_json, sweep_inline
from trainables import SettingError
from trainables.probe import sweeps_probe
from trainables.settings import Objective
from trainables.training.spec import Callbacks


def logs(source, step=None, writer="", **numbers):
    return {"kind": "numbers", "source": source, "numbers": numbers, "step": step, "writer": writer}


def present(source):
    return {"kind": "present", "source": source}


def heard(folder, events, metric="acc"):
    """The reports' numbers. An event is a printed line, or a message of the probe."""
    listener = Listener(Curve(folder, Objective(metric=metric, mode="max"), Callbacks()), [metric], folder / "log")
    for event in events:
        listener.printed("stdout", f"{event}\n") if isinstance(event, str) else listener.told(event)
    listener.close()
    return [report["metrics"] for report in listener.curve.reports]


def test_a_number_that_reaches_several_sources_counts_once_in_its_most_exact_form(tmp_path):
    events = [present("wandb"), present("tensorboard")]
    for step, acc in enumerate((0.123, 0.456, 0.456)):
        events += [f"acc={acc:.1f}", logs("wandb", step, acc=acc), logs("tensorboard", step, acc=acc)]
    assert [report["acc"] for report in heard(tmp_path, events)] == [0.123, 0.456, 0.456]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([present("mlflow"), "acc=0.1", "acc=0.3", "acc=0.2", logs("mlflow", acc=0.3004)], [0.1, 0.3, 0.2]),
        ([present("mlflow"), "acc=0.1", "acc=0.9", logs("mlflow", acc=0.5)], [0.5]),
        ([present("wandb"), "acc=0.1", logs("wandb", loss=2), "acc=0.2"], [0.1, 0.2]),
        ([present("wandb"), "train acc: 0.9", "val acc: 0.5", logs("wandb", acc=0.5)], [0.5]),
        ([present("trainer"), logs("wandb", acc=0.1), logs("trainer", acc=0.1), logs("wandb", acc=0.7)], [0.1]),
        ([logs("wandb", acc=0.1), {"kind": "log", "numbers": {"acc": 0.1}}], [0.1]),
    ],
)
def test_the_curve_comes_from_the_source_that_has_it(tmp_path, events, expected):
    assert [report["acc"] for report in heard(tmp_path, events)] == expected


def test_what_a_terminal_would_obey_reaches_neither_the_log_nor_a_name(tmp_path):
    events = ["\x1b]0;title\x07\x1b[2Jdone\x08\x9b", logs("wandb", acc=1, **{"\x1b[31mred": 2})]
    assert heard(tmp_path, events) == [{"acc": 1, "red": 2}]
    assert (tmp_path / "log").read_text() == "done\n"


def test_numbers_that_are_logged_one_by_one_are_grouped_by_their_step(tmp_path):
    events = []
    for epoch in (1, 2):
        events += [logs("tensorboard", 100 * epoch - batch, loss=batch + epoch) for batch in (1, 0)]
        events += [logs("tensorboard", epoch, acc=epoch / 10), logs("tensorboard", epoch, f1=epoch / 5)]
    assert heard(tmp_path, events) == [{"loss": n, "step": n, "acc": n / 10, "f1": n / 5} for n in (1, 2)]


def test_a_name_that_two_writers_share_must_be_given_with_its_writer(tmp_path):
    events = [logs("tensorboard", 0, "train", acc=0.9), logs("tensorboard", 0, "val", acc=0.5)]
    (tmp_path / "named").mkdir()
    assert heard(tmp_path / "named", events, "val acc")[0]["val acc"] == 0.5
    with pytest.raises(Unreported, match="'train acc' and 'val acc'"):
        heard(tmp_path, events)


@pytest.mark.parametrize(
    "lines",
    [
        ["acc 0.2 (0.2)", "acc 1.0 (0.6)"],
        ["acc: 20.0% (avg: 30.0%)"],
        [f"Epoch [{epoch}/2], Step [{step}/200], acc: 0.5" for epoch in (1, 2) for step in (100, 200)],
    ],
)
def test_a_batch_is_never_taken_for_the_score(tmp_path, lines):
    with pytest.raises(Unreported, match="single batches.*objective.pattern"):
        heard(tmp_path, lines)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["[1/2] val_acc 0.2 (0.2)", "[2/2] val_acc 1.0 (0.6)", " * val_acc 0.6"] * 6, [0.6] * 6),
        (["val_acc: 0.5 (best 0.7)", "val_acc: 6/10 (60%)"], [0.5, 0.6]),
        ([f"epoch {epoch} step {step}/200 val_acc=0.5" for epoch in (1, 2) for step in (100, 200)], [0.5] * 4),
        (["hits 90/100 val_acc=0.9", "hits 80/100 val_acc=0.8"], [0.9, 0.8]),
        (["  val_acc                 =     0.6", "val_acc=[15.]", "val_acc=[[0.5]]", "val_acc=[1, 2]"], [0.6, 15, 0.5]),
        (['{"val_acc": [0.5], "each": [' + "0.123456789, " * 9000 + "1]}"], [0.5]),
        (["val_acc=0.25 each: " + "0.123456789 " * 9000], [0.25]),
    ],
)
def test_a_line_with_one_meaning_is_read(tmp_path, lines, expected):
    assert [report["val_acc"] for report in heard(tmp_path, lines, "val_acc")] == expected


@pytest.mark.parametrize(("pattern", "message"), [("acc .*", "group around the number"), ("(", "regular expression")])
def test_a_pattern_that_cannot_find_a_number_is_refused(tmp_path, pattern, message):
    with pytest.raises(SettingError, match=message):
        configure(own_space(tmp_path, "", objective={"metric": "acc", "pattern": pattern}))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sets(st.integers(0, 10**6), min_size=2, max_size=30))
def test_a_trial_that_reports_where_the_baseline_did_has_come_as_many_reports(steps):
    history = [{"metrics": {"step": step}, "examples": number} for number, step in enumerate(sorted(steps), 1)]
    places = [
        position(ruler_of(history), one["metrics"], last) for last, one in zip([None, *history], history, strict=False)
    ]
    assert places == list(range(1, len(steps) + 1))


def test_trials_are_compared_at_equal_epochs_however_often_they_report(tmp_path):
    source = """def main(every):
    for tick in range(every, 73, every):
        print(f"epoch {tick / 8} acc={tick / 100 - every / 1000}")
"""
    space = {"args": {"every": 8}, "search": {"args.every": [4, 1, 12]}, "also": [{"args.every": 6}], "trials": 5}
    folder = sweep_inline(own_space(tmp_path, source, function="train.main", sampler="grid", **space))
    best = sweeps.load(folder).summary["best"]
    assert best["searched"] == {"args.every": 1} and len(curve(folder, best["trial"], "acc")) == 72
    assert float(read_csv(folder / "trials.csv")[best["trial"]]["epochs"]) == 9


def test_no_trial_is_stopped_while_all_are_at_chance_and_losers_are_once_they_learn(tmp_path):
    source = """import random
def main(top, flat):
    for epoch in range(1, 31):
        print(f"acc={0.5 + (top - 0.5) * max(0, epoch - flat) / 30 + random.Random(top * epoch).random() / 1000}")
"""
    search = {"args.top": {"low": 0.6, "high": 1.0}}
    space = own_space(tmp_path, source, function="train.main", args={"top": 0.8, "flat": 5}, search=search, trials=10)
    stopped = [row for row in read_csv(sweep_inline(space) / "trials.csv") if row["state"] == "stopped"]
    assert stopped and all(float(row["epochs"]) > 5 for row in stopped)


def test_a_setting_without_effect_is_named_although_the_lines_hold_a_timing(tmp_path):
    source = """import time
def main(x, y):
    for epoch in (1, 2):
        print(f"acc={epoch * y} took={time.perf_counter()}")
"""
    space = {"args": {"x": 1, "y": 1}, "search": {"args.x": [1, 2], "args.y": [1, 2]}, "trials": 4}
    folder = sweep_inline(own_space(tmp_path, source, function="train.main", **space))
    assert read_json(folder / "summary.json")["no_effect"] == ["args.x"]


@pytest.mark.parametrize("default", ["", "=3"])
def test_only_a_baseline_of_the_users_values_is_called_their_own(tmp_path, default):
    source = f"def main(x{default}):\n    return 0.5\n"
    space = own_space(tmp_path, source, function="train.main", search={"args.x": {"low": 0, "high": 10}})
    text = str(sweeps.load(sweep_inline(space)))
    assert ("your own values" in text) == bool(default)
    assert ("middle of the range where no value of yours was known: args.x=5" in text) != bool(default)


@pytest.mark.parametrize("cut_at", [1, 2, 3, 4])
def test_a_run_that_was_cut_off_between_saving_and_reporting_starts_again(tmp_path, cut_at):
    source = f"""import os, trainables
def main():
    saved = trainables.trial_folder() / "epoch"
    for epoch in range(int(saved.read_text()) + 1 if saved.exists() else 1, 5):
        saved.write_text(str(epoch))
        if epoch == {cut_at} and not os.path.exists({str(tmp_path / "cut")!r}):
            os.mkdir({str(tmp_path / "cut")!r})
            raise KeyboardInterrupt
        trainables.log(acc=epoch, epoch=epoch)
"""
    (tmp_path / "code").mkdir()
    space = own_space(tmp_path / "code", source, function="train.main", resumable=True)
    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space, pool=InlinePool())
    assert curve(sweep_inline(space), 0, "acc") == [1, 2, 3, 4]


PARSER = "import argparse, sys\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr-decay', default=0.9)\n"


@pytest.mark.parametrize(
    ("parsing", "args", "message"),
    [
        ("parser.parse_args()", {"lr": 0.1}, "args.lr is no option of the script.*lr_decay"),
        ("parser.parse_known_args()", {"lr": 0.1}, "args.lr=0.1 did not arrive.*no such option"),
        ("parser.parse_known_args()", {"depth": 3}, "args.depth=3 did not arrive.*no such option"),
        ("parser.parse_args([*sys.argv[1:], '--lr-decay', '1'])", {"lr_decay": 0.5}, "gave it lr_decay='1'"),
        ("parser.add_argument('--amp', default=True); parser.parse_args()", {"amp": False}, "gave it amp='False'"),
    ],
)
def test_a_value_that_does_not_arrive_is_refused(tmp_path, parsing, args, message):
    with pytest.raises(SettingError, match=message):
        sweep_inline(own_space(tmp_path, f"{PARSER}{parsing}\nprint('acc=1')\n", args=args))


@pytest.mark.parametrize(
    ("parsing", "args"),
    [
        ("acc = parser.parse_known_args()[1][1]", {"depth": 3}),
        ("parser.add_argument('--n', type=lambda n: int(n) + 1); acc = parser.parse_args().n", {"n": 2}),
        ("parser.parse_args([]); acc = sys.argv[2]", {"lr_decay": 3}),
    ],
)
def test_a_value_that_the_script_reads_in_its_own_way_is_accepted(tmp_path, parsing, args):
    folder = sweep_inline(own_space(tmp_path, f"{PARSER}{parsing}\nprint(f'acc={{acc}}')\n", args=args))
    assert curve(folder, 0, "acc") == [3]


def test_the_baseline_has_the_default_that_a_first_parsers_argument_sets(tmp_path):
    source = f"""{PARSER}first = argparse.ArgumentParser()
first.add_argument("--preset")
chosen, rest = first.parse_known_args()
parser.set_defaults(**{{"slow": {{"lr_decay": 0.99}}}}.get(chosen.preset, {{}}))
parser.parse_args(rest)
"""
    space = own_space(tmp_path, source, args={"preset": "slow"}, search={"args.lr_decay": [0.5]})
    assert configure(space).baseline == {"args.lr_decay": 0.99}


@pytest.mark.parametrize(
    "source",
    [
        """import enum, tyro
Kind = enum.Enum("Kind", {"SLOW": "s"})
def main(top_k: int = 1, warm: bool = True, kind: Kind = Kind.SLOW):
    print(f"acc={top_k + 10 * warm}")
tyro.cli(main)""",
        """import click
@click.command()
@click.option("--top-k", default=1)
@click.option("--warm/--cold", default=True)
@click.option("--kind", default="SLOW")
def main(top_k, warm, kind):
    print(f"acc={top_k + 10 * warm}")
main()""",
    ],
    ids=["tyro", "click"],
)
def test_a_function_that_a_parser_calls_gets_its_own_defaults_and_then_the_trials_values(tmp_path, source):
    pytest.importorskip("tyro")
    search = {"args.top_k": [3], "args.warm": [False], "args.kind": ["SLOW"]}
    folder = sweep_inline(own_space(tmp_path, source, search=search, trials=2))
    assert [curve(folder, number, "acc") for number in (0, 1)] == [[11], [3]]


def test_a_script_without_a_parser_is_not_left_to_train_while_its_options_are_looked_for(tmp_path):
    source = f"import time\nprint('acc=1')\ntime.sleep(5)\nopen({str(tmp_path / 'trained')!r}, 'w')\n"
    (tmp_path / "code").mkdir()
    assert configure(own_space(tmp_path / "code", source, args={"lr": 1})).program.options == {}
    assert not (tmp_path / "trained").exists()


@pytest.mark.slow
def test_only_rank_0_is_heard_among_processes_that_the_script_starts(tmp_path):
    source = """import torch.multiprocessing as mp
from torch.utils.tensorboard import SummaryWriter
def work(rank):
    writer = SummaryWriter(f"runs/{rank}")
    for epoch in (1, 2):
        writer.add_scalar("acc", epoch + 10 * rank, epoch)
        print(f"rank {rank} loss={epoch + 10 * rank}")
    writer.close()
if __name__ == "__main__":
    mp.start_processes(work, nprocs=2, start_method="fork")
"""
    pytest.importorskip("tensorboard")
    for metric in ("acc", "loss"):
        folder = sweep_inline(own_space(tmp_path, source, objective=metric), f"name={metric}")
        assert curve(folder, 0, metric) == [1, 2]
    assert "rank 1 loss=12" in (folder / "trials" / "0000" / "fold-0" / "output.log").read_text()


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("ACC = 0.5\n")
    source = "import sys\nprint(f\"acc={sys.modules['sitecustomize'].ACC}\")\n"
    assert curve(sweep_inline(own_space(tmp_path, source, env={"PYTHONPATH": str(tmp_path / "site")})), 0, "acc") == [
        0.5
    ]


def test_the_probe_is_written_for_python_3_8_and_its_standard_library():
    for file in Path(sweeps_probe.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text(), feature_version=(3, 8))))
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names


def test_debug_shows_the_command_the_values_the_first_reports_and_the_files(tmp_path, capsys):
    source = f"""{PARSER}import itertools, time
parser.parse_args()
open("model.txt", "w")
for epoch in itertools.count(1):
    print(f"epoch {{epoch}} acc={{epoch / 10}}")
    time.sleep(0.01)
"""
    run_command([f"space={own_space(tmp_path, source, args={'lr_decay': 0.5})}", "debug=true"])
    shown = capsys.readouterr().out
    assert "train.py --lr-decay 0.5" in shown and "args.lr_decay=0.5 arrived in argparse as lr_decay='0.5'" in shown
    assert "Report 3, from printed: epoch=3 acc=0.3" in shown.replace("acc=0.3 epoch=3", "epoch=3 acc=0.3")
    assert "Files written: model.txt." in shown and not (tmp_path / "model.txt").exists()
