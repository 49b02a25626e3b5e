"""Copy on write for a folder of links, for a program in any language, without privileges.

A run's working folder links to the user's large files and folders. Each such *guarded* link leads through an alias of
`/`, which tells it from any other. A seccomp filter makes the kernel hold each system call that could change a file by
its name, or find out where a link leads. A second process then puts a private copy in the link's place, and lets the
call go on. Plain reading is not held. This protects against accidents, and is no sandbox.

The file runs as a program before every trial, so it imports little, and only from the standard library:

    write_trap.py run SCRATCH COMMAND...    runs the command, and serves it
    write_trap.py serve SCRATCH FD          serves the threads that `install` has given this listener
"""

import ctypes
import errno
import fcntl
import os
import select
import signal
import struct
import sys
import threading
from collections.abc import Callable

TREE = "tree"
ALIAS = "originals"
SHARED = "shared"
"""Within the scratch folder: the private tree, the alias of `/`, and a file that names the shared paths."""
SWEEP_MARK = "sweep.json"

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""The column of each machine's numbers in the tables below, and its number in a filter."""
_SECCOMP = (317, 277)
_RENAMEAT2 = (316, 276)
_NEWFSTATAT = (262, 79)
_STATX = (332, 291)
_OPENAT2 = 437
_STAT_BYTES = (144, 128)

_AT_FDCWD = -100
_NOFOLLOW = 0x100
_O_PATH = 0o10000000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_HELD_OPENS = _WRITING | os.O_NOFOLLOW | os.O_DIRECTORY | _O_PATH
"""An open folder can be the start of a later call's path, which would then lie among the user's files."""
_LISTING = os.O_DIRECTORY | os.O_NONBLOCK | os.O_CLOEXEC
"""These exact flags only list a folder, which leaves a data set as one link."""
_CALLS: list[tuple[tuple[int | None, int | None], str, list[tuple[int | None, int]], int | None]] = [
    # The call's numbers, what it does, which arguments hold each folder and path, and which holds the flags.
    ((2, None), "open", [(None, 0)], 1),
    ((257, 56), "open", [(0, 1)], 2),
    ((85, None), "change", [(None, 0)], None),  # creat
    ((76, 45), "change", [(None, 0)], None),  # truncate
    ((90, None), "change", [(None, 0)], None),  # chmod
    ((268, 53), "change", [(0, 1)], None),  # fchmodat
    ((452, 452), "change", [(0, 1)], None),  # fchmodat2
    ((92, None), "change", [(None, 0)], None),  # chown
    ((260, 54), "change", [(0, 1)], None),  # fchownat
    ((132, None), "change", [(None, 0)], None),  # utime
    ((235, None), "change", [(None, 0)], None),  # utimes
    ((280, 88), "change", [(0, 1)], None),  # utimensat
    ((188, 5), "change", [(None, 0)], None),  # setxattr
    ((80, 49), "change", [(None, 0)], None),  # chdir
    ((83, None), "mkdir", [(None, 0)], None),
    ((258, 34), "mkdir", [(0, 1)], None),
    ((82, None), "name", [(None, 0), (None, 1)], None),  # rename
    ((264, 38), "name", [(0, 1), (2, 3)], None),  # renameat
    (_RENAMEAT2, "name", [(0, 1), (2, 3)], None),
    ((84, None), "name", [(None, 0)], None),  # rmdir
    ((87, None), "name", [(None, 0)], None),  # unlink
    ((263, 35), "name", [(0, 1)], None),  # unlinkat
    ((86, None), "name", [(None, 0), (None, 1)], None),  # link
    ((265, 37), "name", [(0, 1), (2, 3)], None),  # linkat
    ((88, None), "name", [(None, 1)], None),  # symlink
    ((266, 36), "name", [(1, 2)], None),  # symlinkat
    ((133, None), "name", [(None, 0)], None),  # mknod
    ((259, 33), "name", [(0, 1)], None),  # mknodat
    ((89, None), "readlink", [(None, 0)], None),
    ((267, 78), "readlink", [(0, 1)], None),
    ((6, None), "lstat", [(None, 0)], None),
    (_NEWFSTATAT, "lstat", [(0, 1)], 3),
    (_STATX, "statx", [(0, 1)], 2),
]

_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ADD_DESCRIPTOR = 0x40182103
_SET_FLAGS = 0x40082104
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_PTRACER = 0x59616D61


def _system(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char]) -> int:
    """Call a function of the C library, and raise if it fails."""
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _filter(column: int, architecture: int) -> bytes:
    """The BPF program that picks the calls to hold."""

    def step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    load = 0x20
    equals = 0x15
    has_bits = 0x45
    answer = 0x06
    allow = step(answer, 0x7FFF0000)
    hold = step(answer, 0x7FC00000)
    steps = [step(load, 4), step(equals, architecture, if_true=1), allow, step(load, 0)]
    # A filter cannot read the flags of openat2. Its callers fall back on openat.
    steps += [step(equals, _OPENAT2, if_false=1), step(answer, 0x50000 | errno.ENOSYS)]
    for numbers, kind, _, flags in _CALLS:
        number = numbers[column]
        if number is None:
            continue
        if flags is None:
            steps += [step(equals, number, if_false=1), hold]
        else:
            bits = _HELD_OPENS if kind == "open" else _NOFOLLOW
            steps += [step(equals, number, if_false=5), step(load, 16 + 8 * flags), step(equals, _LISTING, if_true=2)]
            steps += [step(has_bits, bits, if_false=1), hold, allow]
    return b"".join([*steps, allow])


def install() -> int:
    """Hold the calls of this thread, and of all that it starts from now on. Returns the listener for `Trap`."""
    column, architecture = _ARCHITECTURES[os.uname().machine]
    steps = _filter(column, architecture)
    buffer = ctypes.create_string_buffer(steps)
    program = struct.pack("HP", len(steps) // 8, ctypes.addressof(buffer))
    _system("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    new_listener = 8
    keep_speculation = 4
    wait_killable = 32
    try:
        return _system("syscall", _SECCOMP[column], 1, new_listener | keep_speculation | wait_killable, program)
    except OSError:  # before Linux 5.19
        return _system("syscall", _SECCOMP[column], 1, new_listener | keep_speculation, program)


def admit(server: int) -> None:
    """Let the process `server` read this one's memory, which some systems only allow to its ancestors."""
    try:  # noqa: SIM105
        _system("prctl", _PR_SET_PTRACER, server, 0, 0, 0)
    except OSError:
        pass  # this system has no such rule


class _Call:
    """A held system call. `places` are the indices of the arguments that hold each of its folders and paths."""

    def __init__(
        self,
        identity: int,
        pid: int,
        arguments: list[int],
        kind: str,
        places: list[tuple[int | None, int]],
        flags_at: int | None,
    ) -> None:
        self.identity = identity
        self.pid = pid
        self.arguments = arguments
        self.kind = kind
        self.places = places
        self.flags = 0 if flags_at is None else arguments[flags_at]


class Trap:
    """Serves the held calls of the processes that work in the tree within `scratch`."""

    def __init__(self, scratch: str, listener: int) -> None:
        self._scratch = scratch
        self._tree = os.path.join(scratch, TREE)
        self._alias = os.path.join(scratch, ALIAS)
        self._listener = listener
        self._column = _ARCHITECTURES[os.uname().machine][0]
        self._calls = {call[0][self._column]: call[1:] for call in _CALLS}
        with open(os.path.join(scratch, SHARED), "rb") as file:
            self._shared = {self._tree + os.fsdecode(path) for path in file.read().split(b"\0") if path}

    def serve(self) -> None:
        """Answer calls until no process is left that could make one."""
        try:  # noqa: SIM105
            fcntl.ioctl(self._listener, _SET_FLAGS, 1)  # switch between caller and server on one core, which is faster
        except OSError:
            pass  # before Linux 6.6
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        while waiting.poll()[0][1] & select.POLLIN:
            request = bytearray(80)
            try:
                fcntl.ioctl(self._listener, _RECEIVE, request)
                identity, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", request)
                result = self._result_of(_Call(identity, pid, arguments, *self._calls[number]))
                answer = struct.pack("QqiI", identity, max(result or 0, 0), min(result or 0, 0), result is None)
                fcntl.ioctl(self._listener, _SEND, answer)
            except OSError:
                continue  # the caller was interrupted or killed

    def _result_of(self, call: _Call) -> int | None:
        """Prepare a call. Returns None to let it go on, or else its result, which for an error is negative."""
        for folder_at, path_at in call.places:
            folder = _AT_FDCWD if folder_at is None else ctypes.c_int(call.arguments[folder_at]).value
            try:
                path = _named_path(call.pid, folder, call.arguments[path_at])
            except (OSError, OverflowError):
                return None  # a bad address, which the kernel reports itself
            if not path.startswith(self._tree + "/"):
                continue
            try:
                path = self._reach(path, follows=call.kind in ("open", "change"))
                if path in self._shared and not os.path.lexists(path):
                    return self._begin_shared(path, call.kind, call.flags)
                if self._is_guarded(path) and call.kind not in ("name", "mkdir"):
                    return self._on_linked_file(path, call)
            except OSError as error:
                return -(error.errno or errno.EIO)
        return None

    def _is_guarded(self, path: str) -> bool:
        return _target_of(path).startswith(self._alias + "/")

    def _reach(self, path: str, follows: bool, links_left: int = 40) -> str:
        """Follow a path as the kernel will, and make a real folder of each guarded one on it. Returns where it ends."""
        parts = [part for part in path[len(self._tree) :].split("/") if part not in ("", ".")]
        place = self._tree
        for index, part in enumerate(parts):
            parent = place
            place = os.path.normpath(os.path.join(parent, part))
            target = _target_of(place)
            if target.startswith(self._alias + "/"):
                if os.path.isdir(place):
                    self._replace(place, self._link_all)
            elif target and links_left and (follows or index < len(parts) - 1):
                onward = os.path.join(parent, target, *parts[index + 1 :])
                return self._reach(onward, follows, links_left - 1) if onward.startswith(self._tree + "/") else onward
        return place

    def _begin_shared(self, path: str, kind: str, flags: int) -> int | None:
        """Let a run make a shared file or folder that does not exist yet, in its real place."""
        original = path[len(self._tree) :]
        if kind == "mkdir":
            os.makedirs(original, exist_ok=True)
            os.symlink(original, path)
            return 0
        if kind == "open" and flags & os.O_CREAT and not flags & (os.O_EXCL | os.O_NOFOLLOW):
            os.makedirs(os.path.dirname(original), exist_ok=True)
            os.symlink(original, path)
        return None

    def _on_linked_file(self, path: str, call: _Call) -> int | None:
        """Copy the file if it may change. Otherwise it must look like no link, or a resolved path would escape."""
        if call.kind == "readlink":
            return -errno.EINVAL
        if call.kind == "lstat":
            answer = ctypes.create_string_buffer(_STAT_BYTES[self._column])
            _system("syscall", _NEWFSTATAT[self._column], _AT_FDCWD, os.fsencode(path), answer, 0)
            _write_memory(call.pid, call.arguments[call.places[0][1] + 1], answer.raw)
            return 0
        if call.kind == "statx":
            answer = ctypes.create_string_buffer(256)
            _system("syscall", _STATX[self._column], _AT_FDCWD, os.fsencode(path), 0, call.arguments[3], answer)
            _write_memory(call.pid, call.arguments[4], answer.raw)
            return 0
        if not os.path.exists(path):
            os.remove(path)  # the user's own link leads nowhere
        elif os.path.isfile(path):
            is_reading = call.kind == "open" and not call.flags & _WRITING
            if is_reading and not call.flags & os.O_NOFOLLOW:
                return None
            if is_reading and not call.flags & _O_PATH:
                return self._open_to_read(path, call)
            self._replace(path, _make_empty if call.flags & os.O_TRUNC else _copy)
        return None

    def _open_to_read(self, path: str, call: _Call) -> int:
        """Open a linked file for a caller that follows no link, such as `cp -r` or `tar`. Returns its descriptor."""
        opened = os.open(path, call.flags & ~os.O_NOFOLLOW & 0x7FFFFFFF)
        try:
            request = bytearray(struct.pack("Q4I", call.identity, 0, opened, 0, call.flags & os.O_CLOEXEC))
            return fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request)
        finally:
            os.close(opened)

    def _replace(self, link: str, make: Callable[[str, str], None]) -> None:
        """Put what `make(original, new)` makes in a link's place, in one step. Each rank has a server of its own."""
        with open(os.path.join(self._scratch, SHARED), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._is_guarded(link):
                return
            new = os.path.join(self._scratch, f"new-{os.urandom(8).hex()}")
            make(os.readlink(link), new)
            try:
                exchange = (_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(link), 2)
                _system("syscall", _RENAMEAT2[self._column], *exchange)
                os.remove(new)
            except OSError:  # this file system cannot exchange two names
                os.remove(link)
                os.rename(new, link)

    def _link_all(self, original: str, new: str) -> None:
        """Make real folders all the way down, since a walk does not enter a link. Each file becomes a guarded link."""
        os.mkdir(new)
        for entry in list(os.scandir(original)):
            place = os.path.join(new, entry.name)
            real = entry.path[len(self._alias) :]
            if self._tree + real in self._shared:
                os.symlink(real, place)
            elif entry.is_dir(follow_symlinks=False) and real != self._scratch and _is_open_folder(real):
                self._link_all(entry.path, place)
            else:
                os.symlink(entry.path, place)


def _is_open_folder(path: str) -> bool:
    return os.access(path, os.R_OK | os.X_OK) and not os.path.exists(os.path.join(path, SWEEP_MARK))


def _target_of(path: str) -> str:
    """Where a link leads; nothing if it is no link."""
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _named_path(pid: int, folder: int, address: int) -> str:
    """The absolute path that a call names, by a text in the caller's memory and the folder that it counts from."""
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        path = os.fsdecode(os.pread(memory, 4096, address).partition(b"\0")[0])
    finally:
        os.close(memory)
    if not path or path.startswith("/"):
        return path
    start = os.readlink(f"/proc/{pid}/cwd" if folder == _AT_FDCWD else f"/proc/{pid}/fd/{folder}")
    return os.path.join(start, path)


def _write_memory(pid: int, address: int, content: bytes) -> None:
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), content, address)


def _copy(original: str, new: str) -> None:
    import shutil

    shutil.copy2(original, new)


def _make_empty(original: str, new: str) -> None:
    os.close(os.open(new, os.O_CREAT | os.O_WRONLY, os.stat(original).st_mode & 0o777))


def run(scratch: str, command: list[str]) -> None:
    """Run a command under the trap, and end as it ended. After a signal, wait for all that the command started."""
    signalled = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: signalled.set())  # the whole process group gets it, and still needs serving
    _system("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    started: list[int] = []

    def start() -> None:
        try:
            started.append(install())
            started.append(os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ]))
        except OSError as error:
            print(f"Error: {command[0]} cannot be started: {error.strerror}", file=sys.stderr)

    starter = threading.Thread(target=start)  # the filter binds only the thread that installs it
    starter.start()
    starter.join()
    if len(started) < 2:
        sys.exit(127)
    listener, child = started
    threading.Thread(target=Trap(scratch, listener).serve, daemon=True).start()
    pid, status = os.wait()
    while pid != child:
        pid, status = os.wait()
    try:
        while signalled.is_set():
            os.wait()
    except ChildProcessError:
        pass
    _end_with(os.waitstatus_to_exitcode(status))


def _end_with(code: int) -> None:
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        run(sys.argv[2], sys.argv[3:])
    else:
        Trap(sys.argv[2], int(sys.argv[3])).serve()
