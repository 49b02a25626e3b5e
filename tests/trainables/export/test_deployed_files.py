"""Files of models that are called in other ways than `model(x)`."""

from dataclasses import dataclass

import pytest
import torch
import transformers
from torch import nn

from tests import toy
from tests.trainables.export.quick import one_onnx_registry  # noqa: F401
from tests.trainables.huggingface import tiny
from trainables.data.batches import tensors_in
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.export.calls import ModelCall
from trainables.export.candidates import FORMS, Exporter
from trainables.export.onnx import onnx_runtime
from trainables.export.precisions import quantise
from trainables.export.sizes import Content
from trainables.storage import Location
from trainables.training.adapting import fresh_model
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings


@dataclass(frozen=True)
class Bert(tiny.Classes):
    def model(self, state):
        config = tiny.bert_config()
        config.num_labels, config.initializer_range = 3, 0.5
        return transformers.BertForSequenceClassification(config)


class TwoParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.body(x)


@dataclass(frozen=True)
class HeadOutside(toy.Toy):
    def model(self, state):
        return TwoParts()

    def predict(self, model, batch):
        return model.head(model(batch[0]))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(self.predict(model, batch), batch[1])


def exporter_of(task, metric):
    def build():
        return fresh_model(task, {}, TrainSettings(), 0).eval()

    evaluator = Evaluator(task, build(), TrainSettings(batch_size=4), Ranks())
    return Exporter(evaluator, build, load_data(task, FoldSettings()).fold(0), metric, threads=1)


def test_an_encoder_that_works_out_its_own_loss_is_scored_from_a_file_that_takes_any_length(tmp_path):
    exporter, folder = exporter_of(Bert(), "val/loss"), Location(str(tmp_path))
    assert exporter.write(folder, batch_size=1) == (0, None)
    exporter.write_quantised(folder, folder / "int8", FORMS[0], "int8")
    losses = {}
    for name in ("model.onnx", "int8/model.onnx"):
        session, batch = onnx_runtime().InferenceSession(str(tmp_path / name)), exporter.rows.batch(0, 8)
        logits = session.run(["logits"], {key: batch[key].numpy() for key in ("input_ids", "attention_mask")})[0]
        losses[name] = nn.functional.cross_entropy(torch.from_numpy(logits), batch["labels"]).item()
        assert exporter.score(folder / name, FORMS[0], exporter.rows) == pytest.approx(losses[name], rel=1e-3)
    assert losses["model.onnx"] == pytest.approx(exporter.evaluator.metrics("val", exporter.rows)["val/loss"], rel=1e-4)
    assert losses["int8/model.onnx"] != pytest.approx(losses["model.onnx"], rel=2e-3)


@dataclass(frozen=True)
class Direct(toy.Toy):
    def predict(self, model, batch):
        return model(**batch), None


def test_a_layer_that_runs_only_with_labels_does_not_hide_the_last_one():
    class Model(TwoParts):
        def forward(self, x, labels=None):
            logits = self.head(self.body(x) if labels is None else self.noise(self.body(x)))
            return logits if labels is None else nn.functional.cross_entropy(logits, labels)

    model, x, labels, logits = Model(), torch.randn(3, 8), torch.tensor([0, 1, 1]), torch.randn(3, 2)
    model.noise = nn.Dropout()
    ModelCall(Direct(), model, {"x": x}, "forward").predict_through(lambda _: [logits])
    assert model(x, labels) == nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("BertForSequenceClassification", {"labels": (3,)}),
        ("LlamaForSequenceClassification", {"labels": (3,)}),  # picks the last token's logits
        ("GPT2ForSequenceClassification", {"labels": (3,)}),
        ("BertForQuestionAnswering", {"start_positions": (3,), "end_positions": (3,)}),  # splits them in two
        ("Gemma2ForCausalLM", {"labels": (3, 5)}),  # caps them
        ("BartForConditionalGeneration", {"labels": (3, 5)}),  # adds a bias
    ],
)
def test_a_models_own_loss_comes_from_the_files_outputs_wherever_they_arise(kind, targets):
    def build(seed):
        torch.manual_seed(seed)
        sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 8, "num_key_value_heads": 2, "decoder_layers": 1, "decoder_attention_heads": 2}
        model_class = getattr(transformers, kind)
        return model_class(model_class.config_class(**sizes, pad_token_id=0, initializer_range=0.5)).eval()

    model, in_file = build(0), build(1)
    batch = {"input_ids": torch.randint(3, 9, (3, 5))}
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = torch.randint(3, 9, (3, 5))
    labelled = batch | {name: torch.randint(2, shape) for name, shape in targets.items()}
    file = ModelCall(Direct(), in_file, batch, "forward")
    ModelCall(Direct(), model, batch, "forward").predict_through(lambda _: tensors_in(file.output))
    assert model(**labelled).loss.item() == pytest.approx(in_file(**labelled).loss.item())


def test_a_predict_that_uses_weights_beyond_forward_is_exported_whole_and_without_the_labels(tmp_path):
    exporter = exporter_of(HeadOutside(), "val/accuracy")
    assert FORMS[exporter.write(Location(str(tmp_path)), batch_size=1)[0]] == ("onnx", "predict")
    own = exporter.evaluator.readings("val", exporter.rows, ["val/accuracy"])["val/accuracy"]
    assert any(own["effects"]) and exporter.reading(Location(str(tmp_path)) / "model.onnx", FORMS[1]) == own
    x, model = torch.randn(5, 8), exporter.build()
    (found,) = onnx_runtime().InferenceSession(str(tmp_path / "model.onnx")).run(None, {"batch_0": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model.head(model(x)))


class ReluElsewhere(nn.Module):
    """The ReLU follows a pooling, or reads a tensor that a skip connection also reads."""

    def __init__(self, skips):
        super().__init__()
        self.skips, self.first, self.second = skips, nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.first(x)
        return x + self.second(x.relu()) if self.skips else self.second(nn.functional.max_pool2d(x, 2).relu())


@pytest.mark.parametrize("skips", [False, True])
def test_int8_keeps_a_relu_that_cannot_be_folded_into_its_layer(skips):
    torch.manual_seed(0)
    model, x = ReluElsewhere(skips).eval(), torch.randn(16, 1, 8, 8)
    exported = torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto
    quantised = quantise(Content(exported.SerializeToString()), "int8", lambda: [{"x": x}], threads=1)
    session = onnx_runtime().InferenceSession(quantised.content.graph)
    (found,) = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x).detach(), atol=0.04, rtol=0)
