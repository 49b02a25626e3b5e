"""Joining a running Ray."""

import logging
import socket

import ray

from sweeps.cluster.private import lengthen_job_stop
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.uploads import STOP_SECONDS
from trainables.errors import SettingError


def join(address: str) -> None:
    if address.startswith(("http", "ray://")):
        raise SettingError(
            f"cluster.address={redact(address)} is not a head node's HOST:PORT. "
            f"To run on a cluster from outside it: python -m sweeps.submit address=http://HOST:8265 space=..."
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()  # Ray would retry for minutes
        ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except OSError as error:
        raise SettingError(f"There is no Ray at cluster.address={address}: {error}.") from None
    except ray.exceptions.AuthenticationError:
        raise SettingError(
            f"The Ray at {address} needs its own token. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, "
            "or RAY_AUTH_MODE=disabled if it was started without one."
        ) from None
    except ray.exceptions.RayError as error:
        raise SweepError(f"Cannot join the Ray at {address}: {error}") from None
    except (RuntimeError, ValueError) as error:  # another release of Ray or Python, or no node on this machine
        raise SettingError(f"Cannot join the Ray at cluster.address={address}: {error}") from None
    lengthen_job_stop(STOP_SECONDS)
