"""A script without a parser, whose settings are in `wandb.config`."""

import wandb

wandb.init(project="demo", config={"lr": 0.5, "model": {"depth": 2, "width": 8}})
config = wandb.config
for epoch in range(3):
    val_loss = config.lr + config.model["depth"] * config.model["width"] / (epoch + 1)
    wandb.log({"train_loss": 1 / (epoch + 1)})
    wandb.log({"val_loss": val_loss, "epoch": epoch})
    with open("truth.txt", "a") as truth:
        print(val_loss, file=truth)
wandb.finish()
