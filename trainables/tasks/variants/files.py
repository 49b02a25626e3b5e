"""Tables of variants, contacts and per-residue features."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from trainables import SettingError, read_table
from trainables.data.tables import column_key, find_column
from trainables.data.tables.cells import TEXT
from trainables.tasks.table_folders import table_files
from trainables.tasks.variants.proteins import Mutations, Protein, find_protein, fitting_first_position, parse_variant

VARIANT_COLUMNS = ("variant", "variants", "mutant", "mutation", "mutations", "hgvs_pro", "aa_substitutions")


def read_variants(
    path: Path,
    proteins: Sequence[Protein],
    columns: Sequence[str],
    only: Sequence[Protein] = (),
    variant: str | None = None,
    gaps: Sequence[float] = (),
    strict: bool = True,
) -> tuple[pd.DataFrame, list[tuple[Protein, Mutations]]]:
    """The rows of a table, or of a folder of tables, and each one's protein and mutations.

    The table is indexed by line, and has its `columns` under the given spellings. `only` selects proteins.
    """
    files = [path]
    if path.is_dir():
        unwanted = {protein.name.casefold() for protein in proteins if only and protein not in only}
        files = [file for file in table_files(path) if _stem(file).casefold() not in unwanted]
    tables = []
    variants = list[tuple[Protein, Mutations]]()
    for file in files:
        table = read_table(file, by_line=True, gaps=gaps, strict=strict)
        table = table.rename(columns={find_column(table, name, file): name for name in columns})
        owners = proteins_of(table, proteins, file, _stem(file))
        kept = [not only or owner in only for owner in owners]
        table = table[kept]
        owners = [owner for owner, keep in zip(owners, kept, strict=True) if keep]
        variants += zip(owners, mutations_of(table, owners, file, variant), strict=True)
        if path.is_dir() and "protein" not in map(column_key, table):
            table.insert(0, "protein", [owner.name for owner in owners])
        tables.append(table)
    if not variants:
        whose = " of task.proteins" if only else ""
        raise SettingError(f"task.path={path} holds no variants{whose}. Give a table, or a folder of them.")
    return pd.concat(tables), variants


def _stem(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem


def proteins_of(
    table: pd.DataFrame, proteins: Sequence[Protein], where: object, stem: str | None = None
) -> list[Protein]:
    """Each row's protein: the one in its `protein` column, else the only one, else the one the file is named after."""
    if "protein" in map(column_key, table):
        names = table[find_column(table, "protein", where)].astype(TEXT).fillna("")
        found = {
            name: find_protein(proteins, name, f"{where}, line {line}")
            for line, name in names.drop_duplicates().items()
        }
        return [found[name] for name in names]
    if len(proteins) == 1:
        return [proteins[0]] * len(table)
    if stem is None:
        raise SettingError(f"{where} needs a column 'protein', to choose among {[p.name for p in proteins[:20]]}.")
    return [find_protein(proteins, stem, f"{where} has no column 'protein', so its name must be a protein's")] * len(
        table
    )


def mutations_of(table: pd.DataFrame, owners: Sequence[Protein], where: object, variant: str | None) -> list[Mutations]:
    """Each row's mutations, checked against its wild type."""
    keys = set(map(column_key, table))
    name = variant or next((name for name in VARIANT_COLUMNS if column_key(name) in keys), None)
    if name is None:
        raise SettingError(f"{where} has no column 'variant', only {list(table)}. Rename one, or set task.variant.")
    texts = table[find_column(table, name, where)].astype(TEXT).fillna("")
    mutations = []
    for (line, text), protein in zip(texts.items(), owners, strict=True):
        try:
            mutations.append(parse_variant(text, protein))
        except ValueError as error:
            siblings = texts[[owner is protein for owner in owners]]
            first = fitting_first_position(siblings.sample(min(200, len(siblings)), random_state=0), protein)
            way_out = "Correct or delete the row."
            if first is not None:
                way_out = f"The variants fit the sequence if its FASTA header says first_position={first}."
            raise SettingError(
                f"{where}, {table.index.name or 'row'} {line}, variant {text!r}: {error}. {way_out}"
            ) from None
    return mutations


def read_contacts(path: Path, proteins: Sequence[Protein]) -> dict[str, list[list[int]]]:
    """For each protein, pairs of residue indices, from a table of `position_1` and `position_2`."""
    table = read_table(path, by_line=True)
    contacts: dict[str, list[list[int]]] = {}
    for protein, pair in _sites(table, ("position_1", "position_2"), proteins, path):
        contacts.setdefault(protein.name, []).append(pair)
    return contacts


def read_features(path: Path, proteins: Sequence[Protein], needed: Sequence[Protein]) -> np.ndarray:
    """(residues of the needed proteins, features), from a table of `position` and columns of numbers."""
    table = read_table(path, by_line=True)
    keys = ("protein", "position", "residue")
    values = table[[name for name in table if column_key(name) not in keys]]
    faulty = [
        name for name, column in values.items() if column.dtype.kind not in "iuf" or not np.isfinite(column).all()
    ]
    if faulty or values.empty:
        raise SettingError(f"{path} needs columns of features with a number in every row. Correct or delete {faulty}.")
    rows: dict[tuple[str, int], int] = {}
    for row, (protein, [index]) in enumerate(_sites(table, ("position",), proteins, path)):
        if rows.setdefault((protein.name, index), row) != row:
            raise SettingError(f"{path}, line {table.index[row]}: this position already has features. Keep one row.")
    sites = [(protein, index) for protein in needed for index in range(len(protein.sequence))]
    if lacking := [f"{p.name} {index + p.first_position}" for p, index in sites if (p.name, index) not in rows]:
        raise SettingError(f"{path} has no features for {len(lacking)} residue(s), such as {lacking[0]}. Add them.")
    return values.to_numpy("float32")[[rows[protein.name, index] for protein, index in sites]]


def _sites(
    table: pd.DataFrame, names: Sequence[str], proteins: Sequence[Protein], path: Path
) -> Iterator[tuple[Protein, list[int]]]:
    positions: Mapping[int, Sequence[float]] = table[[find_column(table, name, path) for name in names]].T.to_dict(
        "list"
    )
    for (line, row), protein in zip(positions.items(), proteins_of(table, proteins, path, _stem(path)), strict=True):
        try:
            if any(float(position) % 1 for position in row):
                raise ValueError(f"a position must be a whole number, not {row}")
            yield protein, [protein.index(int(position)) for position in row]
        except ValueError as error:
            raise SettingError(f"{path}, line {line}: {error}. Number positions as the variants do.") from None
