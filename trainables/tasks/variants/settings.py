"""The settings of the variants task. docs/tasks/variants.md describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from trainables import SettingError, Task
from trainables.tasks.bounds import Count, CountOrZero, Share, check_bounds

LABEL_FIELDS = ("path", "variant", "target", "classes", "second_target", "weight", "labels", "labels_seed")
RESIDUE_FILES = ("path", "contacts", "features", "structures")


@dataclass(frozen=True)
class VariantSettings(Task):
    path: Path | None = None
    wild_types: Path | None = None
    proteins: tuple[str, ...] = ()
    variant: str | None = None
    target: str = "score"
    classes: bool = False
    second_target: str | None = None
    weight: str | None = None
    masked: bool = False
    contacts: Path | None = None
    features: Path | None = None
    split: Literal["random", "position", "protein", "column"] = "random"
    labels: Count | None = None
    labels_seed: CountOrZero = 0

    window: Count = 16
    width: Count = 32
    depth: Count = 2
    heads: Count = 2
    dropout: Share = 0.0
    sites: bool = True
    site_dropout: Share = 0.0
    head: Literal["mlp", "gp"] = "mlp"
    inducing_points: Count = 64
    balance: bool = True
    contrastive: bool = False

    structures: Path | None = None
    radius: Annotated[float, Field(ge=1)] = 10.0
    esm: str | None = None
    esm_use: Literal["log_odds", "features", "trunk"] = "features"
    gaps: tuple[float, ...] = ()
    strict: bool = True

    data_fields = (
        *LABEL_FIELDS,
        *("wild_types", "proteins", "masked", "contacts", "features", "split", "window"),
        *("structures", "esm", "esm_use", "gaps", "strict"),
    )

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.width % self.heads:
            raise SettingError(f"task.width={self.width} must be a multiple of task.heads={self.heads}.")
        if self.masked and self.split == "column":
            raise SettingError("task.split=column needs a table, and task.masked reads none. Use random or protein.")
        if self.contacts and self.structures:
            raise SettingError("task.contacts would have no effect: task.structures chooses the neighbours. Unset one.")
        for name, need in self._unmet_needs().items():
            if need and (value := getattr(self, name)) != getattr(VariantSettings, name):
                raise SettingError(f"task.{name}={value} needs {need}.")

    def _unmet_needs(self) -> dict[str, str | bool]:
        needs: dict[str, str | bool] = {
            **dict.fromkeys(RESIDUE_FILES, not self.wild_types and "task.wild_types, a FASTA file"),
            "radius": not self.structures and "task.structures",
            "esm_use": not self.esm and "task.esm",
            "wild_types": not (self.path or self.masked) and "task.path, or task.masked=true",
            "labels": self.split != "random" and "task.split=random",
            "labels_seed": self.labels is None and "task.labels",
            "site_dropout": not self.sites and "task.sites=true",
            "inducing_points": self.head != "gp" and "task.head=gp",
            "second_target": self.head == "gp" and "task.head=mlp",
        }
        labelled = (*LABEL_FIELDS, "sites", "site_dropout", "head", "balance", "contrastive", "esm")
        return needs | dict.fromkeys(labelled if self.masked else (), "task.masked=false")
