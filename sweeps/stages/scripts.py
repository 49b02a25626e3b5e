"""The stages in which a script or function differs from a task: its first run, its seeds, and saving its winner."""

from sweeps.config.identity import digest
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.results.records import Confirmation, Facts
from sweeps.results.spaces import trial_space
from sweeps.results.trial import Trial
from sweeps.stages.context import Context
from sweeps.stages.search import Search
from sweeps.stages.trials import Trials


def measure_run(context: Context) -> None:
    """Put the length of a full run into the manifest. Unless it is given, the baseline runs alone first to show it."""
    manifest, length = context.writer.manifest, context.config.settings.reports_per_run
    if length is None:
        if not _has_ended(context.baseline()):
            manifest.setdefault("facts", _facts(1))
            context.status.begin(f"running the baseline, to learn the length of a run, on the {context.pool.device}")
            context.pool.tune(BaselineOnly(context, Trials(context), confirms=False))
            context.on_steering.clear()
        length = _length_of(context.baseline())
        context.status.lines.append(f"A full run reports {length} times. Each report counts as an epoch.")
    manifest["facts"] = _facts(length)
    context.writer.save_manifest()


class BaselineOnly(Search):
    """A search that ends with its first trial."""

    def _is_unfinished(self, trial: Trial) -> bool:
        return trial is self.context.baseline()

    def _has_given_trial(self) -> bool:
        return self.context.baseline() is None

    def _choose(self) -> None:
        return None

    def _show_progress(self) -> None:
        """It is not known how far the run has to go."""


def _has_ended(baseline: Trial | None) -> bool:
    return baseline is not None and baseline.state in ("complete", "diverged")


def _length_of(baseline: Trial | None) -> int:
    if baseline is None or baseline.interrupted:
        raise SweepError("budget.hours was spent before the baseline ended. Raise it, and the same command carries on.")
    if not _has_ended(baseline):
        raise SweepError(f"{baseline.traceback}\nThe baseline failed: {baseline.reason}".lstrip())
    return len(baseline.runs[0].history)


def _facts(reports: int) -> Facts:
    """A report counts as one example, one step and one epoch."""
    return Facts(
        metrics=[], counts={}, stream=False, notes=[], steps_per_epoch=1, epoch_examples=1, validation_examples=1,
        warmup_examples=0, total_examples=reports,
    )  # fmt: skip


def seeds_count(context: Context, confirmation: Confirmation) -> bool:
    """Whether the reruns are evidence. Those of a script that fixes its own seed only repeat the search's luck."""
    if any(len(set(finalist["scores"])) > 1 for finalist in confirmation["finalists"]):
        return True
    if name := context.config.recipe(context.config.baseline).task["seed_arg"]:
        context.status.note(f"Every seed gave the same score. If the training is random, it ignores args.{name}.")
        return True
    context.status.note(
        "The winner is not confirmed: every rerun gave the same score. Let the script take its seed as an argument, "
        "args.seed or the one that seed_arg names."
    )
    return False


def export_files(context: Context, trial: Trial) -> None:
    """Fill `best/`, unless it already holds this winner. There is no model or test score, only the run's own files."""
    best = context.folder / "best"
    mark = {"trial": trial.number, "problem": digest(context.writer.manifest["changes"])}
    if mark.items() <= ((best / "export.json").read_json() or {}).items():
        return
    context.status.begin("saving the winner")
    for stale in (context.folder / "summary.json", best / "export.json", best):
        stale.delete()
    (context.folder.run(trial.number, 0) / "files").copy_to(best / "files")
    (best / "space.yaml").write(trial_space(context.config, trial.values))
    stored = context.config.template.stored(context.config.recipe(trial.values))
    described = {"code": redact(context.config.code), "own_loop": stored, "test": {}, "report": {}}
    (best / "export.json").write_json(mark | described, indent=2)
