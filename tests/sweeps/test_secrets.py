"""Whole sweeps with made-up secrets, whose every byte is then searched."""

import gzip
import hashlib
import io
import json
import pickletools
import sqlite3
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

import sweeps
from sweeps.commands import steer
from sweeps.errors import exit_status
from sweeps.identity import problem, sweep_name
from sweeps.programs.own_loop.scrubbing import scrub
from sweeps.redaction import redact
from tests.support import configure, read_csv, read_json, sweep_inline, write_space
from tests.sweeps.test_notebooks import QUICK, kernel  # noqa: F401
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError

ENVIRONMENT = {
    "MINE": "madeup7f3a9c1e5b2d8046",
    "OTHER": "madeup-Zebra.77",
    "SHORT": "tiger42",
    "SERVICE_TOKEN": "madeupTok4c8e2a6f0b1d3579",
    "DB_PASSWORD": "s3cr/et+p@ss",
}
LITERAL = "madeup5literal9key3"
SECRETS = [*ENVIRONMENT.values(), LITERAL]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def unpacked(content):
    """The bytes, and those of everything that is packed within them."""
    yield content
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                yield from unpacked(archive.read(name))
    elif content.startswith(b"\x1f\x8b"):
        yield from unpacked(gzip.decompress(content))
    elif content.startswith(b"SQLite format 3"):  # a long value is spread over pages
        database = sqlite3.connect(":memory:")
        database.deserialize(content[:18] + b"\x01\x01" + content[20:])  # as one without a write-ahead log
        yield "\n".join(database.iterdump()).encode()
        database.close()
    elif content[:2] in (b"\x80\x02", b"\x80\x04", b"\x80\x05") and content.endswith(b"."):
        for _, argument, _ in pickletools.genops(content):
            if isinstance(argument, bytes):
                yield from unpacked(argument)


def leaks(folder, secrets=SECRETS):
    """Each file below the folder whose name or content holds a secret, in any of the usual encodings."""
    found = []
    for file in filter(Path.is_file, folder.rglob("*")):
        parts = [str(file).encode(), *unpacked(file.read_bytes())]
        for secret in secrets:
            spellings = [secret.encode(), secret.encode("utf-16-le"), secret.encode("utf-32-le")]
            if any(spelling in part for part in parts for spelling in spellings):
                found.append((str(file.relative_to(folder)), secret))
    return found


def shown(capfd):
    text = "".join(capfd.readouterr())
    return [secret for secret in SECRETS if secret in text]


def test_the_search_finds_a_secret_inside_archives_databases_and_pickles(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner.gz", gzip.compress(LITERAL.encode() * 9))
    torch.save({"packed": gzip.compress(LITERAL.encode() * 9), "text": LITERAL}, tmp_path / "b.pt")
    with sqlite3.connect(tmp_path / "c.db") as database:
        database.execute("create table t (x)").execute("insert into t values (?)", ["x" * 4080 + LITERAL])
    assert sorted(name for name, _ in leaks(tmp_path)) == ["a.zip", "b.pt", "c.db"]


NOTEBOOK = """
import os, warnings
from dataclasses import dataclass
from os import environ
import torch, trainables

HEADERS = {"Authorization": "Bearer " + os.environ["SERVICE_TOKEN"]}
LICENCE = os.environ["MINE"]

@dataclass(frozen=True)
class Served(trainables.Task):
    client: object = None
    licence: str = ""
    api_key: str = ""
    source: str = ""
    copy: str = ""
    mirror: str = ""

    def data(self):
        warnings.warn(f"Reading {self.source} with {HEADERS}, {self.licence}, {self.api_key} and {self.mirror}")
        x = torch.randn(40, 3)
        return trainables.Rows(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)))

    def model(self, state):
        net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
        net.seen = [LICENCE.upper(), self.client.key.upper(), len(environ) > 0]
        return net

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    def after_update(self, model, progress):
        if self.mirror == os.environ["SHORT"]:
            raise ConnectionError(f"{self.mirror} refused {self.api_key} {self.source!r} {LICENCE}")

class Client:
    def __init__(self, key):
        self.key = key

def space(literal):
    source = "postgresql://me:${oc.env:DB_PASSWORD}@db/x"
    client = Client(os.environ["SERVICE_TOKEN"])
    task = Served(client, LICENCE, literal, source, "of ${task.licence}", "${oc.env:OTHER}")
    search = {"task.mirror": ["${oc.env:OTHER}", "${oc.env:SHORT}"]}
    also = [{"task.mirror": "x-${oc.env:MINE}"}]
    return {"task": task, "train": {"epochs": 1}, "search": search, "also": also}
"""


@pytest.mark.slow
def test_secrets_in_settings_the_environment_and_a_notebook_reach_no_file_mlflow_or_terminal(
    kernel,  # noqa: F811
    tmp_path,
    capfd,
    monkeypatch,
):
    result = sweeps.sweep(kernel(NOTEBOOK).space(LITERAL), finalists=0, stopping="none", pruning="oneshot")
    print(result, result._repr_html_())
    assert sorted(result.trials["state"]) == ["complete", "complete", "failed"]
    assert list((tmp_path / "results").rglob("MLmodel")), "the registered model is among what is searched"
    assert (leaks(tmp_path), shown(capfd)) == ([], [])

    stored = read_json(f"{result.folder}/best/export.json")["task"]
    assert (stored["licence"], stored["copy"]) == ("${oc.env:MINE}", "of ${oc.env:MINE}")
    assert stored["source"] == "postgresql://me:${oc.env:DB_PASSWORD}@db/x"
    kernel("")
    monkeypatch.setenv("SERVICE_TOKEN", "renewed0k1e2y3a4b5c6d7e8")
    assert result.model.seen == [ENVIRONMENT["MINE"].upper(), "RENEWED0K1E2Y3A4B5C6D7E8", True]
    monkeypatch.delenv("MINE")
    with pytest.raises(SettingError, match="environment variable MINE"):
        _ = result.model


SCRIPT = f"""
import argparse, json, os, sys, urllib.parse, zipfile
API_KEY = "{LITERAL}"
parser = argparse.ArgumentParser()
for name in ("lr", "who", "pin", "home", "user", "epochs", "out"):
    parser.add_argument("--" + name)
args = parser.parse_args()
print(sys.argv, API_KEY, os.environ["SERVICE_TOKEN"], urllib.parse.quote_plus(os.environ["DB_PASSWORD"]))
with zipfile.ZipFile(args.out + "/model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
    archive.writestr("args.json", json.dumps([args.who, args.lr, API_KEY]))
if args.lr == "0.3":
    raise SystemExit("error: " + "x" * 490 + args.who + " " + args.pin)
print("val_loss=" + args.lr)
"""


def test_what_a_script_repeats_is_hidden_and_its_ordinary_values_stay(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("USER", "root")
    monkeypatch.setenv("EPOCHS", "10")
    monkeypatch.setenv("DATA", str(tmp_path))
    (tmp_path / "train.py").write_text(SCRIPT)
    names = {"who": "MINE", "pin": "SHORT", "home": "DATA", "user": "USER", "epochs": "EPOCHS"}
    args = {name: f"${{oc.env:{variable}}}" for name, variable in names.items()} | {"lr": 0.1, "out": "${trial_folder}"}
    space = {"script": "train.py", "args": args, "objective": "val_loss", "search": {"args.lr": [0.1, 0.3]}}
    (tmp_path / "s.yaml").write_text(json.dumps(space))
    folder = sweep_inline(tmp_path / "s.yaml", "finalists=0")
    assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete", "failed"]
    assert (leaks(folder, [*SECRETS, ENVIRONMENT["MINE"][-12:]]), shown(capfd)) == ([], [])

    log = (folder / "trials/0000/fold-0/output.log").read_text()
    assert f"'--home', '{tmp_path}'" in log and "'--user', 'root'" in log and "'--epochs', '10'" in log
    assert "'--pin', '${oc.env:SHORT}'" in log and "s3cr" not in log
    with zipfile.ZipFile(folder / "best/files/model.zip") as archive:
        assert json.loads(archive.read("args.json"))[1] == "0.1"
    again = configure(folder / "best/space.yaml")
    assert again.recipe({}).program["args"]["who"] == ENVIRONMENT["MINE"]


def test_a_scrubbed_checkpoint_and_event_file_still_open_and_a_linked_file_is_untouched(tmp_path):
    tensorboard = pytest.importorskip("tensorboardX")

    token = ENVIRONMENT["SERVICE_TOKEN"]
    (tmp_path / "own.txt").write_text(token)
    files = tmp_path / "files"
    with tensorboard.SummaryWriter(files) as writer:
        writer.add_text("args", token)
        writer.add_scalar("acc", 0.5, 1)
    torch.save({"key": token, "weights": torch.arange(3.0)}, files / "model.pt")
    (files / "link.txt").symlink_to(tmp_path / "own.txt")
    scrub(files)
    assert [name for name, _ in leaks(files)] == ["link.txt"] and (tmp_path / "own.txt").read_text() == token
    assert torch.load(files / "model.pt", mmap=True)["weights"].tolist() == [0, 1, 2]
    events = io.BytesIO(next(files.glob("*.tfevents.*")).read_bytes())
    records = []
    while header := events.read(12):
        records.append(events.read(int.from_bytes(header[:8], "little")))
        assert int.from_bytes(events.read(4), "little") == tensorboard.record_writer.masked_crc32c(records[-1])
    assert b"*" * len(token) in records[1] and b"acc" in records[2]


@pytest.mark.parametrize(
    "source",
    [
        f"API_KEY = '{LITERAL}'\nspace = {{'function': lambda: len(API_KEY)}}",
        f"URL = 'postgresql://me:{LITERAL}@db/x'\nspace = {{'function': lambda: len(URL)}}",
        f"def train():\n    return len(dict(password='{LITERAL}'))\nspace = {{'function': train}}",
        f"import functools\nspace = {{'function': functools.partial(lambda hf_token: 1, hf_token='{LITERAL}')}}",
        "import os\nRAW = os.environ['SERVICE_TOKEN'].encode()\nspace = {'function': lambda: len(RAW)}",
    ],
)
def test_a_secret_in_a_cell_that_cannot_be_a_reference_is_refused_before_it_is_saved(kernel, tmp_path, source):  # noqa: F811
    with pytest.raises(SettingError, match="holds a secret") as refusal:
        sweeps.sweep(kernel(source).space, QUICK, objective="acc")
    assert leaks(tmp_path) == [] and LITERAL not in str(refusal.value)


def test_a_cells_ordinary_texts_are_saved_and_a_renewed_key_carries_the_sweep_on(kernel, monkeypatch):  # noqa: F811
    source = """
import os
KEY, pad_token, MODEL, password = os.environ["SERVICE_TOKEN"], "<|pad_0|>", "Llama-2-7b-chat-hf", "password"
ROWS = [{"key": "0b9e3c52-7a41-4f0e-9d55-1c2b3a4d5e6f", "token": "internationalisation"}]
space = {"function": lambda: len(KEY + pad_token + MODEL + password) + len(ROWS), "objective": "acc"}
"""
    first = sweeps.sweep(kernel(source).space, QUICK)
    assert first.summary["best"]["score"] == 25 + 9 + 18 + 8 + 1
    monkeypatch.setenv("SERVICE_TOKEN", "renewed0k1e2y3a4b5c6d7e8")
    assert sweeps.sweep(kernel(source).space, QUICK).folder == first.folder


def with_module(folder, line):
    folder.mkdir(exist_ok=True)
    (folder / "access.py").write_text(f"import os\n{line}\n")
    (folder / "mine.py").write_text("import access\nfrom toy import Toy\nclass Mine(Toy):\n    pass\n")
    return write_space(folder, task={"_target_": "mine.Mine"})


@pytest.mark.parametrize(
    "line",
    [
        f"WANDB_KEY = '{LITERAL}'",
        f"os.environ['HF_TOKEN'] = '{LITERAL}'",
        f"KEY = os.getenv('API_KEY', '{LITERAL}')",
        "def connect(user, password='hunter2'): pass",
        "URL = 'postgresql://me:hunter2@db/x'",
        f"# once: {ENVIRONMENT['SERVICE_TOKEN']}",
    ],
)
def test_a_secret_in_a_module_that_is_saved_with_the_model_is_refused(tmp_path, monkeypatch, line):
    monkeypatch.setenv("HF_TOKEN", "")  # so that it is restored
    with pytest.raises(SettingError, match=r"access.py, line 2, holds a secret.*os.environ"):
        configure(with_module(tmp_path, line))


def test_code_that_only_speaks_of_secrets_is_not_refused(tmp_path):
    lines = [
        '"""Give postgresql://user:password@host/db, or api_key="<your key>"."""',
        "API_KEY = os.environ.get('OPENAI_API_KEY', '')",
        "SECRET, pad_token, key = 'the answer', '<|reserved_special_token_0|>', 'layer1.0.conv1.weight'",
        "COLUMNS = {'password': 'password_hash', 'token': 'bert-base-multilingual-cased', 'sort_key': 'year2024'}",
        "URL = 'postgresql://{}:{}@db:5432/x'",
        "REVISION = '607a30d783dfa663caf39e06633721c8d4cfcd7e'",
    ]
    assert configure(with_module(tmp_path, "\n".join(lines))).code_marks.keys() == {"mine", "access", "toy"}


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("${oc.env:MINE}", "${oc.env:MINE}"),
        ("${oc.env:MINE,fallback}", "${oc.env:MINE}"),
        ("${oc.env:UNSET_NAME,${oc.env:MINE}}", "${oc.env:MINE}"),
        ("${oc.env:UNSET_NAME,plain}", "plain"),
        ("a ${task.width} ${task.once} b", "a 16 ${oc.env:SHORT} b"),
        ("${oc.decode:${task.once}}", "${oc.decode:${oc.env:SHORT}}"),
        ("https://${oc.env:SHORT}:${oc.env:MINE}@host/a", "https://${oc.env:SHORT}:${oc.env:MINE}@host/a"),
        (f"key {ENVIRONMENT['SERVICE_TOKEN']}", "key ${oc.env:SERVICE_TOKEN}"),
        ("with hunter2", "${oc.env:TASK_LABEL}"),
        ("a *** b", "a *** b"),
    ],
)
def test_a_setting_is_stored_as_its_reference_however_the_environment_reaches_it(tmp_path, written, stored):
    callbacks = [{"_target_": "a.B", "password": "hunter2"}]
    config = configure(write_space(tmp_path, task={"label": written, "once": "${oc.env:SHORT}"}, callbacks=callbacks))
    assert config.program.written(config.recipe(config.baseline))["task"]["label"] == stored


@pytest.mark.parametrize(("key", "before", "after"), [("train.clip", "0.5", "2"), ("task.label", "relu", "tanh")])
def test_another_value_is_another_sweep_and_no_quick_hash_shows_it(tmp_path, monkeypatch, key, before, after):
    space, word = write_space(tmp_path), f"{key}=${{oc.env:VALUE}}"
    monkeypatch.setenv("VALUE", before)
    first = configure(space, word)
    name, stored = sweep_name(first), problem(first)[key]
    assert sweep_name(configure(space, word)) == name
    assert stored.startswith("${oc.env:VALUE} ") and before not in stored
    assert not any(hashlib.new(kind, before.encode()).hexdigest()[:6] in stored for kind in ("md5", "sha1", "sha256"))
    monkeypatch.setenv("VALUE", after)
    assert sweep_name(configure(space, word)) != name


@pytest.mark.parametrize("written", ["${oc.env:DB_PASSWORD}", "postgresql://me:${oc.env:SHORT}@db", "redis://:{}@db"])
def test_a_password_has_no_part_in_a_sweeps_name(tmp_path, monkeypatch, written):
    names = set()
    for password in ("hunter2", "hunter3"):
        monkeypatch.setenv("DB_PASSWORD", password)
        monkeypatch.setenv("SHORT", password)
        names.add(sweep_name(configure(write_space(tmp_path, task={"label": written.replace("{}", password)}))))
    assert len(names) == 1


def test_changed_values_are_refused_by_a_named_sweep_and_by_its_model(tmp_path, monkeypatch):
    for name, value in {"DROPOUT": "0.25", "ROWS": "80", "EPOCHS": "1", "FIRST": "8"}.items():
        monkeypatch.setenv(name, value)
    task = {"dropout": "${oc.env:DROPOUT}", "rows": "${oc.env:ROWS}", "width": "${oc.env:FIRST}"}
    search = {"task.label": ["${oc.env:OTHER}"], "task.width": [8, 16]}
    space = write_space(tmp_path, task=task, train={"epochs": "${oc.env:EPOCHS}"}, search=search, name="n", trials=2)
    folder = sweep_inline(space)
    assert read_json(folder / "trials/0000/trial.json")["values"]["task.width"] == 8
    assert yaml.safe_load((folder / "best/space.yaml").read_text())["train"]["epochs"] == "${oc.env:EPOCHS}"
    assert sweep_inline(folder / "config.yaml", results=folder.parent) == folder
    for name, value, named in (("EPOCHS", "2", "train.epochs was"), ("OTHER", "else", "task.label.* has changed")):
        with monkeypatch.context() as changed, pytest.raises(SettingError, match=named):
            changed.setenv(name, value)
            sweep_inline(space)

    monkeypatch.delenv("ROWS")  # the model does not use it
    assert sweeps.load(folder).model.drop.p == 0.25
    monkeypatch.setenv("DROPOUT", "0.5")
    with pytest.raises(SettingError, match="task.dropout comes from DROPOUT, which had another value.*TASK_DROPOUT"):
        _ = sweeps.load(folder).model
    monkeypatch.setenv("TASK_DROPOUT", "0.125")
    assert sweeps.load(folder).model.drop.p == 0.125

    with pytest.raises(SettingError, match="Put the secret in the environment"):
        steer.main([str(folder), f"also={{task.label:'redis://:{LITERAL}@db'}}"])
    steer.main([str(folder), "also={task.label:'${oc.env:MINE}'}"])
    monkeypatch.setenv("DROPOUT", "0.25")
    monkeypatch.setenv("ROWS", "80")
    assert read_csv(sweep_inline(space) / "trials.csv")[2]["task.label"] == "${oc.env:MINE}"
    assert leaks(folder) == []


def test_a_relative_path_from_the_environment_is_found_again_from_the_stored_space(tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/w.pt").touch()
    monkeypatch.setenv("DATA", "weights")
    config = configure(write_space(tmp_path, train={"init_from": "${oc.env:DATA}/w.pt"}))
    written = config.program.written(config.recipe(config.baseline))
    assert written["train"]["init_from"] == f"{tmp_path}/${{oc.env:DATA}}/w.pt"


@pytest.mark.parametrize(
    "changes",
    [
        {"search": {"task.label": ["a", "postgresql://me:hunter2@db/x"]}},
        {"search": {"task.label": ["a", "b"]}, "also": [{"task.label": "postgresql://me:hunter2@db/x"}]},
        {"search": {"task.label": ["a", "b"]}, "task": {"label": "postgresql://me:hunter2@db/x"}},
    ],
)
def test_a_secret_that_is_written_out_cannot_be_searched(tmp_path, changes):
    with pytest.raises(SettingError, match="task.label has a secret among the values that it searches"):
        configure(write_space(tmp_path, **changes))


def test_a_refusal_does_not_repeat_the_value_that_it_refuses(tmp_path, capfd):
    space = write_space(tmp_path, task={"rows": "${oc.env:OTHER}"})
    with pytest.raises(SettingError, match=r"task.rows='\$\{oc.env:OTHER\}' is refused"):
        configure(space)
    assert exit_status(lambda: configure(space, "task.rows=9", "trials=${oc.env:MINE}")) == 2
    assert shown(capfd) == []


def test_a_name_from_the_environment_and_a_users_asterisks_stay_text(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN", "ablation2024")
    space = write_space(tmp_path, name="${oc.env:RUN}", task={"label": "a***", "once": "${oc.env:RUN}"}, trials=1)
    folder = sweep_inline(space, "train.epochs=1")
    assert redact(str(folder)) == str(tmp_path / "results/ablation2024")
    assert read_json(folder / "best/export.json")["task"]["label"] == "a***"
    with pytest.raises(SettingError, match=r"task.label was 'a\*\*\*' and is now 'ab'"):
        sweep_inline(space, "train.epochs=1", "task.label=ab")
