"""The folders that a user takes away, such as `best/`: reading, checking and replacing them.

A new export is built whole before the old one is touched. Only files that the old record lists, and that are still as
they were written, are deleted. Anything else stays or, if it is in the way, is moved to `set-aside/`.
"""

import contextlib
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NotRequired, TypedDict, TypeVar, cast

from sweeps.results.folder import SweepFolder, readable_record
from sweeps.results.migrations import FORMAT, upgrade_export
from sweeps.results.records import DeployRecord
from trainables.errors import SettingError
from trainables.intervals import Reading
from trainables.storage import Location

RECORD = "export.json"
WITHDRAWN_RECORD = ".withdrawn.json"
"""A record that no longer describes its folder. It still says which files were ours."""
BUILDING = ".building"
USER_FILES = "files"
"""What a script has saved, in which an empty folder may matter too."""
SET_ASIDE = "set-aside"
EDITABLE = ("space.yaml",)
"""Files that a user may edit in place, without the export counting as damaged."""

Checksums = dict[str, list[int]]
"""By relative path, each file's size and CRC-32. An object store checks its own files, so there it is just the size."""


class FileCheck(TypedDict, total=False):
    """How a file did when it was loaded afresh and scored."""

    outcome: str
    metric: str
    expected: float
    score: float
    note: str


class ModelRecord(TypedDict, total=False):
    """The record of `best/`, `refit/` or `pruned/`. A script or function has `own_loop` in place of `task`."""

    format: int
    trial: int
    problem: str
    key: str
    code: str
    task: dict[str, Any]
    marks: dict[str, str]
    own_loop: dict[str, Any]
    interface: dict[str, Any]
    scoring: str | None
    checks: dict[str, FileCheck]
    test: dict[str, float]
    test_of_fold_average: dict[str, float]
    dense_test: dict[str, float]
    latency_ms: float
    dense_latency_ms: float
    speed_up: float
    report: dict[str, str]
    files: Checksums
    links: dict[str, str]


class CandidateFile(TypedDict):
    """`quantised` is the share of its weights that are no longer floats. Those in `precise` were spared."""

    name: str
    score: float
    reading: NotRequired[Reading]
    quantised: NotRequired[float]
    precise: NotRequired[list[str]]
    test_score: NotRequired[float | None]


class CandidatesRecord(TypedDict):
    """The record of a folder in `deploy/candidates/`: a file for each of its `precisions`, or why it is `left_out`."""

    form: int
    precisions: dict[str, CandidateFile]
    no_onnx: str | None
    left_out: NotRequired[str]
    part: NotRequired[str]
    data_fields: list[str] | None
    files: Checksums


Record = TypeVar("Record", bound=Mapping[str, Any])


@dataclass(frozen=True)
class ExportFolder(Generic[Record]):
    """The folder at `path` within `sweep`. Its subfolders named in `apart` are no part of the export."""

    sweep: Location
    path: str = ""
    apart: tuple[str, ...] = ()

    @property
    def location(self) -> Location:
        return self.sweep / self.path if self.path else self.sweep

    def __truediv__(self, name: str) -> Location:
        return self.location / name

    def record(self) -> Record | None:
        """None if the folder holds no export, or its record is damaged."""
        return cast(Record | None, self._read(RECORD))

    def _read(self, name: str) -> dict[str, Any] | None:
        stored = readable_record(self / name)
        return stored and upgrade_export(stored, self / name, self.location)

    def require(self) -> Record:
        if (record := self.record()) is None:
            raise SettingError(f"There is no model in {self.location} yet.", way_out="Run the sweep to its end.")
        return record

    def damage(self) -> str | None:
        """The name of the first file that is no longer as it was written, which may be the record itself."""
        if (record := self.record()) is None:
            return RECORD if (self / RECORD).exists() else None
        sizes = self.location.files()  # a user may have put a link to the same bytes in a file's place
        for name, known in record["files"].items():
            if name not in EDITABLE and (name not in sizes or not _is_same(self / name, sizes[name], known)):
                return name
        lost = cast(ModelRecord, record).get("links", {}).items() - self.location.links().items()
        return min(lost)[0] if lost and self.location.local else None

    def invalidate(self) -> None:
        """Make the folder count as empty, so that it is exported again. No file is lost."""
        if (self / RECORD).exists():
            (self / RECORD).move_to(self / WITHDRAWN_RECORD)

    def amend(self, record: Record) -> None:
        """Store further facts about the same files."""
        (self / RECORD).write_json(record, indent=2)

    def replace(self, build: Callable[[Location], Mapping[str, Any]], note: Callable[[str], None]) -> Record:
        """Let `build` fill an empty folder and return its record, and then put that in place of the old export."""
        building = self / BUILDING / self.location.name
        (self / BUILDING).delete()
        try:
            described = build(building)
            files = {name: _checksum(building / name, size) for name, size in building.files(with_links=False).items()}
            links = building.links()
            self._clear(files, note, links)
            self.location.delete_empty_folders(besides=BUILDING)
            building.copy_folders_to(self.location)
            for name in (*files, *links):
                (building / name).move_to(self / name)
            record = cast(Record, {**described, "format": FORMAT, "files": files} | ({"links": links} if links else {}))
            (self / BUILDING / RECORD).write_json(record, indent=2)
            (self / BUILDING / RECORD).move_to(self / RECORD)
            (self / WITHDRAWN_RECORD).delete()
            return record
        finally:
            with contextlib.suppress(OSError):  # it must not hide the first error
                (self / BUILDING).delete()
                self.location.delete_empty_folders(besides=USER_FILES)

    def copy_of(self, source: "ExportFolder[Record]", note: Callable[[str], None]) -> None:
        """Make this folder hold the same export as `source`, unless it does."""
        record = source.require()

        def build(building: Location) -> Record:
            source.copy_files(building, list(record["files"]))
            return record

        if self.record() != record or self.damage():
            self.replace(build, note)

    def copy_files(self, target: Location, names: Sequence[str]) -> None:
        for name in names:
            (self / name).copy_file_to(target / name)

    def withdraw(self, note: Callable[[str], None]) -> None:
        """Remove the export, as when it belongs to an earlier winner."""
        if (self / RECORD).exists() or (self / WITHDRAWN_RECORD).exists():
            self._clear({}, note)
            (self / WITHDRAWN_RECORD).delete()
            self.location.delete_empty_folders()

    def _sizes(self) -> dict[str, int]:
        skipped = (RECORD, WITHDRAWN_RECORD, BUILDING, *self.apart)
        sizes = self.location.files(with_links=False)
        return {name: size for name, size in sizes.items() if name.partition("/")[0] not in skipped}

    def _clear(self, coming: Checksums, note: Callable[[str], None], coming_links: Collection[str] = ()) -> None:
        """Delete the old export's files, and set aside those that are not ours but cannot stay."""
        self.invalidate()
        sizes = self._sizes()
        withdrawn = self._read(WITHDRAWN_RECORD) or {}
        ours = withdrawn.get("files")
        # If the list of an earlier export is lost, any file could be a stale one.
        is_list_lost = ours is None and bool((self / WITHDRAWN_RECORD).exists() or sizes.keys() & coming.keys())
        aside = self.sweep / SET_ASIDE / time.strftime("%Y-%m-%d-%H%M%S") / self.path
        moved = []
        for name, size in sizes.items():
            versions = [files[name] for files in (ours or {}, coming) if name in files]
            if any(_is_same(self / name, size, known) for known in versions):
                (self / name).delete()
            elif versions or is_list_lost or _is_in_way(name, coming_links):
                (self / name).move_to(aside / name)
                moved.append(name)
        for name, target in self.location.links().items():
            if withdrawn.get("links", {}).get(name) == target:
                (self / name).delete()
            elif name in coming_links or any(_is_in_way(one, [name]) for one in coming):
                (self / name).move_to(aside / name)
                moved.append(name)
        if moved:
            names = ", ".join(sorted(moved)[:3]) + (f" and {len(moved) - 3} more" if len(moved) > 3 else "")
            note(f"{self.path}/ held files that are not as the sweep wrote them ({names}). They are now in {aside}.")


def model_folder(folder: SweepFolder, path: str) -> ExportFolder[ModelRecord]:
    """`best`, `refit`, `pruned`, or an experiment's own `pruning/NAME/pruned`."""
    return ExportFolder(folder.root, path)


def deploy_folder(folder: SweepFolder) -> ExportFolder[DeployRecord]:
    return ExportFolder(folder.root, "deploy", apart=("candidates",))


def candidates_folder(folder: SweepFolder, key: str) -> ExportFolder[CandidatesRecord]:
    return ExportFolder(folder.root, f"deploy/candidates/{key}")


def holds_model(record: Mapping[str, Any]) -> bool:
    return "task" in record


def missed_checks(record: ModelRecord) -> Iterator[tuple[str, FileCheck]]:
    """The files that did not give the score that was reported for them."""
    for name, check in record.get("checks", {}).items():
        if check["outcome"] in ("differs", "failed"):
            yield name, check


def _is_in_way(name: str, links: Collection[str]) -> bool:
    """Whether a path is that of one of these links, or lies below one."""
    return any(f"{name}/".startswith(f"{link}/") for link in links)


def _checksum(file: Location, size: int) -> list[int]:
    if not file.local:
        return [size]
    crc = 0
    with open(file.uri, "rb") as content:
        while chunk := content.read(2**23):
            crc = zlib.crc32(chunk, crc)
    return [size, crc]


def _is_same(file: Location, size: int, known: list[int]) -> bool:
    """A sweep may have moved between a disk and an object store, so only what both checksums hold is compared."""
    return all(own == other for own, other in zip(_checksum(file, size), known, strict=False))
