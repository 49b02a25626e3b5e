"""The upload that `sweeps.submit` makes, and how the Ray job opens it."""

import json
import os
import secrets
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.cluster.shipping.bundles import pack, plan_bundles
from sweeps.config import keys
from sweeps.config.compose import Composed, absolute_path, built_in_spaces, compose, find_space
from sweeps.config.overrides import parse_overrides
from sweeps.config.program import Program
from sweeps.config.words import as_word
from sweeps.config.yaml_text import read_yaml
from sweeps.loading import check_platform_keys
from sweeps.programs import open_program
from sweeps.redaction import redact
from sweeps.uploads import SUBMISSION, UPLOADED, refuse_temporary
from trainables.errors import SettingError
from trainables.storage import Location

LIMIT_BYTES = 95 * 2**20
"""The Jobs API takes 100 MiB."""


@dataclass(frozen=True)
class Submission:
    name: str
    archive: bytes
    entrypoint: str
    notes: list[str]


def prepare(words: Sequence[str]) -> Submission:
    """The task is not imported here: its libraries and its data may exist on the cluster alone."""
    composed = compose(parse_overrides(words))
    program = open_program(composed)
    check_platform_keys(program)
    _refuse_temporary(composed)
    spaces = [str(path) for path in _space_files(composed.path)]
    bundles, notes = plan_bundles(program.folder_to_upload(), [*spaces, *_named_paths(program)], LIMIT_BYTES)
    words = [word for word in words if parse_overrides([word])[0].key != "space"]
    # Ray logs a job's command and keeps its upload. So each gets one half of a secret, which alone says nothing.
    halves = {index: _split(word) for index, word in enumerate(words) if _holds_secret(word)}
    described = {
        "space": str(composed.path) if spaces else composed.path.stem,
        "directory": os.getcwd(),
        "words": [{"half": halves[index][0]} if index in halves else word for index, word in enumerate(words)],
        "left": [bundle.path for bundle in bundles if bundle.files is None],
    }
    # Use this interpreter if the cluster has it too. A Ray started outside its environment has another `python`.
    own = shlex.quote(sys.executable)
    python = f'"$({own} -c "import sweeps" 2>/dev/null && echo {own} || echo python)"'
    entrypoint = " ".join([f"exec {python} -m sweeps.submitted", *(half for _, half in halves.values())])
    return Submission(composed.path.stem, pack(bundles, {SUBMISSION: json.dumps(described)}), entrypoint, notes)


def _holds_secret(word: str) -> bool:
    key, _, value = word.partition("=")
    parsed = parse_overrides([word])[0].value
    return redact(value, key) != value or redact(parsed, key) != parsed


def _split(word: str) -> tuple[str, str]:
    pad = secrets.token_bytes(len(os.fsencode(word)))
    return pad.hex(), _xor(pad, os.fsencode(word)).hex()


def _xor(left: bytes, right: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(left, right, strict=True))


def _refuse_temporary(composed: Composed) -> None:
    results, uri = (keys.get(composed.tree, key) for key in ("results", "tracking.uri"))
    if keys.get(composed.tree, "cluster.address"):
        raise SettingError("cluster.address would have no effect: a job runs on the cluster that address= names.")
    if not keys.get(composed.tree, "debug"):
        results = Location(str(results or "results")).uri
        refuse_temporary(results, uri or ("sqlite:///results" if "://" in results else None))


def _space_files(path: Path) -> Iterator[Path]:
    """The space and those that it builds on, apart from the built-in ones."""
    if path not in built_in_spaces().values():
        yield path
        for name in read_yaml(path).get("defaults") or ():
            if name != "_self_":
                yield from _space_files(find_space(name, path.parent, besides=path))


def _named_paths(program: Program) -> Iterator[str]:
    """Every text among the task's settings and their choices that names a file here."""
    composed = program.composed
    for values, origins in (
        (keys.flatten(composed.tree), composed.origins),
        (composed.search, composed.search_origins),
    ):
        for key, value in values.items():
            if program.may_name_input(key):
                texts = (text.replace("${hydra:runtime.cwd}", os.getcwd()) for text in _texts(value))
                paths = (absolute_path(text, origins.get(key, Path.cwd())) for text in texts)
                yield from (path for path in paths if path != os.sep and os.path.exists(path))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str) and value:
        yield value


def enter_upload(halves: list[str]) -> list[str]:
    """In the Ray job: change to the uploaded working directory, and return the words for `sweeps.run`."""
    described, root = json.loads(Path(SUBMISSION).read_text(encoding="utf-8")), os.path.abspath(UPLOADED)
    words = [
        word if isinstance(word, str) else os.fsdecode(_xor(*map(bytes.fromhex, (word["half"], halves.pop(0)))))
        for word in described["words"]
    ]
    os.makedirs(root + described["directory"], exist_ok=True)
    os.chdir(root + described["directory"])
    sys.path.insert(0, os.getcwd())
    space = described["space"]
    return [as_word("space", root + space if os.path.isabs(space) else space), *words]
