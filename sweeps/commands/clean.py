"""Free the disk that a sweep's checkpoints take.

python -m sweeps.clean FOLDER                show what would be deleted
python -m sweeps.clean FOLDER delete=true    delete it

The sweep can still be resumed and extended: a trial or pruning level that is needed again retrains from its seed.
"""

import os
from collections import Counter
from collections.abc import Sequence

from sweeps.results.folder import SweepFolder, open_folder
from sweeps.results.lock import exclusive
from sweeps.stages.retention import deletion_order, is_checkpoint, size_text
from sweeps.tracking.launch import rebuild_mirror
from trainables.errors import SettingError
from trainables.storage import PARTIAL


def spare_files(folder: SweepFolder, files: dict[str, int]) -> list[str]:
    """Half-written files, and the checkpoints of trials and levels unless an interrupted command still needs them."""
    idle = [trial for trial in folder.read_trials() if trial.state != "running" and not trial.interrupted]
    if not (finished := folder.require_manifest()["state"] == "finished"):
        idle = [trial for trial in idle if trial.state != "complete"]  # one of these is still to be saved as the winner
    runs = {f"trials/{folder.trial(one.number).name}/fold-{fold}" for one in idle for fold in range(len(one.runs))}
    runs |= {f"pruning/levels/{key}" for key in folder.levels.names() if finished}

    def spare(path: str) -> bool:
        run, _, name = path.rpartition("/")
        return name.endswith(PARTIAL) or (run in runs and is_checkpoint(name))

    return sorted(filter(spare, files), key=deletion_order)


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
    places = [word for word in words if word.lower() not in ("delete=true", "delete=false")]
    if len(places) != 1:
        raise SettingError("Name one sweep's folder, and nothing else but delete=true.")
    folder = open_folder(places[0])
    if [word.lower() for word in words if word not in places][-1:] != ["delete=true"]:
        if _show(folder):
            print("Nothing was deleted. To go ahead, add delete=true.")
        return 0
    with exclusive(folder.root) as may_write:
        spare = _show(folder)
        is_shared = folder.root.local and any(os.stat((folder / path).uri).st_nlink > 1 for path in spare)
        for path in spare:
            may_write()
            (folder / path).delete()
    if is_shared:  # the disk is only freed once MLflow's links to these files are gone too
        rebuild_mirror(folder, None)
    print("Done.")
    return 0
