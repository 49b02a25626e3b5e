"""What a script is given, and what is read from its output."""

import argparse

import pytest

from sweeps.arms import read_arms
from sweeps.config.overrides import parse_overrides
from sweeps.programs.failures import Unreported
from sweeps.programs.own_loop.curve import Curve
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.options import command_words
from sweeps.programs.own_loop.printed import Lines, named_numbers, without_bar
from sweeps.results.spaces import sweep_space
from tests.scripted import own_space
from tests.support import configure
from trainables import SettingError
from trainables.settings import Objective
from trainables.training.spec import Callbacks

PARSER = """
parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("-b", "--batch-size", type=int, default=8)
parser.add_argument("--shift", type=float, default=0.0)
parser.add_argument("--name", default="run")
parser.add_argument("--widths", type=int, nargs="+", default=[1])
parser.add_argument("--tag", action="append")
parser.add_argument("--amp", action="store_true")
parser.add_argument("--no-shuffle", dest="shuffle", action="store_false")
parser.add_argument("--bias", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--norm", type=bool, default=True)
parser.add_argument("-v", "--verbose", action="count", default=0)
parser.add_argument("--cold", dest="warm", action="store_const", const=False, default=True)
"""


def options_of(folder, source, **space):
    """The options that a real start of the script shows."""
    return configure(own_space(folder, source, search={"env.X": [1]}, env={"X": 0}, **space)).program.options


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    scope = {"argparse": argparse}
    exec(PARSER, scope)
    options = options_of(tmp_path_factory.mktemp("code"), f"import argparse{PARSER}parser.parse_args()")
    return lambda args: vars(scope["parser"].parse_args(command_words(args, "argparse", options)))


@pytest.mark.parametrize("switch", [True, False])
def test_argparse_reads_back_every_value_as_it_was_given(parsed, switch):
    args = {"widths": [3, 4], "data": "a b; rm $HOME", "batch_size": 64, "shift": -1e-5, "name": "--odd"}
    args |= {"tag": ["x", "y"], "verbose": 2} | dict.fromkeys(("amp", "shuffle", "bias", "norm", "warm"), switch)
    assert parsed(args) == args


def test_null_leaves_the_default_and_a_switch_may_go_by_its_flag(parsed):
    found = parsed({"data": "d", "name": None, "no-shuffle": True})
    assert (found["name"], found["shuffle"]) == ("run", False)
    with pytest.raises(SettingError, match="--amp is a switch"):
        parsed({"data": "d", "amp": 3})


def test_click_reads_back_every_value_as_it_was_given(tmp_path):
    source = """
@click.command()
@click.option("-l", "--learning-rate", default=0.1)
@click.option("--amp/--no-amp", default=True)
@click.option("--train/--eval", "learns", default=True)
@click.option("--fast", is_flag=True)
@click.option("--norm", type=bool, default=True)
@click.option("--tag", multiple=True)
def main(**args):
    return args
"""
    exec(source, scope := {"click": pytest.importorskip("click")})
    args = {"learning_rate": 0.2, "amp": False, "fast": True, "norm": False, "tag": ["a", "b"]}
    words = command_words(args | {"train": False}, "argparse", options_of(tmp_path, f"import click{source}main()"))
    assert scope["main"](words, standalone_mode=False) == args | {"tag": ("a", "b"), "learns": False}


@pytest.mark.parametrize(
    "source",
    [
        """import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=3)
parser.add_subparsers().add_parser("fit").add_argument("--learning-rate")
parser.parse_args()""",
        """import click
cli = click.Group(params=[click.Option(["--seed"], default=3)])
cli.add_command(click.Command("fit", params=[click.Option(["--learning-rate"])]))
cli()""",
    ],
)
def test_an_option_of_the_main_parser_goes_ahead_of_the_subcommand(tmp_path, source):
    options = options_of(tmp_path, source, script=["train.py", "fit"])
    words = command_words({"learning_rate": 0.1, "seed": 3}, "argparse", options, ["train.py", "fit"])
    assert words == ["train.py", "--seed", "3", "fit", "--learning-rate", "0.1"]


def test_undeclared_and_hydra_arguments():
    args = {"model": {"lr": 0.1}, "amp": True, "off": False, "widths": [1, 2], "clip": None}
    assert command_words(args, "argparse", {}) == ["--model.lr", "0.1", "--amp", "--widths", "1", "2"]
    assert command_words(args, "hydra", {}) == ["model.lr=0.1", "amp=true", "off=false", "widths=[1,2]", "clip=null"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("val_acc=0.93\n", [0.93]),
        ("Epoch 3 | loss: 1e-3, val_acc: 93.5%.\r\n", [93.5]),
        ('{"val_acc": 0.5, "note": "val_acc=9"}\n', [0.5]),
        ("{'loss': 2, 'val_acc': '0.25'}\n", [0.25]),
        ("val_acc=tensor(0.75, device='cuda:0')\n", [0.75]),
        ("2025-01-01 12:00:00,123 INFO \x1b[1mval_acc\x1b[0m = -2\n", [-2]),
        ("val_acc: 90/120 (75%)\n", [0.75]),
        ("step 5 val_acc 0.5\n", [0.5]),
        ("val_acc: 1,234.5, loss: 2\n", [1234.5]),
        ("\rval_acc=0.1\rval_acc=0.2\n", [0.2]),
        ("best_val_acc=0.9 val_acc_top5=1 top/val_acc=1 val_acc 3 times\n", []),
        ("val_acc=0,93 val_acc=1.2.3 val_acc: 12:30\n", []),
        ("Epoch 1: 100%|███| 5/5 [00:01<00:00,  4.2it/s, v_num=0, val_acc=0.9]\n", []),
        ("\r12it [00:03,  1.5s/it, val_acc=0.9]epoch 2 val_acc=0.4\n", [0.4]),
        ("[00:12] val_acc=0.3 [5 images/s]\n", [0.3]),
    ],
)
def test_only_a_real_report_is_read_however_the_text_is_split(text, expected):
    stream = Lines()
    lines = [line for character in text for line in stream.add(character)]
    found = [pair for line in lines for pair in named_numbers(without_bar(line), ["val_acc"])]
    assert [number for name, number, _ in found if name == "val_acc"] == expected


def reports_in(text, metric, folder):
    curve = Curve(folder, Objective(metric=metric), Callbacks())
    listener = Listener(curve, [metric], folder / "output.log")
    listener.printed("stdout", text)
    listener.close()
    return [report["metrics"][metric] for report in curve.reports]


@pytest.mark.parametrize(
    ("text", "full_name"),
    [
        ("train Loss: 0.5 Acc: 0.9\nval Loss: 0.7 Acc: 0.6\n", "val Acc"),
        ("[Train] epoch 1 Acc=0.9\n[Valid] epoch 1 Acc=0.6\n", "Valid Acc"),
        ("Train Epoch: 1 Acc: 0.9\nTest set: Average loss: 0.03, Acc: 60/100 (60%)\n", "Test Acc"),
        ("train | loss 0.5 | Acc 0.9 || eval | loss 0.7 | Acc 0.6\n", "eval Acc"),
        ('{"split": "train", "Acc": 0.9}\n{"Acc": 0.6, "split": "val"}\n', "val Acc"),
    ],
)
def test_a_training_score_is_never_taken_for_the_validations(tmp_path, text, full_name):
    with pytest.raises(Unreported, match=f"ambiguous.*'{full_name}'"):
        reports_in(text, "Acc", tmp_path)
    assert reports_in(text, full_name, tmp_path) == [0.6]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["val_acc=0.5", "New best val_acc: 0.5", "val_acc=0.5", "val_acc=0.4", "Best val_acc: 0.5"], [0.5, 0.5, 0.4]),
        (["Saving, val_acc=0.5", "val_acc=0.5", "val_acc=0.5", "Saving, val_acc=0.7", "val_acc=0.7"], [0.5, 0.5, 0.7]),
        (["val_acc=0.5 (saved)", "val_acc=0.4", "val_acc=0.7 (saved)"], [0.5, 0.4, 0.7]),
        (["epoch 1 val_acc=0.5 best=0.5", "epoch 2 val_acc=0.5 best=0.5"], [0.5, 0.5]),
        (["epoch 1 val_acc=0.5 (best)", "epoch 2 val_acc=0.5"], [0.5, 0.5]),
        (["Best val_acc: 0.5"], [0.5]),
        (["\r1/2 val_acc=9\r2/2 val_acc=8", "val_acc=0.5"] * 5, [0.5] * 5),
        (["val_acc=7: 100%|###| 3/3, val_acc=9.0", "val_acc=0.5"], [0.5]),
        ([f"\r1/2 val_acc=9\r2/2 val_acc={n}" for n in range(5)], [0, 1, 2, 3, 4]),
        (["1/2 loss=9\r2/2 loss=8\rval_acc=0.5"], [0.5]),
        (["train.py:9: UserWarning: sizes differ", "  val_acc = 0.9 * hits(x)", "  val_acc = 0.5"], [0.5]),
        (['  File "train.py", line 9, in main', "    val_acc = 1.0 / 0", "val_acc=0.5"], [0.5]),
    ],
)
def test_echoes_lines_of_progress_and_quoted_code_do_not_add_reports(tmp_path, lines, expected):
    assert reports_in("\n".join(lines), "val_acc", tmp_path) == expected


TEXTS = """import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--version", type=str)
parser.add_argument("--commit")
parser.add_argument("--lr", type=float)
parser.parse_args()
def main(version="1.0", commit: str = "", lr="auto"): ...
"""


@pytest.mark.parametrize("kind", [{}, {"function": "train.main"}])
def test_text_that_looks_like_a_number_arrives_as_it_was_typed(tmp_path, kind):
    space = own_space(tmp_path, TEXTS if not kind else TEXTS.replace("parser.parse_args()", ""), **kind)
    config = configure(space, "args.version=1.10", "args.commit=1234e56", "args.lr=1e-3", "env.PYTHON=3.10")
    program = config.recipe(config.baseline).program
    assert program["args"] == {"version": "1.10", "commit": "1234e56", "lr": 0.001}
    assert program["env"] == {"PYTHON": "3.10"}
    (tmp_path / "stored.yaml").write_text(sweep_space(config))
    stored = configure(tmp_path / "stored.yaml")
    assert stored.recipe(stored.baseline).program["args"] == program["args"]


@pytest.mark.parametrize(("ends", "kind"), [("0.0,1.0", float), ("0,1e0", float), ("0,1", int)])
def test_the_spelling_of_an_intervals_ends_decides_whether_it_holds_fractions(tmp_path, ends, kind):
    space = own_space(tmp_path, "def main(dropout=0): ...", function="train.main")
    assert type(configure(space, f"args.dropout=interval({ends})").space.point([0.3])["args.dropout"]) is kind


def test_a_later_value_replaces_typed_text_and_a_switch_stays_one(tmp_path):
    space = own_space(tmp_path, "def main(): ...", function="train.main")
    config = configure(space, "env.N=2.0", "env={N:4}", "env.AMP=true")
    assert config.recipe({}).flat().items() >= {"env.N": 4, "env.AMP": True}.items()


def test_each_arm_gets_its_own_text(tmp_path):
    space = own_space(tmp_path, "def main(): ...", function="train.main", compare={"a": {}, "b": {"env": {"V": 4}}})
    words = [f"space={space}", "env.V=3.10", "compare.c.env.V=3.20"]
    assert [arm.check().recipe({}).flat()["env.V"] for arm in read_arms(parse_overrides(words))] == ["3.10", 4, "3.20"]
