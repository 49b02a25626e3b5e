"""Choosing, listing and packing the user's files that travel to other machines.

A file that a setting names is always sent. From a folder, what is ignored or lies behind a link that leads out of it
stays at home. If the rest of a named folder could then pass for the whole, none of it is sent, so that a task which
lists the folder never trains on a part of its data.
"""

import hashlib
import io
import itertools
import json
import os
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from sweeps.cluster.shipping.ignores import RAYIGNORE, Ignores
from sweeps.config import keys
from sweeps.redaction import holds_secret, is_real, secret_values, secrets_in, secrets_in_source, secrets_in_text
from sweeps.uploads import UPLOADED
from trainables.errors import SettingError

if TYPE_CHECKING:
    from sweeps.config.program import Program

MOST_FILES = 20_000
NEVER_NAMES = ("__pycache__", "node_modules", "mlruns", "mlflow-artifacts", "mlflow.db", "mlflow.db.lock")
NEVER_MARKS = ("pyvenv.cfg", "conda-meta", "sweep.json")
"""A folder that holds one of these is a Python environment or a sweep, and is not sent."""
SWEEP_FILES = ("config.yaml", "splits.npz", "best/model.safetensors")
"""With its JSON records, all that `warm_start` and `init_from` read of a sweep."""
LOG_SUFFIXES = (".log", ".out", ".err")
PARSED_SUFFIXES = (".yaml", ".yml", ".json")
SETTINGS_SUFFIXES = (*PARSED_SUFFIXES, ".toml", ".ini", ".cfg", ".conf", ".env", ".sh", ".sbatch", ".ipynb", ".pem")
SETTINGS_BYTES = 64 * 2**10
NOTEBOOK_BYTES = 4 * 2**20
MOST_SETTINGS_FILES = 200
"""So many files of each such kind up to those sizes, from the top folder down, are read for secrets."""
KEEP_HOME = "Read it from an environment variable that the nodes have, or leave the file out with a .rayignore."
LISTED_NAMES = 50
"""A folder with more files than this is listed by their number and kind."""


class SecretInFile(SettingError):
    """A file that would be sent holds the value of a secret."""


@dataclass(frozen=True)
class Bundle:
    """The code's folder, or a path that a setting names, with the sizes of its `files`.

    `why_unsent` is set if it does not travel. The nodes then need their own copy, at the same path.
    """

    path: str
    files: dict[str, int]
    is_code: bool = False
    why_unsent: str | None = None


@dataclass(frozen=True)
class Withheld:
    """A file or folder that stays at home. `by_choice` says that a `.rayignore` asked for exactly that."""

    path: str
    reason: str
    by_choice: bool = False


@dataclass
class Cargo:
    """What travels and what does not. `notes` say what the nodes must have themselves."""

    bundles: list[Bundle] = field(default_factory=list)
    withheld: list[Withheld] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def files(self) -> dict[str, int]:
        """The size of every file that is sent."""
        return {path: size for bundle in self.bundles if not bundle.why_unsent for path, size in bundle.files.items()}

    @property
    def unsent(self) -> list[str]:
        """The named paths that do not travel."""
        return [bundle.path for bundle in self.bundles if bundle.why_unsent]

    def listing(self) -> list[str]:
        """Describe what is sent and what stays at home, with a line for each folder."""
        files = self.files
        lines = [f"Sending {len(files)} files, {sum(files.values()) / 2**20:.1f} MiB:", *_by_folder(files)]
        sent_folders = {bundle.path for bundle in self.bundles if not bundle.why_unsent}
        by_reason = defaultdict(list)
        for one in self.withheld:
            if one.path not in files and one.path not in sent_folders:
                by_reason[one.reason].append(one.path)
        for reason, paths in by_reason.items():
            lines += [f"Kept at home, as {reason}:", *_by_folder(paths)]
        return lines


def _by_folder(paths: Iterable[str]) -> list[str]:
    """Write a line for each folder, with the names of its files."""
    folders = defaultdict(list)
    for path in sorted(set(paths)):
        folders[os.path.dirname(path)].append(os.path.basename(path))
    lines = []
    for folder, names in folders.items():
        if len(names) > LISTED_NAMES:
            kinds = Counter(os.path.splitext(name)[1] or "other" for name in names)
            names = [f"{count} {kind} files" for kind, count in kinds.most_common()]
        lines.append(f"  {folder}: {', '.join(names)}")
    return lines


# Choosing


def entry_files(program: "Program", code: str | None) -> list[str]:
    """Find the files in the code's folder that the space names as its code: a script, or a module and its packages."""
    named = next(texts_in(keys.get(program.composed.tree, program.code_key)), None)
    if code is None or named is None:
        return []
    origin = program.composed.origins.get(program.code_key, code)
    parts = named.replace(":", ".").split(".")
    modules = [os.path.join(code, *parts[:end]) for end in range(1, len(parts))]
    candidates = [os.path.join(code, named), os.path.join(origin, os.path.expanduser(named))]
    candidates += [f"{module}.py" for module in modules]
    candidates += [os.path.join(module, "__init__.py") for module in modules]
    return [path for path in map(os.path.normpath, candidates) if _is_within(path, code) and os.path.isfile(path)]


def texts_in(value: object) -> Iterator[str]:
    """Give every text within a setting's value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str) and value:
        yield value


def plan_cargo(code: str | None, named: Iterable[str], limit_bytes: int, entries: Sequence[str] = ()) -> Cargo:
    """Choose what travels of the code's folder and of the named paths. `entries` are the code's own named files.

    The limit goes to modules first, then to named paths, then to the other files beside the code.
    """
    cargo = Cargo()
    ignores = Ignores()
    beside_code = list(_Walk(code, ignores, cargo.withheld).files()) if code else []
    private = _with_secrets(beside_code, ignores)
    beside_code = [path for path in beside_code if path not in private]
    cargo.withheld += private.values()
    modules = _sizes([*entries, *(path for path in beside_code if path.endswith(".py"))])
    if not _fits(modules, {}, limit_bytes):
        raise SettingError(
            f"{code} holds too many modules to send. Give the task a folder of its own, or a .rayignore."
        )

    limit = f"the limit is {limit_bytes / 2**20:.0f} MiB in all, and {MOST_FILES:,} files in a folder"
    for path in dict.fromkeys(named):
        holds_code = code is not None and _is_within(code, path)
        bundle = _choose_named(path, holds_code, private, ignores, cargo)
        if not bundle.why_unsent and not _fits(bundle.files, modules | cargo.files, limit_bytes):
            bundle = Bundle(path, {}, why_unsent=f"it is too large ({limit})")
        if bundle.why_unsent:
            cargo.notes.append(
                f"The nodes must have {path} at that absolute path. It is not sent: {bundle.why_unsent}."
            )
        cargo.bundles.append(bundle)
    if code is None:
        return cargo

    unsent = [path for path in cargo.unsent if not _is_within(code, path)]
    rest = _sizes(path for path in beside_code if not any(_is_within(path, left) for left in unsent))
    if not _fits(rest, modules | cargo.files, limit_bytes):
        rest = {}
        cargo.notes.append(
            f"{code} is too large to send ({limit}), so only its modules and the files that settings name are sent. "
            "A .rayignore in it can leave out what the task does not need."
        )
    named_within = {path: size for path, size in cargo.files.items() if _is_within(path, code)}
    cargo.bundles.append(Bundle(code, modules | named_within | rest, is_code=True))
    return cargo


def joined(cargoes: Sequence[Cargo], limit_bytes: int) -> Cargo:
    """Put the cargoes of a comparison's arms into one. What they share travels once."""
    cargo = Cargo()
    for one in cargoes:
        cargo.bundles += [bundle for bundle in one.bundles if bundle not in cargo.bundles]
        cargo.withheld += [withheld for withheld in one.withheld if withheld not in cargo.withheld]
        cargo.notes += [note for note in one.notes if note not in cargo.notes]
    if sum(cargo.files.values()) > limit_bytes:
        problem = f"The arms' code and data are too large to send together ({limit_bytes / 2**20:.0f} MiB at most)."
        raise SettingError(problem, way_out="A .rayignore in a code folder can leave out what the arm does not need.")
    return cargo


def _with_secrets(files: Iterable[str], ignores: Ignores) -> dict[str, Withheld]:
    """Find the settings files in which a secret is written out, such as other spaces beside this one."""
    found = [path for path in _settings_files(files, ignores) if _has_secret(path, weak_too=True)]
    return {path: Withheld(path, "a secret is written there") for path in found}


def _settings_files(files: Iterable[str], ignores: Ignores) -> list[str]:
    """Choose the files that are read for secrets. One that a `.rayignore` asks for is said to hold none."""
    by_kind = defaultdict(list)
    for path in sorted(files, key=lambda path: (path.count(os.sep), path)):
        if path.endswith(SETTINGS_SUFFIXES) and not ignores.is_wanted(path):
            by_kind[os.path.splitext(path)[1]].append(path)
    return [path for paths in by_kind.values() for path in paths[:MOST_SETTINGS_FILES]]


def _small_text(path: str) -> str:
    """Read a settings file or a notebook. One that is too large, or cannot be read, counts as empty."""
    try:
        is_small = os.path.getsize(path) <= (NOTEBOOK_BYTES if path.endswith(".ipynb") else SETTINGS_BYTES)
        return Path(path).read_text(encoding="utf-8-sig", errors="replace") if is_small else ""
    except OSError:
        return ""


def _settings_in(path: str, text: str) -> dict[Any, Any]:
    """Parse a small YAML or JSON file. Any other, and one that holds no mapping, has no settings."""
    if not path.endswith(PARSED_SUFFIXES):
        return {}
    try:
        content = (json.loads if path.endswith(".json") else yaml.safe_load)(text)
    except (ValueError, RecursionError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _has_secret(path: str, weak_too: bool = False) -> bool:
    """Whether a file holds what can hardly be anything but a secret, even in a file of data.

    With `weak_too`, any literal value under a secret's name counts, however weak or deeply nested.
    """
    text = _small_text(path)
    settings = _settings_in(path, text)
    on_top = {name: value for name, value in settings.items() if isinstance(value, str)}
    if secrets_in_text(text) or any(map(is_real, secrets_in(on_top))):
        return True
    try:
        return weak_too and holds_secret(settings)
    except RecursionError:  # YAML may refer to itself
        return False


def _choose_named(
    path: str, holds_code: bool, private: Mapping[str, Withheld], ignores: Ignores, cargo: Cargo
) -> Bundle:
    """Choose the files of a path that a setting names, apart from the `private` ones beside the code."""
    if not os.path.isdir(path):
        return Bundle(path, _sizes([path] if os.path.isfile(path) else []))
    if os.path.exists(os.path.join(path, "sweep.json")):
        return Bundle(path, _sizes(_sweep_records(path)))
    withheld: list[Withheld] = []
    files = _sizes(file for file in _Walk(path, ignores, withheld).files() if file not in private)
    withheld += [one for one in private.values() if _is_within(one.path, path)]
    cargo.withheld += withheld
    missed = None if holds_code else _missed_data(files, withheld)
    if missed is None:
        return Bundle(path, files)
    name = os.path.basename(path)
    ignore_file = os.path.join(os.path.dirname(path), RAYIGNORE)
    why = (
        f"{missed.path} stays at home, as {missed.reason}. "
        f"To send all of the folder, put the lines !/{name} and !/{name}/** in {ignore_file}"
    )
    return Bundle(path, files | _sizes(one.path for one in withheld if os.path.isfile(one.path)), why_unsent=why)


def _missed_data(files: Mapping[str, int], withheld: Sequence[Withheld]) -> Withheld | None:
    """Find what a reader of the rest of a folder would miss without noticing: a subfolder, or more of the same kind."""
    if not files:
        return next(iter(withheld), None)
    kinds = {os.path.splitext(path)[1].lower() for path in files}
    for one in withheld:
        if not one.by_choice and (os.path.isdir(one.path) or os.path.splitext(one.path)[1].lower() in kinds):
            return one
    return None


def _sweep_records(sweep: str) -> Iterator[str]:
    """Give the records and the winner's weights of a sweep's folder. What a script saved there is not among them."""
    for folder, folders, names in os.walk(sweep):
        folders[:] = sorted(set(folders) - {"files", "code", "logs", "tune"})
        for name in sorted(names):
            path = os.path.join(folder, name)
            if not os.path.islink(path) and (name.endswith(".json") or os.path.relpath(path, sweep) in SWEEP_FILES):
                yield path


class _Walk:
    """Goes through a folder for the files that may leave it, and adds the others to `withheld`.

    Hidden files, caches, environments and sweeps are passed over without a word.
    """

    def __init__(self, root: str, ignores: Ignores, withheld: list[Withheld]) -> None:
        self._root = root
        self._ignores = ignores
        self._withheld = withheld

    def files(self) -> Iterator[str]:
        """Give the files in a fixed order."""
        real = os.path.realpath(self._root)
        return self._visit(self._root, real, [real], [real])

    def _visit(self, folder: str, real: str, bounds: list[str], trail: list[str]) -> Iterator[str]:
        """Give the files below a folder. Links may lead within `bounds`, but not back to the `trail` of folders."""
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            self._withheld.append(Withheld(folder, f"it cannot be read ({error.strerror})"))
            return
        for name in names:
            path = os.path.join(folder, name)
            is_link = os.path.islink(path)
            target = os.path.realpath(path) if is_link else os.path.join(real, name)
            is_folder = os.path.isdir(path)
            if _is_clutter(path) or target in trail or not (is_folder or os.path.isfile(path)):
                continue
            withheld = self._judge_link(path, target, bounds) if is_link else self._judge(path, target)
            if withheld:
                self._withheld.append(withheld)
            elif is_folder:
                yield from self._visit(path, target, [*bounds, target], [*trail, target])
            else:
                yield path

    def _judge(self, path: str, real: str) -> Withheld | None:
        """Say why a path stays at home, if it is ignored under its own name or where it really lies."""
        rule = self._ignores.rule_against(path)
        if rule is None and real != path and not self._ignores.is_wanted(path):
            rule = self._ignores.rule_against(real)
        if rule is None:
            return None
        return Withheld(path, f"{rule.source} ignores it", by_choice=rule.is_rays)

    def _judge_link(self, path: str, target: str, bounds: list[str]) -> Withheld | None:
        """Say why a link stays at home. Unless a `.rayignore` asks for it, it must lead to what could travel itself."""
        ignored = self._judge(path, target)
        if ignored or self._ignores.is_wanted(path):
            return ignored
        step = target
        while step not in bounds:
            if step == os.path.dirname(step):
                return Withheld(path, "it is a link that leads out of the folder")
            if _is_clutter(step) and any(_is_within(step, bound) for bound in bounds):
                return Withheld(path, "it is a link to a hidden file, an environment or a sweep")
            step = os.path.dirname(step)
        return None


def _is_clutter(path: str) -> bool:
    """Whether a path is hidden, a cache, an MLflow store, a Python environment or a sweep."""
    name = os.path.basename(path)
    if name.startswith(".") or name in NEVER_NAMES:
        return True
    return os.path.isdir(path) and any(os.path.exists(os.path.join(path, mark)) for mark in NEVER_MARKS)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _sizes(paths: Iterable[str]) -> dict[str, int]:
    """Measure the files, up to one more than a bundle may hold."""
    return {path: os.path.getsize(path) for path in itertools.islice(paths, MOST_FILES + 1)}


def _fits(files: dict[str, int], taken: dict[str, int], limit_bytes: int) -> bool:
    return len(files) <= MOST_FILES and sum((taken | files).values()) <= limit_bytes


# Packing


def pack(cargo: Cargo, extra: Mapping[str, str] | None = None) -> bytes:
    """Zip the cargo, with each file at its absolute path, and the `extra` texts by their names.

    The copies are for their owner alone, since the folders that guard the originals do not travel. The archive has no
    dates, so Ray knows an upload that it already has. Raises `SecretInFile` rather than pack a secret.
    """
    secrets = [os.fsencode(secret) for secret in secret_values()]
    ignores = Ignores()
    # A sweep's records hold no secret, but hashes that look like one.
    records = {path for one in cargo.bundles if os.path.exists(f"{one.path}/sweep.json") for path in one.files}
    if private := next(filter(_has_secret, _settings_files(cargo.files.keys() - records, ignores)), None):
        raise _written_out(private, private)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in sorted(cargo.files):
            try:
                with open(path, "rb") as file:
                    data = file.read()
            except OSError as error:
                raise SettingError(f"Cannot send {path}: {error.strerror}. A .rayignore can leave it out.") from None
            _refuse_secret(path, data, secrets, ignores)
            _add(archive, UPLOADED + path, data, os.stat(path).st_mode)
        for name, text in (extra or {}).items():
            _add(archive, name, text.encode(), 0o600)
    return content.getvalue()


def _refuse_secret(path: str, data: bytes, secrets: Sequence[bytes], ignores: Ignores) -> None:
    """Refuse a file that holds one of the known `secrets`, or a module that spells out a key."""
    if any(secret in data for secret in secrets):
        raise SecretInFile(f"{path} holds the value of a secret, and would be sent to the cluster.", way_out=KEEP_HOME)
    if not path.endswith(".py") or ignores.is_wanted(path):
        return
    if found := secrets_in_source(data.decode(errors="replace").replace("\0", "")):
        line, _ = found[0]
        raise _written_out(f"Line {line} of {path}", path)


def _written_out(place: str, path: str) -> SecretInFile:
    return SecretInFile(
        f"{place} holds a secret, and would be sent to the cluster.",
        way_out=f"{KEEP_HOME} If it is no secret, put the line !/{os.path.basename(path)} in a .rayignore beside it.",
    )


def _add(archive: zipfile.ZipFile, name: str, data: bytes, mode: int) -> None:
    """Add a file that only its owner can read and write. It stays executable if it was."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (mode & 0o100 | 0o600) << 16
    archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)


def unpack(content: bytes, folder: str) -> None:
    """Unzip what `pack` made, with the files' modes."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for entry in archive.infolist():
            os.chmod(archive.extract(entry, folder), entry.external_attr >> 16)


def stamp(bundle: Bundle) -> str:
    """Hash this machine's copy of a bundle: the content of one that travels, and the sizes of one that does not.

    Logs may grow while the sweep runs, so only named ones count.
    """
    hasher = hashlib.sha256()
    try:
        if bundle.why_unsent:
            size = os.path.getsize(bundle.path) if os.path.isfile(bundle.path) else bool(os.listdir(bundle.path))
            sizes = [os.path.getsize(path) for path in bundle.files if not path.endswith(LOG_SUFFIXES)]
            return hashlib.sha256(repr([size, sizes]).encode()).hexdigest()
        for path in bundle.files:
            with open(path, "rb") as file:
                if not (bundle.is_code and path.endswith(LOG_SUFFIXES)):
                    hasher.update(hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return "absent"
    return hasher.hexdigest()
