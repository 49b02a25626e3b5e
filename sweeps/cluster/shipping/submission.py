"""The upload that `sweeps.submit` makes, and how the Ray job opens it."""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeps.arms import compose_arms
from sweeps.cluster.shipping.bundles import Cargo, entry_files, joined, pack, plan_cargo, texts_in
from sweeps.config import keys
from sweeps.config.compose import Composed, absolute_path, built_in_spaces, compose, find_space
from sweeps.config.overrides import Override, parse_overrides
from sweeps.config.program import Program
from sweeps.config.words import as_word
from sweeps.config.yaml_text import read_yaml
from sweeps.loading import check_platform_keys
from sweeps.programs.kinds import open_program
from sweeps.redaction import HIDDEN, holds_secret
from sweeps.uploads import SUBMISSION, UPLOADED, refuse_temporary
from trainables.errors import SettingError
from trainables.settings import listed
from trainables.storage import Location

LIMIT_BYTES = 95 * 2**20
"""The Jobs API takes 100 MiB."""


@dataclass(frozen=True)
class Submission:
    """A job, ready to be submitted. `archive` holds the `cargo` and the sweep's words."""

    name: str
    archive: bytes
    entrypoint: str
    cargo: Cargo


def prepare(words: Sequence[str]) -> Submission:
    """Check the sweep's words, and pack its upload.

    The code is not imported here: its libraries and its data may exist on the cluster alone.
    """
    overrides = parse_overrides(words)
    composed = compose(overrides)
    spaces = list(_space_files(composed.path))
    _refuse_secrets(words, overrides, spaces)
    sweeps = [arm for _, arm in compose_arms(overrides)] or [composed]
    cargo = joined([_cargo_of(sweep, spaces) for sweep in sweeps], LIMIT_BYTES)
    described = {
        "space": str(composed.path) if spaces else composed.path.stem,
        "directory": os.getcwd(),
        "words": [word for word, override in zip(words, overrides, strict=True) if override.key != "space"],
        "left": cargo.unsent,
    }
    archive = pack(cargo, {SUBMISSION: json.dumps(described)})

    # Use this interpreter if the cluster has it too. A Ray started outside its environment has another `python`.
    own = shlex.quote(sys.executable)
    python = f'"$({own} -c "import sweeps" 2>/dev/null && echo {own} || echo python)"'
    return Submission(composed.path.stem, archive, f"exec {python} -m sweeps.submitted", cargo)


def _cargo_of(composed: Composed, spaces: Sequence[Path]) -> Cargo:
    """Check one sweep, which may be an arm of a comparison, and choose what travels for it."""
    program = open_program(composed)
    check_platform_keys(program)
    _refuse_temporary(composed)
    code = program.folder_to_upload()
    named = [*map(str, spaces), *_named_paths(program)]
    return plan_cargo(code, named, LIMIT_BYTES, entry_files(program, code))


def _refuse_secrets(words: Sequence[str], overrides: Sequence[Override], spaces: Sequence[Path]) -> None:
    """Refuse a secret that is written out in a word or in a space. Ray keeps an upload, and shows it to its users."""
    way_out = (
        "holds a secret, which the cluster would keep with the upload. Write ${oc.env:NAME} in its place (on the "
        "command line, within single quotes), and set the environment variable NAME on the cluster's nodes."
    )
    for word, override in zip(words, overrides, strict=True):
        typed = word.partition("=")[2]
        if holds_secret(override.value, override.key) or holds_secret(typed):
            raise SettingError(f"{override.key}={HIDDEN} {way_out}")
    for space in spaces:
        for key, value in keys.flatten(read_yaml(space)).items():
            if holds_secret(value, key):
                raise SettingError(f"{key} in {space} {way_out}")
        for number, line in enumerate(space.read_text(encoding="utf-8").splitlines(), start=1):
            if _comment_holds_secret(line):
                raise SettingError(f"The comment in line {number} of {space} holds a secret. Delete it.")


def _comment_holds_secret(line: str) -> bool:
    """Whether a line of YAML has a secret in its comment, as when a setting was commented out."""
    comment = f" {line}".partition(" #")[2]
    setting = comment.replace(": ", " ", 1).split()
    is_setting = ": " in comment and len(setting) == 2
    return holds_secret(comment) or (is_setting and holds_secret(setting[1], setting[0]))


def _refuse_temporary(composed: Composed) -> None:
    """Refuse settings that make no sense in a job, whose working directory is deleted with it."""
    results = keys.get(composed.tree, "results")
    uri = keys.get(composed.tree, "tracking.uri")
    if keys.get(composed.tree, "cluster.address"):
        raise SettingError("cluster.address would have no effect: a job runs on the cluster that address= names.")
    if not keys.get(composed.tree, "debug"):
        results = Location(str(results or "results")).uri
        refuse_temporary(results, uri or ("sqlite:///results" if "://" in results else None))


def _space_files(path: Path) -> Iterator[Path]:
    """Give the space's file and those that it builds on, apart from the built-in ones."""
    if path not in built_in_spaces().values():
        yield path
        for name in read_yaml(path).get("defaults") or ():
            if name != "_self_":
                yield from _space_files(find_space(name, path.parent, besides=path))


def _named_paths(program: Program) -> Iterator[str]:
    """Give every text among the program's settings and their choices that names a file or folder here."""
    composed = program.composed
    picks = listed(composed.tree.get("also") or [])
    for values, origins in (
        (keys.flatten(composed.tree), composed.origins),
        (composed.search, composed.search_origins),
        *((keys.flatten(pick), composed.search_origins) for pick in picks if isinstance(pick, dict)),
    ):
        for key, value in values.items():
            if program.may_name_input(key):
                texts = (text.replace("${hydra:runtime.cwd}", os.getcwd()) for text in texts_in(value))
                paths = (absolute_path(text, origins.get(key, Path.cwd())) for text in texts)
                yield from (path for path in paths if path != os.sep and os.path.exists(path))


def enter_upload() -> list[str]:
    """In the Ray job: change to the uploaded working directory, and return the words for `sweeps.run`."""
    described = json.loads(Path(SUBMISSION).read_text(encoding="utf-8"))
    root = os.path.abspath(UPLOADED)
    os.makedirs(root + described["directory"], exist_ok=True)
    os.chmod(root, 0o700)  # Ray's folders are open to every user of the node
    os.chdir(root + described["directory"])
    sys.path.insert(0, os.getcwd())
    space = described["space"]
    return [as_word("space", root + space if os.path.isabs(space) else space), *described["words"]]
