"""MLflow's entry point for a `model.pt2`. A copy travels in the logged model, and needs only torch.

MLflow's own loader takes a single tensor in and out, and reads such a file only in its later releases.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class Program:
    """Takes an array, or several by name. Several outputs come by name too."""

    def __init__(self, file: str) -> None:
        self._program = torch.export.load(file)
        self._module = self._program.module()

    def get_raw_model(self) -> torch.nn.Module:
        return self._module

    def predict(self, data: Any, params: Any = None) -> Any:
        signature = self._program.graph_signature
        spec = self._program.call_spec
        first = next(one for one in signature.user_inputs if isinstance(one, str))
        given = data if isinstance(data, Mapping) else {first: data}
        # An argument that is no tensor was fixed by the export, and stands in the signature as itself.
        leaves = [torch.tensor(np.asarray(given[one])) if one in given else one for one in signature.user_inputs]
        args, kwargs = spec.in_spec.unflatten(leaves)
        with torch.no_grad():
            outputs = spec.out_spec.flatten_up_to(self._module(*args, **kwargs))
        named = zip(signature.user_outputs, outputs, strict=True)
        arrays = {name: one.numpy() for name, one in named if isinstance(one, torch.Tensor)}
        return arrays if len(arrays) > 1 else next(iter(arrays.values()))


def _load_pyfunc(data: str) -> Program:
    return Program(os.path.join(data, "model.pt2"))
