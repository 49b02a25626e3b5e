"""`hf/`: the transformers models inside a task's model, as folders that `from_pretrained` loads without this project.

A folder is written to a temporary place, loaded from there as the manual shows, and compared with the trained model.
Only one that agrees is handed out. The last part of this file finds a config for a model whose shapes have changed.
"""

import contextlib
import copy
import dataclasses
import inspect
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainables.checks.files import FileChecks, LeftOut, brief
from trainables.data.batches import tensors_in
from trainables.export.calls import NotCalled, first_call, plain, quietly, seeded
from trainables.models.huggingface import is_peft_model, is_transformers_model
from trainables.models.state import in_mode
from trainables.models.surgery import Surgery
from trainables.models.weights import Weights
from trainables.storage import Location, StorageError
from trainables.training.comparison import IN_HALF_PRECISION, Finding, output_gap, tolerance_of
from trainables.training.precision import autocast

Shapes = dict[str, tuple[int, ...]]
Kept = Mapping[str, Mapping[int, Tensor]]
"""For each tensor that was cut, and each of its cut dimensions, the original indices that remain."""

UNDESCRIBED = "its config cannot describe what was cut"
MLP_WIDTH = re.compile(r"intermediate_size|n_inner|ffn_dim|ffn_hidden|^d_ff$|^hidden_dim$|^mlp_dim$")
SCALED_TOGETHER = (
    ("num_attention_heads", "num_key_value_heads"),
    ("num_attention_heads",),
    ("num_heads",),
    ("hidden_sizes", "embedding_size"),
    ("hidden_sizes",),
    ("embedding_size",),
    ("num_labels",),
)


def export_pretrained(checks: FileChecks, weights: Weights, target: Location) -> None:
    """Write `hf/` for the task's transformers model, or `hf/PATH/` for each if it holds several."""
    model = checks.evaluator.model
    parts = outermost(model, checks.evaluator.task.copies(model))
    parts = {path: part for path, part in parts.items() if is_transformers_model(base_of(part))}
    for path, part in parts.items():
        name = "hf" if len(parts) == 1 else f"hf/{path}"
        with staged(checks, target, name) as folder:
            restored = save_pretrained(part, str(folder), kept_indices(weights.facts.get("cuts", []), path))
            try:
                finding = check_loading(checks, path, type(base_of(part)), str(folder))
            except LeftOut as error:
                if restored:
                    raise LeftOut(f"{UNDESCRIBED}, and zeros do not stand in for it: {error}") from error
                raise
            notes = [finding.note, add_tokenizer(checks, part, folder, is_alone=len(parts) == 1)]
            if restored:
                notes.append(
                    f"Its config cannot describe all that was cut, so {restored[0]} and {len(restored) - 1} other "
                    "tensors hold zeros there instead. The score is the same."
                )
            elif is_peft_model(part) and weights.facts.get("pruned"):
                notes.append(
                    "Merging the task's peft adapter fills the zeros of the adapted layers. The score is the same. "
                    "To keep them, use train.lora instead."
                )
            record_folder(checks, name, finding, notes)


@contextlib.contextmanager
def staged(checks: FileChecks, target: Location, name: str) -> Iterator[Path]:
    """Yield a folder to fill and check, and then copy it to the target. After an error it is left out."""
    with tempfile.TemporaryDirectory() as temporary:
        try:
            yield Path(temporary)
        except StorageError:
            raise
        except Exception as error:
            checks.leave_out(name, f"{name}/", error)
            return
        for file in Location(temporary).files():
            (target / name / file).write(Path(temporary, file).read_bytes())


def record_folder(checks: FileChecks, name: str, finding: Finding, notes: Iterable[str | None]) -> None:
    """Record the finding of a folder that is handed out, with those of the notes that there are."""
    text = " ".join(filter(None, notes))
    checks.record(name, finding, f"{checks.title}/{name}/: {text}" if text else None)


def check_loading(
    checks: FileChecks, path: str, kind: Any, source: str, finish: Callable[[Any], Any] = lambda model: model
) -> Finding:
    """Load `source` with a bare `from_pretrained`, and raise `LeftOut` unless that is the part at this path.

    `kind` is the part's class, and `finish` puts an adapter on. The `Auto` classes give transformers' own class in
    place of a subclass, so its outputs must be the same too. The finding's note says where they cannot be compared.
    """

    def load(model_class: Any) -> nn.Module:
        with quietly():  # "auto" is the default from transformers 5 on
            return finish(model_class.from_pretrained(source, local_files_only=True, dtype="auto"))

    finding = check_part(checks, path, load(kind))
    stock = _stock_class(kind)
    if stock is kind:
        return finding
    if stock is not None:
        loaded = load(stock)
        with contextlib.suppress(NotCalled, TypeError):  # the subclass may take other arguments
            expected, found, allowed = _outputs_of_both(checks, path, loaded)
            gap = output_gap(tensors_in(expected)[:1], tensors_in(found)[:1])
            if gap <= allowed:
                return finding
            if math.isfinite(gap):
                raise LeftOut(f"transformers would load it as {stock.__name__}, which computes something else")
    return dataclasses.replace(finding, note=f"Load it with your own class, {kind.__name__}.")


def check_part(checks: FileChecks, path: str, loaded: nn.Module) -> Finding:
    """Raise `LeftOut` unless a loaded module gives the outputs of the part at this path, and the score in its place.

    A loss alone would hide much, above all in half precision.
    """
    try:
        expected, found, allowed = _outputs_of_both(checks, path, loaded)
    except NotCalled:  # the task calls the part's layers one by one
        has_same_outputs = False
    else:
        if isinstance(expected, Mapping) and isinstance(found, Mapping):
            found = {key: found.get(key) for key in expected}  # a pooler that the task left out is no difference
        if (gap := output_gap(expected, found)) > allowed:
            raise LeftOut(f"once loaded, its outputs differ from the trained model's by {gap:.2g} of their size")
        has_same_outputs = True
    with replaced(checks.evaluator.model, path, loaded) as model:
        finding = checks.compare(model, same_state=has_same_outputs)
    if not finding.agrees:
        raise LeftOut(f"once loaded, it {finding}")
    return finding


def _outputs_of_both(checks: FileChecks, path: str, loaded: nn.Module) -> tuple[Any, Any, float]:
    """Return the outputs of the part at this path and of a loaded module on one batch, and the gap that is rounding."""
    evaluator = checks.evaluator
    device = evaluator.ranks.device
    part = in_mode(evaluator.model).get_submodule(path)
    tolerance = tolerance_of(part)
    batch = evaluator.place(next(checks.rows.batches(evaluator.settings.validation_rows)))
    # Autocast would only blur the comparison, unless the weights themselves are in half precision.
    with autocast(evaluator.settings, device) if tolerance is IN_HALF_PRECISION else contextlib.nullcontext():
        args, kwargs = first_call(part, lambda: evaluator.task.loss(evaluator.model, batch))
        expected = seeded(part, *args, **kwargs)
        found = seeded(in_mode(loaded.to(device)), *args, **kwargs)
    return _without_loss(expected), _without_loss(found), tolerance.outputs


def _without_loss(output: Any) -> Any:
    output = plain(output)
    if isinstance(output, Mapping):
        return {key: value for key, value in output.items() if key != "loss"}
    return [tensor for tensor in tensors_in(output) if tensor.ndim]


def _stock_class(kind: Any) -> Any:
    """Return the model class of transformers that this one is or extends, or None if it is a new architecture."""
    models = [one for one in kind.__mro__ if one.__module__.startswith("transformers.models.")]
    return models[0] if models and models[0].forward is not nn.Module.forward else None


def add_tokenizer(checks: FileChecks, model: Any, folder: Path, is_alone: bool) -> str | None:
    """Save the model's tokenizer, if one is found. Returns a note if that fails."""
    holders = [checks.evaluator.task, getattr(checks.rows, "collate", None)] if is_alone else []
    try:
        if (tokenizer := _find_tokenizer(model, holders)) is not None:
            tokenizer.save_pretrained(folder)
    except Exception as error:
        return f"It has no tokenizer ({brief(error)})."
    return None


def _find_tokenizer(model: Any, holders: Iterable[Any]) -> Any:
    """Return the first of these objects' `tokenizer`; else any that is stored beside the pretrained model."""
    from transformers import AutoTokenizer

    for holder in holders:
        tokenizer = getattr(holder, "tokenizer", None)
        if inspect.ismethod(tokenizer):
            tokenizer = tokenizer()
        if isinstance(tokenizer, str | os.PathLike):
            return AutoTokenizer.from_pretrained(tokenizer, local_files_only=True, trust_remote_code=False)
        if hasattr(tokenizer, "save_pretrained"):
            return tokenizer
    model = base_of(model)
    if (folder := folder_with(model, "tokenizer_config.json")) is None:
        return None
    stored = type(model.config).from_pretrained(folder)
    # A task that resized the vocabulary uses another tokenizer than the stored one.
    if getattr(stored, "vocab_size", None) != getattr(model.config, "vocab_size", None):
        return None
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def folder_with(model: Any, file: str) -> str | None:
    """Return the local folder that the model was loaded from, if it holds this file. Nothing is downloaded."""
    from transformers.utils import cached_file

    try:
        found = cached_file(model.name_or_path, file, local_files_only=True) if model.name_or_path else None
    except (OSError, ValueError):
        return None
    return found and os.path.dirname(found)


def outermost(model: nn.Module, skip: Iterable[str] = (), path: str = "") -> dict[str, Any]:
    """Return the transformers and peft models that lie in no other, by path. The model itself has the path ""."""
    if is_transformers_model(model) or is_peft_model(model):
        return {path: model}
    found: dict[str, Any] = {}
    for name, child in model.named_children():
        if (inner := f"{path}.{name}".lstrip(".")) not in skip:
            found |= outermost(child, skip, inner)
    return found


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


@contextlib.contextmanager
def replaced(model: nn.Module, path: str, module: nn.Module) -> Iterator[nn.Module]:
    """Yield the model, for the time of the block with another module at this path."""
    if not path:
        yield module
        return
    before = model.get_submodule(path)
    model.set_submodule(path, module)
    try:
        yield model
    finally:
        model.set_submodule(path, before)


def kept_indices(cuts: Sequence[Surgery], path: str) -> Kept:
    """Return what successive cuts left of the model at this path, under the names that it has without peft."""
    kept: dict[str, dict[int, Tensor]] = {}
    prefix = f"{path}.".lstrip(".")
    for surgery in cuts:
        for name, selections in surgery["tensors"].items():
            if not name.startswith(prefix):
                continue
            bare_name = name.removeprefix(prefix).removeprefix("base_model.model.").replace(".base_layer.", ".")
            dimensions = kept.setdefault(bare_name, {})
            for dimension, indices in selections:
                if isinstance(indices[0], list):  # a grouped convolution keeps other inputs in each group
                    continue
                earlier = dimensions.get(dimension)
                dimensions[dimension] = torch.tensor(indices) if earlier is None else earlier[indices]
    return kept


def save_pretrained(model: Any, folder: str, kept: Kept) -> list[str]:
    """Save a transformers model, with any peft adapter merged. The model is left as it is.

    Returns the tensors whose removed channels the config cannot describe. These are saved with zeros in their place.
    """
    if is_peft_model(model):
        if model.active_peft_config.is_prompt_learning:
            raise LeftOut("a learned prompt cannot be merged into weights")
        model = copy.deepcopy(model).merge_and_unload()
    state = model.state_dict()
    config, shapes = fit_config(model)
    restored = restore_channels(state, shapes, kept)
    if restored and _size(shapes) >= _size(described_shapes(type(model), model.config)):
        name = min(restored)
        raise LeftOut(f"{UNDESCRIBED}, such as {name} of {tuple(state[name].shape)}")
    inputs, outputs = _embeddings(model)
    if inputs is not None and outputs is not None and inputs is not outputs:
        config.tie_word_embeddings = False
    saved = copy.copy(model)
    saved.config = config
    saved.save_pretrained(folder, state_dict=state | restored, max_shard_size="2GB")  # each is copied through memory
    return sorted(restored)


def _size(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def _embeddings(model: Any) -> tuple[Any, Any]:
    """Return the weights that `tie_word_embeddings` would tie. A new output layer has undone that."""
    if not getattr(model.config, "tie_word_embeddings", False) or model.get_output_embeddings() is None:
        return None, None
    return getattr(model.get_input_embeddings(), "weight", None), getattr(model.get_output_embeddings(), "weight", None)


def described_shapes(kind: Any, config: Any) -> Shapes:
    """Return the shapes that `from_pretrained` would expect. The config is checked as one read from a file is."""
    with torch.device("meta"):
        model = kind(type(config).from_dict(config.to_dict()))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def fit_config(model: Any) -> tuple[Any, Shapes]:
    """Return a copy of the config that describes as many of the model's dimensions as it can, and its shapes.

    Each size that a config may hold is tried, and kept if it makes some dimensions right and none wrong.
    """
    actual = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    config = copy.deepcopy(model.config)
    shapes = described_shapes(type(model), config)
    for path, changes in list(_candidates(config, set(_misfits(shapes, actual).values()))):
        if not (misfits := _misfits(shapes, actual)):
            break
        changed = copy.deepcopy(config)
        try:
            _change(changed, path, changes)
            tried = described_shapes(type(model), changed)
        except Exception:  # each architecture refuses a size in its own way
            continue
        if tried.keys() == shapes.keys() and _misfits(tried, actual).items() < misfits.items():
            config = changed
            shapes = tried
    return config, shapes


def _misfits(described: Shapes, actual: Shapes) -> dict[tuple[str, int], tuple[int, int]]:
    """Return the described and the actual size, for each tensor and dimension in which they differ."""
    return {
        (name, dimension): (expected, size)
        for name in described.keys() & actual.keys()
        for dimension, (expected, size) in enumerate(zip(described[name], actual[name], strict=False))
        if expected != size
    }


def _candidates(config: Any, resized: set[tuple[int, int]], path: tuple[str, ...] = ()) -> Iterator[Any]:
    """Yield changes to try, each with the path of the part of the config that it is for."""
    widths = [(name,) for name in vars(config) if MLP_WIDTH.search(name)]
    for names in (*widths, *SCALED_TOGETHER):
        if not all(hasattr(config, name) for name in names):
            continue
        tried = []
        for before, now in sorted(resized):
            changes = {name: _scaled(getattr(config, name), before, now) for name in names}
            if changes not in tried:
                tried.append(changes)
                yield path, changes
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            yield from _candidates(getattr(config, name), resized, (*path, name))


def _scaled(size: Any, before: int, now: int) -> Any:
    if isinstance(size, list | tuple):
        return [_scaled(one, before, now) for one in size]
    return now if size is None else round(size * Fraction(now, before))


def _change(config: Any, path: tuple[str, ...], changes: Mapping[str, Any]) -> None:
    for name in path:
        config = getattr(config, name)
    if "num_attention_heads" in changes and getattr(config, "head_dim", None) is None:
        # Otherwise the model would make its fewer heads wider.
        config.head_dim = config.hidden_size // config.num_attention_heads
    for name, value in changes.items():
        setattr(config, name, value)


def restore_channels(state: Mapping[str, Tensor], shapes: Shapes, kept: Kept) -> dict[str, Tensor]:
    """Return the tensors that are smaller than these shapes, with zeros where their channels were removed."""
    restored: dict[str, Tensor] = {}
    for name, dimension in _misfits(shapes, {name: tuple(tensor.shape) for name, tensor in state.items()}):
        tensor = restored.get(name, state[name])
        if dimension not in kept.get(name, {}):
            raise LeftOut(f"its config gives {name} the shape {shapes[name]}, not {tuple(tensor.shape)}")
        shape = [*tensor.shape[:dimension], shapes[name][dimension], *tensor.shape[dimension + 1 :]]
        restored[name] = tensor.new_zeros(shape).index_copy_(dimension, kept[name][dimension].to(tensor.device), tensor)
    return restored
