import sqlite3
import sys

import pytest

from sweeps.tracking.store import _revisions, check_store
from tests.support import InlinePool, sweep_inline, write_space
from tests.tracking import new_store
from trainables import SettingError


def with_schema(folder, revision):
    uri = new_store(folder)
    with sqlite3.connect(folder / "mlflow.db") as database:
        database.execute("UPDATE alembic_version SET version_num = ?", (revision,))
    return uri


def foreign(folder):
    sqlite3.connect(folder / "own.db").execute("CREATE TABLE orders (id)")
    return f"sqlite:///{folder}/own.db"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: f"sqlite:///{folder}/toy.py/mlflow.db", "cannot be written"),
        (lambda folder: f"sqlite:///{folder}/toy.py", "not a database"),
        (lambda folder: "sqlite:///:memory:", "must be sqlite:///FILE"),
        (lambda folder: "mlruns", "must be sqlite:///FILE"),
        (foreign, "other program's"),
        (lambda folder: with_schema(folder, "451aebb31d03"), "mlflow db upgrade"),
        (lambda folder: with_schema(folder, "0123456789ab"), "Upgrade MLflow"),
        (lambda folder: "postgresql://me:hunter2@127.0.0.1:1/runs", r"me:\*\*\*@.*'postgres' extra"),
    ],
)
def test_a_store_that_can_never_work_is_refused_before_training(make, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    space, pool = write_space(tmp_path), InlinePool()
    with pytest.raises(SettingError, match=message):
        sweep_inline(space, f"tracking.uri={make(tmp_path)}", pool=pool)
    assert not pool.jobs


def test_the_latest_schema_is_the_one_that_mlflow_creates(tmp_path):
    check_store(new_store(tmp_path))
    created = sqlite3.connect(tmp_path / "mlflow.db").execute("SELECT version_num FROM alembic_version").fetchone()
    assert [name for name, latest in _revisions().items() if latest] == list(created)
