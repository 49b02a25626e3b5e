"""Removing whole channels and attention heads, with torch-pruning's dependency graph.

Only its graph and its importance are used, since its pruners keep state between instances. Each cut is tried on a
copy first: one that changes the predictions' shape or breaks the loss is left out and named.
"""

import contextlib
import copy
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.overrides import TorchFunctionMode

from trainables.data.batches import tensors_in
from trainables.errors import SettingError, import_extra
from trainables.pruning.criteria import keep_highest
from trainables.pruning.levels import Cut
from trainables.pruning.surgery import Surgery, number_elements, observed_surgery, replay_cuts
from trainables.task import Task
from trainables.training.evaluation import predict_pair
from trainables.training.patterns import inside, matches, select
from trainables.training.terms import read_terms

ROOTS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
CALLS_PER_CHANNEL = 300
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
HEAD_WIDTHS = ("all_head_size", "attn_dim", "inner_dim")


class _Attached(TorchFunctionMode):
    """The graph is read from autograd, where a detached input would hide that two layers must stay the same width."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.detach, torch.detach) else func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _bounded(calls: int) -> Iterator[None]:
    """Torch-Pruning loops for ever on some splits of a tensor. Calls are counted, so that all ranks give up alike."""
    left = itertools.count(calls, -1)

    def count(*_: Any) -> None:
        if next(left) < 0:
            raise RecursionError("torch-pruning found no end to this layer's dependencies")

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(before)


def _width(module: nn.Module) -> int:
    return next(
        getattr(module, name) for name in ("out_features", "out_channels", "embed_dim") if hasattr(module, name)
    )


@dataclass(frozen=True)
class ChannelCutter:
    """`batch` is an example on the CPU. `uncut` is the model at its full size, which sparsity refers to."""

    task: Task
    batch: Any
    uncut: nn.Module
    cut: Cut
    generator: Generator

    def remove(self, model: nn.Module, sparsity: float) -> tuple[list[Surgery], float]:
        """Shrink the model in place. Returns what was done, and the share of hidden channels that is now gone."""
        copies = self.task.copies(model)
        names = [name for name, m in model.named_modules() if isinstance(m, ROOTS) and not inside(f"{name}.", copies)]
        allowed = set(select(names, self.cut.include, "pruning.include") if self.cut.include else names)
        allowed -= set(select(names, self.cut.exclude, "pruning.exclude"))
        shapes, cause = self._shapes(model.eval()), ""
        cuts, broken, done, shrunken = [], [], set(), False
        for name in (name for name in names if name in allowed and name not in done):
            try:
                surgery, members = self._plan(model, name, max(1 - sparsity, self.cut.floor))
                done |= members
                shrunken |= _width(model.get_submodule(name)) < _width(self.uncut.get_submodule(name))
                if surgery is None or any(matches(one, pattern) for one in members for pattern in self.cut.exclude):
                    continue
                trial = copy.deepcopy(model)
                replay_cuts(trial, [surgery])
                if [leaf.shape for leaf in self._predictions(trial)] != shapes:
                    allowed -= members  # an output layer
                    continue
                self._shapes(trial)
            except SettingError:
                raise
            except Exception as error:
                cause = cause or f"{type(error).__name__}: {error}".splitlines()[0][:120]
                broken.append(name)
                continue
            replay_cuts(model, [surgery])
            cuts.append(surgery)
        if not cuts and not shrunken:
            cause = f"cutting {', '.join(broken[:5])} failed ({cause})" if broken else "no hidden layer would lose one"
            raise SettingError(f"No channel can be removed at sparsity {sparsity:g}: {cause}. Try pruning=imp instead.")
        if broken:
            warnings.warn(f"The layers {', '.join(broken)} stay whole, as cutting them failed ({cause}).", stacklevel=1)
        left, whole = (sum(_width(one.get_submodule(name)) for name in allowed) for one in (model, self.uncut))
        return cuts, 1 - left / whole

    @torch.no_grad()
    def _predictions(self, model: nn.Module) -> list[Tensor]:
        return tensors_in(predict_pair(self.task, model, self.batch)[0])

    def _shapes(self, model: nn.Module) -> list[torch.Size]:
        self.task.loss(model, self.batch)
        return [leaf.shape for leaf in self._predictions(model)]

    def _graph(self, model: nn.Module) -> Any:
        def outputs(model: nn.Module, _: Any) -> list[Tensor]:
            with _Attached():
                # One pass, since a layer that runs twice is taken for a recurrent one and left out of the graph.
                terms = read_terms(self.task.loss(model, self.batch), torch.device("cpu"))
            return [term.value for term in terms.values() if term.value.requires_grad]

        def predictions(model: nn.Module, _: Any) -> list[Tensor]:
            with _Attached():
                return tensors_in(predict_pair(self.task, model, self.batch)[0])

        copies = self.task.copies(model)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not inside(name, copies))
        pruning = import_extra("torch_pruning", "channels", "pruning.structure=channels")
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            graphs = [
                pruning.DependencyGraph().build_dependency(model, torch.zeros(1), forward_fn=forward, verbose=False)
                for forward in (predictions, outputs)
            ]
        return max(graphs, key=lambda graph: sum(module in graph.module2node for module in model.modules()))

    def _plan(self, model: nn.Module, name: str, share: float) -> tuple[Surgery | None, set[str]]:
        """The cut of the layer's output channels, and the layers that share those channels."""
        work = copy.deepcopy(model)
        graph, root = self._graph(work), work.get_submodule(name)
        if root not in graph.module2node:
            return None, {name}
        handler, width = graph.get_pruner_of_module(root).prune_out_channels, _width(root)
        with _bounded(CALLS_PER_CHANNEL * width * len(graph.module2node)):
            group = graph.get_pruning_group(root, handler, list(range(width)))
        outs = {dep.target.module for dep, _ in group if graph.is_out_channel_pruning_fn(dep.handler)}
        ins = {dep.target.module for dep, _ in group if graph.is_in_channel_pruning_fn(dep.handler)}
        members = {path for path, module in work.named_modules() if module in outs and isinstance(module, ROOTS)}
        pruning = import_extra("torch_pruning", "channels", "pruning.structure=channels")
        scores = pruning.importance.GroupMagnitudeImportance(p=2)(group)
        if self.cut.random or scores is None:
            scores = torch.rand(width, generator=self.generator)
        attention = [module for module in work.modules() if _loses_heads(module, outs, ins)]
        units = _units(root, attention, outs)
        whole = _width(self.uncut.get_submodule(name)) // (width // len(units[0]))
        count = max(1, math.ceil(whole * share - 0.5))
        if count >= len(units[0]):
            return None, members
        dropped = [band[~keep_highest(scores[band].sum(dim=1), count)] for band in units]
        number_elements(work)
        graph.get_pruning_group(root, handler, sorted(torch.cat(dropped).flatten().tolist())).prune()
        for module in attention:
            _set_heads(module, model.get_submodule(_path(work, module)), count / len(units[0]))
        return observed_surgery(model, work, self.task.copies(model)), members


def _path(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, other in model.named_modules() if other is module)


def _heads(module: nn.Module) -> int | None:
    return next((getattr(module, name) for name in HEAD_COUNTS if type(getattr(module, name, None)) is int), None)


def _loses_heads(module: nn.Module, outs: set[Any], ins: set[Any]) -> bool:
    """Whether these channels are the module's heads: the outputs of its query projection, and not its inputs."""
    if isinstance(module, nn.MultiheadAttention):
        return module in outs
    first = next((child for child in module.children() if isinstance(child, nn.Linear)), None)
    return _heads(module) is not None and first in outs and first not in ins


def _units(root: nn.Module, attention: list[nn.Module], outs: set[Any]) -> list[Tensor]:
    """Bands of (units, channels per unit). A unit goes whole, and every band loses the same number of them."""
    channels = torch.arange(_width(root))
    if attention:
        fused = isinstance(root, nn.Linear) and sum(child in outs for child in attention[0].children()) == 1
        parts = 3 if fused and root in attention[0].children() else 1  # queries, keys and values in one layer
        return [channels.view(parts, _heads(attention[0]) or 1, -1).transpose(0, 1).flatten(1)]
    groups = [module.num_groups for module in outs if isinstance(module, nn.GroupNorm)]
    return list(channels.view(math.lcm(1, *groups), -1, 1))


def _set_heads(module: nn.Module, before: nn.Module, share: float) -> None:
    for name in (*HEAD_COUNTS, *HEAD_WIDTHS):
        if type(getattr(before, name, None)) is int:
            setattr(module, name, round(getattr(before, name) * share))
    if isinstance(module, nn.MultiheadAttention):
        module.head_dim = module.embed_dim // module.num_heads
