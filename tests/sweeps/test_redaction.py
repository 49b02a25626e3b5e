import json

import pytest
import torch

import sweeps
from sweeps.redaction import is_redacted, redact
from tests.support import configure, read_json, sweep_inline, write_space
from trainables import SettingError

RANDOM = "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3f"
TASK = """
from dataclasses import dataclass
from toy import Net, Toy

@dataclass(frozen=True)
class Pooled(Toy):
    token: str = "mean"
    api_key: str = ""
    licensed: bool = False

    def __post_init__(self):
        assert self.api_key or not self.licensed

    def model(self, state):
        net = Net(self.width)
        net.pools_first = self.token == "cls"
        net.key = self.api_key.upper() if self.licensed else None
        return net
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot reach 'postgresql://me:{}@db/x'", "hunter2"),
        ("redis://:{}@cache:6379/0", "p@ss"),
        ("s3://AKIAEXAMPLE:{}@bucket/key", "wJal/rXUt+nFEMI"),
        ("smtp://me@example.com:{}@mail", "hunter2"),
        ("git clone https://{}@example.com/a.git failed", RANDOM),
        ("403 for url: https://a.example/x?X-Amz-Signature={}&b=1", "abc123"),
        ("'https://a.example/x?sv=1&sig={}'", "abc%2B"),
        ("https://a.example/x?key={}", RANDOM),
        ("connect(host='db', password='{}')", "two words"),
        ("host=db password={} user=me", "hunter2"),
        ("Server=db;Pwd={};Uid=me", "hunter2"),
        ("""{{"api_key": "{}", "n": 1}}""", "hunter2"),
        ('    API_KEY = "{}"', "hunter2"),
        ("{{'Authorization': 'Bearer {}'}}", RANDOM),
        ("login(token='{}')", RANDOM),
        ("Invalid user token {}.", f"hf_{RANDOM}"),
    ],
)
def test_a_secret_in_a_message_is_hidden_and_the_rest_stays(text, expected):
    assert redact(text.format(expected)) == text.format("***") == redact(text.format("***"))


def test_a_long_secret_from_the_environment_is_hidden_wherever_a_message_quotes_it(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", RANDOM)
    monkeypatch.setenv("PGPASSWORD", "postgres")
    assert redact(f"postgres refused {RANDOM}") == "postgres refused ***"


def test_what_is_no_secret_stays():
    settings = {"token": "cls", "a.token": "[CLS]", "pad_token": "<pad>", "api_key": "", "key": "id", "mask": "***"}
    settings |= {"url": "http://host:8000/users/@me?sort_key=name", "ssh": "ssh://git@host/a", "text": "token=cls"}
    settings |= {"prompt": "The secret: be brief", "hf_token": "${oc.env:HF_TOKEN}", "cwd": "PWD=/home/me"}
    assert redact(settings) == settings and not is_redacted(settings, "task")
    assert redact({"task.token": RANDOM, "db_password": "a"}) == {"task.token": "***", "db_password": "***"}


def pooled(tmp_path, **task):
    (tmp_path / "pooled.py").write_text(TASK)
    return write_space(tmp_path, task={"_target_": "pooled.Pooled", **task}, trials=1, train={"epochs": 1})


def test_a_model_loads_with_its_token_and_without_the_secret_that_it_does_not_use(tmp_path):
    folder = sweep_inline(pooled(tmp_path, token="cls", api_key="hunter2"))
    assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    model = sweeps.load(folder).model
    assert model.pools_first and model(torch.ones(1, 8)).shape == (1, 2)
    with pytest.raises(SettingError, match="task.api_key holds .* not stored"):
        configure(folder / "best/space.yaml")


@pytest.mark.parametrize(("written", "variable"), [("hunter2", "TASK_API_KEY"), ("${oc.env:LICENCE}", "LICENCE")])
def test_a_secret_that_the_model_needs_comes_from_the_environment(tmp_path, monkeypatch, written, variable):
    monkeypatch.setenv(variable, "hunter2")
    folder = sweep_inline(pooled(tmp_path, api_key=written, licensed=True))
    assert "hunter2" not in (folder / "best/export.json").read_text()
    assert sweeps.load(folder).model.key == "HUNTER2"
    monkeypatch.delenv(variable)
    with pytest.raises(SettingError, match=f"task.api_key was not stored.* {variable}"):
        _ = sweeps.load(folder).model


def test_a_sweep_whose_token_an_earlier_release_hid_resumes_and_builds_no_wrong_model(tmp_path, monkeypatch):
    folder = sweep_inline(space := pooled(tmp_path, token="cls"))
    for file in (folder / "sweep.json", folder / "best/export.json"):
        file.write_text(json.dumps(read_json(file)).replace('"cls"', '"***"'))
    with pytest.raises(SettingError, match="TASK_TOKEN"):
        _ = sweeps.load(folder).model
    monkeypatch.setenv("TASK_TOKEN", "cls")
    assert sweeps.load(folder).model.pools_first
    assert sweep_inline(space, "trials=2") == folder
