"""The files of trials/, and the list of them that shows when one is lost, added or changed.

A part is written under a hidden name, entered in the list, and then renamed. So whatever moment a driver is killed
at, a listed part exists and a visible one is listed. Arrow passes over names that start with a dot or an underscore.
"""

import json
import os
import re
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from helmeff_ray.errors import InputError
from helmeff_ray.store.files import write_atomically
from helmeff_ray.store.transaction import recover

LIST_NAME = "_parts.jsonl"
# Where compaction builds the next trials/, and where it puts the last one on a file system that cannot swap the two.
NEXT_FOLDER, LAST_FOLDER = ".trials-next", ".trials-last"
_PART_NAME = re.compile(r"part-(\d{8})\.parquet")
_BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class Part:
    name: str
    # None where the folder has no list.
    crc32: int | None = None

    @property
    def line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


@dataclass(frozen=True)
class Listing:
    folder: Path
    parts: list[Part]
    lost: list[Part]
    # Visible files that are not this run's. Plain pyarrow would read them too.
    strays: list[str]
    has_list: bool

    @property
    def last_number(self) -> int:
        names = [*(part.name for part in (*self.parts, *self.lost)), *self.strays]
        return max((int(match[1]) for name in names if (match := _PART_NAME.fullmatch(name))), default=0)

    def open(self, part: Part) -> BinaryIO:
        """Open the part under either of its names, since it may be in the middle of a rename."""
        for path in (self.folder / part.name, pending_path(self.folder, part.name)):
            try:
                return path.open("rb")
            except FileNotFoundError:
                continue
        return (self.folder / part.name).open("rb")


def part_name(number: int) -> str:
    return f"part-{number:08d}.parquet"


def pending_path(folder: Path, name: str) -> Path:
    return folder / f".{name}.pending"


def trials_folder(run_dir: Path) -> Path:
    is_between_renames = not (run_dir / "trials").exists() and (run_dir / LAST_FOLDER).exists()
    return run_dir / (LAST_FOLDER if is_between_renames else "trials")


def crc32_of(file: BinaryIO) -> int:
    checksum = 0
    while block := file.read(_BLOCK_BYTES):
        checksum = zlib.crc32(block, checksum)
    return checksum


def list_parts(run_dir: Path) -> Listing:
    recover(run_dir)
    folder = trials_folder(run_dir)
    # Before the list is read, so that a part which a running sweep adds meanwhile is no stray.
    visible = {name for name in os.listdir(folder) if not name.startswith((".", "_"))} if folder.is_dir() else set()
    listed = _read_list(folder / LIST_NAME)
    expected = _numbered_without_gaps(visible) if listed is None else listed

    def exists(part: Part) -> bool:
        return part.name in visible or pending_path(folder, part.name).exists() or (folder / part.name).exists()

    present = {part for part in expected if exists(part)}
    return Listing(
        folder,
        parts=[part for part in expected if part in present],
        lost=[part for part in expected if part not in present],
        strays=sorted(visible - {part.name for part in expected}),
        has_list=listed is not None,
    )


def _numbered_without_gaps(names: set[str]) -> list[Part]:
    numbers = sorted(int(match[1]) for name in names if (match := _PART_NAME.fullmatch(name)))
    # A number far beyond the others is a renamed file, and not the last of millions.
    most_missing = 100_000
    if numbers and numbers[-1] <= len(numbers) + most_missing:
        numbers = list(range(1, numbers[-1] + 1))
    return [Part(part_name(number)) for number in numbers]


def _read_list(path: Path) -> list[Part] | None:
    try:
        # What follows the last line break was cut short, and its part was never renamed.
        *lines, _ = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return None
    try:
        parts = [Part(entry["name"], entry["crc32"]) for entry in map(json.loads, lines)]
        if not all(_PART_NAME.fullmatch(part.name) for part in parts) or len({p.name for p in parts}) < len(parts):
            raise ValueError
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged. Move it away to read the parts without their checksums.") from None
    return parts


def _take_over(run_dir: Path) -> int:
    """Finish what a killed driver began, and list the parts if nothing does. Returns the last part's number."""
    folder = run_dir / "trials"
    trials_folder(run_dir).mkdir(exist_ok=True)
    trials_folder(run_dir).rename(folder)
    listing, entries = list_parts(run_dir), []
    for part in listing.parts:
        if not (folder / part.name).exists():
            pending_path(folder, part.name).rename(folder / part.name)
        with listing.open(part) as file:
            entries.append(Part(part.name, crc32_of(file)) if part.crc32 is None else part)
    every_part = sorted([*entries, *listing.lost], key=lambda part: part.name)
    write_atomically(folder / LIST_NAME, b"".join(part.line for part in every_part))
    return listing.last_number


def stage_part(run_dir: Path, staged: Path, data: bytes) -> None:
    """Write the run's next part, and its list with that part in it, to the folder of a transaction."""
    last_number, listed = 0, b""
    if list_parts(run_dir).last_number:
        last_number, listed = _take_over(run_dir), (run_dir / "trials" / LIST_NAME).read_bytes()
    part = Part(part_name(last_number + 1), zlib.crc32(data))
    write_atomically(staged / "trials" / part.name, data)
    write_atomically(staged / "trials" / LIST_NAME, listed + part.line)


class PartWriter:
    """Adds parts to a folder whose lock is held. Each method raises OSError with nothing changed."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._folder = run_dir, run_dir / "trials"
        self._last_number: int | None = None

    def add(self, data: bytes) -> None:
        if self._last_number is None:
            self._last_number = _take_over(self._run_dir)
        part = Part(part_name(self._last_number + 1), zlib.crc32(data))
        pending = pending_path(self._folder, part.name)
        try:
            write_atomically(pending, data)
            self._enter(part)
        except OSError:
            pending.unlink(missing_ok=True)
            raise
        pending.rename(self._folder / part.name)
        self._last_number += 1

    def _enter(self, part: Part) -> None:
        with (self._folder / LIST_NAME).open("ab", buffering=0) as file:
            size, unwritten = file.tell(), part.line
            try:
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
