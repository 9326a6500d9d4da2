"""Read a user's text file in whichever encoding their editor chose, compressed or not."""

import math
from pathlib import Path

from charset_normalizer import from_bytes

from helmeff_ray.errors import InputError, describe

# Offered every code page, the library reads a short table with one accent as Urdu or Cyrillic.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def decode(data: bytes, origin: object, checked_characters: int | None = None) -> str:
    """A NUL among the first `checked_characters`, or by default anywhere, shows that it is not text."""
    # Tables and configs do not look like prose. With the least sample and no threshold, only validity counts.
    match = from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    text = str(match)
    if match is None or "\0" in text[:checked_characters]:
        raise InputError(f"{origin} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_bytes(path: Path) -> bytes:
    """Decompressed, if the name ends in .gz, .bz2, .zst or .lz4."""
    import pyarrow as pa  # It takes longer to import than a config takes to read.

    try:
        with path.open("rb") as file:
            # Arrow cannot open a pipe by its name.
            data: bytes = pa.input_stream(path).read() if file.seekable() else file.read()
    except OSError as error:
        if error.errno:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise InputError(
            f"{path} is damaged or cut short, or is not {path.suffix} ({describe(error, 200)})."
        ) from error
    return data


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)
