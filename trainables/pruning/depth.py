"""Removing whole repeated blocks, such as the layers of a transformer.

A block can go if the model without it computes what the whole model does when that block hands its input on unchanged.
That is tried on the user's model, block by block.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

from trainables.data.batches import tensors_in
from trainables.errors import SettingError
from trainables.models.huggingface import is_transformers_model
from trainables.models.layers import name_layers
from trainables.models.patterns import inside, select
from trainables.models.state import copy_model, in_mode
from trainables.models.surgery import Surgery, name_after, replay_cuts
from trainables.pruning.example import Example
from trainables.pruning.levels import Cut
from trainables.training.comparison import output_gap, tolerance_of

RANKINGS = 4
"""How often the blocks are ranked at most within one level. Neighbours that can each go often cannot both go."""
COUNTS_BLOCKS = re.compile("layer|block|depth")
"""Attributes that may describe the blocks. They only change where the model then passes the check."""


class Block(NamedTuple):
    """The child `name` of the list or sequence at the path `stack`."""

    stack: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.stack}.{self.name}".lstrip(".")


class BlockCutter:
    """`cuts` made `model` out of `uncut`, which sparsity and the patterns refer to. Cuts are checked on `example`."""

    def __init__(self, model: nn.Module, uncut: nn.Module, cuts: Sequence[Surgery], example: Example, cut: Cut) -> None:
        self.model = in_mode(model)
        self.example = example
        self.cut = cut
        self.copies = example.task.copies(model)
        self.whole: dict[str, str] = {}
        """The blocks that stay, and why."""
        repeated = [block for block in repeated_blocks(uncut) if not inside(f"{block.stack}.", self.copies)]
        paths = [block.path for block in repeated]
        wanted = set(select(paths, cut.include, "pruning.include") if cut.include else paths)
        wanted -= set(select(paths, cut.exclude, "pruning.exclude"))
        removable = self._removable(in_mode(uncut), repeated)
        stacks = {block.stack for block in removable}
        self.counted = [block.path for block in repeated if block.stack in stacks]
        self.wanted = [block.path for block in removable if block.path in wanted]
        self.cuts = list(cuts)

    def remove(self, sparsity: float, generator: Generator, examples: Sequence[Example]) -> list[Surgery]:
        """Shrink the model in place, by at least one block in all, and return what was done."""
        earlier = len(self.cuts)
        goal = max(1, math.floor(sparsity * len(self.counted) + 0.5))
        per_ranking = math.ceil((goal - self._lost()) / RANKINGS)
        while self._lost() < goal and (left := self._left()):
            harm = self._harm(left, generator, examples)
            for path in sorted(harm, key=harm.__getitem__)[: min(per_ranking, goal - self._lost())]:
                self._remove(path)
        if not self._lost():
            cause = name_layers(self.whole) or "the model has no list of repeated blocks that the patterns select"
            raise SettingError(f"No block can be removed: {cause}.", "pruning.structure", "Try pruning=channels.")
        if self._lost() < goal and self.whole:
            warnings.warn(f"Some blocks stay: {name_layers(self.whole)}.", stacklevel=1)
        return self.cuts[earlier:]

    def share_removed(self) -> float:
        """Of all blocks in the lists that can lose any."""
        return self._lost() / len(self.counted)

    def _lost(self) -> int:
        return sum(name_after(self.cuts, path) is None for path in self.counted)

    def _left(self) -> dict[str, Block]:
        """Return the blocks that may still go, by their paths in the uncut model. Every list keeps one."""
        present = {block.path: block for block in repeated_blocks(self.model)}
        paths = {path: name_after(self.cuts, path) for path in self.wanted}
        return {path: present[now] for path, now in paths.items() if now is not None and now in present}

    def _remove(self, path: str) -> None:
        if (block := self._left().get(path)) is None:
            return
        outcome = self._checked(self.model, block)
        if isinstance(outcome, str):
            self.whole[path] = outcome
            self.wanted.remove(path)
        else:
            replay_cuts(self.model, [outcome])
            self.cuts.append(outcome)

    def _harm(self, blocks: Mapping[str, Block], generator: Generator, examples: Sequence[Example]) -> dict[str, float]:
        """Score each block by the loss without it or, for `taylor`, by its weights times their gradients."""
        if self.cut.random:
            return dict(zip(blocks, torch.rand(len(blocks), generator=generator).tolist(), strict=True))
        harm = self._gradient_products(blocks, examples) if self.cut.criterion == "taylor" else {}
        if len(harm) < len(blocks):  # no gradient reaches a block that runs under `no_grad`
            for path, block in blocks.items():
                with bypassed(self.model.get_submodule(block.path)):
                    harm[path] = sum(example.mean_loss(self.model) for example in examples)
        return {path: math.inf if math.isnan(harm[path]) else harm[path] for path in blocks}

    def _gradient_products(self, blocks: Mapping[str, Block], examples: Sequence[Example]) -> dict[str, float]:
        """Sum the weights times their gradients in each block that has any."""
        products: dict[str, float] = {}
        for example in examples:
            gradients = example.gradients(self.model)
            for path, block in blocks.items():
                for name in (name for name in gradients if inside(name, [block.path])):
                    product = (gradients[name] * self.model.get_parameter(name).detach()).abs().sum()
                    products[path] = products.get(path, 0.0) + float(product)
        return products

    def _removable(self, model: nn.Module, blocks: Sequence[Block]) -> list[Block]:
        """Return the blocks that pass the check: not a stage around such blocks, nor a layer within a residual one."""
        passed = []
        for block in blocks:
            if isinstance(outcome := self._checked(model, block), str):
                self.whole[block.path] = outcome
            else:
                passed.append(block)
        passed = [block for block in passed if self._is_residual(model, block)] or passed
        return [block for block in passed if not any(inside(other.path, [block.path]) for other in passed)]

    def _is_residual(self, model: nn.Module, block: Block) -> bool:
        """Tell whether the input still gets through with the block's matrices at zero. Biases vary along one axis."""
        blank = _sharing_weights(model, besides=block)
        module = blank.get_submodule(block.path)
        outputs: list[Tensor] = []
        for weight in module.parameters():
            if weight.ndim > 1:
                weight.detach().zero_()
        module.register_forward_hook(lambda _, __, output: outputs.append(tensors_in(output)[0].clone()))
        with contextlib.suppress(Exception):  # what follows the block may refuse its output
            self.example.losses(blank)
        return any(sum(bool(one.diff(dim=axis).any()) for axis in range(one.ndim)) > 1 for one in outputs)

    def _checked(self, model: nn.Module, block: Block) -> Surgery | str:
        """Return a surgery that removes the block and passes the check, or the reason why there is none."""
        try:
            with bypassed(model.get_submodule(block.path)):
                expected = self._results(model)
        except NotBypassed as reason:
            return str(reason)
        except Exception as error:
            return f"passing it by failed with {type(error).__name__}: {error}".splitlines()[0][:160]
        faults = []
        for surgery in _surgeries(model, block, self.copies):
            smaller = _sharing_weights(model, besides=block)
            try:
                replay_cuts(smaller, [surgery])
                if output_gap(expected, self._results(smaller)) <= tolerance_of(model).outputs:
                    return surgery
                faults.append("the model does more with it than pass its input through it")
            except Exception as error:
                faults.append(f"removing it failed with {type(error).__name__}: {error}".splitlines()[0][:160])
        return faults[0]

    def _results(self, model: nn.Module) -> list[Tensor]:
        return [*self.example.predictions(model), *self.example.losses(model)]


def repeated_blocks(model: nn.Module) -> list[Block]:
    """Return the members of lists and sequences that hold a matrix, and stand beside another of their class.

    A single layer only counts in a list of nothing else, so that the layers of a plain MLP do not.
    """
    blocks = []
    for path, stack in model.named_modules():
        if not isinstance(stack, nn.ModuleList | nn.Sequential):
            continue
        kinds = [type(child) for child in stack]
        for name, child in stack.named_children():
            needed = 2 if any(True for _ in child.children()) else max(2, len(kinds))
            if kinds.count(type(child)) >= needed and any(weight.ndim > 1 for weight in child.parameters()):
                blocks.append(Block(path, name))
    return blocks


def _sharing_weights(model: nn.Module, besides: Block) -> nn.Module:
    """Copy a model cheaply: only this block's weights are its own."""
    own = set(map(id, model.get_submodule(besides.path).parameters()))
    return copy_model(model, ((weight, weight) for weight in model.parameters() if id(weight) not in own))


class NotBypassed(Exception):
    """A block's input cannot stand in for its output."""


@contextlib.contextmanager
def bypassed(block: nn.Module) -> Iterator[None]:
    """Make a block return its first input in place of its first output."""
    inputs: list[Tensor] = []
    calls = 0

    def remember(_: nn.Module, args: Any, kwargs: Any) -> None:
        inputs.append(tensors_in([args, kwargs])[0].clone())  # the block may change it in place

    def hand_on(_: nn.Module, __: Any, output: Any) -> Any:
        nonlocal calls
        calls += 1
        given = inputs.pop()
        first = output[0] if type(output) in (tuple, list) else output
        if not isinstance(first, Tensor) or first.shape != given.shape:
            raise NotBypassed("its output has another shape than its input")
        return given if first is output else type(output)([given, *output[1:]])

    with block.register_forward_pre_hook(remember, with_kwargs=True), block.register_forward_hook(hand_on):
        yield
    if not calls:
        raise NotBypassed("the model does not call it")


def _surgeries(model: nn.Module, block: Block, copies: Mapping[str, str]) -> Iterator[Surgery]:
    """Yield ways to remove the block, from the one that corrects most of what describes the blocks to the barest."""
    stacks = [block.stack]
    stacks += [own + block.stack[len(of) :] for own, of in copies.items() if inside(f"{block.stack}.", [of])]
    bare: Surgery = {"tensors": {}, "attributes": {}, "blocks": {}}
    indices: dict[str, int] = {}
    counts: dict[str, int] = {}
    configs: dict[str, Any] = {}
    for path in stacks:
        stack: Any = model.get_submodule(path)
        names = list(stack._modules)
        bare["blocks"][path] = [name for name in names if name != block.name]
        # transformers finds a layer's place in its cache by this attribute.
        for later in names[names.index(block.name) + 1 :]:
            for name, module in stack.get_submodule(later).named_modules(prefix=Block(path, later).path):
                if type(getattr(module, "layer_idx", None)) is int:
                    indices[f"{name}.layer_idx"] = module.layer_idx - 1
        holder = path.rpartition(".")[0]
        for name, value in vars(model.get_submodule(holder)).items():
            if type(value) is int and value == len(names) and COUNTS_BLOCKS.search(name):
                counts[f"{holder}.{name}".lstrip(".")] = value - 1
        configs |= _config_changes(model, path, names.index(block.name))
    guesses = [bare | {"attributes": attributes, "configs": configs} for attributes in (indices | counts, indices)]
    yield from guesses[: 2 if counts else 1]
    if indices or configs:
        yield bare


def _config_changes(model: nn.Module, stack: str, index: int) -> dict[str, dict[str, Any]]:
    """Find the change after which the config of a transformers model builds this stack with one block less.

    Returns it by the path of that model, and nothing if the stack lies in none.
    """
    holders = [(path, one) for path, one in model.named_modules() if is_transformers_model(one)]
    holder = next(((path, one) for path, one in holders if not path or inside(stack, [path])), None)
    if holder is None:
        return {}
    path, part = holder
    inner = stack.removeprefix(path).lstrip(".")
    length = len(model.get_submodule(stack)._modules)
    for changes in _shorter_configs(part.config, length, index):
        skeleton = nn.Module()
        skeleton.config = part.config
        with contextlib.suppress(Exception), torch.device("meta"):  # each architecture refuses a size in its own way
            replay_cuts(skeleton, [{"tensors": {}, "attributes": {}, "configs": {"": changes}}])
            if len(type(part)(skeleton.config).get_submodule(inner)._modules) == length - 1:
                return {path: changes}
    return {}


def _shorter_configs(config: Any, length: int, index: int, prefix: str = "") -> Iterator[dict[str, Any]]:
    """Yield changes that lower one count of this `length`, by dotted name. Lists of that length follow."""
    values = {prefix + name: value for name, value in vars(config).items() if COUNTS_BLOCKS.search(name)}
    lists = {name: list(value) for name, value in values.items() if isinstance(value, list | tuple)}
    shortened = {name: own[:index] + own[index + 1 :] for name, own in lists.items() if len(own) == length}
    for name, value in values.items():
        if type(value) is int and value == length:
            yield shortened | {name: length - 1}
    for name, depths in lists.items():
        for stage in (stage for stage, depth in enumerate(depths) if depth == length):
            yield {name: [*depths[:stage], length - 1, *depths[stage + 1 :]]}
    for name in getattr(config, "sub_configs", ()):
        if getattr(config, name, None) is not None:
            yield from _shorter_configs(getattr(config, name), length, index, f"{prefix}{name}.")
