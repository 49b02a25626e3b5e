"""Structures from PDB or mmCIF files, aligned to their wild types."""

import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainables import SettingError
from trainables.errors import import_extra
from trainables.tasks.variants.proteins import UNKNOWN, Protein

SUFFIXES = (".pdb", ".ent", ".cif", ".mmcif")
BACKBONE = ("N", "CA", "C")
RESIDUE_SPACING = 3.8
"""Ångströms between neighbours in a chain."""


def read_frames(path: Path, proteins: Sequence[Protein]) -> np.ndarray:
    """(residues of all the proteins, 4, 3): each residue's place, then its three axes. All 0 if it has no atoms.

    `path` is the only protein's file, or a folder with a file named after each protein.
    """
    return np.concatenate([_frames(_backbone(_file_of(path, protein, len(proteins)), protein)) for protein in proteins])


def distances(frames: np.ndarray) -> np.ndarray:
    """Between all residues of one protein. One without atoms is as far from the others as in a stretched chain."""
    from scipy.spatial.distance import cdist

    placed = frames[:, 1:].any((1, 2))
    order = np.arange(len(frames))
    stretched = RESIDUE_SPACING * np.abs(order[:, None] - order)
    return np.where(np.outer(placed, placed), cdist(frames[:, 0], frames[:, 0]), stretched)


def _file_of(path: Path, protein: Protein, proteins: int) -> Path:
    if not path.exists():
        raise SettingError(f"task.structures={path} does not exist.")
    if not path.is_dir():
        if proteins > 1:
            raise SettingError(f"task.structures={path} is one file, for {proteins} proteins. Give a folder of them.")
        return path
    full = protein.name.casefold()
    wanted = {name + suffix for name in (full, *full.split("|")) for suffix in SUFFIXES}
    files = sorted(file for file in path.iterdir() if file.name.casefold().removesuffix(".gz") in wanted)
    if len(files) != 1:
        raise SettingError(
            f"task.structures={path} needs one file named {protein.name}.pdb or {protein.name}.cif, and has "
            f"{[file.name for file in files] or 'none'}."
        )
    return files[0]


def _backbone(file: Path, protein: Protein) -> np.ndarray:
    """(residues, 3 atoms, 3), NaN where unknown. From the first model's chain that is most like the wild type."""
    gemmi = import_extra("gemmi", "proteins", "task.structures")
    try:
        structure = gemmi.read_structure(str(file), format=gemmi.CoorFormat.Detect)
    except (RuntimeError, ValueError, OSError) as error:
        raise SettingError(f"{file} is not a PDB or mmCIF file: {error}") from None
    structure.setup_entities()
    structure.remove_alternative_conformations()
    chains = [chain for chain in structure[0] if len(chain.get_polymer())] if len(structure) else []
    if not chains:
        raise SettingError(f"{file} holds no protein chain. Give a PDB or mmCIF file with ATOM records.")
    names = [gemmi.expand_one_letter(letter, gemmi.ResidueKind.AA) or "UNK" for letter in protein.sequence]
    # Gaps cost more than a substitution, so that one is not taken for two gaps, but little where the chain is broken.
    scoring = gemmi.AlignmentScoring()
    scoring.match = 4
    scoring.mismatch = -2
    scoring.gapo = -8
    scoring.gape = 0
    scoring.good_gapo = 0
    scoring.bad_gapo = -8
    aligned = [
        (gemmi.align_sequence_to_polymer(names, chain.get_polymer(), gemmi.PolymerType.PeptideL, scoring), chain)
        for chain in chains
    ]
    alignment, chain = max(aligned, key=lambda pair: pair[0].match_count)
    where = f"{file}, chain {chain.name}"
    atoms = np.full((len(protein.sequence), len(BACKBONE), 3), np.nan)
    for index, residue in _pairs(alignment.cigar_str(), list(chain.get_polymer()), protein, where):
        letter = gemmi.find_tabulated_residue(residue.name).one_letter_code.upper().strip() or UNKNOWN
        if letter != protein.sequence[index] and UNKNOWN not in (letter, protein.sequence[index]):
            raise SettingError(
                f"{where} has {residue.name} {residue.seqid} where {protein.name} has {protein.sequence[index]} at "
                f"position {index + protein.first_position}. Give a structure of the wild type itself."
            )
        if all(found := [residue.find_atom(name, "*") for name in BACKBONE]):
            atoms[index] = [atom.pos.tolist() for atom in found]
    _check_coverage(np.isnan(atoms).any((1, 2)), protein, where)
    return atoms


def _pairs(cigar: str, residues: list[Any], protein: Protein, where: str) -> Iterator[tuple[int, Any]]:
    """Each aligned residue with its index in the wild type. The chain may run on past either end, as a tag does."""
    runs = [(int(count), kind) for count, kind in re.findall(r"(\d+)([MID])", cigar)]
    matched = [number for number, (_, kind) in enumerate(runs) if kind == "M"]
    index = used = 0
    for number, (count, kind) in enumerate(runs):
        if kind == "M":
            yield from enumerate(residues[used : used + count], index)
        elif kind == "D" and matched and matched[0] < number < matched[-1]:
            raise SettingError(
                f"{where} has {count} residue(s) from {residues[used].name} {residues[used].seqid} on that "
                f"{protein.name} lacks after position {index - 1 + protein.first_position}. Give a structure of the "
                "wild type itself."
            )
        if kind != "D":
            index += count
        if kind != "I":
            used += count


def _check_coverage(missing: np.ndarray, protein: Protein, where: str) -> None:
    if missing.all():
        raise SettingError(f"{where} has the atoms N, CA and C of no residue of {protein.name}. Give a full backbone.")
    if missing.any():
        warnings.warn(
            f"{where} lacks {missing.sum()} of the {len(missing)} residues of {protein.name}, first at position "
            f"{missing.argmax() + protein.first_position}. They are joined to the others by sequence alone.",
            stacklevel=2,
        )


def _frames(atoms: np.ndarray) -> np.ndarray:
    """A residue's place is where its C-beta would be, so that glycine has one too. Its axes turn with the protein."""
    nitrogen, alpha, carbon = atoms.transpose(1, 0, 2)
    incoming = alpha - nitrogen
    outgoing = carbon - alpha
    normal = np.cross(incoming, outgoing)
    # The ideal backbone geometry of trRosetta (Yang et al., 2020).
    beta = alpha - 0.58273431 * normal + 0.56802827 * incoming - 0.54067466 * outgoing
    axes = np.stack([outgoing, np.cross(normal, outgoing), normal], axis=1)
    axes /= np.linalg.norm(axes, axis=2, keepdims=True).clip(min=1e-9)
    centred = beta - np.nanmean(beta, axis=0)
    return np.nan_to_num(np.concatenate([centred[:, None], axes], axis=1)).astype("float32")
