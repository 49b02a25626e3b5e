"""Reading a table's column that assigns rows to training, validation and test, however it spells those."""

from typing import Any

from trainables import SettingError

PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def part_names(column: Any, path: object) -> Any:
    """An array of "train", "val" and "test", from a pandas column that is indexed by line."""
    parts = column.astype("str").str.lower().map(PART_NAMES)
    if len(odd := column[parts.isna()]):
        raise SettingError(
            f"{path}, line {odd.index[0]}: {column.name!r} holds {str(odd.iloc[0])!r}. Write train, val or test."
        )
    return parts.to_numpy(str)
