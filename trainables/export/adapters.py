"""This project's LoRA adapters as a peft model, which peft can then save."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from trainables.models.huggingface import conv1d_kinds
from trainables.models.lora import Adapter, adapters
from trainables.models.patterns import inside


def detach_adapters(model: nn.Module) -> dict[str, Adapter]:
    """Take the adapters off, unmerged. Returns them by the name of the weight that each changed."""
    found = adapters(model)
    for name, adapter in found.items():
        if adapter.mask is not None:
            raise ValueError(f"{name} is pruned, and peft cannot keep its zeros")
        path, _, attribute = name.rpartition(".")
        if parametrize.is_parametrized(model.get_submodule(path), attribute):  # a shared layer has several names
            parametrize.remove_parametrizations(model.get_submodule(path), attribute, leave_parametrized=False)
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


def save_peft_model(tuned: Any, folder: Path) -> nn.Module:
    """Save the active adapter, and take it off. Returns the base."""
    active = tuned.active_adapter
    # With the default for `save_embedding_layers`, peft would contact the hub.
    tuned.save_pretrained(str(folder), selected_adapters=[active], save_embedding_layers=False)
    if active != "default":  # peft has put it in a subfolder of that name
        for file in list((folder / active).iterdir()):
            file.rename(folder / file.name)
    return tuned.get_base_model() if tuned.active_peft_config.is_prompt_learning else tuned.unload()


def _adapted_layer(model: nn.Module, weight: str) -> str:
    """The layer that peft must wrap. It takes a `MultiheadAttention` as a whole, with its `out_proj`."""
    path = weight.rpartition(".")[0]
    layer, parent = model.get_submodule(path), path.rpartition(".")[0]
    if isinstance(layer, nn.modules.conv._ConvNd) and (layer.transposed or layer.groups > 1):
        raise ValueError(f"peft has no such adapter for {path}, a grouped or transposed convolution")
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
