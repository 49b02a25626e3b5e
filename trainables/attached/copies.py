"""What the script keeps beside its model: a moving average, which follows it, and a teacher, which does not.

A level replaces the weights that the script gave its model. An average of them must start from the level's too, and a
teacher must stay as the script made it. Which of the two a copy is only shows once the model trains.
"""

import gc
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from trainables.attached.calls import Family, is_plain, looks_alike
from trainables.attached.loading import overwrite
from trainables.errors import SettingError

SAMPLED_WEIGHTS = 1024
HARMLESS_SHARE = 0.01
"""Of the replaced weights, in an average that is validated."""
NEW_SHARE = 0.1
"""Of the kept weights' mean magnitude. A pruned weight that only one update has moved is far smaller."""


class Copies:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first_glances: dict[int, tuple[nn.Module, bytes]] = {}  # by copy, as training began
        self._outdated: dict[int, tuple[nn.Module, bytes]] = {}  # the copies of weights that the level has replaced
        self._replaced: list[tuple[str, Tensor, Tensor]] = []  # a name, some pruned places, and what stood there
        self._samples: dict[str, tuple[Tensor, Tensor]] = {}  # by pruned tensor, some places and which are kept
        self._trained: dict[str, Tensor] = {}  # what stood there when training last paused

    def replace_weights(self, family: Family, tensors: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> None:
        """Give the model a level's first weights, and note what still holds those that it had."""
        own = family.glance(self._model)
        if pruned := [name for name, kept in masks.items() if family.shapes.get(name) == kept.shape and not kept.all()]:
            name = max(pruned, key=lambda name: masks[name].numel())
            places = (~masks[name]).flatten().nonzero()[:SAMPLED_WEIGHTS, 0].cpu()
            self._replaced.append((name, places, _at(family.state_of(self._model)[name], places)))
        for name in set(pruned) - self._samples.keys():
            places = torch.linspace(0, masks[name].numel() - 1, SAMPLED_WEIGHTS, dtype=torch.float64).long()
            kept = masks[name].flatten().cpu()[places]
            if kept.any() and not kept.all():
                self._samples[name] = places, kept
        overwrite(self._model, tensors)
        if family.glance(self._model) != own:
            self._outdated |= {id(copy): (copy, own) for copy in self._find() if family.glance(copy) == own}

    def note_start(self, family: Family) -> None:
        """Note each copy as it is before the first update, whether it has been called or not."""
        self._first_glances = {id(copy): (copy, family.glance(copy)) for copy in self._find()}

    def is_unchanged(self, copy: nn.Module, glance: bytes) -> bool:
        """Tell whether a copy is as it was before the first update."""
        return id(copy) in self._first_glances and self._first_glances[id(copy)][1] == glance

    def is_new(self, copy: nn.Module) -> bool:
        """Tell whether the script has made a copy since the first update."""
        return id(copy) not in self._first_glances

    def restart_averages(self, family: Family) -> None:
        """Give the model's weights to each copy of the replaced ones that has begun to follow the model."""
        for key, (copy, glance) in list(self._outdated.items()):
            if family.glance(copy) != glance:
                overwrite(copy, family.state_of(self._model))
                del self._outdated[key]

    def refuse_outdated_average(self, state: Mapping[str, Tensor]) -> None:
        """Refuse weights that hold a share of the replaced ones, where the level's have always been zero."""
        for name, places, replaced in self._replaced:
            found = _at(state[name], places)
            share = found.dot(replaced) / replaced.dot(replaced)
            if share > HARMLESS_SHARE and torch.cosine_similarity(found, replaced, dim=0) > 0.99:
                raise SettingError(
                    f"The script validates an average that began with its own {name}, and not with the level's.",
                    way_out="Initialise or load the weights, then call trainables.attach, and then begin the average.",
                )

    def note_trained(self, state: Mapping[str, Tensor]) -> None:
        """Note the model's weights as a stretch of training has left them."""
        self._trained = {name: _at(state[name], places) for name, (places, _) in self._samples.items()}

    def refuse_new_weights(self, state: Mapping[str, Tensor]) -> None:
        """Refuse weights that were drawn anew since then: they fill each layer's zeros, and the others have changed."""
        pairs = []
        for name, trained in self._trained.items():
            places, kept = self._samples[name]
            found = _at(state[name], places)
            if found[~kept].abs().mean() <= NEW_SHARE * found[kept].abs().mean():
                return
            pairs.append(torch.stack([found, trained])[:, kept])
        if not pairs:
            return
        now, before = torch.cat(pairs, dim=1)
        if torch.cosine_similarity(now, before, dim=0) < 0.99:
            raise SettingError(
                "The script initialises the model again in mid-run, as for another fold or repeat, so a level would "
                "not train the previous level's weights.",
                way_out="Let one run of the script train the model once.",
            )

    def _find(self) -> list[nn.Module]:
        """Return the copies in this process. Every instance refers to its class."""
        kind = type(self._model)
        instances = [one for one in gc.get_referrers(kind) if type(one) is kind and "_modules" in vars(one)]
        copies = [one for one in instances if one is not self._model and looks_alike(one, self._model)]
        return [one for one in copies if is_plain(one) and not any(weight.is_meta for weight in one.parameters())]


def _at(weight: Tensor, places: Tensor) -> Tensor:
    return weight.detach().flatten()[places.to(weight.device)].real.to("cpu", torch.float32)
