"""How channels pass through each of torch's operations.

A rule may be wrong about an unusual use of its operation. That costs a cut and no more, since every cut is checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainables.data.batches import map_leaves, tensors_in
from trainables.pruning.channels.labels import Labels
from trainables.pruning.channels.wiring import NO_NODE, varying

PRODUCTS = ("mm", "bmm", "_grouped_mm")
PRODUCTS_WITH_BIAS = ("addmm", "baddbmm")
DISTANCES = ("mse_loss", "smooth_l1_loss", "huber_loss")
STATISTICS = ("native_layer_norm", "native_group_norm", "mean", "var", "std", *DISTANCES)
SUMS = ("sum", "nansum", "linalg_vector_norm")
REDUCTIONS = (*SUMS, "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "max", "min", "logsumexp", "prod")
SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
MOVES = (
    *("cat", "stack", "index", "index_select", "gather", "repeat", "roll", "flip"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col"),
)


def reduced_dimensions(dimensions: int | Sequence[int] | None, ndim: int) -> list[int]:
    listed = [dimensions] if isinstance(dimensions, int) else dimensions or range(ndim)
    return [dimension % ndim for dimension in listed] if ndim else []


def _along(labels: Tensor, dimension: int, ndim: int) -> Tensor:
    """A vector, laid along one dimension of a tensor."""
    return labels.reshape([-1 if index == dimension % ndim else 1 for index in range(ndim)])


def _fits(labels: Tensor, shape: torch.Size) -> bool:
    sizes = zip(reversed(labels.shape), reversed(shape), strict=False)
    return labels.ndim <= len(shape) and all(own in (1, size) for own, size in sizes)


class Rules:
    """Each rule takes its operation's arguments, and returns the labels of the result."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.wiring = labels.wiring
        self.channels = labels.channels

    def follow(self, name: str, run: Callable[..., Any], args: Sequence[Any], result: Tensor) -> Tensor | None:
        if name in PRODUCTS:
            return self.product(*args[:2])
        if name in PRODUCTS_WITH_BIAS:
            return self.meet(self.product(*args[1:3]), self.channels(args[0]))
        if name in REDUCTIONS:
            dimensions = args[2:3] if name == "linalg_vector_norm" else args[1:2]
            return self.reduction(name, result, args[0], *dimensions)
        if name in DISTANCES and not result.ndim:  # between two hidden layers, as in self-supervised losses
            self.wiring.statistics[-1] = self.meet(self.channels(args[0]), self.channels(args[1]))
            return None
        if name in SOFTMAXES:
            labels = self.channels(args[0])
            return None if labels is None else self.wiring.merge(labels, reduced_dimensions(args[1], labels.ndim))
        if name in MOVES:
            return self.move(run, *args)
        if "batch_norm" in name:
            return self.per_channel(self.channels(args[0]), result.ndim, *args[1:5])
        if name.endswith("_like") or name.startswith("new_"):
            return None
        rules: dict[str, Callable[..., Tensor | None]] = {
            "convolution": self.convolution,
            "embedding": self.embedding,
            "glu": self.glu,
            "native_group_norm": self.group_norm,
            "native_layer_norm": self.layer_norm,
            "view_as_complex": lambda x: None if (own := self.labels.read(x)) is None else own[..., 0],
            "view_as_real": lambda x: None if (own := self.labels.read(x)) is None else own[..., None],
        }
        return rules[name](*args) if name in rules else self.elementwise(name, args, result)

    def meet(self, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        """The labels of two tensors that are combined element by element."""
        if first is None or second is None:
            return second if first is None else first
        ndim = max(first.ndim, second.ndim)
        first, second = (labels[(None,) * (ndim - labels.ndim)] for labels in (first, second))
        if not varying(first) or (self.wiring.produced(second) and not self.wiring.produced(first)):
            first, second = second, first
        own = varying(first)
        other = varying(second)
        # Rotary angles, or a gain that all heads share, run along the inside of each head and stay as they are.
        shared = own and own[0] not in other and self.wiring.produced(first) and not self.wiring.produced(second)
        if own and (shared or not set(own) & set(other)):
            self.wiring.held.append((second, "its channels are shared by those of another layer"))
            return first
        self.wiring.join(first, second)
        return self.wiring.compact(torch.maximum(first, second))

    def elementwise(self, name: str, args: Sequence[Any], result: Tensor) -> Tensor | None:
        """Also the rule for pooling, padding and all else that leaves the channel dimension where it is."""
        labelled = [(x, own) for x in tensors_in(list(args)) if (own := self.labels.read(x)) is not None]
        if len(labelled) == 1 and labelled[0][0].shape == result.shape:
            return labelled[0][1]
        met = None
        for x, _ in sorted(labelled, key=lambda pair: -pair[0].numel()):
            labels = self.channels(x)
            if labels is None or _fits(labels, result.shape):
                met = self.meet(met, labels)
            else:
                self.wiring.held.append((labels, f"its channels cannot be followed through {name}"))
        return met

    def move(self, run: Callable[..., Any], source: Any, *rest: Any) -> Tensor | None:
        """An operation that only rearranges elements does the same to their labels."""
        read = self.labels.read if isinstance(source, Tensor) else self.channels

        def stand_in(x: Tensor) -> Tensor:
            labels = read(x)
            return torch.zeros(x.shape, dtype=torch.float64) if labels is None else labels.double().expand(x.shape)

        if all(self.labels.read(x) is None for x in tensors_in(source)):
            return None
        return run(map_leaves(source, stand_in), *rest).long()

    def _outputs(self, weight: Tensor, dimension: int, parts: int = 1) -> Tensor:
        """The nodes of the channels that a weight produces."""
        if (found := self.labels.axis_of(weight, dimension)) is None:
            return torch.tensor([NO_NODE])
        axis = found[0]._replace(parts=parts)
        self.wiring.add_output(axis)
        return self.wiring.axis(axis).view(parts, -1)[:, found[1]].flatten()

    def _feed(self, labels: Tensor | None, along: int, weight: Tensor, dimension: int, parts: int = 1) -> None:
        """Join the channels along one dimension of a layer's input to the slices of its weight that read them."""
        if labels is None or (found := self.labels.axis_of(weight, dimension)) is None:
            return
        axis = found[0]._replace(parts=parts)
        self.wiring.inputs.add(axis)
        nodes = self.wiring.axis(axis).view(parts, -1)[:, found[1]]
        if labels.shape[along] > 1 or not varying(labels):
            self.wiring.join(labels, _along(nodes, along, labels.ndim))

    def product(self, left: Tensor, right: Tensor) -> Tensor | None:
        if (weight := self.labels.weight(right)) is not None:
            self._feed(self.channels(left), -1, weight, -2)
            return self._outputs(weight, -1)
        if (weight := self.labels.weight(left)) is not None:
            self._feed(self.channels(right), -2, weight, -1)
            return self._outputs(weight, -2)[:, None]
        rows = self.channels(left)
        columns = self.channels(right)
        if rows is not None and columns is not None and rows.numel() == rows.shape[-1] == columns.shape[-2] > 1:
            self.wiring.join(rows.mT, columns)  # a dot product over the channels of two layers
            self.wiring.summed.append(rows)
            return None
        # Attention: all that a product sums over, such as the channels of one head, becomes one unit.
        rows = None if rows is None else self.wiring.merge(rows, [-1])
        columns = None if columns is None else self.wiring.merge(columns, [-2])
        return self.meet(rows, columns)

    def convolution(self, x: Tensor, kernel: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
        transposed = options[3]
        groups = options[5]
        labels = self.channels(x)
        weight = self.labels.weight(kernel)
        if weight is None:
            if labels is not None:
                self.wiring.held.append((labels, "the convolution that reads it computes its kernel"))
            return None
        if groups > 1 and kernel.shape[1] == 1:  # depthwise: a channel goes with its whole group
            nodes = self._outputs(weight, 0)
            grouped = self.wiring.merge(nodes.view(groups, -1), [1]).expand(groups, 1)
            self.meet(labels, _along(nodes if transposed else grouped, 1, x.ndim))
            nodes = grouped if transposed else nodes
        else:
            if transposed:
                self._feed(labels, 1, weight, 0)
                nodes = self._outputs(weight, 1, groups)
            else:
                self._feed(labels, 1, weight, 1, groups)
                nodes = self._outputs(weight, 0)
            for side in (labels, nodes):
                if groups > 1 and side is not None and side.numel() % groups == 0:
                    self.wiring.balanced.append(side.reshape(groups, -1))
        return self.per_channel(_along(nodes, 1, x.ndim), x.ndim, bias)

    def per_channel(self, labels: Tensor | None, ndim: int, *vectors: Any) -> Tensor | None:
        """Biases, gains and running statistics, which run along dimension 1."""
        for vector in vectors:
            if (own := self.channels(vector)) is not None:
                labels = self.meet(labels, _along(own, 1, ndim))
        return labels

    def embedding(self, table: Tensor, *_: Any) -> Tensor | None:
        weight = self.labels.weight(table)
        found = None if weight is None else self.labels.axis_of(weight, 1)
        return None if found is None else self.wiring.axis(found[0])[found[1]]

    def glu(self, x: Tensor, dimension: int = -1) -> Tensor | None:
        values, gates = x.chunk(2, dimension)
        return self.meet(self.channels(values), self.channels(gates))

    def reduction(self, name: str, result: Tensor, x: Tensor, dimensions: Any = None) -> Tensor | None:
        labels = None if self.labels.is_own(x) and not result.ndim else self.channels(x)
        if labels is None:
            return None
        reduced = reduced_dimensions(dimensions, x.ndim)
        mixed = [dimension for dimension in varying(labels) if dimension in reduced]
        if mixed and mixed == varying(labels) and name in (*SUMS, *STATISTICS):
            if name in SUMS:
                self.wiring.summed.append(labels)
            else:
                self.wiring.statistics[-1] = labels
                if result.ndim:  # a mean over everything belongs to the loss
                    self.wiring.normalised.append(labels)
            return None
        labels = self.wiring.merge(labels, mixed)
        return labels if result.ndim == x.ndim else labels.squeeze(reduced)

    def layer_norm(self, x: Tensor, shape: list[int], gain: Any, bias: Any, *_: Any) -> Tensor | None:
        labels = self.channels(x)
        leading = x.ndim - len(shape)
        if labels is not None and (mixed := [dimension for dimension in varying(labels) if dimension >= leading]):
            others = [dimension for dimension in varying(labels) if dimension < leading]
            if others and x.ndim > 3:  # a norm inside each head
                labels = self.wiring.merge(labels, mixed)
            else:  # tokens from several sources, such as a class token and patches, share their channels
                labels = self.wiring.statistics[-1] = self.wiring.merge(labels, others)
                self.wiring.normalised.append(labels)
        return self.meet(self.meet(labels, self.channels(gain)), self.channels(bias))

    def group_norm(self, x: Tensor, gain: Any, bias: Any, *sizes: Any) -> Tensor | None:
        labels = self.channels(x)
        channels = sizes[1]
        groups = sizes[3]
        if labels is not None and labels.numel() == channels:
            self.wiring.statistics[-1] = labels
            self.wiring.balanced.append(labels.reshape(groups, -1))
        return self.per_channel(labels, x.ndim, gain, bias)
