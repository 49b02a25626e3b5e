"""Bringing the task's code and data to nodes that lack them, and refusing a cluster on which the sweep cannot run.

A worker uses the files on its own disk if they equal the driver's. Otherwise it unpacks the driver's copy.
"""

import contextlib
import dataclasses
import io
import os
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.cluster.shipping.bundles import Bundle, pack, plan_bundles, stamp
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
        return [bundle for bundle, known in zip(self.bundles, self.stamps, strict=True) if stamp(bundle) != known]


def prepare_transfer(
    config: "Config", folder: Location, nodes: Sequence[Mapping[str, Any]]
) -> tuple[Transfer, list[str]]:
    """Ask each node which files it lacks, and pack them. Also returns notes for the user."""
    paths = [path for _, path in config.named_paths() if os.path.exists(path)]
    bundles, notes = plan_bundles(config.program.code_root(), paths, LIMIT_BYTES)
    transfer = Transfer(folder, os.getcwd(), bundles, list(map(stamp, bundles)))
    lacking = _survey(transfer, nodes)
    for address, missing in lacking.items():
        if large := [bundle.path for bundle in missing if bundle.files is None]:
            raise SettingError(
                f"The node {address} does not have {as_submitted(large[0])}, which is too large to send (over "
                f"{LIMIT_BYTES // 2**20} MiB). Put it on a disk that all nodes share, or at that path on each."
            )
    needed = any(lacking.values())
    if needed or sum(size for bundle in bundles for size in (bundle.files or {}).values()) <= SMALL_BYTES:
        transfer = dataclasses.replace(transfer, archive=ray.put(pack(bundles)))
    return transfer, notes if needed else []


def _look(transfer: Transfer, marker: Location) -> tuple[str | None, list[Bundle]]:
    """Runs on a node: why it cannot use the sweep's folder, and the bundles that it lacks."""
    try:
        marker.read()
        marker.write(b"", durable=False)
    except OSError as error:
        return "it does not see that folder" if isinstance(error, FileNotFoundError) else str(error).rstrip("."), []
    return None, transfer.missing()


def _survey(transfer: Transfer, nodes: Sequence[Mapping[str, Any]]) -> dict[str, list[Bundle]]:
    # The marker has a new name, because a node may hold an old copy of the folder.
    marker, look = transfer.folder / f"{uuid.uuid4().hex}.partial", ray.remote(num_cpus=0, max_retries=0)(_look)
    marker.write(b"", durable=False)
    try:
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        asked = [look.options(scheduling_strategy=place).remote(transfer, marker) for place in places]
        addresses = [node["NodeManagerAddress"] for node in nodes]
        return {address: _answer(transfer, address, one) for address, one in zip(addresses, asked, strict=True)}
    finally:
        marker.delete()


def _answer(transfer: Transfer, address: str, asked: Any) -> list[Bundle]:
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
    with tempfile.TemporaryDirectory(prefix="sweep") if transfer else contextlib.nullcontext() as scratch:
        yield _Received(transfer, scratch).localise if transfer and scratch else lambda job: job


class _Received:
    def __init__(self, transfer: Transfer, scratch: str) -> None:
        self._transfer, self._scratch = transfer, scratch
        self._missing: list[Bundle] | None = None

    def _unpack(self) -> list[Bundle]:
        """A node that joined after the survey may fail here. That ends the sweep, and is no trial's fault."""
        transfer, node = self._transfer, ray.util.get_node_ip_address()
        if not (transfer.folder / "sweep.json").exists():
            raise StorageError(f"The node {node} does not see {transfer.folder}.")
        missing = transfer.missing()
        if absent := [bundle.path for bundle in missing if bundle.files is None or transfer.archive is None]:
            raise StorageError(f"The node {node} does not have {absent[0]} as it was when the sweep started.")
        if missing:
            with zipfile.ZipFile(io.BytesIO(ray.get(transfer.archive))) as archive:
                archive.extractall(self._scratch)
            if os.path.isdir(directory := self._moved(transfer.directory)):
                os.chdir(directory)
        return missing

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._moved(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._moved(item) for item in value]
        if not isinstance(value, str):
            return value
        holders = [bundle for bundle in self._transfer.bundles if f"{value}/".startswith(f"{bundle.path}/")]
        nearest = max(holders, key=lambda bundle: len(bundle.path), default=None)
        return self._copy(value) if nearest in (self._missing or ()) and os.path.exists(self._copy(value)) else value

    def _copy(self, path: str) -> str:
        return os.path.join(self._scratch, UPLOADED + path)

    def localise(self, job: Job) -> Job:
        if self._missing is None:
            self._missing = self._unpack()
        code = next((bundle for bundle in self._transfer.bundles if bundle.is_code), None)
        if code is None:
            return job.relocated(None, self._moved)
        return job.relocated(self._copy(code.path) if code in self._missing else code.path, self._moved)
