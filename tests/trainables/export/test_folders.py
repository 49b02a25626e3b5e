"""`hf/` and `adapter/` for tasks that change their pretrained model, loaded with the manual's own lines."""

import contextlib
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.support import read_json
from tests.trainables.huggingface import tiny
from tests.versions import IS_TRANSFORMERS_4
from trainables import fit
from trainables.checks.files import FileChecks
from trainables.export.adapters import export_adapter
from trainables.export.hf import export_pretrained
from trainables.models.weights import read_weights
from trainables.storage import Location

LONG_TEXT = torch.arange(48)[None] % 30


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A pretrained model, some of whose 30 tokens the tasks' rows never hold."""
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=30, num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.2, **sizes
    )
    transformers.MistralForCausalLM(config).save_pretrained(folder)
    return str(folder)


@dataclass(frozen=True)
class Changing(tiny.Language):
    load: Callable = AutoModelForCausalLM.from_pretrained

    def model(self, state):
        return self.load(self.pretrained)


def export(folder, base, load, **train):
    """Returns the trained model, and the checks of the folders that are then in `folder/best`."""
    train = {"steps": 3, "lr": 0.03, "batch_size": 8, "lora": ["q_proj"], "lora_rank": 2, **train}
    with warnings.catch_warnings(action="ignore"):
        best = fit(Changing(base, load=load), train, folder=folder / "run")
        checks = FileChecks(best._evaluator, best.data["val"], best.metrics, "val/loss", "best")
        (checkpoint,) = (folder / "run").glob("best-*")
        export_pretrained(checks, best._weights, Location(str(folder / "best")))
        export_adapter(checks, read_weights(Location(str(checkpoint))), Location(str(folder / "best")))
    return best.model, checks.findings


def as_the_manual_shows(adapter, pretrained):
    source = adapter / "base" if (adapter / "base").exists() else pretrained
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), adapter)


def assert_same_logits(loaded, trained):
    # Merging an adapter changes the order of additions.
    torch.testing.assert_close(loaded(LONG_TEXT).logits, trained(LONG_TEXT).logits, atol=1e-4, rtol=1e-4)


def with_options(**options):
    return lambda base: AutoModelForCausalLM.from_pretrained(base, **options)


def with_more_tokens(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(34, mean_resizing=False)
    return model


def with_a_nudged_rare_token(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.get_input_embeddings().weight.data[29] *= 1.001
    return model


STRETCHED = with_options(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0})
if IS_TRANSFORMERS_4:
    STRETCHED = with_options(rope_theta=100.0)


@pytest.mark.parametrize(
    ("load", "train"),
    [
        pytest.param(STRETCHED, {}, id="rope"),
        pytest.param(STRETCHED, {"precision": "bf16"}, id="rope in bf16"),
        pytest.param(with_options(sliding_window=20), {}, id="a window longer than any row"),
        pytest.param(with_more_tokens, {"unfreeze": ["embed_tokens"]}, id="new tokens that train"),
        pytest.param(with_more_tokens, {}, id="new tokens that do not"),
        pytest.param(with_a_nudged_rare_token, {}, id="a weight that validation does not show"),
    ],
)
def test_a_changed_base_travels_with_its_adapter_wherever_the_folder_is_moved(tmp_path, base, load, train):
    trained, findings = export(tmp_path, base, load, **train)
    moved = tmp_path / "elsewhere"
    shutil.move(tmp_path / "best", moved)
    assert findings["adapter"].outcome == "same" and "its own base/" in findings["adapter"].note
    assert_same_logits(as_the_manual_shows(moved / "adapter", base), trained)
    with contextlib.chdir(moved / "adapter" if IS_TRANSFORMERS_4 else "."):  # 4 looks for ./base where it runs
        assert_same_logits(AutoModelForCausalLM.from_pretrained(moved / "adapter"), trained)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(moved / "hf"), trained)
    assert read_json(moved / "adapter" / "adapter_config.json")["base_model_name_or_path"] == "./base"


@pytest.mark.parametrize("train", [{}, {"precision": "bf16"}, {"unfreeze": ["norm"]}])
def test_an_unchanged_base_stays_at_home_and_is_found_from_any_directory(tmp_path, base, train, monkeypatch):
    monkeypatch.chdir(base)
    trained, findings = export(tmp_path, ".", with_options(use_cache=False), **train)
    monkeypatch.chdir(tmp_path)
    adapter = tmp_path / "best" / "adapter"
    assert not (adapter / "base").exists() and findings["adapter"].note is None
    assert_same_logits(as_the_manual_shows(adapter, base), trained)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), trained)


def test_the_folders_of_a_base_in_half_precision_give_its_outputs(tmp_path, base):
    half = tmp_path / "half"
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(half)
    trained, findings = export(tmp_path, str(half), with_options(), unfreeze=["norm"])
    trained_too, findings_too = export(tmp_path / "frozen", str(half), with_options())
    assert {one.outcome for one in [*findings.values(), *findings_too.values()]} == {"same"}
    # transformers 4 would load the original in fp32, so there the base travels.
    assert (tmp_path / "frozen" / "best" / "adapter" / "base").exists() == IS_TRANSFORMERS_4
    for model, best in ((trained, tmp_path / "best"), (trained_too, tmp_path / "frozen" / "best")):
        for loaded in (as_the_manual_shows(best / "adapter", half), AutoModelForCausalLM.from_pretrained(best / "hf")):
            expected = model(LONG_TEXT).logits.float()
            assert (loaded(LONG_TEXT).logits - expected).norm() < 0.03 * expected.norm()  # bf16 has 8 bits


def with_a_hook(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.model.norm.register_forward_hook(lambda _module, _args, output: 1.01 * output)
    return model


def test_a_change_that_no_config_holds_is_not_hidden_by_half_precision(tmp_path, base):
    trained, findings = export(tmp_path, base, with_a_hook, precision="bf16")
    adapter = tmp_path / "best" / "adapter"
    assert findings["hf"].outcome == "left_out" and not (tmp_path / "best" / "hf").exists()
    with pytest.raises(ValueError, match="Unrecognized model"):
        as_the_manual_shows(adapter, base)
    own = with_a_hook(base)
    own.load_state_dict(read_weights(Location(str(adapter / "base" / "model.safetensors"))).tensors)
    assert_same_logits(peft.PeftModel.from_pretrained(own, adapter), trained)


class OwnLoss(transformers.MistralForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        output = super().forward(input_ids, attention_mask=attention_mask, labels=labels)
        return type(output)(loss=None if labels is None else 2 * output.loss, logits=output.logits)


class Sharpened(transformers.MistralForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        output = super().forward(input_ids, attention_mask=attention_mask, labels=labels)
        return type(output)(loss=output.loss, logits=2 * output.logits)


def test_a_subclass_gets_a_folder_only_if_transformers_own_class_gives_its_outputs(tmp_path, base):
    trained, findings = export(tmp_path / "loss", base, OwnLoss.from_pretrained)
    assert findings["hf"].note is None
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "loss" / "best" / "hf"), trained)
    _, findings = export(tmp_path / "logits", base, Sharpened.from_pretrained)
    assert "as MistralForCausalLM" in findings["hf"].note and not (tmp_path / "logits" / "best" / "hf").exists()
