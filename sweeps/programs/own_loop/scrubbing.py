"""Overwriting known secrets in the files that a run has written, such as a checkpoint that holds its arguments.

A secret becomes as many asterisks, so every length and offset in the file still holds. Zip archives, which
`torch.save` writes, and TensorBoard's files also get their checksums anew.
"""

import contextlib
import mmap
import os
import shutil
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path

from sweeps.redaction import secret_values

COMPRESSED_BYTES = 64 * 2**20
"""A compressed member of an archive that is larger than this holds data, and is not unpacked."""


def scrub(folder: Path) -> None:
    """Overwrite the secrets in each file below `folder`. Whatever a link leads to is the user's, and stays."""
    secrets = sorted((secret.encode(errors="replace") for secret in secret_values()), key=len, reverse=True)
    if not secrets:
        return
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            # A file may go at any time, and an archive may be one that a stopped run has left unfinished.
            with contextlib.suppress(FileNotFoundError, zipfile.BadZipFile):
                if file.is_file() and not file.is_symlink() and _holds(file, secrets):
                    _rewrite(file, secrets)


def _holds(file: Path, secrets: Sequence[bytes]) -> bool:
    if not file.stat().st_size:
        return False
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if any(content.find(secret) >= 0 for secret in secrets):
            return True
    if not _is_archive(file):
        return False
    with zipfile.ZipFile(file) as archive:
        packed = [one for one in archive.infolist() if one.compress_type and one.file_size <= COMPRESSED_BYTES]
        return any(secret in content for content in map(archive.read, packed) for secret in secrets)


def _is_archive(file: Path) -> bool:
    with open(file, "rb") as opened:
        return opened.read(4) == b"PK\x03\x04" and zipfile.is_zipfile(opened)


def _rewrite(file: Path, secrets: Sequence[bytes]) -> None:
    """Replace the file with a scrubbed copy, so that a crash leaves it whole and a hard link's other name stays."""
    copy = file.with_name(f".{file.name}.scrubbed")
    if _is_archive(file):
        with zipfile.ZipFile(file) as archive, zipfile.ZipFile(copy, "w") as scrubbed:
            for member in archive.infolist():
                scrubbed.writestr(member, _overwritten(archive.read(member), secrets))
    elif ".tfevents." in file.name:
        copy.write_bytes(_overwritten_events(file.read_bytes(), secrets))
    else:
        copy.write_bytes(_overwritten(file.read_bytes(), secrets))
    shutil.copystat(file, copy)
    copy.replace(file)


def _overwritten(content: bytes, secrets: Sequence[bytes]) -> bytes:
    for secret in secrets:
        content = content.replace(secret, b"*" * len(secret))
    return content


def _overwritten_events(content: bytes, secrets: Sequence[bytes]) -> bytes:
    """Each record is a length of 8 bytes, its checksum of 4, the data, and the data's checksum of 4."""
    scrubbed = bytearray(_overwritten(content, secrets))
    start = 12
    while start <= len(content):
        end = start + struct.unpack_from("<Q", content, start - 12)[0]
        if scrubbed[start:end] != content[start:end]:
            scrubbed[end : end + 4] = _event_checksum(scrubbed[start:end])
        start = end + 16
    return bytes(scrubbed)


def _event_checksum(data: bytearray) -> bytes:
    """CRC-32C, masked as in a TFRecord file."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
