"""Models and optimisers that keep more than dense parameters of a fixed shape."""

import io
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from tests.trainables.small import Net, Small, assert_same, last_weights, rows, run
from trainables import Metric, SettingError, check_task, fit, load_model
from trainables.models.weights import Weights, read_weights
from trainables.storage import Location
from trainables.training import update
from trainables.training.precision import restored_flags

pytestmark = pytest.mark.filterwarnings("error::UserWarning:trainables")


@dataclass(frozen=True)
class Around(Small):
    """The usual net, behind a layer of the test's choice."""

    layer: type = nn.Identity

    def model(self, state):
        return nn.Sequential(self.layer(), Net())


class Merging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.eye(6))
        self.change, self.merged = nn.Parameter(torch.zeros(6, 6)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight += -self.change.detach() if mode else self.change.detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.merged else self.weight + self.change)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2, 6))
        self.register_buffer("first", None)

    def forward(self, x):
        if self.training:
            self.seen = torch.cat([self.seen, x[:1]])
            self.first = x[0].clone() if self.first is None else self.first
        return x - self.seen.mean(0) + (0 if self.first is None else self.first)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("coo", torch.rand(6, 6).round().to_sparse())
        with warnings.catch_warnings(action="ignore"):
            self.register_buffer("csr", torch.rand(6, 6).round().to_sparse_csr())

    def forward(self, x):
        return (self.csr @ (self.coo @ x.T)).T


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls, "unit": ("a", torch.ones(2))}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.calls += self.training
        return x * (1 + 0.1 * self.calls)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, dtype=torch.complex128))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.weight).to(x.dtype)


def quantised():
    with warnings.catch_warnings(action="ignore"):
        layer = nn.Sequential(nn.Linear(6, 6))
        layer.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return torch.ao.quantization.prepare_qat(layer)


@pytest.mark.parametrize("layer", [Merging, Growing, Graph, Counting, Spectral, quantised])
def test_unusual_state_trains_resumes_and_reloads(tmp_path, layer):
    task, settings = Around(layer=layer), {"epochs": 3, "lr": 0.05, "accumulation": 2, "rollback": 50}
    run(task, settings, tmp_path / "paused", pauses=[37], go_on=lambda: False)
    resumed, best = run(task, settings, tmp_path / "paused"), fit(task, settings)
    assert resumed.score == best.score
    best.save(tmp_path / "model.safetensors")
    loss = task.loss(load_model(task, tmp_path / "model.safetensors"), rows(21, seed=1)).item()
    assert loss == pytest.approx(best.score, rel=0.05 if layer is quantised else 1e-5)  # observers move when scored


def test_state_that_is_not_a_dense_tensor_passes_the_contract():
    assert check_task(Around(layer=lambda: nn.Sequential(Graph(), Counting()))) is None


def test_state_that_no_weight_file_can_hold_is_refused_by_name():
    class Opaque(nn.Identity):
        def get_extra_state(self):
            return io.BytesIO()

        def set_extra_state(self, state): ...

    with pytest.raises(SettingError, match=r"0\._extra_state is a BytesIO"):
        fit(Around(layer=Opaque), {"epochs": 1})


def test_a_single_precision_complex_parameter_is_named_under_fp64():
    class Single(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Parameter(torch.eye(4, dtype=torch.complex64))

        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x) @ self.mix)

    with pytest.raises(SettingError, match=r"0\.mix is still complex64"):
        fit(Around(layer=Single), {"precision": "fp64"})


def test_a_written_file_has_both_names_of_tied_weights_and_the_usual_permissions(tmp_path):
    weight = torch.rand(3, 2)
    state = {"a": weight, "b": weight, "c": weight.T, "d": weight[1:]}
    Weights(state).write(Location(str(tmp_path / "file")))
    assert_same(read_weights(Location(str(tmp_path / "file"))).tensors, state)
    (tmp_path / "other").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "other").stat().st_mode


LAYOUTS = {
    "columns": lambda: torch.randn(6, 12)[:, :6],
    "every other": lambda: torch.randn(12, 6)[::2],
    "transposed": lambda: torch.randn(6, 6).T,
}


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", {"_target_": "torch.optim.Adam", "fused": True}])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_strided_parameter_trains_like_its_contiguous_copy(tmp_path, layout, optimizer):
    def trained(change, name):
        def layer():
            linear = nn.Linear(6, 6)
            linear.weight = nn.Parameter(change(LAYOUTS[layout]()))
            return linear

        return last_weights(Around(layer=layer), {"epochs": 2, "lr": 0.02, "optimizer": optimizer}, tmp_path / name)[0]

    assert_same(trained(lambda weight: weight, "a"), trained(torch.Tensor.contiguous, "b"), tolerance=1e-5)  # rounding


def test_a_parameter_that_the_task_lays_out_anew_keeps_its_moments(tmp_path):
    class Transposing(Small):
        def after_update(self, model, progress):
            model.head.weight.data = model.head.weight.T.contiguous().T

    settings = {"epochs": 3, "lr": 0.05}
    assert_same(
        last_weights(Transposing(), settings, tmp_path / "a")[0], last_weights(Small(), settings, tmp_path / "b")[0]
    )


@dataclass(frozen=True)
class Lookup(Small):
    sparse: bool = True

    def loss(self, model, batch):
        offsets = nn.functional.embedding(batch[1], model.head.weight, sparse=self.sparse)
        return (model.body(batch[0]) - offsets).square().mean()


@pytest.mark.parametrize("more", [{}, {"optimizer": "sgd", "clip": 0.1}, {"l1": 0.01, "accumulation": 2}])
def test_sparse_gradients_train_like_dense_ones(tmp_path, more):
    sparse, dense = (
        last_weights(Lookup(sparse=flag), {"epochs": 2, "lr": 0.05} | more, tmp_path / str(flag))[0]
        for flag in (True, False)
    )
    assert_same(sparse, dense, tolerance=1e-6)  # the order of additions


@pytest.mark.parametrize(
    ("task", "optimizer", "message"),
    [(Lookup(), "RMSprop", "sparse for head.weight"), (Small(), "LBFGS", "needs a closure")],
)
def test_an_optimiser_that_cannot_take_the_model_is_refused_by_name(task, optimizer, message):
    with pytest.raises(SettingError, match=message):
        fit(task, {"optimizer": {"_target_": f"torch.optim.{optimizer}"}})


class Mixed(torch.optim.Optimizer):
    """Keeps what `load_state_dict` would refuse or change: numpy's numbers and arrays, text, and other tensor types."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "root": np.float32(1)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["root"] = np.sqrt(group["root"] + 1)
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(master=parameter.double(), counts=np.zeros(2, dtype=int), kind="plain")
                state["counts"] += state["kind"] == "plain"
                state["master"] -= parameter.grad * float(group["lr"] / group["root"] / state["counts"].sum())
                parameter.copy_(state["master"])


def test_an_optimiser_with_numpy_text_and_wider_tensors_in_its_state_resumes_exactly(tmp_path):
    settings = {"epochs": 6, "lr": 0.5, "optimizer": {"_target_": f"{__name__}:Mixed"}}
    run(Small(), settings, tmp_path / "a", pauses=[37], go_on=lambda: False)
    assert_same(last_weights(Small(), settings, tmp_path / "a")[0], last_weights(Small(), settings, tmp_path / "b")[0])


def precisions():
    backends = torch.backends
    owners = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [owner.fp32_precision for owner in owners], torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "switch",
    [
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: torch.set_float32_matmul_precision("high"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"tf32": False}])
def test_a_task_may_set_tf32_in_either_way_and_leaves_nothing_behind(switch, settings):
    before = precisions()
    fit(Around(layer=lambda: switch() or nn.Identity()), {"epochs": 1} | settings)
    assert precisions() == before


def test_tf32_that_was_set_before_the_run_stays_set():
    with restored_flags():
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        fit(Small(), {"epochs": 1, "tf32": False})
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_logged_buffer_counts_with_its_value_at_each_update_on_a_device(tmp_path, monkeypatch):
    class Logging(Small):
        def model(self, state):
            model = Net()
            model.register_buffer("updates", torch.zeros(()))
            return model

        def after_update(self, model, progress):
            model.updates += 1

        def loss(self, model, batch):
            return {"fit": super().loss(model, batch), "updates": Metric(model.updates)}

    monkeypatch.setattr(update.Ranks, "on_host", False)
    assert run(Logging(size=32), {"epochs": 1, "batch_size": 8}, tmp_path).metrics["train/updates"] == 1.5


def test_with_frozen_eval_a_recurrent_layer_has_no_dropout_but_stays_in_training_mode_for_cudnn(tmp_path):
    seen = set()

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(6, 6, num_layers=2, dropout=0.5)

        def forward(self, x):
            if torch.is_grad_enabled():
                seen.add((self.rnn.training, torch.equal(self.rnn(x)[0], self.rnn(x)[0])))
            return self.rnn(x)[0]

    run(Around(layer=Recurrent), {"epochs": 2, "freeze": "rnn", "frozen_eval": True}, tmp_path)
    assert seen == {(True, True)}
