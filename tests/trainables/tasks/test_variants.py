import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr

from tests.versions import imports_gpytorch
from trainables import SettingError, check_task, fit
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.tasks.variants import Variants
from trainables.tasks.variants.losses import contrastive_term
from trainables.tasks.variants.scans import SECOND, TARGET
from trainables.tasks.variants.synthetic import synthetic_scans
from trainables.tasks.variants.tokens import MASK, NEW, SITE, WILD

SMALL = Variants(proteins=("alpha",), window=4, width=16, depth=1)
QUICK = {"epochs": 8, "lr": 1e-2, "val_batch_size": 512}


@pytest.fixture
def on_files(tmp_path):
    table, proteins = synthetic_scans()
    (tmp_path / "w.fasta").write_text(f">alpha\n{proteins[0].sequence}\n")
    table = table[table.protein == "alpha"]

    def on_files(columns=None, **settings):
        table.assign(**(columns or {})).to_csv(tmp_path / "t.csv", index=False)
        return replace(SMALL, path=tmp_path / "t.csv", wild_types=tmp_path / "w.fasta", **settings)

    return on_files


@pytest.mark.parametrize(
    "settings",
    [
        {"site_dropout": 0.5, "dropout": 0.1},
        {"masked": True},
        pytest.param({"head": "gp"}, marks=imports_gpytorch),
        {"target": "label", "second_target": "mechanism", "contrastive": True},
    ],
)
def test_contract_holds(settings):
    check_task(replace(SMALL, **settings))


def test_the_report_joins_predictions_to_their_own_rows():
    run = fit(SMALL, QUICK)
    with torch.no_grad():
        report = SMALL.report(run.model, run.data)
        rows = report["predictions"].query("set == 'val'")
        again = SMALL.outputs(SMALL.predict(run.model, SMALL.inputs(rows, run.state)), run.state)
    np.testing.assert_allclose(again["prediction"], rows.prediction, atol=1e-6)  # other batches round differently
    assert run.metrics["val/spearman"] == pytest.approx(spearmanr(rows.score, rows.prediction).statistic)
    assert run.metrics["val/spearman"] > 0.6
    assert set(report["baselines"]["data"]) == {"synthetic"}
    assert list(report["embeddings"].variant) == list(rows.variant)
    np.testing.assert_allclose(report["attention"].groupby("variant").attention.sum(), 1, rtol=1e-5)


def test_lora_adapts_to_a_new_protein_with_its_own_scale(tmp_path):
    source = fit(replace(SMALL, proteins=("beta", "gamma")), {"steps": 5})
    source.save(weights := tmp_path / "w.safetensors")
    adapting = {
        "init_from": str(weights),
        "init_skip": ["head", "sites"],
        "lora": "attention",
        "unfreeze": ["head", "sites"],
    }
    run = fit(replace(SMALL, labels=60), {"steps": 5, **adapting}, folds={"count": 4})
    before, after = source.model.trunk.state_dict(), run.model.trunk.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"blocks.0.attention.in_proj_weight", "blocks.0.attention.out_proj.weight"}
    assert (len(run.data["train"]), len(run.data["val"])) == (45, 15)
    assert run.model.means[0] == pytest.approx(next(run.data["train"].batches(45))[1][:, TARGET].mean())


def mutated_sites(part):
    tokens = next(part.batches(len(part)))[0]
    return set(tokens[..., SITE][tokens[..., NEW] > 0].tolist())


def test_no_position_or_protein_is_on_two_sides():
    with pytest.warns(UserWarning, match="join positions"):
        sites = [mutated_sites(part) for part in fit(replace(SMALL, split="position"), {"steps": 1}).data.values()]
    assert sum(map(len, sites)) == len(set.union(*sites))
    parts = fit(replace(SMALL, split="protein", proteins=()), {"steps": 1}).data
    assert sum(len({site // 48 for site in mutated_sites(part)}) for part in parts.values()) == 4


def test_a_split_column_is_followed(on_files):
    task = on_files({"Split": lambda t: np.where(t.score > -0.2, "test", "train")}, split="column")
    assert next(fit(task, {"steps": 1}).data["test"].batches(999))[1][:, TARGET].min() > -0.2


@pytest.mark.parametrize("labels", [None, 60])
def test_replicates_of_a_variant_stay_on_one_side_of_a_random_split(on_files, labels):
    task = on_files(labels=labels)
    table = pd.read_csv(task.path)
    pd.concat([table, table.assign(score=table.score + 0.01)]).to_csv(task.path, index=False)

    def shared_variants(task):
        fold = load_data(task, FoldSettings(copies="apart")).fold(0)
        parts = [fold.train, fold.sets["val"], fold.sets["test"]]
        found = [{row.numpy().tobytes() for row in part.batch(0, len(part))[0]} for part in parts]
        return sum(map(len, found)) - len(set.union(*found))

    assert shared_variants(task) == 0 < shared_variants(replace(task, strict=False))


def test_rows_of_weight_zero_change_nothing(on_files):
    def run(junk):
        columns = {"w": lambda t: t.index % 2, "score": lambda t: t.score.where(t.index % 2 == 1, junk)}
        return fit(on_files(columns, weight="w", strict=False), {"steps": 5}, folds={"split": "random"}).metrics

    first, second = run(0), run(50)
    assert (first["val/loss"], first["val/rmse"]) == (second["val/loss"], second["val/rmse"])


def test_two_outputs_weigh_classes_and_skip_missing_labels():
    task = replace(SMALL, target="label", second_target="mechanism")
    run = fit(task, {"steps": 1})
    tokens, labels = next(run.data["train"].batches(999))
    terms, logits = task.loss(run.model, (tokens, labels)), run.model(tokens)
    for term, name, field in (("cross_entropy", "logits", TARGET), ("second", "second_logits", SECOND)):
        # With balanced weights, each class counts for half.
        halves = [-logits[name].log_softmax(1)[labels[:, field] == label, label].mean() for label in (0, 1)]
        torch.testing.assert_close(terms[term].total / terms[term].weight, sum(halves) / 2)


def test_contrastive_term_by_hand():
    term = contrastive_term(torch.tensor([[1.0, 0], [0, 2], [3, 3]]), torch.tensor([0, 0, 1]), torch.ones(3))
    assert (term.total.item(), term.weight.item()) == pytest.approx((1 + 2 * math.sqrt(0.5), 3))


def test_a_masked_residue_is_hidden_and_is_the_label():
    tokens, labels = replace(SMALL, masked=True).data().dataset.tensors
    assert (
        "".join("ACDEFGHIKLMNPQRSTVWY"[int(label)] for label in labels[:, TARGET]) == synthetic_scans()[1][0].sequence
    )
    assert (tokens[:, 0, WILD] == MASK).all() and not tokens[..., NEW].any()
    assert (tokens[:, 1:, SITE] != tokens[:, :1, SITE]).all()


@pytest.mark.parametrize("target", ["score", "label"])
@imports_gpytorch
def test_gp_predictions_equal_gpytorchs_and_export(target):
    model = fit(replace(SMALL, head="gp", target=target), {"steps": 20, "lr": 3e-2}).model
    head, pooled = model.head, torch.randn(9, 16, generator=torch.Generator().manual_seed(0))
    tokens = SMALL.data().dataset.tensors[0][:5]
    with torch.no_grad():
        exported = torch.export.export(model, (tokens,)).module()(tokens)
        torch.testing.assert_close(exported, model(tokens))
        expected, found = head.likelihood(head.gp(head.project(pooled))), head(pooled)
    # Both factorise a 64 x 64 kernel matrix that was computed in 32 bits.
    if target == "score":
        torch.testing.assert_close(found, torch.stack([expected.mean, expected.variance], 1), atol=1e-3, rtol=0)
    else:
        torch.testing.assert_close(found[:, 1].exp(), expected.probs, atol=1e-3, rtol=0)


def test_features_reach_the_prediction(on_files, tmp_path):
    pd.DataFrame({"position": range(1, 49), "burial": np.arange(48) % 5}).to_csv(tmp_path / "f.csv", index=False)
    run = fit(on_files(features=tmp_path / "f.csv"), {"steps": 1})
    tokens = next(run.data["val"].batches(8))[0]
    before = run.model(tokens)["score"]
    run.model.features.zero_()
    assert (run.model(tokens)["score"] != before).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "scan.csv"}, "needs task.wild_types"),
        ({"proteins": ("alhpa",)}, "Did you mean 'alpha'"),
        ({"contrastive": True}, "needs classes"),
        ({"inducing_points": 8}, "needs task.head=gp"),
        ({"masked": True, "target": "label"}, "needs task.masked=false"),
        ({"window": 1}, "task.window=2 or more"),
        ({"labels": 9999}, "leaves none"),
        ({"split": "protein"}, "3 proteins or more"),
        ({"heads": 3}, "multiple of task.heads"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        fit(replace(SMALL, **settings), {"steps": 1})
