"""usage: sweeps ui [FOLDER | tracking.uri=URI] [port=N]

Opens MLflow on this machine, until Ctrl-C.

  sweeps ui                            the sweeps in results/
  sweeps ui /shared/sweeps port=5001   others; the port is 5000 or a free one
  sweeps ui tracking.uri=sqlite:///runs.db
"""

import contextlib
import os
import socket
import sys
from collections.abc import Sequence

from sweeps.config.words import read_words, refuse_dashes
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.results.comparisons import comparison_at
from sweeps.results.folder import SweepFolder
from sweeps.tracking.store import check_store, database_file, is_database, resolve_uri, results_of
from sweeps.tracking.ui_server import HOST, serve
from trainables.errors import SettingError
from trainables.storage import Location


def main(words: Sequence[str]) -> None:
    if {"-h", "--help"} & set(words):
        print(__doc__)
        return
    refuse_dashes(words)
    words = [word if "=" in word and not os.path.isdir(word) else f"results={word}" for word in words]
    given = read_words(words, ("tracking.uri", "results", "port"))
    uri = _store(given.get("tracking.uri"), given.get("results"))
    if not is_database(uri):
        print(f"That is a server already. Open {redact(uri)}")
        return
    if (path := database_file(uri)) and not path.parent.is_dir():
        raise SettingError(f"There is no folder {path.parent}. Give results= or tracking.uri= as the sweep had them.")
    check_store(uri)
    if path and not path.exists():
        print(f"Note: No sweep has written to {path} yet, so MLflow starts empty.", file=sys.stderr)
    port = _free_port(given.get("port"))
    with contextlib.suppress(KeyboardInterrupt):
        try:
            serve(uri, port)
        except Exception as error:
            raise SweepError(redact(f"MLflow cannot open {uri}: {error}".partition("\n")[0])) from None


def _store(uri: str | None, results: str | None) -> str:
    if uri and results:
        raise SettingError("results= has no effect beside tracking.uri=. Give one of them.")
    results = os.path.expanduser(results or "results")
    folder = SweepFolder(Location(results))
    if folder.root.local and (manifest := folder.read_manifest()):  # one sweep's folder will do too
        uri = manifest["settings"].get("tracking.uri")
        results = results_of(folder)
    elif folder.root.local and (comparison := comparison_at(results)):
        uri = comparison.require_manifest()["tracking_uri"]
        results = results_of(folder)
    if (resolved := resolve_uri(uri, results)) is None:
        raise SettingError("With tracking.uri=none there is nothing to show. Name a database.")
    return resolved


def _free_port(port: str | None) -> int:
    if port is not None and not (port.isdecimal() and int(port) < 2**16):
        raise SettingError(f"port={port} must be a number up to 65535, or 0 for any free one.")
    try:
        with socket.create_server((HOST, int(port or 5000))) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        if port is None:
            return _free_port("0")
        raise SettingError(f"port={port} cannot be used: {os.strerror(error.errno or 0)}. Choose another.") from None
