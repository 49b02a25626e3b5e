"""From the units that go to a surgery: the slices that each tensor keeps, and the sizes that modules must be told."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables.models.huggingface import conv1d_kinds
from trainables.models.layers import layer_kinds
from trainables.models.surgery import Surgery, named_tensors
from trainables.pruning.channels.wiring import Axis, Wiring, varying

KNOWN_SIZES = {
    *("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads", "num_key_value_heads", "num_kv_heads"),
    *("all_head_size", "attn_dim", "inner_dim", "split_size", "intermediate_size"),
    *("num_features", "num_channels", "normalized_shape", "embedding_dim", "num_parameters"),
}
"""Attributes that count channels or heads wherever they appear. Any other changes only if the model fails without."""
NEVER_SIZES = re.compile(r"(?<!all_)head_(dim|size)|(dim|d)_(head|k|v|kv)$|idx|index|kernel|stride|padding|dilation|^_")
MOST_GUESSES = 16


class Resizing:
    """`dropped` says for each unit whether it goes. `aliases` comes from `tensor_aliases`."""

    def __init__(self, model: nn.Module, wiring: Wiring, aliases: Mapping[str, str], dropped: Tensor) -> None:
        self.model = model
        self.wiring = wiring
        self.dropped = dropped
        kept: dict[str, dict[int, Any]] = {}
        for axis, nodes in wiring.nodes.items():
            if dropped[wiring.units(nodes)].any():
                kept.setdefault(axis.name, {}).update([self._kept(axis, wiring.units(nodes))])
        # A grouped convolution's columns are chosen first, while its groups still have all their rows.
        self.tensors = {
            name: [list(selection) for selection in sorted(kept[source].items(), reverse=True)]
            for name, source in aliases.items()
            if source in kept
        }
        self._shapes = {name: list(tensor.shape) for name, tensor in named_tensors(model).items()}
        for name, selections in self.tensors.items():
            for dimension, indices in selections:
                self._shapes[name][dimension] = torch.tensor(indices).shape[-1]
        self._certain: dict[str, Any] = {}
        self._possible: dict[str, Any] = {}
        for path, module in model.named_modules():
            self._find_sizes(path, module)

    def _kept(self, axis: Axis, units: Tensor) -> tuple[int, Any]:
        gone = self.dropped[units]
        if axis.dimension is not None:
            kept = [(~part).nonzero().flatten().tolist() for part in gone.chunk(axis.parts)]
            return axis.dimension, kept if axis.parts > 1 else kept[0]
        # A table or a gain loses slices along the dimension on which each slice holds one channel.
        labels = torch.where(gone, units, 0).view(self.wiring.shapes[axis.name])
        choices = []
        for dimension in range(labels.ndim):
            slices = labels.movedim(dimension, 0).reshape(labels.shape[dimension], -1)
            highest = slices.amax(dim=1, keepdim=True)
            mixed = bool(((slices != highest) & (slices != 0)).any())
            kept = (highest.flatten() == 0).nonzero().flatten().tolist()
            choices.append((mixed, -len(kept) / len(slices), dimension, kept))
        return min(choices)[2:]

    def _find_sizes(self, path: str, module: nn.Module) -> None:
        prefix = f"{path}." if path else ""
        shapes = {name: self._shapes[prefix + name] for name, _ in module.named_parameters(recurse=False)}
        exact = _layer_sizes(module, shapes)
        self._certain |= {prefix + name: size for name, size in exact.items() if size != getattr(module, name)}
        if type(module) in layer_kinds():
            return
        near = self._changed_lengths(path, module)
        changes = self._changed_parameters(path, module.named_parameters(remove_duplicate=False)) | near
        for name, value in vars(module).items():
            lengths = value if isinstance(value, tuple) else (value,)
            if name in exact or NEVER_SIZES.search(name) or not all(type(length) is int for length in lengths):
                continue
            if changes.keys() & lengths:
                new = tuple(changes.get(length, length) for length in lengths)
                sizes = self._certain if name in KNOWN_SIZES and near.keys() & lengths else self._possible
                sizes[prefix + name] = new if isinstance(value, tuple) else new[0]

    def _changed_parameters(self, path: str, parameters: Iterable[tuple[str, Tensor]]) -> dict[int, int]:
        shapes = [(tensor.shape, self._shapes[f"{path}.{name}".lstrip(".")]) for name, tensor in parameters]
        return {old: new for before, after in shapes for old, new in zip(before, after, strict=True) if new != old}

    def _changed_lengths(self, path: str, module: nn.Module) -> dict[int, int]:
        """The old and new lengths of the dimensions that the module's own code sees, and of those of its layers."""
        near = [item for item in module.named_parameters(remove_duplicate=False) if item[0].count(".") <= 1]
        lengths = list(self._changed_parameters(path, near).items())
        for labels in self.wiring.seen.get(path, []):
            gone = self.dropped[self.wiring.units(labels)]
            for dimension in varying(labels):
                slices = gone.movedim(dimension, 0).reshape(gone.shape[dimension], -1)
                lengths.append((len(slices), int((~slices.all(dim=1)).sum())))
        return {old: new for old, new in lengths if 0 < new < old}

    def guesses(self, first: Collection[str]) -> Iterator[set[str]]:
        """Sets of further attributes that might be sizes too, the smallest first."""
        names = sorted({name.rpartition(".")[2] for name in self._possible})
        subsets = (set(some) for count in range(len(names) + 1) for some in itertools.combinations(names, count))
        earlier = set(first) & set(names)
        yield earlier
        yield from itertools.islice((subset for subset in subsets if subset != earlier), MOST_GUESSES)

    def surgery(self, guess: Collection[str], copies: Mapping[str, str]) -> Surgery:
        guessed = {name: size for name, size in self._possible.items() if name.rpartition(".")[2] in guess}
        attributes = self._certain | guessed
        for trailing, source in copies.items():
            own = {
                name.removeprefix(source): size for name, size in attributes.items() if name.startswith(f"{source}.")
            }
            attributes |= {trailing + name: size for name, size in own.items()}
        return {"tensors": self.tensors, "attributes": attributes}


def _layer_sizes(layer: nn.Module, shapes: Mapping[str, list[int]]) -> dict[str, Any]:
    """The attributes of a stock layer whose parameters have these shapes."""
    if isinstance(layer, nn.MultiheadAttention):
        if "in_proj_weight" in shapes:
            width = keys = values = shapes["in_proj_weight"][1]
        else:
            width, keys, values = (shapes[f"{part}_proj_weight"][1] for part in "qkv")
        return {"embed_dim": width, "kdim": keys, "vdim": values, "num_heads": width // layer.head_dim}
    if isinstance(layer, nn.RNNBase) and "weight_hh_l0" in shapes:
        (rows, state) = shapes["weight_hh_l0"]
        inputs = shapes["weight_ih_l0"][1]
        hidden = rows * layer.hidden_size // len(layer.get_parameter("weight_hh_l0"))
        return {"input_size": inputs, "hidden_size": hidden, "proj_size": state if layer.proj_size else 0}
    if isinstance(layer, nn.RNNCellBase) and "weight_hh" in shapes:
        return {"input_size": shapes["weight_ih"][1], "hidden_size": shapes["weight_hh"][1]}
    if (shape := shapes.get("weight")) is None:
        return {}
    if isinstance(layer, nn.Linear):
        return {"out_features": shape[0], "in_features": shape[1]}
    if isinstance(layer, conv1d_kinds()):
        return {"nx": shape[0], "nf": shape[1]}
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return {"normalized_shape": tuple(shape)}
    if isinstance(layer, nn.modules.conv._ConvNd):
        depthwise = layer.groups > 1 and layer.weight.shape[1] == 1
        groups = layer.groups * shape[0] // len(layer.weight) if depthwise else layer.groups
        first, second = ("in_channels", "out_channels") if layer.transposed else ("out_channels", "in_channels")
        return {first: shape[0], second: shape[1] * groups, "groups": groups}
    return {}
