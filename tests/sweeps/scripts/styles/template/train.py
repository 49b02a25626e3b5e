"""A project template: Hydra builds the settings, and Lightning trains and logs to TensorBoard."""

import hydra


@hydra.main(version_base="1.3", config_path="conf", config_name="train")
def main(cfg):
    import lightning
    import torch

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x):
            return (self.layer(x) - x.sum(1, keepdim=True)).square().mean()

        def validation_step(self, x):
            self.log("val/loss", self.training_step(x), prog_bar=True)

        def on_validation_end(self):
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                with open("truth.txt", "a") as truth:
                    print(float(self.trainer.callback_metrics["val/loss"]), file=truth)

        def configure_optimizers(self):
            return hydra.utils.instantiate(cfg.optimizer, params=self.parameters())

    lightning.seed_everything(cfg.seed)
    train, val, test = (torch.utils.data.DataLoader(torch.randn(16, 4), 8) for _ in range(3))
    trainer = lightning.Trainer(**cfg.trainer)
    trainer.fit(Line(), train, val)
    trainer.validate(trainer.lightning_module, test)


main()
