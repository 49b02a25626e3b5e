"""Where a run works: a private image of the code's folder, out of which all that the run wrote is moved afterwards."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sweeps.programs.failures import WORKPLACE_PREFIX
from sweeps.programs.own_loop import guard, write_trap
from sweeps.programs.own_loop.mirror import BYTECODE, Mirror, remove
from trainables.storage import Location

T = TypeVar("T")

PARENT = "_parent"
"""Stands for `..` in the names under which a run's files are kept."""
TRAP = (sys.executable, "-I", "-S", write_trap.__file__)


@dataclass(frozen=True)
class Site:
    """What a process needs to work in an image. The ranks on one node share it.

    The process starts in `folder`, with the words `launcher` before its own. A path's image is `tree` + that path.
    """

    folder: str
    tree: str = ""
    launcher: tuple[str, ...] = ()


class Workplace:
    """Serves one run after another, until it is closed or dropped. `shared` and `nearby` paths count from `code`.

    If `code` itself is shared, runs work there, and nothing is private.
    """

    def __init__(
        self, code: str, shared: Collection[str] = (), nearby: Collection[str] = (), hidden: Collection[str] = ()
    ) -> None:
        self.code = os.path.realpath(code)
        self._given_code = code
        self._stack = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, self._stack.close)
        self.scratch = os.path.realpath(self._stack.enter_context(guard.guarded(WORKPLACE_PREFIX)))
        self._shared = [self._absolute(path) for path in shared]
        self._thread: ThreadPoolExecutor | None = None
        self._mirror: Mirror | None = None
        self._is_collected = True
        self.site = Site(self.code)
        if any(Path(self.code).is_relative_to(path) for path in self._shared):
            return
        is_guarded = can_trap()
        hidden = [os.path.realpath(path) for path in hidden]
        nearby = [self._absolute(path) for path in nearby]
        self._mirror = Mirror(self.scratch, self.code, self._shared, hidden, nearby, is_guarded)
        launcher = (*TRAP, "run", self.scratch) if is_guarded else ()
        self.site = Site(self._mirror.place(self.code), self._mirror.place("/"), launcher)

    def close(self) -> None:
        """End every process that was started here, and delete the image."""
        self._finalizer()

    def _absolute(self, path: str) -> str:
        path = os.path.expanduser(path)
        if Path(path).is_relative_to(self._given_code):
            path = os.path.relpath(path, self._given_code)
        return os.path.normpath(os.path.join(self.code, path))

    def _path_of(self, name: str) -> str:
        """The user's path that a kept name stands for."""
        return self._absolute(os.path.join(*(".." if part == PARENT else part for part in Path(name).parts)))

    def _name_of(self, path: str) -> str:
        parts = Path(os.path.relpath(path, self.code)).parts
        return os.path.join(*(PARENT if part == ".." else part for part in parts))

    def prepare(self, inputs: dict[str, str] | None = None) -> None:
        """Make the image ready for a run. `inputs` are further files and folders to read, by the name to give each."""
        if self._mirror:
            if not self._is_collected:
                for place in self._mirror.written():
                    remove(place)
            self._is_collected = False
            self._mirror.refresh({self._path_of(name): source for name, source in (inputs or {}).items()})

    def put_back(self, files: Path, names: Sequence[str]) -> None:
        """Give a run that resumes the files that `collect` took from it."""
        for name in names:
            if self._mirror and os.path.lexists(files / name):
                place = self._mirror.make_way(self._path_of(name))
                _duplicate(str(files / name), place)
                for link in _links_in(place):
                    self._lead_into_image(link)

    def _lead_into_image(self, link: str) -> None:
        """Make a link to a file of the user's lead to that file's image, so that writing through it is trapped."""
        image = self.site.tree + os.readlink(link)
        if os.path.isabs(os.readlink(link)) and image != link and os.path.exists(image):
            os.remove(link)
            os.symlink(image, link)

    def write(self, path: str, text: str) -> str | None:
        """Give the next run this text as the file `path`. Returns where it lies, or None if that is not private."""
        path = self._absolute(path)
        is_shared = any(Path(path).is_relative_to(shared) for shared in self._shared)
        if self._mirror is None or is_shared or not self._mirror.holds(path):
            return None
        place = self._mirror.make_way(path)
        Path(place).write_text(text, encoding="utf-8")
        return place

    def written(self) -> dict[str, str]:
        """The place of each file and new folder that the run has written, by the name under which it is kept."""
        if self._mirror is None:
            return {}
        return {self._name_of(self._mirror.original(place)): place for place in self._mirror.written()}

    def collect(self, files: Path, earlier: Collection[str] = (), written: dict[str, str] | None = None) -> list[str]:
        """Move what is `written` into `files`, in place of what its `earlier` jobs wrote. Returns the names."""
        written = self.written() if written is None else written
        for name in set(earlier) - written.keys():
            remove(str(files / name))
        names = []
        for name, place in written.items():
            path = self._path_of(name)
            if path in self._shared and not os.path.lexists(path):
                _merge(place, path)
            elif ".git" in Path(name).parts:
                remove(place)
            else:
                self._keep_links(place)
                if name in earlier:
                    remove(str(files / name))
                _merge(place, str(files / name))
                names.append(name)
        self._is_collected = True
        return names

    def _keep_links(self, place: str) -> None:
        """Make the links that a run has made lead to the same files, once they have left the image."""
        assert self._mirror is not None
        for link in _links_in(place):
            target = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
            original = self._mirror.original(target)
            is_users = os.path.lexists(original) and (os.path.islink(target) or _is_copy(target, original))
            if target.startswith(self.site.tree + "/") and not is_users:
                start = os.path.dirname(self._name_of(self._mirror.original(link))) or "."
                original = os.path.relpath(self._name_of(original), start)
            os.remove(link)
            os.symlink(original, link)

    def call(self, function: Callable[[], T]) -> T:
        """Call a function in this process, on a thread whose writes are trapped."""
        if not self.site.launcher:
            return function()
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, thread_name_prefix="training")
            self._stack.callback(self._thread.shutdown, wait=False)
            listener = self._thread.submit(write_trap.install).result()
            # The server is a process, since a held call may keep the interpreter's lock. It ends with the last thread.
            quiet = subprocess.DEVNULL
            command = [*TRAP, "serve", self.scratch, str(listener)]
            server = subprocess.Popen(
                command, pass_fds=[listener], stdin=quiet, stdout=quiet, stderr=quiet, env={}, start_new_session=True
            )
            os.close(listener)
            write_trap.admit(server.pid)
            threading.Thread(target=server.wait, daemon=True).start()
        return self._thread.submit(function).result()


@functools.cache
def can_trap() -> bool:
    """Whether this system can guard a link. That is found out by reading and writing through one."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        (scratch / write_trap.TREE).mkdir()
        (scratch / write_trap.ALIAS).symlink_to("/")
        (scratch / write_trap.SHARED).touch()
        original = scratch / "original"
        original.write_text("kept\n")
        link = scratch / write_trap.TREE / "link"
        link.symlink_to(f"{scratch / write_trap.ALIAS}{original}")
        line = 'test ! -h "$0" && cp -R "$0" "$0.copy" && echo added >> "$0"'
        command = [*TRAP, "run", str(scratch), "/bin/sh", "-c", line, str(link)]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        return original.read_text() == "kept\n" and link.read_text() == "kept\nadded\n"


def _duplicate(source: str, target: str) -> None:
    """Copy a file, a link or a folder. On one disk, a file only gets a second name."""
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
    elif os.path.isdir(source):
        shutil.copytree(source, target, symlinks=True, copy_function=_duplicate)
    else:
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)


def _links_in(place: str) -> list[str]:
    """The links below a folder, or the place itself if it is one."""
    return [place] if os.path.islink(place) else [os.path.join(place, name) for name in Location(place).links()]


def _is_copy(place: str, original: str) -> bool:
    """Whether a place in the image holds the user's own file or folder, unchanged."""
    if not (os.path.isfile(place) and os.path.isfile(original)):
        return os.path.isdir(original)
    return os.stat(place).st_mtime_ns == os.stat(original).st_mtime_ns


def _merge(source: str, target: str) -> None:
    """Move a file, a link or a folder. A folder joins one that is there."""
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    if is_folder and os.path.isdir(target) and not os.path.islink(target):
        for name in set(os.listdir(source)) - {BYTECODE}:
            _merge(os.path.join(source, name), os.path.join(target, name))
    elif is_folder or os.path.islink(source) or os.path.isfile(source):  # a socket or a pipe holds nothing
        remove(target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(source, target, copy_function=_copy_regular)
    remove(source)


def _copy_regular(source: str, target: str) -> None:
    if os.path.isfile(source):
        shutil.copy2(source, target)
