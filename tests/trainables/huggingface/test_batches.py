import io
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch import nn

from tests.trainables.huggingface.tiny import VOCABULARY, Language, counting, gpt2, padded
from tests.versions import exports_a_language_model
from trainables import SettingError, Task, fit
from trainables.export.pt2 import exported_bytes


def test_the_default_predictions_of_a_transformers_model_are_its_logits():
    model, batch = gpt2().eval(), padded(counting(5))
    expected = model(batch.input_ids, attention_mask=batch.attention_mask).logits
    assert torch.equal(Task().predict(model, {**batch, "text": ["a"] * 5}), expected)
    assert torch.equal(Task().predict(model, (batch, batch.labels)), expected)


def test_an_encoder_decoder_gets_the_labels_that_it_decodes_from():
    sizes = {"vocab_size": VOCABULARY, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    batch = padded(counting(5))
    assert torch.equal(Task().predict(model, batch), model(**batch).logits)


@pytest.mark.parametrize(
    "forward",
    [
        lambda batch: batch["x"] + batch["shift"],
        lambda x: x["x"] + x["shift"],
        lambda x, shift=0: x + shift,
        lambda x, **others: x + sum(others.values()),
        lambda **batch: {"loss": None, "logits": sum(batch.values())},
    ],
)
def test_a_dict_reaches_forward_in_the_form_that_it_takes(forward):
    model = nn.Module()
    model.forward = forward
    batch = {"x": torch.ones(2), "shift": torch.full((2,), 2.0), "y": torch.full((2,), 9.0)}
    assert Task().predict(model, batch).tolist() == [3, 3]


@dataclass(frozen=True)
class RowByRow(Language):
    def score(self, predictions, targets):
        hits = [(row.argmax(1)[:-1] == ids[1:])[ids[1:] >= 0] for row, ids in zip(predictions, targets, strict=True)]
        return {"accuracy": torch.cat(hits).float().mean()}


@dataclass(frozen=True)
class WholeOutput(RowByRow):
    def predict(self, model, batch):
        return model(**batch)

    def score(self, predictions, targets):
        assert "past_key_values" not in predictions
        return super().score(predictions["logits"], targets)


def test_a_score_that_goes_row_by_row_does_not_depend_on_the_padding():
    runs = [(RowByRow(), 2), (RowByRow(), 64), (WholeOutput(), 3)]
    found = {fit(task, {"steps": 8, "lr": 0.02, "val_batch_size": size}).metrics["val/accuracy"] for task, size in runs}
    assert len(found) == 1 and found.pop() > 0.1


def test_a_score_that_needs_one_tensor_is_told_about_the_lengths():
    class Stacked(Language):
        def score(self, predictions, targets):
            return {"accuracy": (predictions.argmax(-1) == targets).float().mean()}

    with pytest.raises(SettingError, match="differ in length.*pad_sequence"):
        fit(Stacked(), {"steps": 1, "val_batch_size": 2})


@exports_a_language_model
def test_a_language_models_program_takes_its_inputs_by_name_and_returns_a_plain_dict():
    model, other = gpt2().eval(), padded(counting(3))
    program = torch.export.load(io.BytesIO(exported_bytes(Language(), model, padded(counting(6))))).module()
    output = program(input_ids=other.input_ids, attention_mask=other.attention_mask)
    assert type(output) is dict and list(output) == ["logits"]
    torch.testing.assert_close(output["logits"], model(**other).logits)
