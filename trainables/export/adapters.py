"""`adapter/`: LoRA adapters as a folder that peft loads without this project.

The manual loads an adapter on its `base/` if it has one, and otherwise on the pretrained model as `from_pretrained`
gives it. Those are the lines that check it. So the base travels with the adapter wherever the task changed it.
"""

import contextlib
import copy
import os
import re
import shutil
from collections.abc import Collection, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from torch.nn.utils import parametrize

from trainables.checks.files import FileChecks, LeftOut, differing
from trainables.errors import import_extra
from trainables.export import hf
from trainables.export.calls import quietly
from trainables.models.huggingface import conv1d_kinds, is_peft_model, is_transformers_model
from trainables.models.lora import Adapter, adapters, plain_name, rounded_weights
from trainables.models.patterns import inside
from trainables.models.weights import Weights, decode_state, read_weights, snapshot
from trainables.storage import Location
from trainables.training.adapting import adapted_model, starting_model
from trainables.training.comparison import Finding
from trainables.training.settings import TrainSettings

BASE = "base"
BOOKKEEPING = {"_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "problem_type"}
"""Entries of a config that loading and training change by themselves. Any other change makes the base travel."""


def export_adapter(checks: FileChecks, checkpoint: Weights, target: Location) -> None:
    """Write `adapter/` for `train.lora` or the task's own peft model, or `adapter/PATH/` for each of several."""
    if checkpoint.facts.get("adapting", {}).get("lora"):
        with hf.staged(checks, target, "adapter") as folder:
            import_extra("peft", "peft", "Saving an adapter")
            _save_adapter(checks, *_converted(checks, checkpoint), folder, "adapter")
        return
    model = checks.evaluator.model
    parts = hf.outermost(model, checks.evaluator.task.copies(model))
    parts = {path: part for path, part in parts.items() if is_peft_model(part)}
    for path, tuned in parts.items():
        name = "adapter" if len(parts) == 1 else f"adapter/{path}"
        with hf.staged(checks, target, name) as folder:
            _save_adapter(checks, path, copy.deepcopy(tuned), None, folder, name)


def _converted(checks: FileChecks, checkpoint: Weights) -> tuple[str, Any, nn.Module]:
    """Return the path of the part that has the adapters, that part as a peft model, and its base as it is built.

    The part is the transformers model that holds all adapters, or else the task's whole model.
    """
    task = checks.evaluator.task
    facts = checkpoint.facts
    model = adapted_model(task, checkpoint, checks.title)
    detached = detach_adapters(model)
    holders = [path for path in hf.outermost(model) if all(inside(name, [path]) for name in detached)]
    path = holders[0] if holders else ""
    settings = TrainSettings(**facts["adapting"])
    start, _ = starting_model(task, decode_state(facts["state"]), settings, facts["seed"] + 1)
    prefix = f"{path}.".lstrip(".")
    part = model.get_submodule(path)
    base = start.get_submodule(path)
    detached = {name.removeprefix(prefix): adapter for name, adapter in detached.items()}
    # The adapter must bring what a base built afresh lacks: tensors that trained, and those drawn at random.
    saved_whole = set(differing(part.state_dict(), base.state_dict()))
    if saved_whole & detached.keys():  # the base itself is random, and will be saved beside the adapter
        saved_whole = {plain_name(name).removeprefix(prefix) for name in checkpoint.tensors} & saved_whole
    return path, as_peft_model(part, detached, saved_whole), base


def _save_adapter(checks: FileChecks, path: str, tuned: Any, start: nn.Module | None, folder: Path, name: str) -> None:
    """Save the adapter with the handiest base on which it is the trained model, or raise `LeftOut`.

    `start` is the base as the task builds it, if that is known.
    """
    _save_peft_model(tuned, folder)
    trained = _unloaded(tuned)
    # A base that does not fit shows it by any error of transformers, peft or the task. The next one is tried then.
    if is_transformers_model(trained):
        original = hf.folder_with(trained, "config.json")
        if original is not None:
            with contextlib.suppress(Exception):
                finding = _check_on_original(checks, path, trained, original, folder)
                hf.record_folder(checks, name, finding, [finding.note])
                return
        with contextlib.suppress(Exception):
            finding = _save_pretrained_base(checks, path, trained, folder)
            note = original and f"Load it on its own {BASE}/, since the task's base is not {trained.name_or_path}."
            tokenizer_note = hf.add_tokenizer(checks, trained, folder / BASE, is_alone=name == "adapter")
            hf.record_folder(checks, name, finding, [note, finding.note, tokenizer_note])
            return
    elif start is not None:
        with contextlib.suppress(Exception):
            checks.record(name, hf.check_part(checks, path, _with_adapter(folder, start)))
            return
    finding = _save_base_weights(checks, path, trained, folder)
    note = f"Load it on the model as the task builds it, with the weights in its {BASE}/."
    hf.record_folder(checks, name, finding, [note])


def _check_on_original(checks: FileChecks, path: str, trained: Any, original: str, folder: Path) -> Finding:
    """Raise unless the adapter on the untouched pretrained model is the trained one.

    Configs and weights are compared too: a change may show only on longer texts, or tokens that validation lacks.
    """
    from peft.utils import ModulesToSaveWrapper

    def finish(base: Any) -> Any:
        if _settings(base.config) != _settings(trained.config):
            raise LeftOut("the task changed the base's config")
        loaded.append(_with_adapter(folder, base))
        return loaded[-1]

    loaded: list[Any] = []
    finding = hf.check_loading(checks, path, type(trained), original, finish)
    # Of a layer that the adapter brings whole, peft keeps the base's own beside it, unused.
    modules = dict(loaded[0].get_base_model().named_modules())
    brought = [name for name, module in modules.items() if isinstance(module, ModulesToSaveWrapper)]
    changed = differing(trained.state_dict(), _unloaded(loaded[0]).state_dict())
    if not all(inside(name, brought) for name in changed):
        raise LeftOut("the task changed the base's weights")
    if os.path.isdir(trained.name_or_path):
        _name_base(folder, os.path.abspath(trained.name_or_path))
    return finding


def _settings(config: Any) -> Any:
    """Return a config's entries, and those of its parts, without the bookkeeping."""
    entries = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(entries, dict):
        return entries
    return {key: _settings(value) for key, value in entries.items() if key not in BOOKKEEPING}


def _save_pretrained_base(checks: FileChecks, path: str, trained: Any, folder: Path) -> Finding:
    """Save the base for `from_pretrained`, and check the adapter on it."""
    _name_base(folder, f"./{BASE}")
    hf.save_pretrained(trained, str(folder / BASE), {})
    finding = hf.check_loading(checks, path, type(trained), str(folder / BASE), partial(_with_adapter, folder))
    # peft reads the base's path from the working directory, so no path in its config survives a move. But transformers
    # takes the base from an adapter's own folder if that has a config. An index then leads it to the weights.
    config = shutil.copy(folder / BASE / "config.json", folder)
    index = folder / "model.safetensors.index.json"
    places: dict[str, str] = {}
    for shard in (folder / BASE).glob("*.safetensors"):
        with safe_open(shard, "pt") as tensors:
            places |= dict.fromkeys(tensors.keys(), f"{BASE}/{shard.name}")
    Location(str(index)).write_json({"metadata": {}, "weight_map": places})
    try:
        hf.check_loading(checks, path, type(trained), str(folder))
    except Exception:  # transformers does not load every kind of adapter by itself
        os.remove(config)
        os.remove(index)
    return finding


def _save_base_weights(checks: FileChecks, path: str, trained: nn.Module, folder: Path) -> Finding:
    """Save the base as bare weights, which `from_pretrained` refuses, and check the adapter on them."""
    shutil.rmtree(folder / BASE, ignore_errors=True)
    _name_base(folder, f"./{BASE}")
    file = Location(str(folder / BASE / "model.safetensors"))
    Weights(snapshot(trained.state_dict())).write(file)
    trained.load_state_dict(read_weights(file).tensors)
    return hf.check_part(checks, path, _with_adapter(folder, trained))


def _name_base(folder: Path, place: str) -> None:
    config = Location(str(folder / "adapter_config.json"))
    config.write_json(config.read_json() | {"base_model_name_or_path": place}, indent=2)


def _with_adapter(folder: Path, base: nn.Module) -> Any:
    from peft import PeftModel

    with quietly():
        return PeftModel.from_pretrained(base, str(folder), local_files_only=True)


def detach_adapters(model: nn.Module) -> dict[str, Adapter]:
    """Take the adapters off, unmerged. Returns them by the name of the weight that each changed."""
    found = adapters(model)
    rounded = {name: attrgetter(name)(model).dtype for name in rounded_weights(model)}
    for name, adapter in found.items():
        if adapter.mask is not None:
            raise LeftOut(f"{name} is pruned, and peft cannot keep its zeros")
    for name in [*found, *rounded]:
        path, _, attribute = name.rpartition(".")
        if parametrize.is_parametrized(model.get_submodule(path), attribute):  # a shared layer has several names
            parametrize.remove_parametrizations(model.get_submodule(path), attribute, leave_parametrized=False)
    for name, dtype in rounded.items():
        model.get_parameter(name).data = model.get_parameter(name).data.to(dtype)
    return found


def as_peft_model(model: nn.Module, detached: Mapping[str, Adapter], saved_whole: Collection[str]) -> Any:
    """Wrap the model in peft's adapters, holding these factors. The layers of `saved_whole` go into the file too."""
    import peft

    layers = {name: _adapted_layer(model, name) for name in detached}
    targets = sorted(set(layers.values()))
    owners = {name.rpartition(".")[0] for name in saved_whole} - {""}
    owners = {one for one in owners if not any(_overlap(one, other) for other in targets)}
    first = next(iter(detached.values()))
    rank = len(first.lora_a)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=first.scale * rank,  # type: ignore[arg-type]
        # A list would also match longer names that end alike.
        target_modules="|".join(map(re.escape, targets)),
        modules_to_save=sorted(one for one in owners if not inside(one, owners)) or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(path), conv1d_kinds()) for path in targets),
    )
    tuned = peft.get_peft_model(model, config)
    for name, adapter in detached.items():
        layer: Any = model.get_submodule(layers[name])
        _set_factors(layer if name.rpartition(".")[0] == layers[name] else layer.get_base_layer().out_proj, adapter)
    return tuned


def _save_peft_model(tuned: Any, folder: Path) -> None:
    """Save the active adapter."""
    active = tuned.active_adapter
    # With the default for `save_embedding_layers`, peft would contact the hub.
    tuned.save_pretrained(str(folder), selected_adapters=[active], save_embedding_layers=False)
    if active != "default":  # peft has put it in a subfolder of that name
        for file in list((folder / active).iterdir()):
            file.rename(folder / file.name)


def _unloaded(tuned: Any) -> Any:
    """Take the adapter off, unmerged, and return the base."""
    return tuned.get_base_model() if tuned.active_peft_config.is_prompt_learning else tuned.unload()


def _adapted_layer(model: nn.Module, weight: str) -> str:
    """Name the layer that peft must wrap. It takes a `MultiheadAttention` as a whole, with its `out_proj`."""
    path = weight.rpartition(".")[0]
    layer = model.get_submodule(path)
    parent = path.rpartition(".")[0]
    if isinstance(layer, nn.modules.conv._ConvNd) and (layer.transposed or layer.groups > 1):
        raise LeftOut(f"peft has no such adapter for {path}, a grouped or transposed convolution")
    return parent if isinstance(model.get_submodule(parent), nn.MultiheadAttention) else path


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


@torch.no_grad()
def _set_factors(layer: Any, adapter: Adapter) -> None:
    if isinstance(layer.get_base_layer(), nn.Embedding):
        layer.lora_embedding_A["default"].copy_(adapter.lora_b.T)
        layer.lora_embedding_B["default"].copy_(adapter.lora_a.T)
        return
    for theirs, ours in ((layer.lora_A, adapter.lora_a), (layer.lora_B, adapter.lora_b)):
        theirs["default"].weight.copy_(ours.view_as(theirs["default"].weight))
