"""A file gives the model's outputs at every size that it accepts."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import TensorDataset

from tests.trainables.export.quick import one_onnx_registry  # noqa: F401
from tests.trainables.export.test_deployed_files import exporter_of
from tests.trainables.huggingface import tiny
from tests.versions import exports_a_language_model
from trainables import Rows, Task
from trainables.checks.files import LeftOut, brief
from trainables.export.candidates import FORMS
from trainables.export.onnx import onnx_runtime
from trainables.export.pt2 import exported_bytes
from trainables.storage import Location


class Reader(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.embed = nn.Embedding(10, 2)
        self.head = nn.Linear(2, 2)
        self.pool = pool

    def forward(self, tokens):
        return self.head(self.pool(self.embed(tokens)))


def tokens(rows, length):
    return torch.randint(10, (rows, length), generator=torch.Generator().manual_seed(length))


@dataclass(frozen=True)
class Reading(Task):
    pool: Callable

    def data(self):
        return Rows(TensorDataset(tokens(35, 6), tokens(35, 1)[:, 0] % 2))

    def model(self, state):
        return Reader(self.pool)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def deployed(pool, folder, batch_size=1):
    exporter = exporter_of(Reading(pool), "val/loss")
    assert exporter.write(Location(str(folder)), batch_size) == (0, None)
    session = onnx_runtime().InferenceSession(str(folder / "model.onnx"))
    return exporter, session, [size if isinstance(size, int) else None for size in session.get_inputs()[0].shape]


@pytest.mark.parametrize(
    "pool",
    [
        pytest.param(lambda x: x.sum(1) if x.size(1) > 700 else x.mean(1), id="far beyond the rows"),
        pytest.param(lambda x: x.sum(1) if x.size(1) == 77 else x.mean(1), id="at one length"),
        pytest.param(lambda x: x.sum(1) if x.size(1) > 20000 else x.mean(1), id="too far to try"),
        pytest.param(lambda x: sum(x[:, place] for place in range(x.size(1))), id="a loop"),
    ],
)
def test_a_length_that_the_code_depends_on_is_fixed_in_the_onnx_file(tmp_path, pool):
    with pytest.warns(UserWarning, match="only length 6 on axis 1 of tokens"):
        assert deployed(pool, tmp_path)[2] == [None, 6]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_branch_whose_sides_agree_leaves_every_axis_free(tmp_path):
    exporter, session, shape = deployed(lambda x: x.sum(1) / x.size(1) if x.size(1) > 16 else x.mean(1), tmp_path)
    assert shape == [None, None]
    (found,) = session.run(None, {"tokens": tokens(50, 40).numpy()})
    torch.testing.assert_close(torch.from_numpy(found), exporter.build()(tokens(50, 40)))


@pytest.mark.parametrize(
    "pool",
    [
        pytest.param(lambda x: x.sum(1) if x.size(0) > 100 else x.mean(1), id="a branch"),
        pytest.param(lambda x: torch.stack([row.mean(0) for row in x]), id="a loop"),
    ],
)
def test_rows_that_the_code_depends_on_are_fixed_at_the_batch_size_and_all_are_scored(tmp_path, pool):
    with pytest.warns(UserWarning, match="only length 5 on axis 0 of tokens"):
        exporter, _, shape = deployed(pool, tmp_path, batch_size=5)
    assert shape == [5, None] and len(exporter.rows) % 5
    folder = Location(str(tmp_path))
    expected = exporter.evaluator.metrics("val", exporter.rows)["val/loss"]
    assert exporter.score(folder / "model.onnx", FORMS[0], exporter.rows) == pytest.approx(expected)
    exporter.write_quantised(folder, folder / "int8", FORMS[0], "int8")
    assert exporter.score(folder / "int8/model.onnx", FORMS[0], exporter.rows) == pytest.approx(expected, rel=0.05)


def program_of(task, model, batch, others=()):
    return torch.export.load(io.BytesIO(exported_bytes(task, model, batch, lambda: others)))


@pytest.mark.parametrize(
    "pool",
    [
        pytest.param(lambda x: x.sum(1) if x.size(1) > 16 else x.mean(1), id="long rows"),
        pytest.param(lambda x: x.sum(1) if x.size(0) == 1 else x.mean(1), id="a single row"),
        pytest.param(lambda x: -x[:, 0] if x.size(1) < 2 else x.mean(1), id="a single token"),
    ],
)
def test_a_program_refuses_the_sizes_at_which_it_is_not_the_model(pool):
    model = Reader(pool)
    program = program_of(Reading(pool), model, (tokens(4, 6), None)).module()
    accepted = []
    for shape in [(4, 6), (1, 6), (9, 6), (4, 1), (4, 12), (4, 40)]:
        try:
            found = program(tokens(*shape))
        except (AssertionError, RuntimeError):
            continue
        torch.testing.assert_close(found, model(tokens(*shape)))
        accepted.append(shape)
    assert (4, 6) in accepted and len(accepted) >= 3


def test_a_program_that_cannot_take_every_validation_batch_is_left_out():
    task = Reading(lambda x: x.sum(1) if x.size(1) > 16 else x.mean(1))
    with pytest.raises(LeftOut, match=r"not for tokens \(4, 20\)"):
        program_of(task, task.model({}), (tokens(4, 6), None), [(tokens(4, 20), None)])


def test_a_program_holds_none_of_the_rows_that_it_was_traced_on():
    task = Reading(lambda x: x.mean(1))
    assert tokens(4, 6).numpy().tobytes() not in exported_bytes(task, task.model({}), (tokens(4, 6), None))


class Wrapper(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, input_ids):
        return {"logits": self.lm(input_ids, use_cache=False).logits}


@dataclass(frozen=True)
class Generating(tiny.Language):
    use_cache: bool = True

    def predict(self, model, batch):
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0, "use_cache": self.use_cache}
        return getattr(model, "lm", model).generate(batch["input_ids"][:, :2], **options)


@pytest.mark.parametrize(("use_cache", "wrapped"), [(True, False), (False, False), (True, True)])
@exports_a_language_model
def test_where_predict_generates_the_program_holds_the_models_forward(use_cache, wrapped):
    sizes = {"vocab_size": 10, "n_positions": 16, "n_embd": 4, "n_layer": 0, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    batch = {"input_ids": tokens(4, 6), "labels": tokens(4, 6)}
    program = program_of(Generating(use_cache=use_cache), Wrapper(model) if wrapped else model, batch).module()
    torch.testing.assert_close(program(input_ids=tokens(2, 9))["logits"], model(tokens(2, 9)).logits)


def test_a_long_error_is_shortened_between_words():
    words = brief(RuntimeError("unsupported\noperator " * 100)).split()
    assert set(words) == {"RuntimeError:", "unsupported", "operator", "[...]"} and len(words) < 50
