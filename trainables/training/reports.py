"""Saving the tables and figures of `Task.report`."""

import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from trainables.csv_text import table_csv
from trainables.data.parts import Fold
from trainables.errors import SettingError
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location
from trainables.training.evaluation import Evaluator


def make_report(evaluator: Evaluator, fold: Fold, with_test: bool = True) -> Mapping[str, Any]:
    """Call the task's `report` on the evaluator's model."""
    data = {name: part for name, part in fold.for_report(evaluator.place).items() if with_test or name != "test"}
    seed_all(derive(Purpose.EVALUATE), evaluator.ranks.device)
    with torch.no_grad():
        return evaluator.task.report(evaluator.model.eval(), data) or {}


def make_level_report(evaluator: Evaluator, fold: Fold, levels: Iterable[tuple[float, Any]]) -> Mapping[str, Any]:
    """Call the task's `report_levels` on each level's sparsity and model."""

    def place(batch: Any) -> Any:
        evaluator.pulse()  # scoring many models can take longer than a slot may stay silent
        return evaluator.place(batch)

    seed_all(derive(Purpose.EVALUATE), evaluator.ranks.device)
    with torch.no_grad():
        return evaluator.task.report_levels(levels, fold.for_report(place)) or {}


def save_report(items: Mapping[str, Any], folder: Location) -> dict[str, str]:
    """Write each figure as PNG and each table as CSV. Returns the titles by file name."""
    titles: dict[str, str] = {}
    for title, item in items.items():
        stem = re.sub(r"[^\w-]+", "_", title).strip("_")[:80] or "item"
        stem += f"_{len(titles)}" * any(name.startswith(f"{stem}.") for name in titles)
        if hasattr(item, "savefig"):
            picture = io.BytesIO()
            item.savefig(picture, format="png", dpi=110, bbox_inches="tight")
            name = f"{stem}.png"
            content = picture.getvalue()
        elif hasattr(item, "to_csv") or isinstance(item, Mapping | list):
            name = f"{stem}.csv"
            content = table_csv(item).encode()
        else:
            raise SettingError(
                f"The task's report holds a {type(item).__name__} as {title!r}. Give a table or a figure."
            )
        (folder / name).write(content)
        titles[name] = title
    return titles
