"""`pruned/load.py`, which gives a fresh model the pruned shapes and weights, and needs only torch and safetensors.

It holds the source of `replay_cuts` itself, so a cut is replayed in one way only.
"""

import inspect
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainables.checks.files import FileChecks, LeftOut
from trainables.models.surgery import replay_cuts
from trainables.models.weights import HEADER_KEY, Weights, decode_state
from trainables.storage import Location, StorageError
from trainables.training.adapting import fresh_model

LOADER = "load.py"
OPENING = '''"""Load the pruned model beside this file. This needs only torch and safetensors.

    from load import load
    model = load(MyModel())  # built as for the dense run

The model can then be trained further, with an optimiser that is built afterwards. Removed channels stay removed. Single
weights that were pruned are ordinary zeros, which training would fill in.
"""

from __future__ import annotations

{imports}
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

WEIGHTS = Path(__file__).with_name("{weights}")


def load(model: nn.Module) -> nn.Module:
    """Give a fresh instance of the model's class the pruned shapes and weights, in place, and return it."""
    with safe_open(WEIGHTS, "pt") as file:
        facts = json.loads(file.metadata()["{header}"])
        state = {{name: file.get_tensor(name) for name in file.keys()}}
    for name, shape in facts["packed"].items():
        # Such a tensor is stored as one bit for each weight, and the values of those that are not zero.
        bits = state.pop(f"{{name}}:bits")
        values = state.pop(f"{{name}}:values")
        present = (bits[:, None] >> torch.arange(7, -1, -1) & 1).flatten()[: torch.Size(shape).numel()]
        state[name] = values.new_zeros(shape).masked_scatter_(present.bool().view(shape), values)
    replay_cuts(model, facts.get("cuts", []))
    if facts.get("precision") == "fp64":
        model.double()
    whole = model.state_dict()  # it carries the versions of the model's modules
    whole.clear()
    whole.update(state)
    model.load_state_dict(whole)
    return model
'''


def loader_source(weights: str) -> str:
    """Return the text of `load.py`, for the weight file of this name."""
    functions: list[Callable[..., Any]] = [replay_cuts]
    modules = {"json"}
    for function in functions:
        for name in sorted(_names_in(function.__code__)):
            used = function.__globals__.get(name)
            if inspect.isfunction(used) and used not in functions:
                functions.append(used)
            elif inspect.ismodule(used) and not used.__name__.startswith("torch"):
                modules.add(used.__name__)
    imports = "\n".join(f"import {name}" for name in sorted(modules))
    opening = OPENING.format(imports=imports, weights=weights, header=HEADER_KEY)
    return "\n\n".join([opening, *map(inspect.getsource, functions)])


def _names_in(code: types.CodeType) -> set[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


def export_loader(checks: FileChecks, weights: Weights, file: Location) -> None:
    """Write `load.py` beside the compact weight file, if it gives a fresh model the reported score."""
    source = loader_source(file.name)
    evaluator = checks.evaluator
    try:
        with tempfile.TemporaryDirectory() as folder:
            file.copy_file_to(Location(folder) / file.name)
            module: dict[str, Any] = {"__file__": str(Path(folder, LOADER))}
            exec(source, module)
            state = decode_state(weights.facts.get("state", {}))
            model = fresh_model(evaluator.task, state, evaluator.settings, weights.facts.get("seed", 0) + 1)
            finding = checks.compare(module["load"](model), same_state=True)
        if not finding.agrees:
            raise LeftOut(f"once loaded, the model {finding}")
    except StorageError:
        raise
    except Exception as error:
        checks.leave_out(LOADER, LOADER, error)
        return
    (file.parent / LOADER).write(source)
    checks.record(LOADER, finding)
