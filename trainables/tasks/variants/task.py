"""The variants task."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainables import Rows, SettingError
from trainables.tasks.variants.explain import explain
from trainables.tasks.variants.files import mutations_of, proteins_of
from trainables.tasks.variants.losses import loss_terms, scores
from trainables.tasks.variants.network import Network
from trainables.tasks.variants.proteins import Protein
from trainables.tasks.variants.report import report
from trainables.tasks.variants.scans import PROTEIN, SECOND, TARGET, WEIGHT, load_scans, to_rows
from trainables.tasks.variants.settings import VariantSettings
from trainables.tasks.variants.tokens import first_sites, tokenize


@dataclass(frozen=True)
class Variants(VariantSettings):
    """Predict the effect of protein variants. Without files, on synthetic scans."""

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
        where = "The table to predict on"
        proteins = _proteins(state)
        owners = proteins_of(table, proteins, where)
        variants = list(zip(owners, mutations_of(table, owners, where, self.variant), strict=True))
        return (tokenize(variants, proteins, state["contacts"], self.window, state.get("frames")),)

    def outputs(self, predictions: Any, state: Any) -> dict[str, Any]:
        columns = {"prediction": predictions["score"].numpy()} if "score" in predictions else {}
        for prefix in ("", "second_"):
            if classes := state[f"{prefix}classes"]:
                chances = predictions[f"{prefix}logits"].double().softmax(1).numpy()
                columns[f"{prefix}prediction"] = [classes[index] for index in chances.argmax(1)]
                columns |= {f"{prefix}probability_{label}": chances[:, index] for index, label in enumerate(classes)}
        return columns | ({"variance": predictions["variance"].numpy()} if "variance" in predictions else {})

    def explain(self, model: Any, table: Any, state: Any) -> dict[str, Any]:
        """The tables "embeddings", "attention" and "layer_attention" for any variants, from a model in eval mode."""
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
