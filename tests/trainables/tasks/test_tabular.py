import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from benchmarks.tabular import write_generated_table
from trainables import SettingError, check_task, fit, load_model, read_table
from trainables.tasks.scores import plain_scores
from trainables.tasks.tabular import Tabular

LABELS = ["<script>", "=1+1", "a;b"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    x, code = random.normal(size=150).round(4), random.choice(["007", "1e5", "abc"], 150)
    label = np.where(code == "1e5", LABELS[0], np.where(x > 0, LABELS[1], LABELS[2]))
    amount = (5000 + 300 * x + 500 * (code == "007") + random.normal(size=150)).round(2)
    return pd.DataFrame({"x": x, "code": code, "label": label, "amount": amount})


@pytest.fixture
def task_on(tmp_path):
    def task_on(table, target="label", **settings):
        table.to_csv(tmp_path / "t.csv", index=False)
        return Tabular(path=tmp_path / "t.csv", target=target, **settings)

    return task_on


def predictions(task, model, state, table):
    with torch.no_grad():
        return pd.DataFrame(task.outputs(task.predict(model, task.inputs(table, state)), state))


def test_contract_holds(table, task_on):
    check_task(Tabular())
    check_task(task_on(table, "amount", scaling="robust", frequencies=2))
    check_task(task_on(table, features=("code",), class_weights="balanced"))


def test_new_files_get_the_original_labels_without_the_training_data(table, task_on, tmp_path):
    task = task_on(table, " LABEL", ignore=("amount",))
    run = fit(task, {"epochs": 15, "lr": 1e-2})
    run.save(tmp_path / "w.safetensors")
    task.path.unlink()
    (tmp_path / "new.csv").write_text("Code,X\n1e5,2\n1e5,\n")  # alone, this code reads as a number
    model = load_model(task, tmp_path / "w.safetensors")
    assert list(predictions(task, model, run.state, read_table(tmp_path / "new.csv"))["prediction"]) == LABELS[:1] * 2
    found = predictions(task, model, run.state, pd.DataFrame({"x": [2, -2], "code": ["007", "ABC"]}))
    assert list(found["prediction"]) == LABELS[1:]
    np.testing.assert_allclose(found[[f"probability_{label}" for label in LABELS]].sum(axis=1), 1)
    with pytest.warns(UserWarning, match="absent in training.*'new'"):
        predictions(task, model, run.state, pd.DataFrame({"x": [0], "code": ["new"]}))
    with pytest.raises(SettingError, match="held numbers in training"):
        task.inputs(pd.DataFrame({"x": ["high"], "code": ["007"]}), run.state)


@pytest.mark.parametrize("grades", [("NA", "Gd", "Ex"), ("NA", "Good", "Ex"), ("it's", "Gd", "Ex")])
@pytest.mark.parametrize("has_formats", [True, False])
def test_a_rows_inputs_do_not_depend_on_the_rest_of_its_file(table, task_on, tmp_path, grades, has_formats):
    task = task_on(table.assign(code=np.resize(grades, 150)), features=("code", "x"))
    run = fit(task, {"steps": 1})
    state = {key: value for key, value in run.state.items() if has_formats or key != "column_formats"}
    cell = grades[0].replace("'", "\u2019")
    for others in ("", "Ex,1\n", "Good,1\n"):
        (tmp_path / "new.csv").write_text(f"code,x\n{cell},0\n{others}")
        with warnings.catch_warnings(action="ignore"):
            _, keys = task.inputs(read_table(tmp_path / "new.csv", text=state["text"]), state)
        assert keys[0] == run.data["train"].dataset.tensors[1][0]


def test_a_date_that_stands_for_no_end_is_refused_until_it_is_named_as_a_gap(table, task_on):
    table["until"] = np.resize(["2024-01-31", "9999-12-31", "2023-05-01"], 150)
    with pytest.raises(SettingError, match=r"9999-12-31 in column 'until'.*task\.gaps=\[9999-12-31\]"):
        task_on(table).data()
    run = fit(task_on(table, gaps=("9999-12-31",)), {"steps": 1})
    assert run.state["dates"] == ["until"] and run.state["gappy"] and math.isfinite(run.metrics["val/loss"])


def test_a_named_code_is_a_gap_in_training_and_in_new_rows(table, task_on):
    coded = table.assign(x=table.x.mask(table.index % 6 == 0, -999))
    with pytest.raises(SettingError, match=r"-999 in column 'x', 25 time.*task\.gaps=\[-999\]"):
        task_on(coded).data()
    task = task_on(coded, gaps=(-999,))
    state = fit(task, {"steps": 1}).state
    assert abs(state["centres"][0]) < 1 and state["gappy"] == [0]
    assert task.inputs(coded[:2], state)[0][:, 0].isnan().tolist() == [True, False]


def test_differences_that_32_bits_would_lose_are_refused(table, task_on):
    with pytest.raises(SettingError, match="varies too little in column 'x'"):
        task_on(table.assign(x=table.x + 1e8)).data()
    assert "x" in task_on(table.assign(x=table.x + 1e4)).data().dataset.layout["numbers"]


def visits(cases, rows_each, spell):
    """Rows of cases with a trait of their own, which only a case's identifier reveals."""
    random = np.random.default_rng(0)
    case = random.permutation(np.repeat(np.arange(cases), rows_each))
    noise, other = random.normal(size=(2, len(case))).round(3)
    return pd.DataFrame({"who": map(spell, case), "x": other}), random.normal(size=cases)[case], noise


@pytest.mark.parametrize("spell", ["case {}".format, int, lambda case: 150 + case / 7])
@pytest.mark.parametrize(("cases", "rows_each", "blur"), [(80, 10, 0), (25, 40, 0), (300, 2, 0), (100, 6, 0.6)])
@pytest.mark.parametrize("is_amount", [False, True])
def test_an_identifier_that_rows_share_is_refused_whatever_its_name(task_on, spell, cases, rows_each, blur, is_amount):
    table, trait, noise = visits(cases, rows_each, spell)
    amount = trait + blur * noise
    table["label"] = amount.round(2) if is_amount else amount > 0
    with pytest.raises(SettingError, match=r"values in column 'who'.*task\.group=who"):
        task_on(table).data()
    assert task_on(table, group="who").data().groups is not None


@pytest.mark.parametrize("leave_out", [{"ignore": ("who",)}, {"features": ("x",)}])
def test_leaving_the_identifier_out_is_enough_only_if_no_feature_gives_the_case_away(task_on, leave_out):
    table, trait, noise = visits(80, 10, "case {}".format)
    table["label"] = trait > 0
    assert len(task_on(table, **leave_out).data().dataset) == 800
    table["x"] = (np.sin(99 * trait) + noise / 100).round(4)
    with pytest.raises(SettingError, match=r"task\.group=who"):
        task_on(table, **leave_out).data()


def test_categories_measurements_and_idle_identifiers_are_no_shared_cases(task_on):
    few, trait, noise = visits(12, 50, "shop {}".format)
    task_on(few.assign(label=trait + noise / 10)).data()
    regions, trait, noise = visits(40, 30, "region {}".format)
    task_on(regions.assign(label=trait + noise)).data()
    ages, _, noise = visits(90, 8, int)
    task_on(ages.assign(label=np.sin(ages.who / 8) + noise / 10)).data()
    task_on(ages.assign(label=ages.who > 45)).data()
    task_on(ages.assign(label=ages.who + noise, x=ages.who + ages.x), ignore=("who",)).data()
    task_on(ages.assign(label=noise).rename(columns={"who": "till_id"})).data()
    products, trait, _ = visits(80, 10, "product {}".format)
    assert task_on(products.assign(label=trait > 0), text=("who",)).data().dataset.layout["text"] == ["who"]


def test_large_scattered_postal_areas_are_a_category_and_long_sessions_in_a_row_are_cases(task_on):
    table, trait, noise = visits(70, 28, lambda case: 98001 + case)
    table["label"] = trait + noise
    assert len(task_on(table).data().dataset) == len(table)
    with pytest.raises(SettingError, match=r"task\.group=who"):
        task_on(table.sort_values("who")).data()


def test_an_oversampled_class_is_not_scored_on_its_copies(task_on):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(220, 4)).round(3), columns=list("abcd"))
    origins = np.r_[np.arange(220), np.repeat(np.arange(40), 4)]
    parts = fit(task_on(table.assign(label=table.index < 40).iloc[origins]), {"steps": 1}).data
    assert [len(set(origins[part.indices])) for part in parts.values()] == [132, 44, 44]


def test_a_class_that_a_held_out_part_lacks_is_refused_by_its_name(table, task_on):
    table.loc[[3, 4, 140], "label"] = "rare"
    with pytest.raises(SettingError, match="validation rows hold no row of class 'rare'"):
        fit(task_on(table.assign(day=range(150)), time="day"), {"steps": 1})


def test_regression_scores_are_in_the_datas_units(table, task_on):
    task = task_on(table, "amount", dropout=0.0)
    run = fit(task, {"epochs": 15, "lr": 1e-2})
    held = table.iloc[run.data["val"].indices]
    predicted = predictions(task, run.model, run.state, held)["prediction"]
    # The model works in 32 bits, on values near 5,000.
    assert run.metrics["val/rmse"] == pytest.approx(metrics.root_mean_squared_error(held.amount, predicted), rel=1e-3)
    assert run.metrics["val/r2"] == pytest.approx(metrics.r2_score(held.amount, predicted), rel=1e-4)
    assert run.metrics["val/r2"] > 0.95


def test_scores_equal_scikit_learns():
    logits, targets = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)), torch.arange(50) % 7 % 3
    assert plain_scores(logits, targets) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(targets, logits.double().softmax(1), multi_class="ovr"),
            "accuracy": metrics.accuracy_score(targets, logits.argmax(1)),
            "balanced_accuracy": metrics.balanced_accuracy_score(targets, logits.argmax(1)),
        }
    )
    assert math.isnan(plain_scores(logits, torch.zeros(50).long())["auroc"])


def test_scalers_vocabularies_and_weights_see_only_training_rows(task_on):
    table = pd.DataFrame(
        {
            "x": [1, 3, 1, 3, 100, None, 100, 100],
            "code": list("aabbcccc"),
            "label": list("nnnyynny"),
            "part": ["Train"] * 4 + ["dev"] * 2 + ["test"] * 2,
        }
    )
    state = fit(task_on(table, split="part", class_weights="balanced"), {"steps": 1}).state
    assert (state["centres"], state["scales"], state["gappy"]) == ([2], [1], [])
    assert state["vocabularies"] == [["a", "b"]]
    assert state["class_weights"] == pytest.approx([4 / 6, 4 / 2])


def test_groups_and_times_choose_the_split(table, task_on):
    table["shop"], table["day"] = np.arange(150) % 15, pd.date_range("2024-01-01", periods=150)[::-1]
    parts = fit(task_on(table, group="shop"), {"steps": 1}).data
    assert sum(table.shop[part.indices].nunique() for part in parts.values()) == 15
    with pytest.warns(UserWarning, match="not in order of 'day'"):
        days = {
            name: table.day[part.indices] for name, part in fit(task_on(table, time="day"), {"steps": 1}).data.items()
        }
    assert days["train"].max() < days["val"].min() <= days["val"].max() < days["test"].min()


@pytest.mark.parametrize(
    ("target", "make", "finding"),
    [
        ("label", lambda table: np.arange(150) + 7, "looks like an ID"),
        ("label", lambda table: [f"u{n}" for n in range(150)], "looks like an ID"),
        ("label", lambda table: table.label.map(LABELS.index), "copy of the target"),
        ("amount", lambda table: np.log(table.amount), "copy of the target"),
        ("label", lambda table: 1, "constant"),
    ],
)
def test_misleading_columns_are_named_and_left_out(table, task_on, target, make, finding):
    with pytest.warns(UserWarning, match=f"'extra' .*{finding}"):
        layout = task_on(table.assign(extra=make(table)), target).data().dataset.layout
    assert "extra" not in layout["numbers"] + layout["text"]


def test_a_listed_feature_is_kept(table, task_on):
    with pytest.warns(UserWarning, match="is kept"):
        assert task_on(table.assign(n=range(150)), features=("n",)).data().dataset.layout["numbers"] == ["n"]


@pytest.mark.parametrize(("label", "finding"), [("typo", r"only one row.*'typo' \(line 5\)"), (None, "line 5")])
def test_a_class_of_one_row_or_no_label_is_named(table, task_on, label, finding):
    table.loc[3, "label"] = label
    with pytest.warns(UserWarning, match=finding):
        dataset = task_on(table).data().dataset
    assert (len(dataset), dataset.layout["classes"]) == (149, LABELS)


def test_the_kind_is_inferred_and_can_be_set(table, task_on):
    table["stars"] = np.arange(150) % 3 + 9
    with pytest.warns(UserWarning, match="taken as classes"):
        assert task_on(table, "stars").data().dataset.layout["classes"] == ["9", "10", "11"]
    assert task_on(table, "stars", kind="regression").data().dataset.layout["classes"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": None}, "Set task.target.*x, code"),
        ({"target": "lable"}, "Did you mean 'label'"),
        ({"kind": "regression"}, "is not a number"),
        ({"target": "amount", "kind": "classification"}, "too many for classes"),
        ({"target": "amount", "class_weights": "balanced"}, "no effect"),
        ({"features": ("x", "label")}, "cannot also be a feature"),
        ({"group": "code", "time": "x"}, "Set one"),
        ({"split": "code"}, "line 2.*Write train, val or test"),
        ({"time": "code"}, "dates or numbers"),
        ({"depth": 0}, "task.depth=0 is refused.*equal to 1"),
    ],
)
def test_bad_settings_are_refused(table, task_on, settings, message):
    with pytest.raises(SettingError, match=message):
        fit(task_on(table, **settings), {"steps": 1})


def test_network_beats_logistic_regression_on_a_nonlinear_rule_and_exports(tmp_path):
    write_generated_table(tmp_path / "g.csv", "smooth", seed=1, rows=1000)
    task = Tabular(path=tmp_path / "g.csv", target="churn", ignore=("customer_id",))
    run = fit(task, {"epochs": 15, "lr": 1e-2, "batch_size": 64})
    with torch.no_grad():
        auroc = task.report(run.model, run.data)["baselines"].set_index(["set", "model"])["auroc"]
    assert auroc["val", "network"] == pytest.approx(run.metrics["val/auroc"])
    assert auroc["test", "network"] > auroc["test", "logistic regression"] + 0.1 > 0.6
    assert auroc["test", "gradient boosting"] > auroc["test", "logistic regression"] + 0.1
    inputs = tuple(next(run.data["val"].batches(64))[:2])
    torch.testing.assert_close(torch.export.export(run.model, inputs).module()(*inputs), run.model(*inputs))


def test_periodic_embeddings_learn_a_wave_that_plain_numbers_do_not(task_on):
    x = np.random.default_rng(0).normal(size=400).round(3)
    table = pd.DataFrame({"x": x, "label": np.where(np.sin(6 * x) > 0, "up", "down")})
    plain, periodic = (fit(task_on(table, frequencies=count), {"steps": 40, "lr": 1e-2}) for count in (0, 8))
    assert periodic.metrics["val/auroc"] > 0.95 > 0.8 > plain.metrics["val/auroc"]
