"""The tables in a folder."""

from pathlib import Path

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def table_files(folder: Path) -> list[Path]:
    """In order of name, without hidden files and a spreadsheet's lock files."""
    files = folder.glob("[!.~]*")
    return sorted(file for file in files if Path(file.name.lower().removesuffix(".gz")).suffix in TABLE_SUFFIXES)
