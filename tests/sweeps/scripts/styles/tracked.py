"""A command of typer's that gives each score to MLflow, and prints it as a percentage."""

import mlflow
import typer


def main(lr: float = 0.1, augment: bool = True):
    mlflow.set_tracking_uri("file:mlruns")
    with mlflow.start_run():
        for epoch in range(3):
            val_acc = lr * (epoch + 1) + augment / 100
            print(f"epoch {epoch} val_acc: {100 * val_acc:.1f}%")
            mlflow.log_metric("val_acc", val_acc, step=epoch)
            mlflow.log_metrics({"val_loss": 1 - val_acc}, step=epoch)
            with open("truth.txt", "a") as truth:
                print(val_acc, file=truth)


typer.run(main)
