"""`hf/` and `adapter/`: folders that transformers and peft load without this project.

Each is written to a temporary folder, loaded from there and scored. Only one that gives the score is handed out.
"""

import contextlib
import copy
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from trainables.errors import import_extra
from trainables.export import pretrained
from trainables.export.adapters import as_peft_model, detach_adapters, save_peft_model
from trainables.export.checking import FileChecks, Finding, brief, differing
from trainables.models.huggingface import is_peft_model, is_transformers_model
from trainables.models.patterns import inside
from trainables.models.weights import Weights, decode_state, read_weights, snapshot
from trainables.storage import Location, StorageError
from trainables.training.adapting import starting_model
from trainables.training.rebuild import adapted_model
from trainables.training.settings import TrainSettings

MERGED = "after merge_and_unload() (in eval mode nn.TransformerEncoderLayer bypasses peft's layers)"


@contextlib.contextmanager
def _staged(checks: FileChecks, target: Location, name: str) -> Iterator[Path]:
    """A folder to fill and check, which is then copied to the target. A failure costs only this folder."""
    with tempfile.TemporaryDirectory() as temporary:
        try:
            yield Path(temporary)
        except StorageError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) else brief(error)
            note = f"There is no {checks.title}/{name}/: {reason.splitlines()[0].rstrip('.')}. Use sweeps.load."
            checks.record(name, Finding("left_out"), note)
            return
        for file in Location(temporary).files():
            (target / name / file).write(Path(temporary, file).read_bytes())


def _with_part(checks: FileChecks, path: str, loaded: nn.Module) -> Finding:
    """How the checkpoint's model scores with a loaded module in the place of its own."""
    with pretrained.replaced(checks.evaluator.model, path, loaded) as model:
        try:
            return checks.compare(model)
        except Exception as error:
            return Finding("failed", note=brief(error))


def export_pretrained(checks: FileChecks, weights: Weights, target: Location) -> None:
    """`hf/` for the task's transformers model; `hf/PATH/` for each, if it holds several."""
    task, model = checks.evaluator.task, checks.evaluator.model
    found = pretrained.outermost(model, task.copies(model))
    found = {path: inner for path, inner in found.items() if is_transformers_model(pretrained.base_of(inner))}
    for path, inner in found.items():
        name = "hf" if len(found) == 1 else f"hf/{path}"
        with _staged(checks, target, name) as folder:
            kept = pretrained.kept_indices(weights.facts.get("cuts", []), path)
            restored = pretrained.save_pretrained(inner, str(folder), kept)
            finding = _with_part(checks, path, pretrained.load_pretrained(inner, str(folder)))
            if not finding.agrees:
                raise ValueError(f"after from_pretrained it {finding}, so its config does not describe the whole model")
            note = None
            if restored:
                note = (
                    f"The config of {checks.title}/{name}/ cannot describe all that was cut, so {restored[0]} and "
                    f"{len(restored) - 1} other tensors hold zeros there instead. The score is the same."
                )
            elif is_peft_model(inner) and weights.facts.get("pruned"):
                note = (
                    f"Merging the task's peft adapter fills the zeros of the adapted layers in {checks.title}/{name}/. "
                    "To keep them, use train.lora instead."
                )
            checks.record(name, finding, note)
            _add_tokenizer(checks, name, inner, folder, alone=len(found) == 1)


def _add_tokenizer(checks: FileChecks, name: str, model: Any, folder: Path, alone: bool) -> None:
    holders = [checks.evaluator.task, getattr(checks.rows, "collate", None)] if alone else []
    try:
        if (tokenizer := pretrained.find_tokenizer(model, holders)) is not None:
            tokenizer.save_pretrained(folder)
    except Exception as error:
        checks.record(name, checks.findings[name], f"{checks.title}/{name}/ has no tokenizer ({brief(error)}).")


def export_adapter(checks: FileChecks, checkpoint: Weights, target: Location) -> None:
    """`adapter/` for `train.lora` or the task's own peft model; `adapter/PATH/` for each of several of those."""
    task, model = checks.evaluator.task, checks.evaluator.model
    if checkpoint.facts.get("adapting", {}).get("lora"):
        with _staged(checks, target, "adapter") as folder:
            import_extra("peft", "peft", "Saving an adapter")
            _save_adapter(checks, *_converted(checks, checkpoint), folder, target, "adapter")
        return
    found = {path: one for path, one in pretrained.outermost(model, task.copies(model)).items() if is_peft_model(one)}
    for path, tuned in found.items():
        name = "adapter" if len(found) == 1 else f"adapter/{path}"
        with _staged(checks, target, name) as folder:
            _save_adapter(checks, path, copy.deepcopy(tuned), None, folder, target, name)


def _converted(checks: FileChecks, checkpoint: Weights) -> tuple[str, Any, nn.Module]:
    """The path of the part that has the adapters, that part as a peft model, and its base as the task builds it.

    The part is the transformers model that holds all adapters, or else the task's whole model.
    """
    task, facts = checks.evaluator.task, checkpoint.facts
    model = adapted_model(task, checkpoint, checks.title)
    detached = detach_adapters(model)
    holders = [path for path in pretrained.outermost(model) if all(inside(name, [path]) for name in detached)]
    path = holders[0] if holders else ""
    settings = TrainSettings(**facts["adapting"])
    start, _ = starting_model(task, decode_state(facts["state"]), settings, facts["seed"] + 1)
    prefix = f"{path}.".lstrip(".")
    part, base = model.get_submodule(path), start.get_submodule(path)
    detached = {name.removeprefix(prefix): adapter for name, adapter in detached.items()}
    # The adapter must bring what a base built afresh lacks: tensors that trained, and those drawn at random.
    saved_whole = set(differing(part.state_dict(), base.state_dict()))
    if saved_whole & detached.keys():  # the base itself is random, and will be saved beside the adapter
        saved_whole = {name.removeprefix(prefix) for name in checkpoint.tensors} & saved_whole
    return path, as_peft_model(part, detached, saved_whole), base


def _save_adapter(
    checks: FileChecks, path: str, tuned: Any, start: nn.Module | None, folder: Path, target: Location, name: str
) -> None:
    """Find a base on which the adapter gives the score. `start` is the base as the task builds it, if that is known."""
    from peft import PeftModel

    trained = save_peft_model(tuned, folder)
    fused = any(isinstance(module, nn.TransformerEncoderLayer) for module in trained.modules())
    finding = None
    for base, condition in _bases(trained, start, folder, target / name):
        loaded = PeftModel.from_pretrained(base, str(folder), local_files_only=True)
        finding = _with_part(checks, path, loaded.merge_and_unload() if fused else loaded)
        if finding.agrees:
            needs = " and ".join(filter(None, [MERGED if fused else None, condition]))
            checks.record(name, finding, f"{checks.title}/{name}/ gives the score only {needs}." if needs else None)
            return
    raise ValueError(f"loaded by peft it {finding}, so peft does not rebuild the model as it trained")


def _bases(
    trained: nn.Module, start: nn.Module | None, folder: Path, final: Location
) -> Iterator[tuple[nn.Module, str | None]]:
    """The bases to try, the handiest first, each with the condition to tell the user. `folder` will be at `final`.

    After the original comes a copy in `base/`, which stays there only if no further base is asked for.
    """
    stock = is_transformers_model(trained)
    original = pretrained.load_original(trained) if stock else start
    if original is not None:
        yield original, None
    condition = None if original is None else "on the weights in its base/"
    del original
    if not stock:
        file = Location(str(folder / "base" / "model.safetensors"))
        Weights(snapshot(trained.state_dict())).write(file)
        trained.load_state_dict(read_weights(file).tensors)
        yield trained, condition
        return
    config = Location(str(folder / "adapter_config.json"))
    settings = config.read_json()
    place = (final / "base").uri if final.local else "./base"
    config.write_json(settings | {"base_model_name_or_path": place}, indent=2)
    pretrained.save_pretrained(trained, str(folder / "base"), {})
    yield pretrained.load_pretrained(trained, str(folder / "base")), condition
    if start is not None:
        shutil.rmtree(folder / "base")
        config.write_json(settings, indent=2)
        yield start, "on the model as the task builds it, which from_pretrained does not give"
