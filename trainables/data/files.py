"""From a user's file to bytes and text, within a limit on what it may unpack to."""

import gzip
import io
import json
import re
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bs4.dammit import UnicodeDammit

from trainables.errors import SettingError, nearest

if TYPE_CHECKING:
    import pandas as pd

WESTERN_ENCODINGS = ("windows-1252", "iso-8859-1")  # the second has the five bytes that the first lacks
DOS_END = "\x1a"
# A packed file may unpack to this many bytes, or to this many times its own size, whichever is more.
MAX_UNPACKED_BYTES = 2**30
MAX_UNPACKED_RATIO = 100


class Note(UserWarning):
    """A warning that each batch of rows may give again with other examples. One of each `topic` is enough."""

    def __init__(self, text: str, topic: str = "") -> None:
        super().__init__(text)
        self.topic = topic or text


@dataclass(frozen=True)
class Source:
    """The file that messages speak of. `option_prefix` is set when its user can reach the reader's options.

    Unless it is `strict`, what is probably misread only gets a warning.
    """

    path: Path | str
    option_prefix: str | None = None
    strict: bool = True

    def or_set(self, option: str, value: str) -> str:
        """The end of a sentence that offers an option as a second way out."""
        return "" if self.option_prefix is None else f", or set {self.option_prefix}{option}={value}"

    def warn(self, finding: str) -> None:
        """Tell a fact about how the file was read."""
        warnings.warn(f"{self.path} {finding}", UserWarning, stacklevel=3)

    def doubt(self, finding: str) -> None:
        """Refuse what would probably give a wrong result."""
        if self.strict:
            raise SettingError(f"{self.path} {finding} To use it as it is, {self.how_to_set('strict', 'False')}.")
        self.warn(finding)

    def how_to_set(self, option: str, value: str) -> str:
        """Words that tell the user to give an option, as a setting or else in the reader's call."""
        if self.option_prefix is None:
            return f"give the reader {option}={value}"
        return f"set {self.option_prefix}{option}={value.lower()}"

    def refuse(self, cells: "pd.Series", problem: str) -> SettingError:
        """An error about the first of these cells."""
        more = f" (and {len(cells) - 1} more)" if len(cells) > 1 else ""
        where = f"{self.path}, line {cells.index[0]}, column {cells.name!r}"
        return SettingError(f"{where}: {str(cells.iloc[0])!r}{more} {problem}")


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    try:
        data = path.read_bytes()
        return _gunzip(data, path) if data.startswith(b"\x1f\x8b") else data
    except FileNotFoundError:
        beside = [other.name for other in path.parent.glob("*")]
        raise SettingError(f"There is no file {path}. {nearest(path.name, beside) if beside else ''}".strip()) from None
    except (OSError, EOFError, zlib.error) as error:
        raise SettingError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _gunzip(data: bytes, path: Path) -> bytes:
    # The size that a gzip file states wraps around at 4 GiB, so the content is measured before any of it is kept.
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while file.read(2**20):
            check_unpacked_size(path, file.tell(), len(data))
        size = file.tell()
        file.seek(0)
        return file.read(size)


def check_unpacked_size(where: object, unpacked_bytes: int, file_bytes: int) -> None:
    """Refuse a small file that would fill the memory."""
    if unpacked_bytes > max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * file_bytes):
        raise SettingError(
            f"{where} has {file_bytes:,} bytes but unpacks to {unpacked_bytes / 2**30:,.1f} GiB or more. The limit is "
            f"{MAX_UNPACKED_BYTES / 2**30:g} GiB, or {MAX_UNPACKED_RATIO} times the file's size if that is more. "
            "If the file is sound, save it without compression."
        )


def decode(data: bytes, source: Source, encoding: str | None = None) -> str:
    """Every text that a user gives us is decoded here: in `encoding`, or else as Unicode, or else as Windows-1252."""
    way_out = f"as UTF-8{source.or_set('encoding', 'NAME')}."
    if encoding or not data:
        try:
            return data.decode(encoding or "utf-8").rstrip(DOS_END)
        except LookupError:
            raise SettingError(f"{encoding!r} is not an encoding. Examples: utf-8, cp1252, shift_jis.") from None
        except UnicodeDecodeError as error:
            raise SettingError(
                f"{source.path} is not {encoding} text (byte {error.start}). Save it as UTF-8."
            ) from None
    # The first that fits is taken. Statistical detectors misread short files, and tables of numbers in UTF-16.
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), *WESTERN_ENCODINGS])
    text = decoded.unicode_markup or ""
    if len(re.findall(r"[\x01-\x08\x0e-\x19]", text[:2000])) > 3:
        raise SettingError(
            f"{source.path} is not a text file. Save a table as CSV, TSV, xlsx or Parquet, text {way_out}"
        )
    if decoded.original_encoding in WESTERN_ENCODINGS:
        source.warn(
            f"is not UTF-8, and is read as Windows-1252. If {_first_accented(text)!r} is misspelt, "
            f"save the file {way_out}"
        )
    return text.rstrip(DOS_END)


def _first_accented(text: str) -> str:
    word = re.search(r"\b\w*[^\x00-\x7f]+\w*|[^\x00-\x7f]+\w*", text)
    return word[0] if word else ""
