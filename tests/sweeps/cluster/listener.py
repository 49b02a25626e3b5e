"""A user's Tune callbacks and scheduler."""

import json

from ray import tune
from ray.tune.schedulers import FIFOScheduler


class Listener(tune.Callback):
    def __init__(self, path):
        self.path, self.heard = path, []

    def setup(self, **info):
        self.heard.append(["setup"])

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.heard.append(["result", trial.trial_id, trial.config, result])

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.heard.append(["complete", trial.trial_id])

    def on_experiment_end(self, trials, **info):
        with open(self.path, "x") as file:
            json.dump(self.heard, file)


class Broken(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        raise ConnectionError("the logger's server is down")


class Meddler(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        trial.set_config(trial.config | {"train.lr": 1.0})
        return self.CONTINUE
