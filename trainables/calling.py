"""Calling a model on a batch for a task that has no `predict`, and reading what comes back."""

import inspect
from collections.abc import Mapping
from typing import Any

from trainables.graphs import is_graph
from trainables.models.huggingface import is_cache, is_model_output, is_peft_model, is_transformers_model

TARGET_KEYS = ("y", "target", "targets", "label", "labels")
OTHER_TARGET_KEYS = ("start_positions", "end_positions", "next_sentence_label", "sentence_order_label")
"""Further arguments that a transformers model only computes its loss from."""


def call_model(model: Any, batch: Any) -> Any:
    """A tuple's first item is the input. A dict's entries go by name if `forward` has such arguments, else whole."""
    if isinstance(batch, tuple | list):
        batch = batch[0]
    entries = batch.to_dict() if is_graph(batch) else batch
    keywords = _keywords(model, entries) if isinstance(entries, Mapping) else {}
    if not keywords:
        return model(batch)
    if len(keywords) == 1 and not (is_transformers_model(model) or is_peft_model(model)):
        # `forward(self, x)` may also want the whole dict, and read x["x"] from it.
        try:
            return model(batch)
        except Exception:
            return logits_of(model(**keywords))
    return logits_of(model(**keywords))


def _keywords(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The entries to call the model with. There are none if `forward` needs an argument that the batch lacks."""
    if is_peft_model(model):
        model = model.get_base_model()
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # TorchScript
        return {}
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    required = {one.name for one in named if one.default is one.empty}
    if not required <= batch.keys():
        return {}
    wanted = {one.name for one in named}
    # Every transformers model has **kwargs, but only names its real inputs.
    if any(one.kind is one.VAR_KEYWORD for one in parameters) and not is_transformers_model(model):
        if named and not wanted & batch.keys():
            return {}
        wanted |= batch.keys()
    if not _decodes_from_labels(model, batch):
        wanted -= {*TARGET_KEYS, *OTHER_TARGET_KEYS} - required
    return {key: value for key, value in batch.items() if key in wanted}


def _decodes_from_labels(model: Any, batch: Mapping[str, Any]) -> bool:
    """An encoder-decoder makes its decoder's input from the label tokens, unless the batch brings one."""
    encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return encoder_decoder and "decoder_input_ids" not in batch and getattr(batch.get("labels"), "ndim", 0) > 1


def logits_of(output: Any) -> Any:
    """The `logits` of an output that has them. Any other output stays as it is, but for its loss and caches."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if is_model_output(output):
        return {key: value for key, value in without_caches(output).items() if key != "loss"}
    return output


def without_caches(output: Any) -> Any:
    """A transformers `ModelOutput` without its attention caches, which have no rows to join, save or serve."""
    if not is_model_output(output) or not any(map(is_cache, output.values())):
        return output
    return type(output)(**{key: value for key, value in output.items() if not is_cache(value)})
