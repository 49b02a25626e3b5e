"""What a sweep does, and in which order: check, search, confirm, export, prune and deploy.

Each stage skips what the folder already holds, so a resume runs the same code as the first command.
"""

from sweeps.config.checked import Config
from sweeps.results.exports import deploy_folder, model_folder
from sweeps.results.migrations import FORMAT
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.costs import CostLimits
from sweeps.scheduling.disk import DiskBound
from sweeps.scheduling.disk_estimate import DiskEstimate
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.levels import Levels
from sweeps.scheduling.runs import Runs
from sweeps.scheduling.stage import Pool
from sweeps.scheduling.status import Status
from sweeps.scheduling.steering import Steering
from sweeps.scheduling.trials import Trials, read_standings
from sweeps.stages.check import check
from sweeps.stages.confirm import Confirm, is_confirmed
from sweeps.stages.deploy import Deploy, deploy_recipe
from sweeps.stages.export import WinnerExport, refuse_missed_checks
from sweeps.stages.prune import Experiment, LevelExport, TrialChains, planned_chains
from sweeps.stages.search import JointSearch, choose_leader, measure_run, search
from sweeps.summary import search_summary


def run_stages(steering: Steering, writer: ResultsWriter, status: Status, pool: Pool) -> None:
    """Run a sweep to its end. `steering.config` holds its settings, of which only the search follows changes."""
    config = steering.config
    settings = config.settings
    dispatcher = Dispatcher(config, writer, pool, status)
    is_measured = check(config, writer, status, dispatcher)

    costs = CostLimits(config, writer, status, dispatcher)
    standings = read_standings(config, writer, costs)
    disk = DiskBound(config, writer, status, standings, _estimate_disk(config, writer))
    pool.slots = disk.fit_slots(pool.slots)
    runs = Runs(config, writer, dispatcher, disk)
    levels = Levels(config, writer, status, dispatcher, disk)
    deploy = Deploy(config, writer, status, dispatcher, standings, runs, levels) if settings.deploy.on else None
    winner_export = WinnerExport(config, writer, status, dispatcher, runs)
    level_export = LevelExport(config, writer, status, dispatcher, levels)

    def open_trials() -> Trials:
        return Trials(steering, writer, status, standings, costs)

    def prune(trial: Trial | None, source: str) -> None:
        recipe = config.recipe(trial.values if trial else config.baseline)
        chains = TrialChains(config, status, levels, recipe, trial.number if trial else None, source)
        Experiment(chains, writer, status, level_export).run()

    if settings.pruning.checkpoint or config.searches_pruning:
        writer.manifest.setdefault("facts", {"total_examples": 1})  # no run is stopped, so none need be measured
    elif not is_measured:
        measure_run(open_trials, settings.reports_per_run, writer, status, pool, runs, disk)
    writer.summary = {"format": FORMAT, "name": writer.manifest["name"], "objective": writer.manifest["objective"]}

    winner = None
    if settings.pruning.checkpoint:
        writer.stop_clock()
        writer.summary["best"] = None
        writer.summary |= writer.folder.read_summary() or {}
        prune(None, settings.pruning.checkpoint)
    elif config.searches_pruning:
        trials = open_trials()
        joint = JointSearch(trials, writer, status, levels, disk, pool.slots)
        joint.run()
        winner = leader = choose_leader(standings)
        writer.stop_clock()
        record = winner_export.export(leader, lambda: joint.final_weights(leader))
        writer.summary |= search_summary(trials, writer, status, leader, record)
        _save_summary(writer, status, leader, stale=("pruning.png",))
        refuse_missed_checks("best", record)
        joint.export(leader, level_export)
    else:
        trials = open_trials()
        confirms = is_confirmed(config, writer) and not config.arm  # the comparison reruns an arm
        search(trials, writer, status, pool, runs, disk, confirms)
        winner = choose_leader(standings)
        confirmed = Confirm(steering.config, writer, status, standings, runs).run(pool) if confirms else None
        if confirmed:
            winner = writer.trials[confirmed.record["finalists"][0]["trial"]]
        writer.stop_clock()
        record = winner_export.export(winner)
        baseline_test = winner_export.score_baseline(standings.baseline, winner, record)
        writer.summary |= search_summary(trials, writer, status, winner, record, confirmed, baseline_test)
        _save_summary(writer, status, winner, stale=("pruning.png", "pruning.csv"))
        refuse_missed_checks("best", record)
        winner_export.refit(winner, record)
        if settings.pruning.on:
            prune(winner, winner_export.validated_weights().uri)
    writer.save_summary()

    if deploy:
        deploy.run(winner)
        writer.save_summary()
    disk.finish()


def _estimate_disk(config: Config, writer: ResultsWriter) -> DiskEstimate:
    settings = config.settings
    pruned = planned_chains(config, writer.manifest, config.recipe(config.baseline)) if settings.pruning.on else []
    deployed = []
    if settings.deploy.on:
        deployed = planned_chains(config, writer.manifest, deploy_recipe(config, config.baseline))
    return DiskEstimate(config, writer.manifest.get("facts"), pruned, deployed)


def _save_summary(writer: ResultsWriter, status: Status, winner: Trial, stale: tuple[str, ...]) -> None:
    """Write the summary, keeping what was pruned and deployed for this winner, and withdrawing another winner's.

    `pruned/` and the `stale` files are copies. The earlier winner's experiment keeps the originals.
    """
    stored = writer.folder.read_summary() or {}
    if (deployed := stored.get("deploy")) and deployed["winner"] == winner.number:
        writer.summary["deploy"] = deployed
    else:
        deploy_folder(writer.folder).withdraw(status.note)
    if (pruned := stored.get("pruning")) and pruned["trial"] == winner.number:
        writer.summary["pruning"] = pruned
    else:
        model_folder(writer.folder, "pruned").withdraw(status.note)
        for name in stale:
            (writer.folder / name).delete()
    writer.save_summary()
