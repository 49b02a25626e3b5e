"""The labelled variants of a task, as a table and as tensors, and how they are split."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from trainables import Rows, SettingError
from trainables.data.tables import find_column
from trainables.data.tables.cells import TEXT
from trainables.tasks.parts import part_names
from trainables.tasks.tabular.columns import as_labels
from trainables.tasks.variants.esm import LONGEST, residue_tables
from trainables.tasks.variants.files import mutations_of, proteins_of, read_contacts, read_features, read_variants
from trainables.tasks.variants.proteins import AMINO_ACIDS, UNKNOWN, Mutations, Protein, find_protein, read_fasta
from trainables.tasks.variants.settings import VariantSettings
from trainables.tasks.variants.structures import read_frames
from trainables.tasks.variants.synthetic import synthetic_scans
from trainables.tasks.variants.tokens import MASK, NEW, WILD, tokenize

TARGET, SECOND, WEIGHT, PROTEIN, ROW = range(5)
"""The fields of a row's labels. A second target that is missing is -1, and ROW counts the rows of `Scans.table`."""

POSITION_BLOCKS = 10
SCORE_BINS = 4


@dataclass(frozen=True, eq=False)
class Scans:
    """A table, each row's protein and mutations, and the wild types that the task knows."""

    table: pd.DataFrame
    variants: list[tuple[Protein, Mutations]]
    wild_types: list[Protein]

    @property
    def proteins(self) -> list[Protein]:
        """The wild types that have rows."""
        used = {protein.name for protein, _ in self.variants}
        return [protein for protein in self.wild_types if protein.name in used]

    def keep(self, rows: Any, reason: str) -> "Scans":
        """Only the rows that are true, with a warning about the others."""
        rows = np.asarray(rows)
        if not rows.any():
            raise SettingError(f"No variant is left: all {len(rows)} {reason}.")
        if not rows.all():
            line = self.table.index[~rows][0]
            warnings.warn(
                f"{(~rows).sum()} of {len(rows)} variants {reason}, and are left out. The first is on line {line}.",
                stacklevel=2,
            )
        return Scans(self.table[rows], [self.variants[row] for row in np.flatnonzero(rows)], self.wild_types)


class Tokens(TensorDataset):
    """Rows of (tokens, labels), with what `prepare` must pass on to the model."""

    def __init__(self, tokens: Tensor, labels: Tensor, layout: dict[str, Any]) -> None:
        super().__init__(tokens, labels)
        self.layout = layout


def load_scans(task: VariantSettings) -> Scans:
    """The rows that the task trains and scores on."""
    if task.wild_types is None:
        table, wild_types = synthetic_scans()
    else:
        wild_types = read_fasta(task.wild_types)
    only = [find_protein(wild_types, name, "task.proteins") for name in task.proteins]
    if task.masked:
        return _masked_sites(only or wild_types, wild_types)
    columns = [name for name in (task.target, task.second_target, task.weight) if name]
    if task.split == "column":
        columns.append("split")
    if task.path:
        table, variants = read_variants(task.path, wild_types, columns, only, task.variant, task.gaps, task.strict)
    else:
        table = table.rename(columns={find_column(table, name, "The synthetic table"): name for name in columns})
        table = table[table["protein"].isin([protein.name for protein in only or wild_types])]
        owners = proteins_of(table, wild_types, "The synthetic table")
        variants = list(zip(owners, mutations_of(table, owners, "The synthetic table", task.variant), strict=True))
    scans = Scans(table, variants, wild_types).keep(table[task.target].notna(), f"have no {task.target!r}")
    if task.split == "position":
        scans = scans.keep(_position_groups(scans.variants) >= 0, "join positions that task.split=position keeps apart")
    return scans


def _masked_sites(proteins: Sequence[Protein], wild_types: list[Protein]) -> Scans:
    sites = [(p, index) for p in proteins for index, residue in enumerate(p.sequence) if residue in AMINO_ACIDS]
    rows = [(p.name, index + p.first_position, p.sequence[index]) for p, index in sites]
    table = pd.DataFrame(rows, columns=["protein", "position", "residue"])
    return Scans(table, [(protein, ((index, UNKNOWN),)) for protein, index in sites], wild_types)


def _position_groups(variants: Sequence[tuple[Protein, Mutations]]) -> np.ndarray:
    """A group per row, such that no position occurs in two groups, or -1 for a row that would join two.

    Multiple mutants link almost all positions. If there are any, positions are first dealt into a few blocks.
    """
    group_of = {}
    taken = 0
    # Dealt over whole sequences, so that leaving rows out does not move the others.
    for protein in dict.fromkeys(protein for protein, _ in variants):
        group_of[protein.name] = taken + np.random.default_rng(0).permutation(len(protein.sequence))
        taken += len(protein.sequence)
    if any(len(mutations) > 1 for _, mutations in variants):
        group_of = {name: groups % POSITION_BLOCKS for name, groups in group_of.items()}
    found = [{group_of[protein.name][index] for index, _ in mutations} or {0} for protein, mutations in variants]
    return np.array([groups.pop() if len(groups) == 1 else -1 for groups in found])


def to_rows(task: VariantSettings, scans: Scans) -> Rows:
    """Tensors, and their split."""
    proteins = scans.proteins
    contacts = read_contacts(task.contacts, scans.wild_types) if task.contacts else {}
    if task.contacts and (lacking := [protein.name for protein in proteins if protein.name not in contacts]):
        warnings.warn(f"{task.contacts} has no contacts for {lacking}.", stacklevel=2)
    frames = torch.from_numpy(read_frames(task.structures, proteins)) if task.structures else None
    tokens = tokenize(scans.variants, proteins, contacts, task.window, frames)
    if task.masked:
        tokens[:, 0, WILD] = MASK
        tokens[:, 0, NEW] = 0
    labels, layout = _labels(task, scans)
    layout["proteins"] = [[protein.name, protein.sequence, protein.first_position] for protein in proteins]
    layout["contacts"] = {protein.name: contacts.get(protein.name, []) for protein in proteins}
    if task.features:
        layout["features"] = torch.from_numpy(read_features(task.features, scans.wild_types, proteins))
    if frames is not None:
        layout["frames"] = frames
    if task.esm:
        longest = max(proteins, key=lambda protein: len(protein.sequence))
        if task.esm_use == "trunk" and len(longest.sequence) > LONGEST:
            raise SettingError(
                f"task.esm_use=trunk takes up to {LONGEST} residues, and {longest.name} has {len(longest.sequence)}. "
                "Use task.esm_use=features, or cut the wild type down to the scanned domain."
            )
        layout |= residue_tables(task.esm, proteins, features=task.esm_use == "features")
    return _split(task, scans, Tokens(tokens, labels, layout))


def _labels(task: VariantSettings, scans: Scans) -> tuple[Tensor, dict[str, Any]]:
    table = scans.table
    layout = dict[str, Any](classes=[], second_classes=[])
    labels = np.empty((len(table), 5), dtype=np.float32)
    numbers = {protein.name: number for number, protein in enumerate(scans.proteins)}
    labels[:, PROTEIN] = [numbers[protein.name] for protein, _ in scans.variants]
    labels[:, ROW] = range(len(table))
    labels[:, SECOND] = -1
    labels[:, WEIGHT] = _numbers(table[task.weight], least=0) if task.weight else 1
    if task.masked:
        labels[:, TARGET] = table["residue"].map(AMINO_ACIDS.index)
        layout["classes"] = list(AMINO_ACIDS)
    elif task.classes or table[task.target].dtype.kind not in "iuf" or table[task.target].nunique() <= 2:
        labels[:, TARGET], layout["classes"] = _classes(table[task.target])
    else:
        labels[:, TARGET] = _numbers(table[task.target])
    if task.second_target:
        labels[:, SECOND], layout["second_classes"] = _classes(table[task.second_target])
    if not labels[:, WEIGHT].any():
        raise SettingError(f"task.weight={task.weight!r} is 0 in every row, so nothing can be learnt.")
    return torch.from_numpy(labels), layout


def _numbers(column: pd.Series, least: float = -np.inf) -> pd.Series:
    values = pd.to_numeric(column, errors="coerce")
    if len(odd := column[~(np.isfinite(values) & (values >= least))]):
        rule = "a finite number" if least < 0 else f"a number of {least} or more"
        raise SettingError(f"Line {odd.index[0]}: {column.name!r} must be {rule}, not {odd.iloc[0]}. Correct it.")
    return values


def _classes(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    if column.nunique() < 2:
        raise SettingError(
            f"Column {column.name!r} has fewer than two different values, so there is nothing to predict."
        )
    if len(lone := column[column.notna() & ~column.duplicated(keep=False)]):
        raise SettingError(
            f"Line {lone.index[0]}: the class {str(lone.iloc[0])!r} of {column.name!r} has only one row. Correct or "
            "delete it."
        )
    codes, classes = pd.factorize(column.astype(TEXT) if column.dtype == object else column, sort=True)
    return codes, list(as_labels(pd.Series(classes)))


def _split(task: VariantSettings, scans: Scans, dataset: Tokens) -> Rows:
    tokens, labels = dataset.tensors
    owners = labels[:, PROTEIN].long().numpy()
    strata = labels[:, TARGET].long().numpy()
    if not dataset.layout["classes"]:
        ranks = pd.Series(labels[:, TARGET].numpy()).groupby(owners).rank(method="first", pct=True)
        strata = np.ceil(SCORE_BINS * ranks).to_numpy("int64")
    if task.split == "column":
        return Rows(dataset, labels=strata, split=part_names(scans.table["split"], task.path))
    if task.split == "position":
        return Rows(dataset, groups=_position_groups(scans.variants), test=0.2)
    if task.split == "protein":
        if len(scans.proteins) < 3:
            raise SettingError(
                f"task.split=protein needs 3 proteins or more, not {len(scans.proteins)}. Use task.split=position."
            )
        return Rows(dataset, groups=owners, test=0.2)
    # Proteins are named as groups for train.batch_groups, and do not choose the split.
    kind = "random" if task.masked else "stratified"
    groups = owners
    variants = np.arange(len(labels))
    if task.strict and len(set(scans.variants)) < len(labels):
        # A replicate on the other side of a split would be scored from memory.
        numbers = {variant: number for number, variant in enumerate(dict.fromkeys(scans.variants))}
        variants = np.array([numbers[variant] for variant in scans.variants])
        groups = variants
        kind = "grouped"
    if task.labels is None:
        return Rows(dataset, labels=strata, groups=groups, split=kind, test=0.2)

    count = variants.max() + 1
    if task.labels >= count:
        raise SettingError(
            f"task.labels={task.labels} leaves none of the {count} variants to test on. Lower or unset it."
        )
    is_known = np.isin(variants, np.random.default_rng(task.labels_seed).permutation(count)[: task.labels])
    known = np.flatnonzero(is_known)
    few, test = (Tokens(tokens[rows], labels[rows], dataset.layout) for rows in (known, np.flatnonzero(~is_known)))
    return Rows(few, labels=strata[known], groups=groups[known], split=kind, test=test)
