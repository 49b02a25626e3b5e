"""The order of a sweep's stages. Each skips what the folder already holds, so a resume runs the same code."""

from collections import Counter

from sweeps.errors import SweepError
from sweeps.results.folder import FORMAT
from sweeps.results.trial import Trial
from sweeps.stages.check import check
from sweeps.stages.confirm import Confirm
from sweeps.stages.context import Context
from sweeps.stages.deploy import Deploy, withdraw
from sweeps.stages.disk import DiskBound
from sweeps.stages.export import export_winner, score_baseline
from sweeps.stages.joint import JointSearch
from sweeps.stages.journal import journal_bytes
from sweeps.stages.pareto import pareto_front
from sweeps.stages.prune import Experiment
from sweeps.stages.refit import check_refit, refit_winner
from sweeps.stages.scheduled_search import ScheduledSearch
from sweeps.stages.scripts import export_files, measure_run, seeds_count
from sweeps.stages.search import Search
from sweeps.stages.summary import search_summary
from sweeps.stages.trials import Trials


def run_stages(context: Context) -> None:
    config, writer = context.config, context.writer
    (measure_run if config.settings.own_loop else check)(context)
    check_refit(context)
    disk = DiskBound(context)
    disk.announce()
    context.make_room = disk.make_room
    deploy = Deploy(context) if config.settings.deploy.on else None
    writer.summary = {"format": FORMAT, "name": writer.manifest["name"], "objective": writer.manifest["objective"]}
    if checkpoint := config.settings.pruning.checkpoint:
        writer.stop_clock()
        writer.summary["best"] = None
        writer.summary |= context.folder.read_summary() or {}
        Experiment(context, config.recipe(config.baseline), None, checkpoint).run()
    elif config.searches_pruning:
        _search_with_pruning(context)
    else:
        _search_then_prune(context)
    writer.save_summary()
    if deploy:
        best = None if checkpoint else writer.summary["best"]
        deploy.run(writer.trials[best["trial"]] if best else None)
        writer.save_summary()
    disk.finish()


def _search_then_prune(context: Context) -> None:
    config, settings, trials = context.config, context.config.settings, Trials(context)
    confirms = settings.finalists > 0 and len(settings.objective) == 1
    _search(context, trials, (ScheduledSearch if settings.stopping.scheduler else Search)(context, trials, confirms))
    winner, confirmation, comparison = _leader(context), None, None
    if confirms:
        confirmation, comparison = Confirm(context).run()
        if confirmation and settings.own_loop and not seeds_count(context, confirmation):
            confirmation = comparison = None
        if confirmation:
            winner = context.writer.trials[confirmation["finalists"][0]["trial"]]
    context.writer.stop_clock()
    (export_files if settings.own_loop else export_winner)(context, winner)
    baseline_test = score_baseline(context, winner)
    context.writer.summary |= search_summary(context, trials, winner, confirmation, comparison, baseline_test)
    _save_summary(context, winner, stale=("pruned", "pruning.png", "pruning.csv"))
    refit_winner(context, winner)
    if settings.pruning.on:
        best = context.folder / "best"
        source = (best / "fold-0" if settings.folds.count > 1 else best) / "model.safetensors"
        Experiment(context, config.recipe(winner.values), winner.number, source.uri).run()


def _search_with_pruning(context: Context) -> None:
    trials = Trials(context)
    search = JointSearch(context, trials)
    _search(context, trials, search)
    winner = _leader(context)
    context.writer.stop_clock()
    export_winner(context, winner, lambda: search.final_weights(winner))
    context.writer.summary |= search_summary(context, trials, winner)
    _save_summary(context, winner, stale=("pruned", "pruning.png"))
    search.export(winner)


def _search(context: Context, trials: Trials, search: Search | JointSearch) -> None:
    context.status.begin("searching")
    try:
        search.run()
        context.writer.changed("stage")
    finally:
        _write_journal(context, trials)


def _write_journal(context: Context, trials: Trials) -> None:
    signs = [int(objective.cost(1)) for objective in context.config.settings.objective]
    summaries = sorted(trials.current(), key=lambda summary: summary.number)
    for summary in summaries:
        summary.state = context.writer.trials[summary.number].state
    content = journal_bytes(context.config.space, summaries, signs, context.writer.manifest["name"])
    (context.folder / "optuna.journal").write(content, durable=False)


def _leader(context: Context) -> Trial:
    if ranking := context.ranking():
        several = len(context.config.settings.objective) > 1
        return context.writer.trials[pareto_front(context)[0]] if several else ranking[0]
    trials = list(context.writer.trials.values())
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())
    first = trials[0] if trials else None
    cause = f"Trial {first.number}: {first.reason}." if first else "budget.hours was spent before the first one."
    raise SweepError(
        f"{first.traceback if first else ''}\nNo trial completed ({counts or 'none started'}). {cause}".lstrip()
    )


def _save_summary(context: Context, winner: Trial, stale: tuple[str, ...]) -> None:
    """The `stale` files are copies from the pruning of an earlier winner. Its experiment keeps the originals."""
    stored = context.folder.read_summary() or {}
    if (deployed := stored.get("deploy")) and deployed["winner"] == winner.number:
        context.writer.summary["deploy"] = deployed
    else:
        withdraw(context)
    earlier = stored.get("pruning")
    if earlier and earlier["trial"] == winner.number:
        context.writer.summary["pruning"] = earlier
    else:
        for name in stale:
            (context.folder / name).delete()
    context.writer.save_summary()
