"""A private image of the code's folder and its surroundings, in which one run after another works.

The image of `/a/b` lies at `SCRATCH/tree/a/b`, so `../data` leads where it should. Folders are real and small files are
copies. Large files, very full folders and the folders nearby are links, which `write_trap` guards. Without the trap,
all is copied. Building the image is paid for once; between runs, only what has changed is touched.
"""

import contextlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sweeps.programs.failures import WORKPLACE_PREFIX
from sweeps.programs.own_loop.write_trap import ALIAS, SHARED, SWEEP_MARK, TREE
from trainables.errors import SettingError

SMALL_FILE_BYTES = 2**20
SMALL_FILES_BYTES = 64 * 2**20
FULL_FOLDER_ENTRIES = 10_000
"""A folder that holds more, at any depth, stays one link until a run walks it or writes there."""
MOST_ENTRIES = 20_000
"""So do all further folders once the image holds this many, as that of a home folder would."""
LEVELS_ABOVE = 3
UNGUARDED_BYTES = 2 * 2**30
UNGUARDED_FILES = 50_000
"""Without the trap, no more than this is copied."""
BYTECODE = "__pycache__"
"""The image keeps its own, from run to run."""
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


Stamp = tuple[int, int]


@dataclass
class _Folder:
    """The image of the folder `source`. `listed` and `settled` are its time of change and the image's, when last seen.

    `copies` has the stamp of each copied file. `links` has the target of each link, or None if the name is left out.
    """

    source: str
    place: str
    copies_small_files: bool
    listed: int | None = None
    settled: int | None = None
    folders: dict[str, "_Folder"] = field(default_factory=dict)
    copies: dict[str, Stamp] = field(default_factory=dict)
    links: dict[str, str | None] = field(default_factory=dict)

    def names(self) -> set[str]:
        return self.folders.keys() | self.copies.keys() | self.links.keys()

    def forget(self, name: str) -> None:
        """The next refresh makes this entry anew."""
        for entries in (self.folders, self.copies, self.links):
            entries.pop(name, None)
        self.listed = None


class Mirror:
    """`shared` paths are used in place, and `hidden` ones are left out. All paths are absolute.

    `nearby` are the paths outside the code's folder that the program is known to name.
    """

    def __init__(
        self,
        scratch: str,
        code: str,
        shared: Collection[str],
        hidden: Collection[str],
        nearby: Collection[str],
        is_guarded: bool,
    ) -> None:
        self._code = code
        self._shared = set(shared)
        self._hidden = {*hidden, scratch}
        self._nearby = set(nearby)
        self._is_guarded = is_guarded
        self._tree = os.path.join(scratch, TREE)
        self._alias = os.path.join(scratch, ALIAS)
        self._added: dict[str, str] = {}
        self._copied_bytes = 0
        self._copied_files = 0
        self._entries = 0
        self._weights = Counter[str]()
        above = [str(folder) for folder in Path(code).parents[:LEVELS_ABOVE] if folder.name]
        top = os.path.commonpath([code, *above, *nearby])
        leading_to = [path for path in (code, *shared, *hidden, *nearby) if Path(path).is_relative_to(top)]
        self._on_the_way = {code, *(str(folder) for path in leading_to for folder in Path(path).parents)}
        self._top = _Folder(top, self.place(top), copies_small_files=top == code)
        os.makedirs(self._top.place)
        os.symlink("/", self._alias)
        Path(scratch, SHARED).write_bytes(b"\0".join(map(os.fsencode, shared)))

    def place(self, path: str) -> str:
        """Where the image of a path lies."""
        return self._tree + path.rstrip("/")

    def holds(self, path: str) -> bool:
        return Path(path).is_relative_to(self._top.source)

    def original(self, place: str) -> str:
        """The path that a place in the image stands for. Any other path stands for itself."""
        for prefix in (self._tree, self._alias):
            if place.startswith(prefix + "/"):
                return place[len(prefix) :]
        return place

    def make_way(self, path: str) -> str:
        """Make the place of a path free to write to, inside real folders. Returns it."""
        place = self.place(path)
        folder = self._top
        for name in Path(path).relative_to(folder.source).parts[:-1]:
            if folder.links.get(name) and os.path.isdir(os.path.join(folder.place, name)):
                os.remove(os.path.join(folder.place, name))
                folder.forget(name)
                self._add_folder(folder, name, copies_small_files=False)
                self._refresh(folder.folders[name])
            if name not in folder.folders:
                break
            folder = folder.folders[name]
        os.makedirs(os.path.dirname(place), exist_ok=True)
        remove(place)
        return place

    # Before a run

    def refresh(self, added: dict[str, str]) -> None:
        """Make the image equal to the user's files. `added` has further inputs, by the path that each should have."""
        if added != self._added:
            self._drop_added(self._top, {path for path, _ in added.items() ^ self._added.items()})
            self._added = added
        os.makedirs(self._top.place, exist_ok=True)
        self._refresh(self._top)

    def _drop_added(self, folder: _Folder, paths: set[str]) -> None:
        for path in paths:
            if self.place(os.path.dirname(path)) == folder.place:
                remove(self.place(path))
                folder.forget(os.path.basename(path))
        for below in folder.folders.values():
            self._drop_added(below, paths)

    def _refresh(self, folder: _Folder) -> None:
        for name, stamp in list(folder.copies.items()):
            if _stamp(self._source(folder, name)) != stamp:
                remove(f"{folder.place}/{name}")
                self._forget(folder, name)
        changed_at = (_stamp(folder.source) or (0, 0))[1]
        if changed_at != folder.listed:
            self._list_anew(folder)
            folder.listed = changed_at
            # With a time in the past, a change shows however coarse the file system's clock is.
            os.utime(folder.place, ns=(changed_at, max(0, changed_at - 2 * 10**9)))
            folder.settled = os.stat(folder.place).st_mtime_ns
        for below in folder.folders.values():
            self._refresh(below)

    def _source(self, folder: _Folder, name: str) -> str:
        source = f"{folder.source.rstrip('/')}/{name}"
        return self._added[source] if source in self._added and not os.path.lexists(source) else source

    def _list_anew(self, folder: _Folder) -> None:
        wanted = {os.path.basename(path) for path in self._added if os.path.dirname(path) == folder.source}
        try:
            wanted.update(os.listdir(folder.source))
        except OSError:  # a folder above the code may be open to pass through, but not to list
            wanted.update(Path(path).name for path in self._on_the_way if os.path.dirname(path) == folder.source)
        known = folder.names()
        for name in known - wanted:
            remove(f"{folder.place}/{name}")
            folder.forget(name)
        for name in sorted(wanted - known):
            with contextlib.suppress(FileNotFoundError):
                self._add(folder, name)

    def _add(self, folder: _Folder, name: str) -> None:
        """Give one entry of a folder its image: a folder, a copy, a link or nothing."""
        source = self._source(folder, name)
        if source in self._hidden or name == BYTECODE or name.startswith(WORKPLACE_PREFIX):
            folder.links[name] = None
        elif source in self._shared or any(os.path.exists(f"{source}/{mark}") for mark in ENVIRONMENT_MARKS):
            self._add_link(folder, name, source)
        elif source in self._on_the_way and os.path.isdir(source):
            self._add_folder(folder, name, folder.copies_small_files or source == self._code)
        elif self._is_guarded:
            self._add_guarded(folder, name, source)
        else:
            self._add_unguarded(folder, name, source)

    def _add_guarded(self, folder: _Folder, name: str, source: str) -> None:
        status = os.lstat(source)
        is_small = status.st_size <= SMALL_FILE_BYTES and self._copied_bytes < SMALL_FILES_BYTES
        if stat.S_ISREG(status.st_mode) and folder.copies_small_files and is_small and os.access(source, os.R_OK):
            self._add_copy(folder, name, source)
        elif stat.S_ISDIR(status.st_mode) and self._is_entered(folder, name, source):
            self._add_folder(folder, name, folder.copies_small_files)
        else:
            self._add_link(folder, name, self._alias + source)

    def _is_entered(self, folder: _Folder, name: str, source: str) -> bool:
        """Whether a folder's image is a real one from the start. Below one that is, all are, so that walks find all."""
        if name == ".git" or os.path.exists(f"{source}/{SWEEP_MARK}") or not os.access(source, os.R_OK | os.X_OK):
            return False
        if folder.source not in self._on_the_way:
            return True
        if not folder.copies_small_files or name.startswith("."):
            return False
        limit = min(FULL_FOLDER_ENTRIES, MOST_ENTRIES - self._entries)
        count = _count_entries(source, limit)
        if count <= limit:
            self._entries += count
        return count <= limit

    def _add_unguarded(self, folder: _Folder, name: str, source: str) -> None:
        is_added = source in self._added.values()
        is_wanted = folder.copies_small_files or is_added or not self._nearby.isdisjoint((source, folder.source))
        is_circle = os.path.islink(source) and Path(folder.source).resolve().is_relative_to(os.path.realpath(source))
        is_sweep = os.path.exists(f"{source}/{SWEEP_MARK}") and source not in self._nearby
        if not is_wanted or is_circle or is_sweep or name == ".git" or not os.access(source, os.R_OK):
            folder.links[name] = None
        elif os.path.isdir(source):
            self._add_folder(folder, name, copies_small_files=True)
        elif os.path.isfile(source):
            self._refuse_too_much(source)
            self._add_copy(folder, name, source)
        else:
            folder.links[name] = None

    def _refuse_too_much(self, source: str) -> None:
        """Refuse a file that is one too many, by the name of the entry that weighs most so far."""
        size = os.path.getsize(source)
        parts = Path(os.path.relpath(source, self._code)).parts
        self._weights[os.path.join(*parts[: parts.count("..") + 1])] += size + UNGUARDED_BYTES // UNGUARDED_FILES
        if self._copied_bytes + size <= UNGUARDED_BYTES and self._copied_files < UNGUARDED_FILES:
            return
        name = self._weights.most_common(1)[0][0]
        raise SettingError(
            f"{name} is too large to copy for each slot, and this system cannot keep a run from writing through a "
            "link (that takes Linux 5.9, with seccomp).",
            "shared",
            f"Let all trials use it in place: shared=[{name}].",
        )

    def _add_folder(self, folder: _Folder, name: str, copies_small_files: bool) -> None:
        below = _Folder(self._source(folder, name), f"{folder.place}/{name}", copies_small_files)
        os.makedirs(below.place, exist_ok=True)
        folder.folders[name] = below

    def _add_copy(self, folder: _Folder, name: str, source: str) -> None:
        place = f"{folder.place}/{name}"
        status = os.stat(source)
        shutil.copyfile(source, place)
        os.chmod(place, stat.S_IMODE(status.st_mode))
        os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))
        folder.copies[name] = _stamp(place) or (0, 0)  # the source may have grown meanwhile
        self._copied_bytes += folder.copies[name][0]
        self._copied_files += 1

    def _add_link(self, folder: _Folder, name: str, target: str) -> None:
        os.symlink(target, f"{folder.place}/{name}")
        folder.links[name] = target

    # After a run

    def written(self) -> list[str]:
        """The places that differ from the user's files. A new folder counts as one. The caller must remove them all."""
        return sorted(self._written(self._top)) if os.path.isdir(self._top.place) else []

    def _written(self, folder: _Folder) -> Iterator[str]:
        if os.stat(folder.place).st_mtime_ns != folder.settled:
            folder.listed = None
            entries = {entry.name: entry for entry in os.scandir(folder.place)}
            for name in folder.names() - entries.keys():
                self._forget(folder, name)
            for name, entry in entries.items():
                if name != BYTECODE and not self._is_image(folder, entry):
                    self._forget(folder, name)
                    yield entry.path
        for name, stamp in list(folder.copies.items()):
            if _stamp(f"{folder.place}/{name}") != stamp:
                self._forget(folder, name)
                yield f"{folder.place}/{name}"
        for below in folder.folders.values():
            yield from self._written(below)

    def _forget(self, folder: _Folder, name: str) -> None:
        if name in folder.copies:
            self._copied_bytes -= folder.copies[name][0]
            self._copied_files -= 1
        folder.forget(name)

    def _is_image(self, folder: _Folder, entry: os.DirEntry[str]) -> bool:
        """Whether an entry stands for the user's own. One that the trap has made is noted, and serves later runs."""
        name = entry.name
        source = self._source(folder, name)
        if entry.is_symlink():
            target = os.readlink(entry.path)
            if target not in (folder.links.get(name), self._alias + source) and source not in self._shared:
                return False
            self._forget(folder, name)
            folder.links[name] = target
            return True
        if name in (folder.folders if entry.is_dir() else folder.copies):
            return True
        if source in self._shared or source in self._hidden:
            return False
        if entry.is_dir() and os.path.isdir(source):
            self._forget(folder, name)
            self._add_folder(folder, name, copies_small_files=not self._is_guarded)
            return True
        stamp = _stamp(entry.path)
        if entry.is_file() and stamp and stamp == _stamp(source):  # it was opened for writing, and only read
            self._forget(folder, name)
            folder.copies[name] = stamp
            return True
        return False


def remove(path: str) -> None:
    """Delete a file, a link or a folder, if it is there. What a link leads to stays."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def _stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _count_entries(folder: str, limit: int) -> int:
    """How many files and folders lie below a folder. Counting ends just past the limit."""
    count = 0
    waiting = [folder]
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                count += 1
                if count > limit:
                    return count
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return count
