"""The comparison that decides whether a file has its score."""

import itertools
import math

import pytest
import torch

from trainables.training.comparison import ON_A_CPU, compare_scores, output_gap

REPORTED = {"val/accuracy": 0.3, "val/loss": 1.0}


def outcome(*draws, same_state=True):
    scores = itertools.cycle({"val/accuracy": accuracy, "val/loss": loss} for accuracy, loss in draws)
    return compare_scores(lambda: next(scores), REPORTED, ON_A_CPU, 100, same_state).outcome


@pytest.mark.parametrize(
    ("accuracy", "loss", "expected"),
    [
        (0.3, 1.0, "same"),
        (0.31, 1.000001, "same"),  # rounding has tipped a row
        (0.31, 1.0, "differs"),  # nothing was rounded, so the predictions are made otherwise
        (0.33, 1.000001, "differs"),
        (0.3, 1.001, "differs"),
        (0.3, math.nan, "differs"),
    ],
)
def test_only_rounding_is_allowed_for(accuracy, loss, expected):
    assert outcome((accuracy, loss)) == expected


def test_noise_excuses_a_difference_of_its_own_size_and_only_between_models_that_hold_the_same():
    assert outcome((0.3, 1.01), (0.3, 1.03)) == "within_noise"
    assert outcome((0.3, 1.01), (0.3, 1.03), same_state=False) == "differs"
    assert outcome((0.3, 1.11), (0.3, 1.13)) == "differs"


def test_outputs_are_compared_relative_to_their_size_and_must_match_in_number_and_shape():
    logits = torch.tensor([[3.0, 4.0]])
    assert output_gap({"logits": logits}, [torch.tensor([3.0, 3.0])]) == pytest.approx(0.2)
    assert output_gap(logits, torch.full((1, 2), math.nan)) == 1
    assert output_gap(logits, logits[:, :1]) == output_gap([logits, logits], logits) == math.inf
