"""Recognising the classes of transformers and peft without importing either, which takes seconds."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def _imported(module: str, name: str) -> tuple[type[Any], ...]:
    """The class, as a tuple for `isinstance`. It is empty until the module is imported: no instance exists before."""
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()


def conv1d_kinds() -> tuple[type[Any], ...]:
    """GPT-2's linear layer, whose weight has the shape (inputs, outputs)."""
    return _imported("transformers.pytorch_utils", "Conv1D")


def is_model_output(value: Any) -> bool:
    return isinstance(value, _imported("transformers.utils.generic", "ModelOutput"))


def is_cache(value: Any) -> bool:
    return isinstance(value, _imported("transformers.cache_utils", "Cache"))


def is_transformers_model(value: Any) -> bool:
    return isinstance(value, _imported("transformers.modeling_utils", "PreTrainedModel"))


def is_peft_model(value: Any) -> bool:
    return isinstance(value, _imported("peft.peft_model", "PeftModel"))


def peft_parameters(model: nn.Module) -> set[str]:
    """The names of the parameters that make up the user's own peft adapters."""
    tuned = _imported("peft.tuners.tuners_utils", "BaseTunerLayer")
    learned_prompts = [f"{path}.prompt_encoder." for path, module in model.named_modules() if is_peft_model(module)]
    holders = [
        f"{path}.{holder}."
        for path, module in model.named_modules()
        if isinstance(module, tuned)
        for holder in module.adapter_layer_names
    ]
    prefixes = tuple(prefix.lstrip(".") for prefix in holders + learned_prompts)
    return {name for name, _ in model.named_parameters(remove_duplicate=False) if name.startswith(prefixes)}
