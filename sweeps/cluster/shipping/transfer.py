"""Bringing the task's code and data to nodes that lack them, and refusing a cluster on which the sweep cannot run.

A worker uses the files on its own disk if they equal the driver's. Otherwise it unpacks the driver's copy.
"""

import contextlib
import dataclasses
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.cluster.shipping.bundles import Bundle, SecretInFile, entry_files, pack, plan_cargo, stamp, unpack
from sweeps.errors import SweepError
from sweeps.protocol import Job
from sweeps.uploads import UPLOADED, as_submitted
from trainables.errors import SettingError
from trainables.storage import Location, StorageError

if TYPE_CHECKING:
    from sweeps.config.checked import Config

LIMIT_BYTES = 500 * 2**20
SMALL_BYTES = 20 * 2**20
"""Up to this size, files are packed although every node has them, for a node that joins later."""
ANSWER_SECONDS = 300


@dataclass(frozen=True)
class Transfer:
    """What a worker needs to get the driver's files.

    `stamps` has the driver's hash of each bundle. `archive` is a zip file in Ray's object store, if one was made.
    """

    folder: Location
    directory: str
    bundles: list[Bundle]
    stamps: list[str]
    archive: Any = None

    def missing(self) -> list[Bundle]:
        """List the bundles of which this machine has no equal copy."""
        return [bundle for bundle, known in zip(self.bundles, self.stamps, strict=True) if stamp(bundle) != known]


def prepare_transfer(
    config: "Config", folder: Location, nodes: Sequence[Mapping[str, Any]], note: Callable[[str], None]
) -> Transfer:
    """Ask each node which files it lacks, and pack them. If any node needs them, say what is sent."""
    code = config.program.code_root()
    named = [path for _, path in config.named_paths() if os.path.exists(path)]
    cargo = plan_cargo(code, named, LIMIT_BYTES, entry_files(config.program, code))
    transfer = Transfer(folder, os.getcwd(), cargo.bundles, [stamp(bundle) for bundle in cargo.bundles])
    lacking = _survey(transfer, nodes)
    for address, missing in lacking.items():
        for bundle in missing:
            if bundle.why_unsent:
                raise SettingError(
                    f"The node {address} does not have {as_submitted(bundle.path)} as this machine has it, and it is "
                    f"not sent: {as_submitted(bundle.why_unsent)}. Or put it on a disk that all nodes share."
                )
    archive = None
    if any(lacking.values()):
        archive = ray.put(pack(cargo))
        for text in ("\n".join(cargo.listing()), *cargo.notes):
            note(text)
    elif sum(cargo.files.values()) <= SMALL_BYTES:
        with contextlib.suppress(SecretInFile):  # a node that joins later then needs the files too
            archive = ray.put(pack(cargo))
    return dataclasses.replace(transfer, archive=archive)


def _look(transfer: Transfer, marker: Location) -> tuple[str | None, list[Bundle]]:
    """On a node: return why it cannot use the sweep's folder, if so, and the bundles that it lacks."""
    try:
        marker.read()
        marker.write(b"", durable=False)
    except OSError as error:
        return "it does not see that folder" if isinstance(error, FileNotFoundError) else str(error).rstrip("."), []
    return None, transfer.missing()


def _survey(transfer: Transfer, nodes: Sequence[Mapping[str, Any]]) -> dict[str, list[Bundle]]:
    """Ask every node what it lacks. Raise if one cannot run this package, or use the sweep's folder."""
    # The marker has a new name, because a node may hold an old copy of the folder.
    marker = transfer.folder / f"{uuid.uuid4().hex}.partial"
    look = ray.remote(num_cpus=0, max_retries=0)(_look)
    marker.write(b"", durable=False)
    try:
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        asked = [look.options(scheduling_strategy=place).remote(transfer, marker) for place in places]
        addresses = [node["NodeManagerAddress"] for node in nodes]
        return {address: _answer(transfer, address, one) for address, one in zip(addresses, asked, strict=True)}
    finally:
        marker.delete()


def _answer(transfer: Transfer, address: str, asked: Any) -> list[Bundle]:
    """Wait for one node's answer to the survey."""
    try:
        trouble, missing = ray.get(asked, timeout=ANSWER_SECONDS)
    except ray.exceptions.RayTaskError as error:
        reason = str(error.cause).strip().splitlines()[-1]
        raise SettingError(
            f"The node {address} cannot run this package ({reason}). Install the same release on every node."
        ) from None
    except ray.exceptions.GetTimeoutError:
        raise SweepError(f"The node {address} has not answered in {ANSWER_SECONDS} s. Check it, or stop it.") from None
    except ray.exceptions.RayError:
        return []  # it has just died, and will run no slot
    if trouble:
        raise SettingError(
            f"The node {address} cannot use the results in {transfer.folder}: {trouble}. Set results= to a folder that "
            "all nodes share, or to s3://BUCKET/PATH with credentials on every node."
        )
    return missing


@contextlib.contextmanager
def receiving(transfer: Transfer | None) -> Iterator[Callable[[Job], Job]]:
    """On a worker, yield a function that rewrites a job's paths to this node's copies of the files."""
    if transfer is None:
        yield lambda job: job
        return
    with tempfile.TemporaryDirectory(prefix="sweep") as scratch:  # which only this user can enter
        yield _Received(transfer, scratch).localise


class _Received:
    """A worker's view of the driver's files: its own where they are equal, and else a copy in `scratch`."""

    def __init__(self, transfer: Transfer, scratch: str) -> None:
        self._transfer = transfer
        self._scratch = scratch
        self._missing: list[Bundle] | None = None

    def _unpack(self) -> list[Bundle]:
        """Unpack the archive if this node lacks any bundle, and return those that it lacks.

        A node that joined after the survey may fail here. That ends the sweep, and is no trial's fault.
        """
        transfer = self._transfer
        node = ray.util.get_node_ip_address()
        if not (transfer.folder / "sweep.json").exists():
            raise StorageError(f"The node {node} does not see {transfer.folder}.")
        differing = transfer.missing()
        missing = [bundle for bundle in differing if not bundle.why_unsent]
        # Trials may have written into a folder that is not sent, so by now it only has to be there.
        absent = [bundle.path for bundle in differing if bundle.why_unsent and not os.path.exists(bundle.path)]
        if transfer.archive is None:
            absent += [bundle.path for bundle in missing]
        if absent:
            raise StorageError(f"The node {node} does not have {absent[0]} as it was when the sweep started.")
        if missing:
            unpack(ray.get(transfer.archive), self._scratch)
        return missing

    def _moved(self, value: Any) -> Any:
        """Replace the paths within a value by their copies, where this node needs those."""
        if isinstance(value, dict):
            return {name: self._moved(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._moved(item) for item in value]
        if not isinstance(value, str):
            return value
        holders = [bundle for bundle in self._transfer.bundles if f"{value}/".startswith(f"{bundle.path}/")]
        nearest = max(holders, key=lambda bundle: len(bundle.path), default=None)
        copy = self._copy(value)
        return copy if nearest in (self._missing or ()) and os.path.exists(copy) else value

    def _copy(self, path: str) -> str:
        """Name the unpacked copy of a path."""
        return os.path.join(self._scratch, UPLOADED + path)

    def localise(self, job: Job) -> Job:
        """Rewrite a job for this node. The files are unpacked for the first one."""
        if self._missing is None:
            self._missing = self._unpack()
            with contextlib.suppress(OSError):
                os.chdir(self._moved(self._transfer.directory))
        code = next((bundle for bundle in self._transfer.bundles if bundle.is_code), None)
        if code is None:
            return job.relocated(None, self._moved)
        return job.relocated(self._copy(code.path) if code in self._missing else code.path, self._moved)
