"""Wild types, and mutations in the notations that people use."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trainables import SettingError
from trainables.data.tables import read_text
from trainables.errors import nearest

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
STOP = "*"
UNKNOWN = "X"
THREE_LETTERS = dict(
    zip(
        re.findall("...", "ALACYSASPGLUPHEGLYHISILELYSLEUMETASNPROGLNARGSERTHRVALTRPTYRTER"),
        AMINO_ACIDS + STOP,
        strict=True,
    )
)
WILD_TYPE_NAMES = ("wt", "_wt", "wildtype", "wild type", "wild-type", "wild_type", "=", "p.=", "p.(=)")

Mutations = tuple[tuple[int, str], ...]
"""Each changed residue's index in the sequence and its new letter, in order of position."""


@dataclass(frozen=True)
class Protein:
    """A wild type. Files call its first residue `first_position`."""

    name: str
    sequence: str
    first_position: int = 1

    def index(self, position: int) -> int:
        """Where a position lies in the sequence. Raises ValueError if outside."""
        if not 0 <= position - self.first_position < len(self.sequence):
            last = self.first_position + len(self.sequence) - 1
            raise ValueError(
                f"position {position} is outside {self.name}, which runs from {self.first_position} to {last}"
            )
        return position - self.first_position


def read_fasta(path: Path) -> list[Protein]:
    """The records of a FASTA file. A header may hold `first_position=N`."""
    records: list[tuple[str, list[str]]] = []
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if line.startswith(">"):
            records.append((line[1:].strip(), []))
        elif line and not line.startswith((";", "#", "```")):
            letters = re.sub(r"[\s\d]", "", line).upper()
            if not records or not re.fullmatch(r"[A-Z]*\*?", letters):
                raise SettingError(
                    f"{path}, line {number}: {line[:30]!r} is not FASTA. Write a line '>name', then the residues "
                    "without gaps."
                )
            records[-1][1].append(letters)
    proteins = [_record(header, "".join(lines), path) for header, lines in records]
    names = [protein.name.casefold() for protein in proteins]
    if not names or len(set(names)) < len(names):
        raise SettingError(f"{path} needs one or more records, each with a name of its own. It has {names[:20]}.")
    return proteins


def _record(header: str, sequence: str, path: Path) -> Protein:
    first = re.search(r"(?i)first[ _-]?position\s*[=:]?\s*(\S*)", header)
    if not header or not sequence or STOP in sequence[:-1] or (first and not re.fullmatch(r"-?\d+", first[1])):
        raise SettingError(
            f"{path}: the record '>{header}' needs a name, a whole first_position if any, and residues with no stop "
            "inside."
        )
    return Protein(header.split()[0], sequence, int(first[1]) if first else 1)


def find_protein(proteins: Iterable[Protein], name: str, where: object) -> Protein:
    """The wild type of this name, in any letter case. UniProt's `sp|P04147|PABP_YEAST` answers to each part."""
    known = {protein.name.casefold(): protein for protein in proteins}
    key = name.casefold()
    matches = [known[key]] if key in known else [protein for full, protein in known.items() if key in full.split("|")]
    if len(matches) != 1:
        raise SettingError(f"{where}: no wild type is called {name!r}. {nearest(key, known)}")
    return matches[0]


def split_variant(text: str) -> list[tuple[str, int, str]]:
    """The (old, position, new) of `A108G,K154E`, `A108G:K154E` or `p.[Ala108Gly;Lys154Glu]`. Raises ValueError."""
    if text.lower() in WILD_TYPE_NAMES:
        return []
    found = []
    for part in filter(None, re.split(r"[\s,;:+/|()\[\]]+", re.sub(r"\bP\.", "", text.upper()))):
        match = re.fullmatch(r"([A-Z]{3}|[A-Z*])(-?\d+)([A-Z]{3}|[A-Z*=])", part)
        old, new = (THREE_LETTERS.get(match[group], match[group]) if match else "??" for group in (1, 3))
        new = {"=": old, "X": STOP}.get(new, new)
        if not match or len(old) > 1 or new not in THREE_LETTERS.values():
            raise ValueError(f"{part!r} is not a substitution such as A108G, p.Ala108Gly or A108*")
        found.append((old, int(match[2]), new))
    if not found:
        raise ValueError("it names no substitution. Write WT for the wild type")
    return found


def parse_variant(text: str, protein: Protein) -> Mutations:
    """A variant's mutations, checked against the wild type. Raises ValueError."""
    changes: dict[int, str] = {}
    for old, position, new in split_variant(text):
        index = protein.index(position)
        if protein.sequence[index] != old:
            raise ValueError(f"{protein.name} has {protein.sequence[index]} at position {position}, not {old}")
        if changes.setdefault(index, new) != new:
            raise ValueError(f"position {position} is changed twice")
    return tuple(sorted((index, new) for index, new in changes.items() if new != protein.sequence[index]))


def fitting_first_position(variants: Iterable[str], protein: Protein) -> int | None:
    """The one other numbering under which all these variants agree with the wild type, if there is one."""
    fitting: set[int] | None = None
    for text in variants:
        try:
            changes = split_variant(text)
        except ValueError:
            continue
        for old, position, _ in changes:
            firsts = {position - index for index, residue in enumerate(protein.sequence) if residue == old}
            fitting = firsts if fitting is None else fitting & firsts
    return min(fitting) if fitting and len(fitting) == 1 and protein.first_position not in fitting else None
