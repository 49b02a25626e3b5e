"""The refit stage: the winner, trained again on the training and validation rows together, into `refit/`."""

import io

import numpy as np

from sweeps.results.repair import checksums
from sweeps.results.trial import Trial
from sweeps.stages.context import Context
from sweeps.stages.export import note_failed_checks, objective_on_test, refit_plan, train_on_all_rows
from trainables.errors import SettingError

OF_THE_FOLDS = ("fold-", "report/", "out_of_fold.csv", "test_predictions.csv", "export.json", "space.yaml")
DESCRIBES_WINNER = ("trial", "problem", "code", "task")


def check_refit(context: Context) -> None:
    splits = context.folder / "splits.npz"
    if context.config.settings.refit and not (splits.exists() and np.load(io.BytesIO(splits.read()))["val_0"].size):
        raise SettingError(
            "refit=true would have no effect: no validation rows are held out from the training rows. The task's data "
            "is a stream, or it brings its own validation set, or it has none."
        )


def refit_winner(context: Context, winner: Trial) -> None:
    """Comes after `best/`. A refit of an earlier winner is deleted, and one of this winner is kept."""
    best, folder = context.folder / "best", context.folder / "refit"
    of_best, stored = (best / "export.json").read_json(), (folder / "export.json").read_json()
    mark = {key: of_best.get(key) for key in DESCRIBES_WINNER}
    if not stored or any(stored.get(key) != mark[key] for key in ("trial", "problem")):
        (folder / "export.json").delete()
        folder.delete()
        if not context.config.settings.refit:
            return
        context.status.begin("training the winner on all rows")
        if len(winner.runs) > 1:  # with folds, `best/` already holds such a model
            for name in (name for name in best.files() if not name.startswith(OF_THE_FOLDS)):
                (folder / name).write((best / name).read())
            exported = {key: of_best[key] for key in ("test", "interface") if key in of_best}
        else:
            recipe, weights = context.config.recipe(winner.values), train_on_all_rows(context, winner)
            arguments = {"train": recipe.train, "folds": [], "refit": weights.uri, "folder": folder.uri}
            exported = context.run(context.job("export", "saving the refit", recipe, arguments))
        stored = mark | exported | {"report": {}, "files": checksums(folder)}
        (folder / "export.json").write_json(stored, indent=2)
        context.folder.run(winner.number, None).delete()
    note_failed_checks(context, stored)
    score = stored["test"].get(objective_on_test(context))
    context.writer.summary["refit"] = {
        "trial": winner.number,
        "epochs": refit_plan(winner)["epochs"],
        "test_score": score,
    }
