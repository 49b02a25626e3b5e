"""The glue that overhead.py compares with: python overhead_peers.py NAME FOLDER TRIALS

Each notes the time of its first report and of each trial's end in FOLDER. These start a stock Ray, which asks cloud
metadata addresses: run them without a network.
"""

import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

EPOCHS, BATCH_SIZE, LOW, HIGH = 10, 32, 1e-4, 1e-2


@functools.cache
def _data() -> Any:
    from mlp import Mlp

    return Mlp().data()


def trial(folder: Path, lr: float) -> Iterator[float]:
    from mlp import Mlp, by_hand

    for epoch, loss in enumerate(by_hand(Mlp(), _data(), lr, EPOCHS, BATCH_SIZE, folder / str(os.getpid()))):
        if epoch in (0, EPOCHS - 1):
            with open(folder / ("ends" if epoch else "reports"), "a") as file:
                file.write(f"{time.time()}\n")
        yield loss


def _in_two_processes(work: Any, folder: Path, trials: int) -> None:
    processes = [
        multiprocessing.get_context("spawn").Process(target=work, args=(folder, trials // 2)) for _ in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def _bare(folder: Path, trials: int) -> None:
    for _ in range(trials):
        list(trial(folder, 1e-3))


def bare(folder: Path, trials: int) -> None:
    _in_two_processes(_bare, folder, trials)


def _study(folder: Path) -> Any:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    storage = JournalStorage(JournalFileBackend(str(folder / "journal")))
    return optuna.create_study(study_name="study", storage=storage, load_if_exists=True)


def _optuna_mlflow(folder: Path, trials: int) -> None:
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")

    def objective(suggested: Any) -> float:
        with mlflow.start_run():
            mlflow.log_param("lr", lr := suggested.suggest_float("lr", LOW, HIGH, log=True))
            for epoch, loss in enumerate(trial(folder, lr)):
                mlflow.log_metric("loss", loss, step=epoch)
                suggested.report(loss, epoch)
        return loss

    _study(folder).optimize(objective, n_trials=trials)


def optuna_mlflow(folder: Path, trials: int) -> None:
    import mlflow

    mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
    _study(folder)
    _in_two_processes(_optuna_mlflow, folder, trials)


def _tune(trainable: Any, folder: Path, trials: int, mlflow: bool = True, **options: Any) -> None:
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.search.optuna import OptunaSearch

    callbacks = [MLflowLoggerCallback(f"sqlite:///{folder}/mlflow.db", experiment_name="peer")] if mlflow else []
    tune.Tuner(
        trainable,
        param_space={"lr": tune.loguniform(LOW, HIGH)},
        tune_config=tune.TuneConfig("min", "loss", OptunaSearch(), num_samples=trials, **options),
        run_config=tune.RunConfig(storage_path=str(folder), verbose=0, callbacks=callbacks),
    ).fit()


def tune_mlflow(folder: Path, trials: int, mlflow: bool = True) -> None:
    from ray import tune

    def trainable(config: dict[str, float]) -> None:
        import overhead_peers  # by name, so that a reused actor keeps its data

        for loss in overhead_peers.trial(folder, config["lr"]):
            tune.report({"loss": loss})

    _tune(trainable, folder, trials, mlflow, reuse_actors=True)


def tune_alone(folder: Path, trials: int) -> None:
    tune_mlflow(folder, trials, mlflow=False)


def trainer_per_trial(folder: Path, trials: int) -> None:
    import ray.train
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def loop(config: dict[str, float]) -> None:
        import overhead_peers

        for loss in overhead_peers.trial(folder, config["lr"]):
            ray.train.report({"loss": loss})

    def trainable(config: dict[str, float]) -> None:
        name = tune.get_context().get_trial_id()
        run = ray.train.RunConfig(name=name, storage_path=str(folder), callbacks=[TuneReportCallback()])
        TorchTrainer(loop, train_loop_config=config, run_config=run).fit()

    # A trial's driver takes no CPU, so that two trials fit on two cores as in the other arrangements.
    _tune(tune.with_resources(trainable, {"memory": 1}), folder, trials, max_concurrent_trials=2)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
