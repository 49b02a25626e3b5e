"""Adam's fused kernel, called without the Python around it.

On a small model `optimizer.step()` spends more time sorting tensors into lists than updating them. The lists never
change, so they are kept. The kernel is private to torch; the tests compare the result with `step()` bit for bit.
benchmarks/loop.py measures the loop with and without it.
"""

from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer


class QuickStep:
    """Does what `optimizer.step()` does, and calls just that whenever anything is unusual."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._kernel = {Adam: torch._fused_adam_, AdamW: torch._fused_adamw_}.get(type(optimizer))
        self._state: Any = None
        self._counts: Any = None
        self._groups: list[tuple[dict[str, Any], list[Any], list[Any], list[Any]]] = []

    def __call__(self, every_gradient: bool) -> None:
        # Loading a checkpoint replaces the state, and with it the tensors in the lists.
        usual = every_gradient and self._state is self.optimizer.state
        if not usual or any(group["amsgrad"] for group, *_ in self._groups):
            self.optimizer.step()
            if every_gradient and not usual:
                self._keep_lists()
            return
        self._counts += 1
        for group, means, squares, steps in self._groups:
            with torch.no_grad():
                self._kernel(  # type: ignore[misc]
                    group["params"],
                    [parameter.grad for parameter in group["params"]],
                    means,
                    squares,
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                )

    def _keep_lists(self) -> None:
        groups = self.optimizer.param_groups
        state = self.optimizer.state
        if self._kernel is None or not all(map(self._is_plain, groups)):
            return
        # Every parameter's step count becomes a view of one array, so that one addition advances them all.
        parameters = [parameter for group in groups for parameter in group["params"]]
        counts = torch.stack([state[parameter]["step"] for parameter in parameters])
        for parameter, count in zip(parameters, counts, strict=True):
            state[parameter]["step"] = count
        self._counts = counts.numpy()
        names = ("exp_avg", "exp_avg_sq", "step")
        self._groups = [(g, *([state[p][name] for p in g["params"]] for name in names)) for g in groups]  # type: ignore[misc]
        self._state = state

    def _is_plain(self, group: dict[str, Any]) -> bool:
        kinds = {(parameter.dtype, parameter.device) for parameter in group["params"]}
        own_decay = group["decoupled_weight_decay"] == isinstance(self.optimizer, AdamW)
        return bool(group["fused"]) and own_decay and len(kinds) == 1 and group["params"][0].is_cpu
