"""What the commands answer to the words that people try first."""

import sys

import pytest

from sweeps.__main__ import COMMANDS, main
from sweeps.commands import run
from tests.support import InlinePool, configure, read_json, write_space

SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=1)
print(f"val_loss={parser.parse_args().lr}")
"""
RANKED = "objective: {metric: val_loss, mode: min}"


@pytest.fixture
def sweeps(tmp_path, monkeypatch, capsys):
    """The command, in a folder with a task's space and a script's. It returns its exit status and what it printed."""
    write_space(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "script.yaml").write_text(f"script: train.py\n{RANKED}\nsearch: {{args.lr: [0.1, 0.2]}}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(line):
        monkeypatch.setattr(sys, "argv", ["sweeps", *line.split()])
        with pytest.raises(SystemExit) as ending:
            sys.exit(main())
        return ending.value.code, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize("name", ["toy.yaml", "my space, 2 (new).yaml", "3"])
def test_the_space_needs_no_key(tmp_path, monkeypatch, name):
    write_space(tmp_path, train={"epochs": 1}).rename(tmp_path / (name if "." in name else f"{name}.yaml"))
    monkeypatch.chdir(tmp_path)
    run.run(run.sweep_words(["trials=1", name, "name=s", "tracking.uri=none"]), InlinePool().open)
    assert read_json(tmp_path / "results/s/summary.json")["best"]["trial"] == 0


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("run toy.yaml --trials 5", "Write: trials=5\n"),
        ("run --debug toy.yaml --trials=5 --seed 1", "Write: debug=true trials=5 seed=1\n"),
        ("run --space toy.yaml --train.weight-decay 0.1", "Write: space=toy.yaml train.weight_decay=0.1\n"),
        ("run toy.yaml trials 5", "no spaces, as in trials=5"),
        ("run toy.yaml lr=0.1", "Write: train.lr=0.1\n"),
        ("run toy.yaml --lr 1e-3", "Write: train.lr=1e-3\n"),
        ("run toy.yaml learning_rate=0.1", "Write: train.lr=0.1\n"),
        ("run toy.yaml epochs=3", "Write: train.epochs=3\n"),
        ("run toy.yaml dropout=0.5", "Write: task.dropout=0.5\n"),
        ("run toy.yaml lr=choice(0.1,0.2)", "Did you mean 'train.lr'?"),
        ("run toy.yaml train.learning_rate=0.1", "Did you mean 'train.lr'?"),
        ("run toy.yaml train.learning_rate=choice(0.1,0.2)", "Did you mean 'train.lr'?"),
        ("run toy.yaml train.wd=0.1", "Did you mean 'train.weight_decay'?"),
        ("run toy.yaml idle_minutes=1", "Did you mean 'cluster.idle_minutes'?"),
        ("run script.yaml lr=0.1", "Write: args.lr=0.1\n"),
        ("run script.yaml --epochs 3", "Write: args.epochs=3\n"),
        ("run script.yaml n_trials=3", "Did you mean 'trials'?"),
        ("run toy.yaml slurm.nodes=2", "`sweeps submit`"),
        ("toy.yaml", "To run it: sweeps run toy.yaml"),
        ("submit toy.yaml --slurm.nodes 2", "Write: slurm.nodes=2\n"),
        ("steer results/s --trials 40", "Write: trials=40\n"),
        ("clean --delete results/s", "Write: delete=true\n"),
        ("predict results/s --input a.csv", "Write: input=a.csv\n"),
        ("ui --port 5001", "Write: port=5001\n"),
        ("run --help learning_rate", "Did you mean 'train.lr'?"),
    ],
)
def test_a_word_in_another_form_is_answered_with_the_right_one(sweeps, line, answer):
    status, printed = sweeps(line)
    assert status == 2 and answer in printed and len(printed.splitlines()) == 1


@pytest.mark.parametrize("line", ["run script.yaml --api-key hunter2hunter2", "run script.yaml api_key=hunter2hunter2"])
def test_an_answer_repeats_no_secret(sweeps, line):
    printed = sweeps(line)[1]
    assert "api_key=" in printed and "hunter2" not in printed


def test_a_value_that_begins_with_a_dash_is_no_option(tmp_path):
    config = configure(write_space(tmp_path), *run.sweep_words(["task.label=--fast", "task.fault_slot=-2"]))
    assert (config.recipe({}).program["label"], config.recipe({}).program["fault_slot"]) == ("--fast", -2)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_each_help_fits_a_screen_and_has_examples(sweeps, command):
    status, printed = sweeps(f"{command} --help")
    lines = printed.rstrip().splitlines()
    assert status == 0 and len(lines) < 24 and max(map(len, lines)) <= 80
    assert any(line.startswith(f"  sweeps {command}") for line in lines)
    assert sweeps(f"help {command}") == (0, printed)


@pytest.mark.parametrize(
    ("topic", "shown", "left_out"),
    [
        ("spaces", "pfn", "train.lr="),
        ("settings", "train.plateau_factor=0.5", "task.rows"),
        ("budget", "budget.hours=", "train.lr="),
        ("toy.yaml", "task.rows=200", "budget.hours"),
        ("space=script.yaml", "searched: [0.1, 0.2]", "train.lr"),
    ],
)
def test_help_on_a_topic_shows_that_topic(sweeps, topic, shown, left_out):
    status, printed = sweeps(f"run --help {topic}")
    assert status == 0 and shown in printed and left_out not in printed


@pytest.mark.parametrize(
    ("own", "word", "expected"),
    [
        ("adam", "args.opt.lr=0.1", {"lr": 0.1}),
        ({"lr": 0.1}, "args.opt=adam", "adam"),
        ({"lr": 0.1, "eps": 1}, "args.opt.lr=0.2", {"lr": 0.2, "eps": 1}),
    ],
)
def test_a_functions_keyword_is_text_or_a_mapping_and_never_both(tmp_path, own, word, expected):
    (tmp_path / "keywords.py").write_text("def train(opt, depth=1): pass")
    space = tmp_path / "function.yaml"
    space.write_text(f"function: keywords.train\n{RANKED}\nargs: {{opt: {own}}}\nsearch: {{args.depth: [1, 2]}}")
    assert configure(space, word).recipe({"args.depth": 2}).program["args"] == {"opt": expected, "depth": 2}
    searched = configure(space, "args.opt=choice(sgd,lion)")
    assert searched.recipe({"args.depth": 2, "args.opt": "sgd"}).program["args"] == {"opt": "sgd", "depth": 2}


def test_a_file_of_the_users_that_hides_the_package_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweeps.py").touch()
    monkeypatch.setattr("sys.argv", ["sweeps", "run", "sweep.yaml"])
    assert main() == 2 and "your sweeps.py" in capsys.readouterr().err
