"""The transformers models inside a task's model, as folders for `from_pretrained`."""

import contextlib
import copy
import inspect
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainables.export.configs import Kept, described_shapes, fit_config, restore_channels
from trainables.models.huggingface import is_peft_model, is_transformers_model
from trainables.models.surgery import Surgery


def outermost(model: nn.Module, skip: Iterable[str] = (), path: str = "") -> dict[str, Any]:
    """The transformers and peft models that lie in no other, by path. The model itself has the path ""."""
    if is_transformers_model(model) or is_peft_model(model):
        return {path: model}
    found: dict[str, Any] = {}
    for name, child in model.named_children():
        if (inner := f"{path}.{name}".lstrip(".")) not in skip:
            found |= outermost(child, skip, inner)
    return found


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


@contextlib.contextmanager
def replaced(model: nn.Module, path: str, module: nn.Module) -> Iterator[nn.Module]:
    """The model, for the time of the block with another module at this path."""
    if not path:
        yield module
        return
    before = model.get_submodule(path)
    model.set_submodule(path, module)
    try:
        yield model
    finally:
        model.set_submodule(path, before)


def kept_indices(cuts: Sequence[Surgery], path: str) -> Kept:
    """What successive cuts left of the model at this path, under the names that it has with no peft around it."""
    kept: dict[str, dict[int, Tensor]] = {}
    prefix = f"{path}.".lstrip(".")
    for surgery in cuts:
        for name, selections in surgery["tensors"].items():
            if not name.startswith(prefix):
                continue
            plain = name.removeprefix(prefix).removeprefix("base_model.model.").replace(".base_layer.", ".")
            dimensions = kept.setdefault(plain, {})
            for dimension, indices in selections:
                if isinstance(indices[0], list):  # a grouped convolution keeps other inputs in each group
                    continue
                earlier = dimensions.get(dimension)
                dimensions[dimension] = torch.tensor(indices) if earlier is None else earlier[indices]
    return kept


def save_pretrained(model: Any, folder: str, kept: Kept) -> list[str]:
    """Save a transformers model, with any peft adapter merged. The model is left as it is.

    Returns the tensors whose removed channels the config cannot describe. These are saved with zeros in their place.
    """
    if is_peft_model(model):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("a learned prompt cannot be merged into weights")
        model = copy.deepcopy(model).merge_and_unload()
    state = model.state_dict()
    config, shapes = fit_config(model)
    restored = restore_channels(state, shapes, kept)
    if restored and _size(shapes) >= _size(described_shapes(type(model), model.config)):
        name = min(restored)
        raise ValueError(f"its config cannot describe what was cut, such as {name} of {tuple(state[name].shape)}")
    inputs, outputs = _embeddings(model)
    if inputs is not None and outputs is not None and inputs is not outputs:
        config.tie_word_embeddings = False
    saved = copy.copy(model)
    saved.config = config
    saved.save_pretrained(folder, state_dict=state | restored, max_shard_size="2GB")  # each is copied through memory
    return sorted(restored)


def _size(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def _embeddings(model: Any) -> tuple[Any, Any]:
    """The weights that `tie_word_embeddings` would tie. A new output layer has undone that."""
    if not getattr(model.config, "tie_word_embeddings", False) or model.get_output_embeddings() is None:
        return None, None
    return getattr(model.get_input_embeddings(), "weight", None), getattr(model.get_output_embeddings(), "weight", None)


def load_pretrained(like: Any, folder: str) -> nn.Module:
    return type(base_of(like)).from_pretrained(folder, local_files_only=True)


def load_original(model: Any) -> nn.Module | None:
    """The pretrained model that this one started from, with this one's sizes; None if it is not on this machine."""
    if (folder := _folder_with(model, "config.json")) is None:
        return None
    try:
        return type(model).from_pretrained(folder, config=fit_config(model)[0], ignore_mismatched_sizes=True)
    except OSError:  # the task took only the config from there
        return None


def _folder_with(model: Any, file: str) -> str | None:
    """The local folder that the model was loaded from, if it holds this file. A hub's name could lead to a download."""
    from transformers.utils import cached_file

    try:
        found = cached_file(model.name_or_path, file, local_files_only=True) if model.name_or_path else None
    except (OSError, ValueError):
        return None
    return found and os.path.dirname(found)


def find_tokenizer(model: Any, holders: Iterable[Any]) -> Any:
    """The first of these objects' `tokenizer`; else the one stored beside the pretrained model, if there is one."""
    from transformers import AutoTokenizer

    for holder in holders:
        tokenizer = getattr(holder, "tokenizer", None)
        if inspect.ismethod(tokenizer):
            tokenizer = tokenizer()
        if isinstance(tokenizer, str | os.PathLike):
            return AutoTokenizer.from_pretrained(tokenizer, local_files_only=True, trust_remote_code=False)
        if hasattr(tokenizer, "save_pretrained"):
            return tokenizer
    model = base_of(model)
    if (folder := _folder_with(model, "tokenizer_config.json")) is None:
        return None
    stored = type(model.config).from_pretrained(folder)
    # A task that resized the vocabulary uses another tokenizer than the stored one.
    if getattr(stored, "vocab_size", None) != getattr(model.config, "vocab_size", None):
        return None
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
