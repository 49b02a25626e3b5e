"""The environment of a script: its own cores and GPUs and, with several workers, what torchrun would give it."""

import contextlib
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

import trainables
from sweeps.config.code import is_installed
from trainables.training.ranks import Ranks

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


@contextlib.contextmanager
def script_environment(ranks: Ranks, host: str, cpus: int, code: str) -> Iterator[dict[str, str]]:
    """Ray has already narrowed this worker's `CUDA_VISIBLE_DEVICES` to the GPUs of its slot."""
    variables = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    variables |= dict.fromkeys(THREAD_VARIABLES, str(cpus)) | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    if ranks.device.type != "cuda":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    # With `code`, a script inside a package finds that package, as it does under `python -m`.
    root = Path(trainables.__file__).parent.parent
    paths = [code, variables.get("PYTHONPATH"), None if is_installed(root) else str(root)]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if ranks.size == 1:
        yield variables
        return
    store = _open_store(host) if ranks.leads else None  # it must live as long as the scripts
    yield variables | _torchrun_variables(ranks, host, store.port if store else 0)


def _open_store(host: str) -> dist.TCPStore:
    """As under torchrun, the launcher holds the store. No other trial can take its port, and it is on one interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _torchrun_variables(ranks: Ranks, host: str, port: int) -> dict[str, str]:
    hosts = ranks.gather(host)
    port, run_id = ranks.agree((port, uuid.uuid4().hex))
    nodes = list(dict.fromkeys(hosts))
    # A script takes its local rank for its GPU's index.
    local_rank = hosts[: ranks.rank].count(host) if ranks.device.index is None else ranks.device.index
    values = {
        "RANK": ranks.rank,
        "WORLD_SIZE": ranks.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": hosts.count(host),
        "GROUP_RANK": nodes.index(host),
        "GROUP_WORLD_SIZE": len(nodes),
        "ROLE_NAME": "default",
        "ROLE_RANK": ranks.rank,
        "ROLE_WORLD_SIZE": ranks.size,
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in values.items()}
