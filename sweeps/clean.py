"""Free the disk that a sweep's checkpoints take.

python -m sweeps.clean FOLDER                show what would be deleted
python -m sweeps.clean FOLDER delete=true    delete it

The sweep can still be resumed and extended: a trial whose checkpoint is needed again retrains from its seed.
"""

import sys
from collections import Counter
from collections.abc import Sequence

from sweeps.errors import exit_status
from sweeps.results.folder import SweepFolder, open_folder
from sweeps.results.lock import exclusive
from sweeps.stages.retention import is_checkpoint
from trainables.errors import SettingError
from trainables.storage import PARTIAL


def spare_files(folder: SweepFolder, files: dict[str, int]) -> list[str]:
    """Half-written files, and trials' checkpoints unless an interrupted command still needs them.

    Pruning levels are kept, since each starts from its parent's weights. `latest.pt` is listed before the weights that
    it names, so that a clean-up which is cut off never leaves a checkpoint without its weights.
    """
    idle = [trial for trial in folder.read_trials() if trial.state != "running" and not trial.interrupted]
    if folder.require_manifest()["state"] != "finished":
        idle = [trial for trial in idle if trial.state != "complete"]  # one of these is still to be saved as the winner
    runs = {f"trials/{folder.trial(one.number).name}/fold-{fold}" for one in idle for fold in range(len(one.runs))}

    def spare(path: str) -> bool:
        run, _, name = path.rpartition("/")
        return name.endswith(PARTIAL) or (run in runs and is_checkpoint(name))

    return sorted(filter(spare, files), reverse=True)


def _size(size_bytes: int) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if size_bytes >= pair[1]), ("kB", 1e3))
    return f"{size_bytes / scale:.1f} {unit}"


def _show(folder: SweepFolder) -> list[str]:
    files = folder.root.files()
    spare = spare_files(folder, files)
    for path in reversed(spare):
        print(f"{_size(files[path]):>10}  {path}")
    kept: Counter[str] = Counter()
    for path in files.keys() - set(spare):
        kept[f"{path.partition('/')[0]}/" if "/" in path else "other files"] += files[path]
    print(f"To delete: {len(spare)} files, {_size(sum(files[path] for path in spare))}.")
    print(f"To keep: {', '.join(f'{name} {_size(size)}' for name, size in sorted(kept.items()))}.")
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
        for path in _show(folder):
            may_write()
            (folder / path).delete()
    print("Done.")
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
