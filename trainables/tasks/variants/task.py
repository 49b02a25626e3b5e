"""The task and its settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from trainables import Rows, SettingError, Task
from trainables.tasks.variants.files import mutations_of, proteins_of
from trainables.tasks.variants.losses import loss_terms, scores
from trainables.tasks.variants.network import Network
from trainables.tasks.variants.proteins import Protein
from trainables.tasks.variants.report import explain, report
from trainables.tasks.variants.scans import PROTEIN, SECOND, TARGET, WEIGHT, load_scans, to_rows
from trainables.tasks.variants.tokens import first_sites, tokenize

LABEL_FIELDS = ("path", "variant", "target", "classes", "second_target", "weight", "labels", "labels_seed")


@dataclass(frozen=True)
class Variants(Task):
    """Predict the effect of protein variants. Without files, on synthetic scans."""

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
    labels: int | None = None
    labels_seed: int = 0

    window: int = 16
    width: int = 32
    depth: int = 2
    heads: int = 2
    dropout: float = 0.0
    sites: bool = True
    site_dropout: float = 0.0
    head: Literal["mlp", "gp"] = "mlp"
    inducing_points: int = 64
    balance: bool = True
    contrastive: bool = False

    data_fields = (*LABEL_FIELDS, "wild_types", "proteins", "masked", "contacts", "features", "split", "window")

    def __post_init__(self) -> None:
        for name in ("labels", "window", "width", "depth", "heads", "inducing_points"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise SettingError(f"task.{name}={value} must be at least 1.")
        for name in ("dropout", "site_dropout"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise SettingError(f"task.{name}={value} must be at least 0 and below 1.")
        if self.labels_seed < 0:
            raise SettingError(f"task.labels_seed={self.labels_seed} must be at least 0.")
        if self.width % self.heads:
            raise SettingError(f"task.width={self.width} must be a multiple of task.heads={self.heads}.")
        if self.masked and self.split == "column":
            raise SettingError("task.split=column needs a table, and task.masked reads none. Use random or protein.")
        for name, need in self._unmet_needs().items():
            if need and (value := getattr(self, name)) != getattr(Variants, name):
                raise SettingError(f"task.{name}={value} needs {need}.")

    def _unmet_needs(self) -> dict[str, str | bool]:
        needs: dict[str, str | bool] = {
            **dict.fromkeys(("path", "contacts", "features"), not self.wild_types and "task.wild_types, a FASTA file"),
            "wild_types": not (self.path or self.masked) and "task.path, or task.masked=true",
            "labels": self.split != "random" and "task.split=random",
            "labels_seed": self.labels is None and "task.labels",
            "site_dropout": not self.sites and "task.sites=true",
            "inducing_points": self.head != "gp" and "task.head=gp",
            "second_target": self.head == "gp" and "task.head=mlp",
        }
        labelled = (*LABEL_FIELDS, "sites", "site_dropout", "head", "balance", "contrastive")
        return needs | dict.fromkeys(labelled if self.masked else (), "task.masked=false")

    def data(self) -> Rows:
        return to_rows(self, load_scans(self))

    def prepare(self, train: Any) -> dict[str, Any]:
        state = dict(train.dataset.layout)
        labels = train.tensors[1]
        labels = labels[labels[:, WEIGHT] > 0].float()
        for name in ("second_target", "balance", "contrastive"):
            if not state["classes"] and (value := getattr(self, name)) != getattr(Variants, name):
                raise SettingError(f"task.{name}={value} needs classes, but task.target={self.target!r} holds scores.")
        if self.head == "gp" and len(state["classes"]) > 2:
            raise SettingError(
                f"task.head=gp predicts a score or two classes, not {state['classes']}. Use task.head=mlp."
            )
        features = state.get("features", torch.zeros(first_sites(_proteins(state))[-1], 0))
        if self.features:
            features = (features - features.mean(0)) / features.std(0, correction=0).clamp_min(1e-12)
        balance = self.balance and not self.masked
        return state | {
            "rows": len(labels),
            "features": features,
            "class_weights": _class_weights(labels[:, TARGET], len(state["classes"]), balance),
            "second_weights": _class_weights(labels[:, SECOND], len(state["second_classes"]), balance),
            **_score_scales(labels, len(state["proteins"])),
        }

    def model(self, state: Any) -> Network:
        return Network(self, state)

    def loss(self, model: Any, batch: Any) -> Any:
        return loss_terms(model, batch[0], batch[1], self.contrastive)

    def score(self, predictions: Any, targets: Tensor) -> dict[str, float]:
        return scores(predictions, targets)

    def report(self, model: Any, data: Any) -> dict[str, Any]:
        return report(self, model, data)

    def inputs(self, table: Any, state: Any) -> tuple[Tensor]:
        if self.masked:
            raise SettingError("A model trained with task.masked=true scores no variants. Adapt it to labels first.")
        where, proteins = "The table to predict on", _proteins(state)
        owners = proteins_of(table, proteins, where)
        variants = list(zip(owners, mutations_of(table, owners, where, self.variant), strict=True))
        return (tokenize(variants, proteins, state["contacts"], self.window),)

    def outputs(self, predictions: Any, state: Any) -> dict[str, Any]:
        columns = {"prediction": predictions["score"].numpy()} if "score" in predictions else {}
        for prefix in ("", "second_"):
            if classes := state[f"{prefix}classes"]:
                chances = predictions[f"{prefix}logits"].double().softmax(1).numpy()
                columns[f"{prefix}prediction"] = [classes[index] for index in chances.argmax(1)]
                columns |= {f"{prefix}probability_{label}": chances[:, index] for index, label in enumerate(classes)}
        return columns | ({"variance": predictions["variance"].numpy()} if "variance" in predictions else {})

    def explain(self, model: Any, table: Any, state: Any) -> dict[str, Any]:
        """The tables "embeddings" and "attention" for any variants. The model must be in eval mode."""
        return explain(model, self.inputs(table, state)[0], _proteins(state))


def _proteins(state: Any) -> list[Protein]:
    return [Protein(*fields) for fields in state["proteins"]]


def _class_weights(codes: Tensor, classes: int, balance: bool) -> Tensor:
    if not (classes and balance):
        return torch.ones(classes)
    counts = torch.bincount(codes[codes >= 0].long(), minlength=classes).clamp_min(1)
    return counts.sum() / (classes * counts)


def _score_scales(labels: Tensor, proteins: int) -> dict[str, Tensor]:
    """Assays differ in scale, so each protein has its own. One without varied training rows takes that of all."""
    own = [labels[labels[:, PROTEIN] == protein, TARGET] for protein in range(proteins)]
    own = [values if len(values.unique()) > 1 else labels[:, TARGET] for values in own]
    return {
        "means": torch.tensor([values.mean().item() for values in own]),
        "stds": torch.tensor([values.std(correction=0).item() or 1.0 for values in own]),
    }
