import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search_spaces import SpaceError
from sweeps.commands import run
from sweeps.config.compose import built_in_spaces, compose
from sweeps.config.overrides import parse_overrides
from sweeps.config.words import as_word
from sweeps.errors import exit_status
from sweeps.identity import fingerprints, sweep_name
from sweeps.manual import settings_page
from sweeps.results.spaces import sweep_space
from tests.support import ROOT, configure, write_space
from trainables import SettingError

MOMENTUM = {
    "train.optimizer": ["adamw", "sgd"],
    "train.momentum": {"low": 0.5, "high": 0.99, "when": {"train.optimizer": "sgd"}},
}


@pytest.fixture
def space(tmp_path):
    return write_space(tmp_path)


@pytest.mark.parametrize("name", built_in_spaces())
def test_every_built_in_space_loads(name):
    needed = ["train.init_from=."] * ("???" in built_in_spaces()[name].read_text())
    config = configure(name, *needed)
    assert config.settings.description
    assert config.recipe(config.baseline).program["_target_"].startswith("trainables.tasks.")


@pytest.mark.parametrize("name", built_in_spaces("pruning"))
def test_every_pruning_preset_loads_and_yields_to_overrides(space, name):
    pruning = configure(space, f"pruning={name}", "pruning.schedule=oneshot").settings.pruning
    assert (pruning.on, pruning.schedule) == (True, ("oneshot",))


def test_loading_leaves_what_was_composed_as_it_was(space):
    config = configure(space)
    composed = compose(parse_overrides([f"space={space}", "train.compile=yes"]))
    program = config.program.with_settings(composed)
    assert (program.composed.tree["train"]["compile"], composed.tree["train"]["compile"]) == (True, "yes")


def test_nested_ranges_and_empty_sections_are_read_for_any_section(space):
    later = space.with_name("later.yaml")
    later.write_text("defaults: [toy]\ntask:\ntrain:\nsearch: {task: {heads: [1, 2]}}")
    config = configure(later)
    assert (config.space.choices("task.heads"), config.settings.train.epochs) == ([1, 2], 9)
    later.write_text("defaults: [toy]\nsearch: {seed: {low: 1, high: 5}}")
    with pytest.raises(SettingError, match="seed cannot be searched"):
        configure(later)


def test_trial_zero_has_the_spaces_own_values_and_the_tasks_defaults(space):
    assert configure(space).baseline == {"train.lr": 0.003, "task.width": 16}


def test_overrides_pin_keys_and_set_whole_ranges(space):
    config = configure(
        space,
        "task.width=8",
        "train.lr=choice(0.1,0.2)",
        "train.clip=tag(log,interval(0.1,10))",
        "+task.heads=range(1,4)",
    )
    assert set(config.space.keys) == {"train.lr", "train.clip", "task.heads"}
    assert (config.space.choices("train.lr"), config.space.bounds("train.clip")) == ([0.1, 0.2], (0.1, 10, True))
    assert config.space.choices("task.heads") == [1, 2, 3]
    assert config.recipe(config.baseline).program["width"] == 8


def test_an_interpolation_follows_each_trial(tmp_path):
    config = configure(write_space(tmp_path, task={"heads": "${task.width}"}, train={"patience": "${task.rows}"}))
    recipe = config.recipe({"train.lr": 0.1, "task.width": 32})
    assert (recipe.program["heads"], recipe.train["patience"]) == (32, 200)


def test_trials_with_other_batch_sizes_validate_with_the_baselines(space):
    config = configure(space, "train.batch_size=choice(4,32)")
    assert config.recipe({"train.batch_size": 4}).train["val_batch_size"] == 32


def test_dotted_keys_survive_their_section_and_yes_is_true_in_a_condition(space):
    lines = ["task: {_target_: toy.Toy, width: null}", "train.lr: 0.5", "train: {compile: yes}"]
    space.write_text("\n".join([*lines, "search: {task.rows: {choices: [200, 9], when: {train.compile: true}}}"]))
    config = configure(space)
    assert (config.settings.train.lr, config.baseline) == (0.5, {"task.rows": 200})
    assert configure(space, "train.compile=no").space.keys == ()


def test_an_inactive_value_is_left_out_of_the_trial(tmp_path):
    config = configure(write_space(tmp_path, search=MOMENTUM, train={"momentum": 0.8, "beta2": 0.9}))
    assert config.baseline == {"train.optimizer": "adamw"}
    assert "momentum" not in config.recipe(config.baseline).train
    assert "beta2" not in config.recipe({"train.optimizer": "sgd", "train.momentum": 0.6}).train


def test_pinning_a_key_drops_the_ranges_that_waited_for_another_value(tmp_path):
    space = write_space(tmp_path, search=MOMENTUM, train={"momentum": 0.8})
    assert configure(space, "train.optimizer=adam").space.keys == ()
    assert configure(space, "train.optimizer=sgd").baseline == {"train.momentum": 0.8}


def test_a_space_builds_on_another_and_each_files_paths_are_relative_to_it(tmp_path, monkeypatch):
    for folder in ("a", "b", "cwd"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "w.pt").touch()
    write_space(tmp_path / "a", train={"init_from": "w.pt"})
    (tmp_path / "b" / "mine.yml").write_text(
        "defaults: [../a/toy]\nresults: out\nsearch: {task.width: null, train.lr: [0.1, 0.2]}"
    )
    monkeypatch.chdir(tmp_path / "cwd")
    config = configure("../b/mine.yml")
    assert (config.settings.train.init_from, config.settings.results) == (
        str(tmp_path / "a/w.pt"),
        str(tmp_path / "b/out"),
    )
    assert (config.space.keys, config.space.choices("train.lr")) == (("train.lr",), [0.1, 0.2])
    assert configure("../b/mine.yml", "train.init_from=w.pt").settings.train.init_from == str(tmp_path / "cwd/w.pt")


TYPED = """task:
  _target_: toy.Toy
  label: no
train: {lr: 1e-3, compile: no, epochs: 010}  # café
search:
  train:
    clip: [1e0, 2]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("change", [("\n", "\n"), ("\n", "\r\n"), ("  ", "\xa0\xa0")])
def test_a_space_is_read_as_its_author_meant_it(tmp_path, encoding, change):
    path = write_space(tmp_path / "mes données (1)").with_name("é space.yml")
    path.write_bytes(TYPED.replace(*change).encode(encoding))
    config = configure(path)
    train = config.settings.train
    assert (train.lr, train.compile, train.epochs, config.recipe(config.baseline).program["label"]) == (
        0.001,
        False,
        10,
        "no",
    )
    assert config.space.choices("train.clip") == [1, 2]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.one_of(
        st.text(st.characters(exclude_categories=["Cs", "Cc"])),
        st.floats(allow_nan=False, allow_infinity=False),
        st.integers(),
        st.none(),
        st.lists(st.booleans()),
    )
)
def test_a_printed_override_reads_back_as_its_value(value):
    assert parse_overrides([as_word("task.label", value)])[0].value == value


def test_the_direction_follows_the_metric_unless_it_is_given(tmp_path):
    space = write_space(tmp_path, objective={"metric": "val/loss", "mode": "min"})
    assert configure(space, "objective.metric=val/accuracy").settings.objective[0].mode == "max"
    assert configure(space, "objective.mode=min", "objective.metric=val/accuracy").settings.objective[0].mode == "min"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trails=3"], "trails is not a setting. Did you mean 'trials'"),
        (["train.epoch=3"], "Did you mean 'train.epochs'"),
        (["task.widht=3"], "Did you mean 'task.width'"),
        (["task.widht=choice(1,2)"], "Did you mean 'task.width'"),
        (["objective.mod=max"], "Did you mean 'objective.mode'"),
        (["zzz=3"], r"zzz is not a setting. The nearest of \d+: [\w.]+, [\w.]+, [\w.]+\.$"),
        (["trials=many"], "trials='many' is refused"),
        (["task.rows=1.5"], "task.rows=1.5 is refused"),
        (["train.lr=interval(-1,1)"], "In the search: train.lr=.* is refused"),
        (["train.schedule=choice(cosine,cosin)"], "'cosin' is refused"),
        (["train.momentum=interval(0,0.9)"], "Give its range a `when`"),
        (["train.momentum=0.5"], "needs train.optimizer=sgd"),
        (["pruning.sparsity=0.5"], "needs a pruning preset"),
        (["pruning=oneshot", "pruning.rate=0.5"], "needs pruning.schedule=iterative"),
        (["pruning=imp", "pruning.train.epohcs=2"], "Did you mean 'pruning.train.epochs'"),
        (["pruning=ipm"], "not a preset"),
        (["stopping=none", "stopping.factor=2"], "stopping.factor would have no effect"),
        (["seed=choice(1,2)"], "seed cannot be searched"),
        (["train.loss_weights.loss=interval(0.1,1)"], "weighted total"),
        (["constraints=['task.width > 16']"], "trial 0, break the constraint"),
        (["train.lora=q,v"], "ambiguous"),
        (["train.init_from=absent.pt"], "does not exist"),
        (["task.label=${task.nothing}"], "interpolation cannot be followed"),
        (["task._target_=toy.Tyo"], "Did you mean 'Toy'"),
        (["task._target_=toi.Toy"], "has no toi.py"),
        (["task._target_=os.system"], "not a subclass of trainables.Task"),
        (["name=../elsewhere"], "name of one folder"),
        (["search.train.lr.high=0.5"], "needs a whole range"),
        (["train.lr=loguniform(1e-5,1e-2)"], "is no range"),
        (["train.optimizer=chioce(sgd,adam)"], "is no range"),
        (["train.lr=tag(logg,interval(0.1,1))"], "only tag"),
        (["trials"], "not of the form key=value"),
        (["objective=[{metric:val/loss},{metric:seconds}]", "stopping._target_=mine.Scheduler"], "needs one objective"),
    ],
)
def test_bad_input_is_refused_with_its_cause(space, words, message):
    with pytest.raises((SettingError, SpaceError), match=message):
        configure(space, *words)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("trials: 1\ntrials: 2", "line 2 is not valid YAML: trials is given twice"),
        ("task:\n\t_target_: toy.Toy", "Indent with spaces"),
        ("a: " + "[" * 500 + "]" * 500, "past the limits"),
        (
            "a: &a [1, 1]\n"
            + "".join(
                f"{chr(98 + n)}: &{chr(98 + n)} [*{chr(97 + n)}, *{chr(97 + n)}, *{chr(97 + n)}]\n" for n in range(20)
            ),
            "past the limits",
        ),
        ("#" * 300_000, "larger than 256 KB"),
        ("defaults: [./toy.yaml]", "neither a file nor"),
        ("task: {_target_: toy.Toy, label: '???'}", "needs a value for task.label"),
        ("format: 0", "format=0 is refused"),
        ("task: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(space, text, message):
    space.write_text(text)
    with pytest.raises(SettingError, match=message):
        configure(space)


def test_a_platform_key_is_refused_with_status_two_before_torch_is_imported(space):
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sweeps.run", f"space={space}", "trails=3"],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert (finished.returncode, "Traceback" in finished.stderr) == (2, False)
    assert finished.stderr.endswith("Error: trails is not a setting. Did you mean 'trials'?\n")
    assert not imported & {"torch", "ray", "mlflow", "optuna", "pandas"}


@pytest.mark.parametrize(
    "words",
    [
        ["trials=50", "budget.hours=1"],
        ["train.lr=interval(0.001,1)"],
        ["slots=1", "workers=2", "stopping=none", "finalists=3"],
        ["pruning=imp", "tracking.uri=none"],
        ["task.heads=1", "train.optimizer=adamw"],
    ],
)
def test_a_larger_or_wider_command_names_the_same_sweep(space, words):
    assert sweep_name(configure(space, *words)) == sweep_name(configure(space))


@pytest.mark.parametrize(
    "word",
    [
        "task.rows=99",
        "train.epochs=3",
        "task.width=8",
        "train.clip=choice(1,2)",
        "seed=1",
        "folds.count=2",
        "objective=val/accuracy",
    ],
)
def test_a_different_problem_names_another(space, word):
    assert sweep_name(configure(space, word)) != sweep_name(configure(space))


def test_a_sweep_keeps_its_name_and_fingerprints_when_its_folder_moves_or_comments_change(tmp_path):
    found = []
    for folder in (tmp_path / "here", tmp_path / "there"):
        space = write_space(folder, train={"init_from": "w.pt"})
        (folder / "w.pt").write_text("weights")
        with open(folder / "toy.py", "a") as file:
            file.write(f"# {folder.name}\n")
        found.append((sweep_name(configure(space)), fingerprints(configure(space))))
    assert found[0] == found[1]
    assert list(found[0][1]["code"]) == ["toy"]
    assert [(file["key"], file["path"]) for file in found[0][1]["files"]] == [("train.init_from", "w.pt")]


def test_the_resolved_settings_are_a_space_that_gives_the_same_trials(tmp_path):
    space = write_space(
        tmp_path, search=MOMENTUM | {"task.label": ["no", "1e3", "010", "=1+1"]}, task={"heads": "${task.width}"}
    )
    config = configure(space, "train.epochs=2", "pruning=channels", "pruning.schedule=oneshot")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "config.yaml").write_text(sweep_space(config))
    again = configure(tmp_path / "elsewhere" / "config.yaml")
    assert again.space.examples() == config.space.examples()
    assert all(again.recipe(values).flat() == config.recipe(values).flat() for values in config.space.examples())


def test_the_manual_lists_every_setting_as_the_code_has_it():
    assert (ROOT / "docs" / "settings.md").read_text() == settings_page(), "Run `make docs`."


def test_help_lists_spaces_settings_and_the_tasks_own(space, capsys):
    for topic in ("spaces", "settings", f"space={space}"):
        run.main(["--help", topic])
    text = capsys.readouterr().out
    assert all(word in text for word in ("pfn", "train.plateau_factor=0.5", "task.rows=200"))


@pytest.mark.slow
def test_debug_trains_in_the_same_process_without_ray_and_lets_exceptions_out(space):
    script = "import sys; from sweeps.commands.run import main; main(sys.argv[1:]); assert 'ray' not in sys.modules"
    words = [sys.executable, "-c", script, f"space={space}", "debug=true", f"task.trace={space.parent / 'trace'}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, cwd=space.parent, env=environment) as process:
        assert "val/accuracy" in process.communicate()[0]
    assert process.returncode == 0
    assert {line.split()[1] for line in (space.parent / "trace").read_text().splitlines()} == {str(process.pid)}
    assert not (space.parent / "results").exists()
    with pytest.raises(IndexError, match="the user's own bug"):
        exit_status(lambda: run.main([f"space={space}", "debug=true", "task.fault=bug"]))
