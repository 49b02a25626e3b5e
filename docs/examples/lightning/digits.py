"""A LightningModule that keeps its own optimiser and scheduler. `trainables.attach` is the one added line."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainables


class Digits(lightning.LightningModule):
    def __init__(self, lr=0.003, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self.layers(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit(lr, width, epochs, seed=0):
    lightning.seed_everything(seed)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    train = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=200)
    val = DataLoader(TensorDataset(images[1400:], labels[1400:]), batch_size=400)
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, default_root_dir=trainables.trial_folder())
    trainables.attach(trainer)
    trainer.fit(Digits(lr, width), train, val)
