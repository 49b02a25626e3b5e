"""Files on a disk or in an object store, written whole or not at all."""

import contextlib
import functools
import io
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

PARTIAL = ".partial"
OUTAGE_SECONDS = 15 * 60
"""How long a store may be away. It is less than the default time after which a trial counts as hung."""
_OUTAGE = re.compile(
    r"NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING|TIMEOUT|status 5\d\d"
)


def is_partial(name: str) -> bool:
    """Whether a file's name is one that `Location` gives it while it is being written."""
    return re.search(rf"(^|\.)[0-9a-f]+\{PARTIAL}$", name) is not None


class StorageError(OSError):
    """The disk is full, or the store does not answer. That is no fault of the trial, which can resume later."""


@dataclass(frozen=True)
class Location:
    """A local path, or a URI that `pyarrow.fs` knows, such as `s3://bucket/key?endpoint_override=...`."""

    uri: str

    def __post_init__(self) -> None:
        if self.uri.startswith(("file:///", "file://localhost/")):
            object.__setattr__(self, "uri", unquote(self.uri.removeprefix("file://").removeprefix("localhost")))

    def __str__(self) -> str:
        """Without the password, if the URI holds one."""
        return self.uri if self.local else re.sub(r"(://[^/:@]*:)[^?]*@", r"\1***@", self.uri)

    def __truediv__(self, name: str) -> "Location":
        if self.local:
            return Location(os.path.join(self.uri, name))
        base, mark, options = self.uri.partition("?")
        return Location(f"{base.rstrip('/')}/{name}{mark}{options}")

    @property
    def local(self) -> bool:
        return "://" not in self.uri

    @property
    def name(self) -> str:
        return os.path.basename((self.uri if self.local else self.uri.partition("?")[0]).rstrip("/"))

    @property
    def parent(self) -> "Location":
        base, mark, options = (self.uri, "", "") if self.local else self.uri.partition("?")
        return Location(os.path.dirname(base.rstrip("/")) + mark + options)

    def _on_store(self, action: Callable[[Any, str], Any]) -> Any:
        """Calls `action(store, path)`. If a store that has answered before stops doing so, that is waited out."""
        base, mark, options = self.uri.partition("?")
        scheme, _, path = base.partition("://")
        host, _, rest = path.partition("/")
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            store = None
            try:
                store = _store(f"{scheme}://{host}/{mark}{options}")
                result = action(store.filesystem, f"{store.root.rstrip('/')}/{rest}".rstrip("/"))
                store.has_answered = True
                return result
            except FileNotFoundError:
                raise
            except (OSError, ValueError, NotImplementedError) as error:
                if store and store.has_answered and _OUTAGE.search(str(error)) and time.monotonic() < deadline:
                    time.sleep(1)
                    continue
                reason = re.sub(r"://\S*@", "://***@", str(error)).rstrip(". ")  # pyarrow may quote the URI
                raise StorageError(f"Cannot use {str(self).partition('?')[0]}: {reason}.") from None

    def _kind(self) -> str:
        if self.local:
            return "Directory" if os.path.isdir(self.uri) else "File" if os.path.exists(self.uri) else "NotFound"
        return self._on_store(lambda filesystem, path: filesystem.get_file_info(path).type.name)

    def exists(self) -> bool:
        return self._kind() != "NotFound"

    def is_folder(self) -> bool:
        return self._kind() == "Directory"

    def read(self) -> bytes:
        if self.local:
            with open(self.uri, "rb") as file:
                return file.read()

        def download(filesystem: Any, path: str) -> bytes:
            with filesystem.open_input_stream(path, compression=None) as file:
                return file.read()

        return self._on_store(download)

    def write(self, content: bytes | str, durable: bool = True) -> None:
        """Replace the file in one step. Only files that can be rebuilt should pass `durable=False`."""
        data = content.encode() if isinstance(content, str) else content
        if self.local:
            self.write_with(lambda path: Path(path).write_bytes(data), durable)
        else:
            self._upload(io.BytesIO(data))

    def write_with(self, save: Callable[[str], object], durable: bool = True) -> None:
        """Like `write`, for content that is too large to copy in memory: `save` writes it to a local path."""
        try:
            if self.local:
                self._replace(save, durable)
                return
            with tempfile.TemporaryDirectory() as folder:
                save(path := os.path.join(folder, "upload"))
                with open(path, "rb") as content:
                    self._upload(content)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"Cannot write {str(self).partition('?')[0]}: {error.strerror or error}.") from error

    def _upload(self, content: BinaryIO) -> None:
        def upload(filesystem: Any, path: str) -> None:
            content.seek(0)
            # An object store shows an object only once its upload is complete.
            with filesystem.open_output_stream(path, compression=None) as file:
                shutil.copyfileobj(content, file, 2**23)

        self._on_store(upload)

    def _replace(self, save: Callable[[str], object], durable: bool) -> None:
        os.makedirs(os.path.dirname(self.uri) or ".", exist_ok=True)
        partial = f"{self.uri}.{uuid.uuid4().hex[:8]}{PARTIAL}"
        try:
            save(partial)
            if durable:
                with open(partial, "r+b") as file:
                    os.fsync(file.fileno())
            os.replace(partial, self.uri)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(partial)
            raise

    def read_json(self) -> Any:
        """The file's content, or None if there is no such file."""
        try:
            return json.loads(self.read())
        except FileNotFoundError:
            return None

    def write_json(self, value: Any, indent: int | None = None) -> None:
        self.write(json.dumps(value, indent=indent, ensure_ascii=False))

    def names(self) -> list[str]:
        """What a folder holds; nothing if it does not exist."""
        if self.local:
            return sorted(os.listdir(self.uri)) if os.path.isdir(self.uri) else []
        return sorted(info.base_name for info in self._listing(recursive=False))

    def files(self, with_links: bool = True) -> dict[str, int]:
        """The size in bytes of every file below a folder, by relative path. A link to a file may count as that file."""
        if not self.local:
            start = self._on_store(lambda _, path: len(path) + 1)
            return {info.path[start:]: info.size for info in self._listing(recursive=True) if info.is_file}
        sizes = {}
        for folder, _, names in os.walk(self.uri):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(OSError):  # it has just gone, or is a link that leads nowhere
                    if with_links or not os.path.islink(path):
                        sizes[os.path.relpath(path, self.uri).replace(os.sep, "/")] = os.path.getsize(path)
        return sizes

    def has_sizes(self, sizes: dict[str, int]) -> bool:
        """Whether each of these files below the folder is there, with its size."""
        return sizes.items() <= self.files().items()

    def _listing(self, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        options = {"allow_not_found": True, "recursive": recursive}
        return self._on_store(lambda filesystem, path: filesystem.get_file_info(FileSelector(path, **options)))

    def links(self) -> dict[str, str]:
        """Where each link below a folder leads, by relative path. An object store has none."""
        found = {}
        if self.local:
            for folder, folders, names in os.walk(self.uri):
                for path in filter(os.path.islink, (os.path.join(folder, name) for name in folders + names)):
                    found[os.path.relpath(path, self.uri)] = os.readlink(path)
        return found

    def copy_to(self, target: "Location") -> None:
        """Copy what is below this folder, with its permissions, so that the copy is whole without the original.

        A link within the folder stays a link, as does one to a folder elsewhere. One to a file elsewhere becomes that
        file. In an object store, each link within the folder becomes what it leads to.
        """
        if self.local and target.local:
            self.copy_folders_to(target)
        for name in self.files(with_links=False):
            (self / name).copy_file_to(target / name)
        for name in self.links():
            self._copy_link(name, target)

    def _copy_link(self, name: str, target: "Location") -> None:
        root = Path(self.uri).resolve()
        link = root / name
        end = Path(os.path.realpath(link))
        is_within = end.is_relative_to(root)
        if end.is_file() and not (is_within and target.local):
            (self / name).copy_file_to(target / name)
        elif target.local:
            os.symlink(os.path.relpath(end, link.parent) if is_within else end, (target / name).uri)
        elif is_within:
            for below in Location(str(end)).files():
                Location(str(end / below)).copy_file_to(target / name / below)

    def copy_folders_to(self, target: "Location") -> None:
        """Make each folder below this one in `target` too, open to no more users. An object store has no folders."""
        if self.local:
            for folder, _, _ in os.walk(self.uri):
                made = os.path.normpath(os.path.join(target.uri, os.path.relpath(folder, self.uri)))
                os.makedirs(made, os.stat(folder).st_mode & 0o777 | 0o700, exist_ok=True)

    def copy_file_to(self, target: "Location") -> None:
        """Copy this file. From a disk it is streamed, and on a disk the copy is never open to more users than it."""
        if not self.local:
            target.write(self.read())
            return

        def copy(path: str) -> None:
            with open(self.uri, "rb") as source, open(path, "wb") as copied:
                os.chmod(path, os.stat(self.uri).st_mode & 0o777 | 0o200)
                shutil.copyfileobj(source, copied, 2**23)

        target.write_with(copy)

    def move_to(self, target: "Location") -> None:
        """Move this file within its disk or store, replacing any file there."""
        if self.local:
            os.makedirs(os.path.dirname(target.uri), exist_ok=True)
            os.replace(self.uri, target.uri)
        else:
            destination = target._on_store(lambda _, path: path)
            self._on_store(lambda store, path: store.move(path, destination))

    def delete_empty_folders(self, besides: str | None = None) -> None:
        """Remove this folder and those below it, as far as they hold no file. The subfolder `besides` stays whole."""
        if not self.local:
            return
        for folder, _, _ in os.walk(self.uri, topdown=False):
            if os.path.relpath(folder, self.uri).partition(os.sep)[0] != besides:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def delete(self) -> None:
        """Remove a file, a link or a whole folder, if it is there."""
        folder = self.is_folder() and not (self.local and os.path.islink(self.uri))
        with contextlib.suppress(FileNotFoundError):
            if self.local:
                (shutil.rmtree if folder else os.remove)(self.uri)
            else:
                self._on_store(lambda store, path: store.delete_dir(path) if folder else store.delete_file(path))


@dataclass
class _Store:
    filesystem: Any
    root: str
    has_answered: bool = False


@functools.lru_cache(maxsize=16)
def _store(root: str) -> _Store:
    # Without other credentials, the AWS SDK would ask a cloud metadata address, on any machine.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    from pyarrow.fs import FileSystem

    return _Store(*FileSystem.from_uri(root))
