"""`stored/` was written by commit 4f92b1c, which left recurrent layers whole. It holds `levels(folder)`, interrupted
in the second epoch of level 2.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from torch import nn

from tests.levels import each_level
from tests.trainables.small import Small, rows
from trainables import load_model
from trainables.identity import FORMAT_1_DEFAULTS

STORED = Path(__file__).with_name("stored")


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(2, 4, batch_first=True), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 3, 2))[0][:, -1])


@dataclass(frozen=True)
class Reading(Small):
    def model(self, state):
        return Reader()


def levels(folder):
    pruning = {"structure": "channels", "schedule": "linear", "rate": 0.25, "sparsity": 0.75}
    train = {"epochs": 2, "batch_size": 64, "optimizer": "sgd"} | FORMAT_1_DEFAULTS["TrainSettings"]  # as a sweep adds
    return each_level(Reading(), train, pruning | FORMAT_1_DEFAULTS["PruningSettings"], folder=folder)


def test_a_model_that_lost_channels_loads_and_has_its_score():
    (file,) = STORED.glob("01-*/best-*.safetensors")
    model, (x, y) = load_model(Reading(), file), rows(21, seed=1)
    score = json.loads(file.with_name("result.json").read_text())["score"]
    assert nn.functional.cross_entropy(model(x), y).item() == pytest.approx(score, rel=1e-6)


def test_an_interrupted_level_keeps_its_cut_and_later_levels_go_on_from_it(tmp_path):
    shutil.copytree(STORED, tmp_path / "levels")
    models = [level.fitted.model for level in levels(tmp_path / "levels")]
    assert [(model.rnn.hidden_size, model.head[0].out_features) for model in models] == [(4, 8), (4, 6), (4, 4), (1, 2)]
    assert len(list((tmp_path / "levels").iterdir())) == 4
