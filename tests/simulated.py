"""A sweep's folder whose scores come from a formula, for what is made from the folder alone."""

import json
import random

from sweeps.identity import sweep_name
from sweeps.results.folder import SweepFolder
from sweeps.results.manifest import open_manifest
from sweeps.results.trial import Run, Trial
from trainables.intervals import bare
from trainables.storage import Location


def judge(rounds, costs):
    """Where a confirmation stands on costs that come without rows, as a script's do."""
    return rounds.standing(
        {trial: [None if one is None else bare(one) for one in each] for trial, each in costs.items()}
    )


def flat(score):
    return [score + 0.5, score + 0.1, score, score + 0.01]


def simulated_trials(config, score_of, count, seed=0, curve=flat):
    """Random trials after the baseline. `score_of(values, chance)` gives None for one that diverges."""
    chance, space, metric = random.Random(seed), config.space, config.settings.objective[0].metric
    trials = []
    for number in range(count):
        values = space.point([chance.random() for _ in space.keys]) if number else config.baseline
        if (score := score_of(values, chance)) is None:
            trials.append(Trial(number, values, "diverged", "val/loss is nan", final=True))
            continue
        history = [
            {"step": n, "epoch": n, "seconds": n / 10, "time": number + n / 99, "score": y, "metrics": {metric: y}}
            for n, y in enumerate(curve(score), start=1)
        ]
        result = {"state": "complete", "reason": "trained to the end", "score": score, "metrics": {metric: score}}
        trials.append(Trial(number, values, "complete", "trained to the end", final=True, runs=[Run(history, result)]))
    return trials


def simulated_records(config, trials):
    """The manifest, as a real sweep writes it, and a summary in which the leader wins."""
    name, objective = sweep_name(config), config.settings.objective[0]
    manifest = open_manifest(SweepFolder(Location(config.settings.results) / name), config, name, False)
    leader = min((trial for trial in trials if trial.score is not None), key=lambda t: objective.cost(t.score))
    best = {"trial": leader.number, "score": leader.score, "score_std": None, "test_score": None, "test_metrics": {}}
    best |= {"metrics": leader.metrics(), "settings": config.recipe(leader.values).flat()}
    summary = {
        "format": manifest["format"],
        "objective": manifest["objective"],
        "best": best,
        "baseline": None,
        "confirmation": None,
        "pareto": None,
    }
    return manifest | {"state": "finished"}, summary


def simulated_folder(config, trials):
    manifest, summary = simulated_records(config, trials)
    folder = SweepFolder(Location(config.settings.results) / manifest["name"])
    (folder / "sweep.json").write_json(manifest)
    (folder / "summary.json").write_json(summary)
    for trial in trials:
        (folder.trial(trial.number) / "trial.json").write(json.dumps(trial.to_json()), durable=False)
    return folder
