"""What a script is given, and what is read from its output."""

import argparse

import pytest

from sweeps.config.script_options import command_words, read_options
from sweeps.worker.scripts.printed import Lines, named_numbers, without_bar
from trainables import SettingError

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
"""


@pytest.fixture
def parsed(tmp_path):
    (tmp_path / "train.py").write_text(PARSER)
    scope = {"argparse": argparse}
    exec(PARSER, scope)
    options = read_options([tmp_path / "train.py"])
    return lambda args: vars(scope["parser"].parse_args(command_words(args, "argparse", options)))


@pytest.mark.parametrize("switch", [True, False])
def test_argparse_reads_back_every_value_as_it_was_given(parsed, switch):
    args = {"widths": [3, 4], "data": "a b; rm $HOME", "batch_size": 64, "shift": -1e-5, "name": "--odd"}
    args |= {"tag": ["x", "y"], "verbose": 2} | dict.fromkeys(("amp", "shuffle", "bias", "norm"), switch)
    assert parsed(args) == args


def test_null_leaves_the_default_and_a_switch_may_go_by_its_flag(parsed):
    found = parsed({"data": "d", "name": None, "no-shuffle": True})
    assert (found["name"], found["shuffle"]) == ("run", False)
    with pytest.raises(SettingError, match="--amp is a switch"):
        parsed({"data": "d", "amp": 3})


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
