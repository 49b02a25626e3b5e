"""The kinds of layer that multiply their input by a weight."""

import re
from collections.abc import Mapping

from torch import nn

from trainables.models.huggingface import conv1d_kinds

MOST_NAMES = 8


def layer_kinds() -> tuple[type[nn.Module], ...]:
    stock = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
    return (*stock, *conv1d_kinds())


def inputs_first(layer: nn.Module) -> bool:
    """Whether the layer's weight is (inputs, outputs, ...). Most are the other way round."""
    return isinstance(layer, conv1d_kinds()) or (isinstance(layer, nn.modules.conv._ConvNd) and layer.transposed)


def owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a tensor or an attribute, and the name that it has there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def layer_of(model: nn.Module, name: str) -> nn.Module:
    """The module whose weight this is, also from under a parametrization."""
    holder, found, _ = f".{name}".rpartition(".parametrizations.")
    return model.get_submodule(holder.removeprefix(".")) if found else owner(model, name)[0]


def is_layer_weight(model: nn.Module, name: str) -> bool:
    """Also `weight_ih_l0`, `weight_v` and `parametrizations.weight.original`, but no tensor of a parametrization."""
    return isinstance(layer_of(model, name), layer_kinds()) and bool(re.search(r"weight(\w*|\w*\.original\d*)$", name))


def layer_name(name: str) -> str:
    """The layer that a weight belongs to, also from under a parametrization. A bare parameter stands for itself."""
    path, _, attribute = f".{name}".rpartition(".")
    if ".parametrizations." in path:
        path = path.rpartition(".parametrizations.")[0]
    elif "weight" not in attribute:
        return name
    return path.removeprefix(".") or name


def name_layers(reasons: Mapping[str, str]) -> str:
    """The layers of each reason, for a note. In a long list, a `*` stands for the numbers in their names."""
    texts = []
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name, own in reasons.items() if own == reason]
        if len(names) > MOST_NAMES:
            names = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names))
        texts.append(f"{', '.join(names)} ({reason})")
    return "; ".join(texts)
