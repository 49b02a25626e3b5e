"""All that a user's task file needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from trainables.calling import call_model, logits_of
from trainables.errors import SettingError

if TYPE_CHECKING:
    from torch import Generator, Tensor, nn


@dataclass(frozen=True, eq=False)
class Rows:
    """A dataset: anything with `len` and integer indexing, or an `IterableDataset`.

    `labels`, `groups` and `times` hold one value per row and choose the split: in time order if there are times, by
    whole groups if there are groups, stratified if there are labels, and otherwise at random. `split` names one of
    these ("time", "grouped", "stratified", "random"), or holds "train", "val" or "test" for each row.

    `val` and `test` are each a dataset of their own or the fraction of rows to hold out. `val` may also map names to
    datasets. The one that ranks checkpoints is then the entry "val", else the part that `split` holds out, else the
    first entry; the others are extra, and report as `<name>/loss` and so on.

    `transform` is a function of one row, such as an augmentation. Only the training batches go through it. Held-out
    rows must be the same at every reading, unless `noisy` says that their randomness is part of what is scored.

    With `weights`, one for each row, an epoch draws as many rows as train, with replacement and in proportion to them.

    An `IterableDataset` trains in its own order. It cannot be split, so `val` must be a dataset of its own, or 0.
    """

    dataset: Any
    _: KW_ONLY
    labels: Any = None
    groups: Any = None
    times: Any = None
    split: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    val: Any = None
    test: Any = None
    transform: Callable[[Any], Any] | None = None
    weights: Any = None
    noisy: bool = False


@dataclass(frozen=True, eq=False)
class Stream:
    """Endless data. `sample(batch_size, generator)` must take all its randomness from the generator.

    `val` and `test` are each a dataset or a number of rows to draw, the same ones for every trial (`val`: 256 by
    default). `val` may map names to either, as for `Rows`.

    Every worker draws the whole batch and keeps its part. With `split_draws`, each draws only its own rows: that is
    quicker, but which rows are drawn then depends on `workers` and `train.accumulation`.
    """

    sample: Callable[[int, Generator], Any]
    _: KW_ONLY
    steps_per_epoch: int = 100
    val: Any = None
    test: Any = None
    split_draws: bool = False


@dataclass(frozen=True, eq=False)
class Mean:
    """A weighted or masked loss term: `total` is a sum over the batch, to be divided by the whole update's `weight`."""

    total: Tensor
    weight: Tensor | float


@dataclass(frozen=True, eq=False)
class Metric:
    """A term that is logged and not added to the loss: a mean over the batch's rows, or a `Mean`."""

    value: Tensor | float | Mean


@dataclass(frozen=True)
class Progress:
    """Where a run stands after an update. `epoch` is fractional: 1.5 is halfway through the second."""

    step: int
    total_steps: int
    epoch: float


@dataclass(frozen=True, eq=False)
class PruneGroup:
    """Units that compete with each other to stay, and whose weights are cut together.

    `units` maps a parameter's name to an integer tensor of its shape, holding each weight's unit (0, 1, ...) or -1 for
    a weight that is never cut. A unit's score is the L1 norm of its weights over all the parameters. At sparsity s a
    group of n units loses its lowest round(n * s), and keeps at least `keep`.
    """

    units: Mapping[str, Tensor]
    keep: int = 1


class Task:
    """A model, its data and its loss. Subclass it as a frozen dataclass: the fields are the `task.*` settings.

    Only `data`, `model` and `loss` are required. Methods always get the model plain, never wrapped for DDP.
    """

    data_fields: ClassVar[Sequence[str] | None] = None
    """The fields that `data` reads. Trials that agree on them share one loaded copy. None stands for all fields."""
    scoring_fields: ClassVar[Sequence[str]] = ()
    """The fields that decide how hard the validation is. They cannot be searched, since the easiest value would win."""

    def data(self) -> Rows | Stream:
        """Load the data."""
        raise SettingError(f"{type(self).__name__} needs a method data(self) that returns Rows or Stream.")

    def prepare(self, train: Any) -> Any:
        """Fit what the model needs on the training fold alone: JSON values and tensors, saved with the weights.

        `train` is a `torch.utils.data.Subset` (with `.tensors` when the dataset is a `TensorDataset`), the `Stream` or
        the `IterableDataset`. Its rows have not been through `Rows.transform`, like those that the model is scored on.
        """
        return {}

    def model(self, state: Any) -> nn.Module:
        """Build a fresh model from what `prepare` returned."""
        raise SettingError(f"{type(self).__name__} needs a method model(self, state) that returns an nn.Module.")

    def loss(self, model: Any, batch: Any) -> Any:
        """A term, or a dict with the same named terms for every batch: a mean over rows, a `Mean` or a `Metric`."""
        raise SettingError(f"{type(self).__name__} needs a method loss(self, model, batch).")

    def after_update(self, model: Any, progress: Progress) -> None:
        """Called without gradients after each optimiser update. Keep what must survive a resume in buffers."""

    def predict(self, model: Any, batch: Any) -> Any:
        """The batch's predictions, rows first, or the pair `(predictions, targets)`.

        Without the pair, the targets are the last item of a tuple batch, or a dict batch's `y`, `target(s)` or
        `label(s)`. By default the model gets a tuple's first item, or by name the entries of a dict that its `forward`
        takes; the predictions are then its `logits`, if it returns some.
        """
        return call_model(model, batch)

    def score(self, predictions: Any, targets: Any) -> Mapping[str, float]:
        """Named metrics over all rows of a set at once. The arguments are CPU tensors, or dicts of them.

        Where batches are padded to different lengths, a list with a tensor for each row stands for the tensor.
        """
        return {}

    def report(self, model: Any, data: Any) -> Mapping[str, Any]:
        """Named tables (DataFrames) and matplotlib figures for the winner, made without gradients in eval mode.

        `data` maps "train", "val", each extra set's name and "test", where they exist, to parts. A part has `len`,
        `batches(size)`, which yields batches on the model's device, and `indices` into the dataset if cut from it.
        """
        return {}

    def report_levels(self, levels: Iterable[tuple[float, Any]], data: Any) -> Mapping[str, Any]:
        """Like `report`, for a pruning experiment: `levels` yields each level's sparsity and model, the dense first."""
        return {}

    def inputs(self, table: Any, state: Any) -> Any:
        """Turn a new DataFrame into one batch for `predict`."""
        raise SettingError(f"{type(self).__name__} needs a method inputs(self, table, state) to predict on a file.")

    def column_formats(self, state: Any) -> Mapping[str, Any]:
        """The `formats` that a new file is read by, for `inputs`. By default, the state's entry of this name."""
        return state.get("column_formats", {}) if isinstance(state, Mapping) else {}

    def outputs(self, predictions: Any, state: Any) -> Mapping[str, Any]:
        """Turn predictions into named columns, one value per row."""
        predictions = logits_of(predictions)
        if isinstance(predictions, Mapping):
            return {
                name + column.removeprefix("prediction"): values
                for name, item in predictions.items()
                for column, values in Task.outputs(self, item, state).items()
            }
        flat = predictions.reshape(len(predictions), -1).numpy()
        if flat.shape[1] == 1:
            return {"prediction": flat[:, 0]}
        return {f"prediction_{index}": column for index, column in enumerate(flat.T)}

    def forecast(self, model: Any, series: Any, state: Any) -> Mapping[str, Any]:
        """Instead of `inputs` and `outputs`: named columns with a value for each step after `series` ends.

        `series` is a DataFrame from `read_series`, with the columns of `forecast_columns`.
        """
        raise SettingError(f"{type(self).__name__} needs a method forecast(self, model, series, state).")

    def forecast_columns(self, state: Any) -> Sequence[str]:
        """The columns that `forecast` reads. By default, all that hold numbers."""
        return ()

    def param_groups(self, model: Any) -> Sequence[Mapping[str, Any]]:
        """Optimiser groups: `params`, with `lr_scale` or `weight_decay_scale`, or any option of the optimiser.

        Parameters left out form a group with the plain settings.
        """
        return []

    def prune_groups(self, model: Any) -> Sequence[PruneGroup]:
        """What `pruning.structure=groups` cuts."""
        return []

    def copies(self, model: Any) -> Mapping[str, str]:
        """Submodules that trail another, such as an EMA target, as `{copy's name: source's name}`.

        A copy is never trained or adapted, and loses the weights and channels that its source loses.
        """
        return {}


def overrides(task: Task, method: str) -> bool:
    """Whether the task has its own version of an optional method."""
    return getattr(type(task), method) is not getattr(Task, method)
