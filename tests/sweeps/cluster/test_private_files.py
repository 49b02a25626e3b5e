"""What must stay at home: in the upload of `sweeps submit`, and in the transfer to the nodes of a joined cluster."""

import io
import json
import os
import shutil
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from sweeps.cluster.shipping import submission, transfer
from sweeps.cluster.shipping.bundles import unpack
from sweeps.commands import submit
from sweeps.uploads import SUBMISSION
from tests.support import command, configure
from tests.sweeps.cluster.test_submission import RESULTS, write
from trainables import SettingError
from trainables.storage import Location

KEY = "k3y-4f9a1c7e2b8d6035aa71"
SCRIPT = "print('acc=0.5')\n"


@pytest.fixture
def code(tmp_path, monkeypatch):
    """The working directory, with a script. It lies within the folder `tmp_path / "repository"`."""
    folder = tmp_path / "repository" / "code"
    write(folder, {"train.py": SCRIPT})
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    return folder


def write_space(folder, **args):
    space = {"script": "train.py", "args": args, "objective": {"metric": "acc", "mode": "max"}}
    (folder / "own.yaml").write_text(yaml.safe_dump(space))


def contents(archive, folder):
    """Each file of an archive, by its path from `folder`."""
    opened = zipfile.ZipFile(io.BytesIO(archive))
    names = set(opened.namelist()) - {SUBMISSION}
    return {os.path.relpath(name.removeprefix("uploaded"), folder): opened.read(name) for name in names}


def submitted(*words):
    """The archive of a submission, and what the user is told."""
    prepared = submission.prepare(["space=own.yaml", RESULTS, *words])
    return prepared.archive, "\n".join([*prepared.cargo.listing(), *prepared.cargo.notes])


@pytest.fixture
def transferred(monkeypatch):
    """The same for a joined cluster, whose one node has none of the files. test_cluster.py has real nodes."""
    monkeypatch.setattr(transfer, "_survey", lambda sent, nodes: {"node": sent.bundles})
    monkeypatch.setattr(transfer.ray, "put", lambda archive: archive)

    def prepare(*words):
        notes = []
        archive = transfer.prepare_transfer(configure("own.yaml", *words), Location("/r"), [], notes.append).archive
        return archive, "\n".join(notes)

    return prepare


@pytest.fixture(params=["submit", "join"])
def send(request):
    return submitted if request.param == "submit" else request.getfixturevalue("transferred")


def plant_secrets(code):
    """Puts KEY in every kind of place that must stay at home."""
    top = code.parent
    subprocess.run(["git", "init", "-q", top], check=True)
    write(top, {".gitignore": "*.pem", ".git/info/exclude": "mine.txt", ".rayignore": "notes/"})
    write(code, {".gitignore": "local.py\nkeys/", "lib/.gitignore": "tokens.txt", "lib/model.py": ""})
    hidden = ("a.pem", "lib/b.pem", "mine.txt", "notes/a.md", "local.py", "keys/a", "lib/tokens.txt", ".env")
    write(code, dict.fromkeys(hidden, KEY) | {"other.yaml": f"args: {{api_key: {KEY}}}"})
    write(top.parent, {"elsewhere/salaries.csv": KEY})
    links = {"out": top.parent / "elsewhere", "out.csv": top.parent / "elsewhere/salaries.csv", "up": top.parent}
    links |= {"to_ignored": "a.pem", "to_hidden": ".env", "into_ignored": "keys/a", "to_link": "out.csv"}
    for name, target in (links | {"alias.py": "lib/model.py"}).items():
        (code / name).symlink_to(target)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("data", ["none", ".", "..", "lib"])
def test_ignored_files_and_those_behind_links_stay_at_home_whichever_folder_is_named(code, send, data):
    plant_secrets(code)
    write_space(code, data_dir=data)
    archive, told = send()
    sent = contents(archive, code)
    assert sent.keys() == {"train.py", "own.yaml", "lib/model.py", "alias.py"}
    assert not any(KEY.encode() in content for content in sent.values())
    listed, _, kept = told.partition("Kept at home")
    assert all(os.path.basename(name) in listed for name in sent)
    assert all(name in kept and name not in listed for name in ("a.pem", "mine.txt", "out.csv", "other.yaml"))


def test_a_file_that_is_named_travels_although_it_is_ignored_or_a_link(code, send, tmp_path):
    write(code, {".gitignore": "*", "rows.csv": "1", "other.csv": "2"})
    write(tmp_path, {"far.csv": "3"})
    (code / "link.csv").symlink_to(tmp_path / "far.csv")
    write_space(code, data="rows.csv", more="link.csv")
    sent = contents(send()[0], code)
    assert sent.keys() - {"own.yaml"} == {"train.py", "rows.csv", "link.csv"} and sent["link.csv"] == b"3"


def test_a_rayignore_sends_an_ignored_folder_and_an_outward_link_when_it_asks_for_them(code, send, tmp_path):
    write(code, {".gitignore": "data/\n*.pem", ".rayignore": "!/data\n!/common", "data/a.csv": "", "data/a.pem": ""})
    write(tmp_path, {"common/tools.py": ""})
    (code / "common").symlink_to(tmp_path / "common")
    write_space(code, data_dir="data")
    assert contents(send()[0], code).keys() == {"train.py", "own.yaml", "data/a.csv", "common/tools.py"}


@pytest.mark.parametrize("rules", ["data/", "data/*", "part-2.csv", "more/"])
def test_no_part_of_a_data_folder_passes_for_the_whole_and_the_lines_offered_send_it_all(code, transferred, rules):
    data = {"data/part-1.csv", "data/part-2.csv", "data/more/part-3.csv"}
    write(code, dict.fromkeys(data, "") | {".gitignore": rules})
    write_space(code, data_dir="data")
    archive, told = submitted()
    assert contents(archive, code).keys() == {"train.py", "own.yaml"}
    assert json.loads(zipfile.ZipFile(io.BytesIO(archive)).read(SUBMISSION))["left"] == [str(code / "data")]
    advice = f"put the lines !/data and !/data/** in {code}/.rayignore"
    with pytest.raises(SettingError, match="does not have .*data as this machine has it") as refusal:
        transferred()
    assert advice in told and advice in str(refusal.value)
    write(code, {".rayignore": "!/data\n!/data/**"})
    assert contents(submitted()[0], code).keys() >= data <= contents(transferred()[0], code).keys()


def test_an_ignored_sweep_that_is_named_sends_its_records_and_none_of_a_scripts_files(code):
    kept = {"old/sweep.json", "old/trials/0000/trial.json", "old/best/model.safetensors"}
    write(code, dict.fromkeys(kept, "{}") | {"old/best/files/login.json": KEY, ".gitignore": "old"})
    write(code, {"old/sweep.json": '{"args.sort_key": "3554d2b8a1e34099"}'})  # a hash, and no key
    write_space(code, earlier="old")
    assert contents(submitted()[0], code).keys() == kept | {"train.py", "own.yaml"}


def test_copies_are_for_their_owner_alone_and_a_program_stays_executable(code, send, tmp_path):
    write(code, {"private.csv": "", "run.sh": ""})
    (code / "private.csv").chmod(0o600)
    (code / "run.sh").chmod(0o755)
    write_space(code)
    unpack(send()[0], tmp_path / "node")
    modes = {file.name: file.stat().st_mode & 0o777 for file in (tmp_path / "node").rglob("*.*")}
    assert (modes["private.csv"], modes["train.py"], modes["run.sh"]) == (0o600, 0o600, 0o700)


def test_a_file_that_holds_a_secret_of_the_environment_is_refused_by_name(code, send, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    write(code, {"client.py": f"connect({KEY!r})"})
    write_space(code)
    with pytest.raises(SettingError, match="client.py holds the value of a secret") as refusal:
        send()
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.sh", f"export WANDB_API_KEY={KEY}\npython train.py"),
        ("settings.toml", f'api_key = "{KEY}"'),
        ("site.ini", f"[store]\npassword = {KEY}"),
        ("tagged.yaml", f"data: !include data.yaml\napi_key: {KEY}"),
        ("tried.ipynb", json.dumps({"cells": [{"source": [f'api_key = "{KEY}"']}]})),
        ("kaggle.json", json.dumps({"username": "me", "key": "4f9a1c7e2b8d6035aa714f9a1c7e2b8d"})),
        ("account.json", json.dumps({"private_key": f"-----BEGIN PRIVATE KEY-----\n{KEY}"})),
    ],
)
def test_a_key_in_any_kind_of_settings_file_stays_at_home_or_is_refused(code, send, name, text):
    write(code, {name: text, "fine.sh": "export WANDB_API_KEY=$MY_KEY_2"})
    write(code.parent / "data", {name: text, "rows.csv": "1"})
    write_space(code)
    assert set(contents(send()[0], code)) >= {"fine.sh"} and name not in contents(send()[0], code)
    for named in (name, "../data"):
        write_space(code, data=named)
        with pytest.raises(SettingError, match=f"{name} holds a secret"):
            send()


def test_ids_in_data_and_paths_to_secrets_travel_and_many_scripts_hide_no_key(code, send):
    rows = [{"key": "BAC009S0764W0121", "token": "ca9a282c9e77460f8360f564131a8af5"}]
    harmless = {"data/train.json": json.dumps(rows), "env.sh": "CLIENT_SECRET=/run/secrets/s3.json"}
    write(code, harmless | {f"job{number}.sh": "" for number in range(190)} | {f"{n}.ini": "" for n in range(20)})
    write(code, {"z.yaml": f"api_key: {KEY}"})
    write_space(code, data="data")
    sent = contents(send()[0], code)
    assert harmless.keys() <= sent.keys() and "z.yaml" not in sent


def test_a_file_that_only_a_hand_picked_trial_names_is_sent(code):
    write(code.parent, {"other.csv": "1"})
    write_space(code, data="none")
    assert "../other.csv" in contents(submitted("also={args.data:../other.csv}")[0], code)


def test_a_module_that_spells_out_a_key_is_refused_until_the_user_says_that_it_is_none(code, send):
    write(code, {"client.py": f"import os\npassword = os.environ['PASSWORD']\nlogin(api_key={KEY!r})"})
    write_space(code)
    with pytest.raises(
        SettingError, match="Line 3 of .*client.py holds a secret.* put the line !/client.py"
    ) as refusal:
        send()
    assert KEY not in str(refusal.value)
    write(code, {".rayignore": "!/client.py"})
    assert "client.py" in contents(send()[0], code)


@pytest.mark.parametrize(
    ("word", "line"),
    [
        (f"args.api_key={KEY}", ""),
        (f"+args.db={{password:{KEY}}}", ""),
        (f"args.api_key=choice({KEY},other)", ""),
        (f"args.api_key=${{oc.env:UNSET,{KEY}}}", ""),
        (f"tracking.uri=http://me:{KEY}@127.0.0.1:5000", ""),
        ("trials=1", f"args.api_key: {KEY}"),
        ("trials=1", f"search: {{args.api_key: [{KEY}, other]}}"),
        ("trials=1", f"# api_key: {KEY}"),
        ("args.api_key=${oc.env:KEY}", f"args.api_key: {KEY}"),
    ],
)
def test_a_secret_written_in_a_word_or_in_any_space_of_the_chain_is_refused(code, word, line):
    write_space(code)
    (code / "own.yaml").rename(code / "base.yaml")
    write(code, {"middle.yaml": f"defaults: [base]\n{line}", "own.yaml": "defaults: [middle]"})
    with pytest.raises(SettingError, match="holds a secret") as refusal:
        submitted(word)
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    "word",
    [
        "args.api_key=${oc.env:UNSET_HERE}",
        "args.api_key=${oc.env:UNSET_HERE,null}",
        "args.api_key=null",
        "args.token=cls",
        "args.max_tokens=512",
        "tracking.uri='http://me:${oc.env:PASSWORD}@127.0.0.1:5000'",
    ],
)
def test_a_reference_or_an_ordinary_value_is_no_secret(code, word):
    write_space(code, password="${oc.env:PASSWORD}")
    with open(code / "own.yaml", "a") as file:
        file.write("# password: ask the administrator for it\n")
    assert word in json.loads(zipfile.ZipFile(io.BytesIO(submitted(word)[0])).read(SUBMISSION))["words"]


class JobsApi(BaseHTTPRequestHandler):
    """Takes any upload and any job, and keeps every byte that it is sent."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received += [f"{self.requestline}{self.headers}".encode(), body]
        if self.command == "PUT":
            archive = zipfile.ZipFile(io.BytesIO(body))
            self.server.received += map(archive.read, archive.namelist())
        self.send_response_only(404 if self.command == "GET" and "packages" in self.path else 200)
        self.end_headers()
        job = {"job_id": "a", "submission_id": "a"}
        self.wfile.write(json.dumps(job if self.command == "POST" else {"ray_version": "2.61.0"}).encode())

    do_GET = do_PUT = do_POST = answer


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_no_byte_that_the_command_sends_holds_a_secret_of_the_arguments_environment_or_code(code, monkeypatch):
    secrets = {"NAMED_BY_THE_SPACE": "sp4ce-0b61d2e7f3a94c58", "NAMED_BY_A_WORD": "w0rd-7d20c9b1e6f84a35"}
    secrets["AWS_SECRET_ACCESS_KEY"] = "n0b0dy-91c4e7a2d5b8f063"
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    plant_secrets(code)
    write_space(code, data_dir=".", login="${oc.env:NAMED_BY_THE_SPACE}")
    with HTTPServer(("127.0.0.1", 0), JobsApi) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        words = [f"address=http://127.0.0.1:{server.server_port}", "space=own.yaml", RESULTS, "detach=true"]
        with pytest.raises(SettingError, match="holds a secret"):
            submit.main([*words, f"args.api_key={KEY}"])
        assert server.received == []
        done = command("submit", *words, "args.api_key=${oc.env:NAMED_BY_A_WORD}")
        server.shutdown()
    printed = done.stdout + done.stderr
    assert done.returncode == 0, printed
    everything = b"".join(server.received) + printed.encode()
    assert SCRIPT.encode() in everything and f"{code}: alias.py, own.yaml, train.py" in printed
    assert [secret for secret in (KEY, *secrets.values()) if secret.encode() in everything] == []
