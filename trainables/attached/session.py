"""The one model that a run holds, and the watch that its order calls for."""

import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from trainables.attached.calls import NOT_PLAIN, is_plain
from trainables.attached.order import ORDER_FILE, Errand, Score, read_pickle
from trainables.attached.scoring import ScoringWatch
from trainables.attached.training import TrainingWatch
from trainables.attached.watch import Watch
from trainables.errors import SettingError
from trainables.own_loop import ORDER_VARIABLE, at_end
from trainables.probe.sweeps_probe import speaks

_watches: dict[tuple[int, str], Watch] = {}
"""By process and order. A function's process serves one run after another."""


class ErrandWatch(Watch):
    def __init__(self, model: nn.Module, scratch: Path, tokenizer: Any, order: Errand) -> None:
        super().__init__(model, scratch, tokenizer)
        self._order = order

    def begin(self) -> None:
        if speaks():
            with self.unnoticed():
                self.answer.result = self._order.work(self.task())
        self.end_run()


def hold(given: nn.Module, tokenizer: Any = None) -> None:
    """Carry out this run's order on a model. Attaching it again, or a part of it, or what holds it, changes nothing."""
    model = _inner(given)
    scratch = Path(os.environ[ORDER_VARIABLE])
    key = os.getpid(), str(scratch)
    if watch := _watches.get(key):
        if not (_holds(watch.model, model) or _holds(model, watch.model)):
            with watch.refusing():
                watch.give_up("trainables.attach was given a second model, and a run has one")
        return

    order = read_pickle(scratch / ORDER_FILE)
    kind: Any = {Errand: ErrandWatch, Score: ScoringWatch}.get(type(order), TrainingWatch)
    watch = _watches[key] = kind(model, scratch, tokenizer, order)
    at_end(lambda: _watches.pop(key).end() if key in _watches else None)
    with watch.refusing():
        if not is_plain(model):
            watch.give_up(NOT_PLAIN)
            return
        shapes = [weight.shape for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
        watch.begin()
        watch.tell()
        is_shared = any(isinstance(part, DistributedDataParallel) for part in given.modules())
        if is_shared and shapes != [weight.shape for weight in model.parameters()]:
            raise SettingError(
                "DistributedDataParallel was built before channels were cut, for the uncut model.",
                way_out="Call trainables.attach before the model is wrapped.",
            )


def _inner(model: nn.Module) -> nn.Module:
    """Return the model without what `torch.compile` and data parallelism have put around it."""
    if isinstance(model, DistributedDataParallel | DataParallel):
        return _inner(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _inner(compiled)


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return any(part is inner for part in outer.modules())
