"""The environment of a script: its own cores and GPUs and, with several workers, what torchrun would give it."""

import contextlib
import os
import socket
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import trainables
from sweeps.config.code import is_installed
from sweeps.programs.own_loop.invocation import Invocation, search_path
from sweeps.programs.own_loop.workplace import Site

if TYPE_CHECKING:  # the driver uses this module too, and needs no torch for a script
    from torch.distributed import TCPStore

    from trainables.training.parallel import Ranks

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
LAUNCHER_PREFIXES = ("SLURM_", "PMI_", "PMIX_", "OMPI_COMM_", "LSB_", "JSM_", "TORCHELASTIC_")
"""These describe the job in which the sweep runs. A library that saw them would take the whole job for one training."""
NODE_VARIABLES = ("SLURM_TMPDIR",)


def own_variables(invocation: Invocation, code: str, site: Site) -> dict[str, str]:
    """This process's environment without what describes its own job, and with the program's Python, paths and `env`."""
    variables = {name: value for name, value in os.environ.items() if not is_of_launcher(name)}
    variables |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "PATH": search_path(invocation.python, {})}
    paths = list(filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)))
    root = Path(trainables.__file__).parent.parent
    if invocation.python != sys.executable:
        variables.pop("PYTHONHOME", None)
        paths = [path for path in paths if not Path(path).is_relative_to(sys.prefix) and Path(path) != root]
    elif not is_installed(root):
        paths.append(str(root))
    given = invocation.variables
    paths = [*filter(None, given.get("PYTHONPATH", "").split(os.pathsep)), *paths]
    # A module must be imported from the working folder, since it may write beside itself.
    real = os.path.realpath(code)
    for index, path in enumerate(paths):
        if os.path.isabs(path) and Path(path).resolve().is_relative_to(real) and Path(path) != root:
            paths[index] = site.tree + os.path.realpath(path)
    # With the folder itself, a script inside a package finds that package, as it does under `python -m`.
    return variables | given | {"PYTHONPATH": os.pathsep.join([site.folder, *paths])}


def is_of_launcher(name: str) -> bool:
    return name in RANK_VARIABLES or (name.startswith(LAUNCHER_PREFIXES) and name not in NODE_VARIABLES)


@contextlib.contextmanager
def slot_variables(ranks: "Ranks", host: str, cpus: int) -> Iterator[dict[str, str]]:
    """Ray has already narrowed this worker's `CUDA_VISIBLE_DEVICES` to the GPUs of its slot."""
    variables = dict.fromkeys(THREAD_VARIABLES, str(cpus))
    if ranks.device.type != "cuda":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if ranks.size == 1:
        yield variables
        return
    store = _open_store(host) if ranks.leads else None  # it must live as long as the scripts
    yield variables | _torchrun_variables(ranks, host, store.port if store else 0)


def _open_store(host: str) -> "TCPStore":
    """As under torchrun, the launcher holds the store. No other trial can take its port, and it is on one interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _torchrun_variables(ranks: "Ranks", host: str, port: int) -> dict[str, str]:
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
