"""usage: sweeps clean FOLDER [delete=true]

Frees the disk that a sweep's checkpoints take. The sweep can still be resumed
and extended: a trial or pruning level that is needed again is retrained.

  sweeps clean results/churn-1a2b3c4d                show what would go
  sweeps clean results/churn-1a2b3c4d delete=true    delete it
"""

import os
import re
from collections import Counter
from collections.abc import Sequence

from sweeps.config.words import refuse_dashes
from sweeps.results.comparisons import comparison_at
from sweeps.results.exports import BUILDING, SET_ASIDE
from sweeps.results.folder import SweepFolder, open_folder
from sweeps.results.lock import exclusive
from sweeps.results.retention import Policy, deletion_order, is_checkpoint, plan_retention, size_text
from sweeps.results.standings import Standings
from sweeps.tracking.launch import rebuild_mirror
from trainables.errors import SettingError
from trainables.settings import Objective
from trainables.storage import is_partial

USERS_FILE = re.compile(r"(best|trials/\d+/(seed-\d+/)?fold-\d+)/files/")
"""What a script or function has saved, whatever its name."""


def spare_files(folder: SweepFolder, files: dict[str, int]) -> list[str]:
    """Half-written files, and the checkpoints of trials and levels unless an interrupted command still needs them."""
    manifest = folder.require_manifest()
    trials = {trial.number: trial for trial in folder.read_trials()}
    standings = Standings(trials, tuple(Objective(**one) for one in manifest["objective"]))
    if manifest["state"] == "finished":
        runs = set(plan_retention(standings, Policy(), levels=folder.levels.names()).spare)
    else:
        # Any complete trial may still be saved as the winner, and any level may be read.
        runs = set(plan_retention(standings, Policy(contenders=None)).spare)

    def is_spare(path: str) -> bool:
        if path.startswith(f"{SET_ASIDE}/") or USERS_FILE.match(path):
            return False
        run, _, name = path.rpartition("/")
        return is_partial(name) or f"/{BUILDING}/" in path or (run in runs and is_checkpoint(name))

    return sorted(filter(is_spare, files), key=deletion_order)


def _show(folder: SweepFolder) -> list[str]:
    files = folder.root.files()
    spare = spare_files(folder, files)
    for path in sorted(spare):
        print(f"{size_text(files[path]):>10}  {path}")
    kept: Counter[str] = Counter()
    for path in files.keys() - set(spare):
        kept[f"{path.partition('/')[0]}/" if "/" in path else "other files"] += files[path]
    print(f"To delete: {len(spare)} files, {size_text(sum(files[path] for path in spare))}.")
    print(f"To keep: {', '.join(f'{name} {size_text(size)}' for name, size in sorted(kept.items()))}.")
    return spare


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    refuse_dashes(words)
    places = [word for word in words if word.lower() not in ("delete=true", "delete=false")]
    if len(places) != 1:
        raise SettingError("Name one sweep's folder, and nothing else but delete=true.")
    comparison = comparison_at(places[0])
    folders = comparison.own_sweeps() if comparison else [open_folder(places[0])]
    deletes = [word.lower() for word in words if word not in places][-1:] == ["delete=true"]
    has_spare = False
    for folder in folders:
        if comparison:
            print(f"Arm {folder.root.name}:")
        has_spare |= bool(_delete(folder) if deletes else _show(folder))
    if not folders:
        print("This comparison holds no checkpoints. Clean each of its sweeps in its own folder.")
    elif deletes:
        print("Done.")
    elif has_spare:
        print("Nothing was deleted. To go ahead, add delete=true.")
    return 0


def _delete(folder: SweepFolder) -> list[str]:
    with exclusive(folder.root) as may_write:
        spare = _show(folder)
        is_shared = folder.root.local and any(os.stat((folder / path).uri).st_nlink > 1 for path in spare)
        for path in spare:
            may_write()
            (folder / path).delete()
    if is_shared:  # the disk is only freed once MLflow's links to these files are gone too
        rebuild_mirror(folder, None)
    return spare
