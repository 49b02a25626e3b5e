"""usage: sweeps steer FOLDER CHANGE [CHANGE ...]

Changes a sweep while it runs. The changes are recorded in its folder, so the
sweep's own command resumes with them.

  sweeps steer FOLDER trials=40                also budget.epochs, budget.hours
  sweeps steer FOLDER stop=7                   or 'stop=[7,9]'
  sweeps steer FOLDER 'also={train.lr:0.02}'   add a hand-picked trial
  sweeps steer FOLDER 'train.lr=tag(log,interval(1e-3,1))'        a new range
"""

import os
import re
import time
from collections.abc import Sequence

from sweeps.config.words import refuse_dashes
from sweeps.results.folder import SweepFolder, open_folder, read_record
from sweeps.results.lock import may_be_held
from sweeps.scheduling.steering import read_changes, refuse_unstoppable, write_request
from trainables.errors import SettingError
from trainables.storage import Location

ANSWER_SECONDS = 60
RECORDED = "The change is recorded, and the sweep's own command carries on with it."


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    refuse_dashes(words)
    places = [word for word in words if not re.match(r"[+~]*[\w./-]+=", word) or os.path.isdir(word)]
    wanted = [word for word in words if word not in places]
    if len(places) != 1 or not wanted:
        raise SettingError("Name one sweep's folder and a change, as in: sweeps steer FOLDER trials=40")
    folder = open_folder(places[0])
    changes = read_changes(wanted, folder.require_manifest()["search"])
    for number in changes.stop:
        refuse_unstoppable(number, folder.read_trial(number))
    print(_answer(folder, write_request(folder, wanted)))
    return 0


def _answer(folder: SweepFolder, file: Location) -> str:
    """Only the driver has the task at hand, so it has the last word on a change."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while True:
        is_running = folder.require_manifest()["state"] == "running" and may_be_held(folder.root)
        request = read_record(file)
        if request["state"] == "refused":
            raise SettingError(request["answer"])
        if request["state"] == "accepted":
            return request["answer"]
        if not is_running:
            return f"The sweep is not running. {RECORDED}"
        if time.monotonic() > deadline:
            return f"The sweep has not answered in {ANSWER_SECONDS} s. {RECORDED}"
        time.sleep(0.3)
