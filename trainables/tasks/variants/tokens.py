"""A variant as the model sees it: the residues nearest to its mutations, one token each."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trainables import SettingError
from trainables.tasks.variants.proteins import AMINO_ACIDS, STOP, UNKNOWN, Mutations, Protein
from trainables.tasks.variants.structures import distances

WILD, NEW, OFFSET, SITE = range(4)
"""A token's fields: its wild-type letter, its new letter or 0, its place beside the nearest mutation, and its index
among all the proteins' residues. A padding token is all 0."""

LETTERS = "." + AMINO_ACIDS + STOP + UNKNOWN + "?"
MASK = LETTERS.index("?")
FARTHEST = 8
CONTACT = 2 * FARTHEST + 1
CHUNK_CELLS = 2**22


def first_sites(proteins: Sequence[Protein]) -> list[int]:
    """Where each protein's residues start among all, and last their number."""
    return list(accumulate((len(protein.sequence) for protein in proteins), initial=0))


def tokenize(
    variants: Sequence[tuple[Protein, Mutations]],
    proteins: Sequence[Protein],
    contacts: Mapping[str, Sequence[Sequence[int]]],
    window: int,
    frames: Tensor | None = None,
) -> Tensor:
    """(variants, tokens, 4): mutated residues first, then their neighbours in sequence and contacts, then the rest.

    With the `frames` of all residues, the mutated ones are followed by those nearest to them in space.
    """
    if (most := max(len(mutations) for _, mutations in variants)) > window:
        raise SettingError(
            f"A variant has {most} mutations, more than task.window={window} holds. Train with task.window={most} or "
            "more."
        )
    tokens = np.zeros((len(variants), min(window, max(len(p.sequence) for p in proteins)), 4), dtype=np.int32)
    rows_of: dict[str, list[int]] = {}
    for row, (protein, _) in enumerate(variants):
        rows_of.setdefault(protein.name, []).append(row)
    for protein, first_site in zip(proteins, first_sites(proteins), strict=False):
        rows = rows_of.get(protein.name, [])
        step = max(1, CHUNK_CELLS // len(protein.sequence))
        apart = None
        if rows and frames is not None:
            apart = distances(frames[first_site : first_site + len(protein.sequence)].numpy())
        for chunk in (rows[start : start + step] for start in range(0, len(rows), step)):
            mutations = [variants[row][1] for row in chunk]
            fields = _windows(mutations, protein, contacts.get(protein.name, ()), window, apart)
            fields[..., SITE] += first_site
            tokens[chunk, : fields.shape[1]] = fields
    return torch.from_numpy(tokens)


def _windows(
    variants: Sequence[Mutations],
    protein: Protein,
    contacts: Sequence[Sequence[int]],
    window: int,
    apart: np.ndarray | None,
) -> np.ndarray:
    length = len(protein.sequence)
    sites = np.arange(length, dtype=np.int32)
    new = np.zeros((len(variants), length), dtype=np.int32)
    for row, mutations in enumerate(variants):
        for index, letter in mutations:
            new[row, index] = LETTERS.index(letter)
    centres = new > 0
    centres[~centres.any(1), length // 2] = True  # the wild type itself
    since = sites - np.maximum.accumulate(np.where(centres, sites, -2 * length), axis=1)
    until = np.minimum.accumulate(np.where(centres, sites, 3 * length)[:, ::-1], axis=1)[:, ::-1] - sites
    offsets = np.where(since <= until, since, -until)
    gaps = np.abs(offsets).astype(np.float32)
    places = offsets.clip(-FARTHEST, FARTHEST) + FARTHEST
    touching = np.zeros_like(centres)
    for first, second in contacts:
        touching[:, first] |= centres[:, second]
        touching[:, second] |= centres[:, first]
    touching &= gaps > 1
    gaps[touching] = 1.5
    places[touching] = CONTACT
    if apart is not None:
        gaps = np.stack([apart[mutated].min(0) for mutated in centres])
    nearest = gaps.argsort(axis=1, kind="stable")[:, :window]  # (variants, tokens)
    wild = np.array([LETTERS.index(letter if letter in LETTERS else UNKNOWN) for letter in protein.sequence])
    return np.stack([wild[nearest], *(np.take_along_axis(field, nearest, 1) for field in (new, places)), nearest], -1)
