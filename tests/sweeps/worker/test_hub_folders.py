"""`hf/` and `adapter/`, loaded with transformers and peft alone."""

import contextlib
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from sweeps.serving.predictor import Predictor, Served
from tests.support import read_json, sweep_inline
from tests.sweeps.results.test_lease import results, server  # noqa: F401
from tests.trainables.export.quick import short_timings, without_pt2  # noqa: F401
from tests.trainables.huggingface import tiny
from tests.versions import IS_TRANSFORMERS_4
from trainables.storage import Location

LORA = {"lora": ["c_attn"], "lora_rank": 2, "lora_alpha": 5}
NEW_HEAD = {"lora": ["query"], "lora_rank": 2}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Folders that stand for pretrained models. The BERT has a tokenizer beside it."""
    folder = tmp_path_factory.mktemp("bases")
    torch.manual_seed(0)
    tiny.gpt2().save_pretrained(folder / "gpt2")
    transformers.BertModel(tiny.bert_config()).save_pretrained(folder / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat"]
    (folder / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizer(str(folder / "vocab.txt")).save_pretrained(folder / "bert")
    return {name: str(folder / name) for name in ("gpt2", "bert")}


def sweep(folder, kind, train, *words, store=None, **fields):
    module = f"{folder.name}_task"
    shutil.copy(tiny.__file__, folder / f"{module}.py")
    train = {"steps": 6, "lr": 0.03, "batch_size": 8, **train}
    space = {"task": {"_target_": f"{module}.{kind}", **fields}, "train": train, "trials": 1, "finalists": 0}
    (folder / "space.yaml").write_text(yaml.safe_dump(space))
    return sweep_inline(folder / "space.yaml", *words, results=store)


def validation_batch(result, collate=tiny.padded):
    return collate([tiny.counting()[row] for row in np.load(result / "splits.npz")["val_0"]])


def assert_scores(result, model, stage="best", collate=tiny.padded):
    with torch.no_grad():
        loss = model.eval()(**validation_batch(result, collate)).loss.item()
    assert loss == pytest.approx(read_json(result / "summary.json")[stage]["score"], rel=1e-5)


def outcomes(result, part):
    return {name: found["outcome"] for name, found in read_json(result / part / "export.json")["checks"].items()}


def notes(result):
    return " ".join(read_json(result / "summary.json")["notes"])


def test_a_language_model_with_lora_loads_merged_as_an_adapter_and_pruned(tmp_path, bases):
    result = sweep(tmp_path, "Language", LORA, "pruning=oneshot", "pruning.sparsity=0.5", pretrained=bases["gpt2"])
    merged = transformers.AutoModelForCausalLM.from_pretrained(result / "best" / "hf")
    assert_scores(result, merged)
    assert merged.lm_head.weight is merged.transformer.wte.weight
    assert_scores(result, peft.AutoPeftModelForCausalLM.from_pretrained(result / "best" / "adapter"))
    assert all("lora_" in name for name in load_file(result / "best" / "adapter" / "adapter_model.safetensors"))
    assert not (result / "best" / "adapter" / "base").exists()
    pruned = transformers.AutoModelForCausalLM.from_pretrained(result / "pruned" / "hf")
    assert_scores(result, pruned, "pruning")
    matrices = [weight.flatten() for weight in pruned.transformer.h.parameters() if weight.ndim == 2]
    assert (torch.cat(matrices) == 0).float().mean() == 0.5
    assert outcomes(result, "best") == dict.fromkeys(["model.safetensors", "hf", "adapter"], "same")
    files = dict.fromkeys(["model.safetensors", "model.sparse.safetensors", "load.py", "hf"], "same")
    assert outcomes(result, "pruned") == files | {"model.pt2": "left_out" if IS_TRANSFORMERS_4 else "same"}
    interface, batch = read_json(result / "best" / "export.json")["interface"], validation_batch(result)
    assert [spec["name"] for spec in interface["inputs"]] == ["input_ids", "attention_mask"]
    predictor = Predictor(tiny.Language(bases["gpt2"]), Location(str(result / "best" / "model.safetensors")))
    served = Served(predictor, interface).predict(
        {spec["name"]: batch[spec["name"]].numpy() for spec in interface["inputs"]}
    )
    torch.testing.assert_close(torch.from_numpy(served), merged(**batch).logits)


@pytest.mark.parametrize(("own", "train"), [(False, {"lora": ["c_fc"]}), (True, {})])
def test_the_adapter_of_a_model_with_random_weights_brings_its_base(tmp_path, own, train, monkeypatch):
    result = sweep(tmp_path, "Language", train, own_adapter=own)
    assert "best/" not in notes(result)
    with contextlib.chdir(result / "best" / "adapter" if IS_TRANSFORMERS_4 else "."):
        assert_scores(result, transformers.AutoModelForCausalLM.from_pretrained(result / "best" / "adapter"))
    monkeypatch.chdir(result / "best" / "adapter")
    assert_scores(result, peft.AutoPeftModelForCausalLM.from_pretrained("."))
    assert_scores(result, transformers.AutoModelForCausalLM.from_pretrained(result / "best" / "hf"))


@pytest.mark.parametrize(
    ("kind", "unfreeze"), [("Classes", ["classifier"]), ("Classes", []), ("NewHead", ["classifier"])]
)
def test_a_new_head_is_in_both_folders_whether_it_trained_or_not(tmp_path, bases, kind, unfreeze):
    result = sweep(tmp_path, kind, NEW_HEAD | {"unfreeze": unfreeze}, pretrained=bases["bert"])
    auto = transformers.AutoModelForSequenceClassification
    assert_scores(result, auto.from_pretrained(result / "best" / "hf"), collate=tiny.labelled)
    tuned = peft.PeftModel.from_pretrained(
        auto.from_pretrained(bases["bert"], num_labels=3), result / "best" / "adapter"
    )
    assert_scores(result, tuned, collate=tiny.labelled)
    assert transformers.AutoTokenizer.from_pretrained(result / "best" / "hf")("cat").input_ids == [2, 5, 3]


def test_a_bf16_base_stays_in_bf16_beside_adapters_and_a_new_head(tmp_path):
    transformers.BertModel(tiny.bert_config()).bfloat16().save_pretrained(base := tmp_path / "bert")
    result = sweep(tmp_path, "Classes", NEW_HEAD | {"unfreeze": ["classifier"]}, pretrained=str(base))
    assert outcomes(result, "best") == dict.fromkeys(["model.safetensors", "hf", "adapter"], "same")
    assert {one.dtype for one in load_file(result / "best" / "model.safetensors").values()} == {torch.bfloat16}


def test_a_submodule_is_saved_alone_with_the_adapter_that_fits_it(tmp_path, bases):
    result = sweep(tmp_path, "Wrapped", NEW_HEAD | {"unfreeze": ["head"]}, pretrained=bases["bert"])
    whole, batch = tiny.Pooled(bases["bert"]).eval(), validation_batch(result, tiny.labelled)
    whole.load_state_dict(load_file(result / "best" / "model.safetensors"))
    expected = whole(batch.input_ids, batch.attention_mask)
    adapted = peft.PeftModel.from_pretrained(
        transformers.AutoModel.from_pretrained(bases["bert"]), result / "best" / "adapter"
    )
    for whole.body in (transformers.AutoModel.from_pretrained(result / "best" / "hf"), adapted):
        torch.testing.assert_close(whole(batch.input_ids, batch.attention_mask), expected)


def test_a_head_that_no_config_describes_leaves_only_an_adapter_for_the_tasks_own_model(tmp_path, bases):
    result = sweep(tmp_path, "DeepHead", NEW_HEAD | {"unfreeze": ["classifier"]}, pretrained=bases["bert"])
    assert outcomes(result, "best") == {"model.safetensors": "same", "hf": "left_out", "adapter": "same"}
    base = tiny.DeepHead(bases["bert"]).model({})
    base.num_labels = 3  # for the model's own loss, which the task does not use
    tuned = peft.PeftModel.from_pretrained(base, result / "best" / "adapter")
    assert_scores(result, tuned, collate=tiny.labelled)
    assert "on the model as the task builds it" in notes(result)
    assert "There is no best/hf/" in notes(result) and not (result / "best" / "hf").exists()


@pytest.mark.usefixtures("without_pt2")
def test_pruning_keeps_a_users_own_adapter_and_says_what_merging_it_does(tmp_path, bases):
    words = "pruning=oneshot", "pruning.sparsity=0.5"
    result = sweep(tmp_path, "Language", {}, *words, pretrained=bases["gpt2"], own_adapter=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(bases["gpt2"])
    assert_scores(result, peft.PeftModel.from_pretrained(base, result / "best" / "adapter"))
    assert_scores(result, transformers.AutoModelForCausalLM.from_pretrained(result / "pruned" / "hf"), "pruning")
    factors = [weight for name, weight in load_file(result / "pruned" / "model.safetensors").items() if "lora_" in name]
    assert len(factors) == 4 and all(weight.all() for weight in factors)
    assert "fills the zeros" in notes(result)


@pytest.mark.parametrize(
    ("kind", "sizes", "zeros"),
    [
        ("Language", {"n_inner": 32, "n_head": 2}, True),
        ("Llama", {"intermediate_size": 16, "num_attention_heads": 2}, False),
    ],
)
@pytest.mark.usefixtures("without_pt2")
def test_removed_channels_go_into_the_config_as_far_as_it_can_say_them(tmp_path, kind, sizes, zeros):
    result = sweep(tmp_path, kind, {}, "pruning=oneshot", "pruning.structure=channels", "pruning.sparsity=0.5")
    assert sizes.items() <= read_json(result / "pruned" / "hf" / "config.json").items()
    assert_scores(result, transformers.AutoModelForCausalLM.from_pretrained(result / "pruned" / "hf"), "pruning")
    assert ("hold zeros there" in notes(result)) == zeros


@pytest.mark.slow
def test_the_folders_reach_a_store_without_its_password(tmp_path, results):  # noqa: F811
    sweep(tmp_path, "Language", LORA, store=results.uri)
    stored, copy = results / results.names()[0], tmp_path / "copy"
    for name in stored.files():
        (Location(str(copy)) / name).write((stored / name).read())
    assert_scores(copy, transformers.AutoModelForCausalLM.from_pretrained(copy / "best" / "hf"))
    base = transformers.AutoModelForCausalLM.from_pretrained(copy / "best" / "adapter" / "base")
    assert_scores(copy, peft.PeftModel.from_pretrained(base, copy / "best" / "adapter"))
    assert "hush" not in (copy / "best" / "adapter" / "adapter_config.json").read_text()
    assert read_json(copy / "best" / "export.json")["checks"]["hf"]["outcome"] == "same"
