import shutil

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

import sweeps
from sweeps.commands.predict import main
from tests.support import read_csv, sweep_inline, write_space
from tests.trainables.export.quick import short_timings, without_pt2  # noqa: F401
from trainables import SettingError

NEW = 'Note;Size;shop;when\n=1+1;97,5;007;01/02/2020\n"a;b";-1,5;7;03/04/2020\n00123;;007;\n'
INPUTS = """
    def inputs(self, table, state):
        return (torch.tensor(table.to_numpy("float32")),)
"""


@pytest.fixture(scope="module")
def tabular(tmp_path_factory):
    home, size = tmp_path_factory.mktemp("predict"), np.random.default_rng(0).integers(0, 100, 300)
    table = pd.DataFrame({"size": size, "shop": np.resize(["007", "7", "x"], 300)})
    table.assign(label=np.where(size > 50, "groß", "=small")).to_csv(home / "t.csv", index=False)
    words = [f"task.path={home / 't.csv'}", "task.target=label", "trials=1", "finalists=0", "train.epochs=15"]
    folder = sweep_inline("tabular", *words, results=home)
    (home / "t.csv").unlink()
    return folder


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text(NEW, encoding="utf-16")
    return tmp_path / "new.csv"


def test_the_cells_stay_as_they_were_beside_the_original_labels(tabular, new):
    main([str(tabular), "input=new.csv", "output=out.csv"])
    rows = read_csv("out.csv")
    assert [list(row.values())[:5] for row in rows[:2]] == [
        ["'=1+1", "97,5", "007", "01/02/2020", "groß"],
        ["a;b", "-1,5", "7", "03/04/2020", "'=small"],
    ]
    assert (rows[2]["Note"], rows[2]["Size"]) == ("00123", "")
    assert float(rows[0]["probability_groß"]) + float(rows[0]["probability_=small"]) == pytest.approx(1)


def test_another_unit_than_in_training_is_refused(tabular, new):
    new.write_text("size,shop\n5000 g,x\n")
    with pytest.raises(SettingError, match="'size' in 'g', and the training file had no unit"):
        main([str(tabular), "input=new.csv", "output=out.csv"])


def test_a_note_is_given_once_however_many_batches_find_it(tabular, new, capsys):
    new.write_text("size,shop\n1,p\n2,q\n3,r\n")
    main([str(tabular), "input=new.csv", "output=out.csv", "batch_size=1"])
    assert capsys.readouterr().err.count("absent in training") == 1


def test_each_row_alone_is_predicted_as_among_the_others(tmp_path, new):
    header = "deck;area;built;price\n"
    rows = ["NA;1.234;01/02/2020;10", ";1.234;01/02/2020;20", "Gd;987,5;13/02/2020;30,5", "Ex;1.100,5;03/04/2021;40"]
    (tmp_path / "t.csv").write_text(header + "\n".join([*rows[:3], "Ex;5,5;13/04/2021;12", rows[3]] * 10))
    words = [f"task.path={tmp_path / 't.csv'}", "task.target=price", "trials=1", "finalists=0", "train.epochs=1"]
    folder = sweep_inline("tabular", *words, results=tmp_path)

    def predicted(rows):
        new.write_text(header + "\n".join(rows))
        main([str(folder), "input=new.csv", "output=out.csv"])
        return list(pd.read_csv("out.csv")["prediction"])

    together = predicted(rows)
    assert len(set(together)) == 4
    assert [predicted([row])[0] for row in rows] == pytest.approx(together, rel=1e-6)  # other batches round otherwise


def test_a_workbook_holds_no_formula_and_parquet_keeps_its_types(tabular, new):
    main([str(tabular), "input=new.csv", "output=out.xlsx"])
    cells = [row[0] for row in openpyxl.load_workbook("out.xlsx").active.iter_rows(min_row=2)]
    assert [(cell.value, cell.data_type) for cell in cells] == [("=1+1", "s"), ("a;b", "s"), ("00123", "s")]
    stamps = pd.to_datetime(["2020-01-01", None]).tz_localize("Asia/Tokyo")
    table = pd.DataFrame({"size": np.array([99, 1], "int16"), "shop": "x", "at": stamps, "prediction": [True, False]})
    table.to_parquet("new.parquet")
    main([str(tabular), "input=new.parquet", "output=out.parquet"])
    import pyarrow.parquet as pq

    written = pq.read_table("out.parquet")
    assert written.select(list(table)).to_pylist() == pq.read_table("new.parquet").to_pylist()
    assert written["new_prediction"].to_pylist() == ["groß", "=small"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["output=./new.csv"], "never overwritten"),
        (["output=link.csv"], "never overwritten"),
        (["output=out.json"], r"ending in \.csv"),
        (["ouput=out.csv"], "Did you mean 'output'"),
        (["output=out.csv", "model=pruned"], "no pruned model"),
        (["output=out.csv", "code=."], "no effect"),
        (["output=out.csv", "batch_size=0"], "from 1 on"),
        (["output=out.csv", "input=short.csv"], "no column 'shop'"),
        (["output=out.csv", "input=bad.csv"], "line 3, column 'size'"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tabular, new, words, message):
    new.with_name("link.csv").symlink_to(new)
    new.with_name("short.csv").write_text("size,other\n1,a\n2,b\n")
    new.with_name("bad.csv").write_text("size,shop\n1,x\nlarge,x\n3,x\n4,x\n")
    with pytest.raises(SettingError, match=message):
        main([str(tabular), "input=new.csv", *words])
    assert new.read_text("utf-16") == NEW and not new.with_name("out.csv").exists()


@pytest.mark.usefixtures("without_pt2")
def test_a_users_model_predicts_in_batches_with_the_code_it_was_trained_with(tmp_path, new):
    space = write_space(tmp_path / "user", trials=1)
    code = (space.parent / "toy.py").read_text()
    (space.parent / "toy.py").write_text(code + INPUTS)
    folder = sweep_inline(space, "pruning=imp", "pruning.sparsity=0.3", results=tmp_path)
    x, result = torch.randn(10, 8, generator=torch.Generator().manual_seed(0)), sweeps.load(folder)
    pd.DataFrame(x.numpy(), columns=list("abcdefgh")).to_csv(new, index=False)
    best, pruned = result.model(x).detach(), result.pruned_model(x).detach()

    def predicted(*words):
        main([str(folder), "input=new.csv", "output=out.csv", "batch_size=3", *words])
        return pd.read_csv("out.csv")[["prediction_0", "prediction_1"]].to_numpy()

    np.testing.assert_allclose(predicted(), best, atol=1e-6)  # other batches round otherwise
    (space.parent / "toy.py").write_text(code.replace(".relu()", ".tanh()"))
    np.testing.assert_allclose(predicted("model=pruned"), pruned, atol=1e-6)
    with pytest.raises(SettingError, match="no method inputs"):
        predicted("code=user")
    (space.parent / "toy.py").write_text(code + INPUTS.replace("table.to", "table[1:].to"))
    with pytest.raises(SettingError, match="2 predictions for 3 rows"):
        predicted("code=user")
    shutil.rmtree(space.parent)
    np.testing.assert_allclose(predicted(), best, atol=1e-6)
