"""A sweep writes a part a second. When it ends they become one, which is read many times faster.

The new trials/ is built beside the old one and swapped with it whole, so that no reader ever sees a row twice.
"""

import ctypes
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from helmeff_ray.store.files import write_atomically
from helmeff_ray.store.parts import LAST_FOLDER, LIST_NAME, NEXT_FOLDER, Listing, Part, crc32_of, list_parts, part_name
from helmeff_ray.store.schema import TRIALS
from helmeff_ray.store.trials import opened_part, with_columns

_ROWS_PER_GROUP = 50_000
# Thousands of small tables take far more memory than their rows.
_MOST_PARTS_PER_GROUP = 256
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


class _WouldLoseColumns(Exception):
    """A later release wrote a part."""


def compact(run_dir: Path) -> None:
    """The folder's lock must be held. After an OSError, such as a full disk's, the parts are as they were."""
    listing, trials = list_parts(run_dir), run_dir / "trials"
    listing.folder.mkdir(exist_ok=True)
    listing.folder.rename(trials)
    _remove_leftovers(run_dir)
    listing = list_parts(run_dir)
    if len(listing.parts) + len(listing.lost) < 2 or listing.strays:  # A stray file is not ours to remove.
        return
    try:
        _build(listing, run_dir / NEXT_FOLDER)
        _swap(run_dir / NEXT_FOLDER, trials, aside=run_dir / LAST_FOLDER)
    except _WouldLoseColumns:
        pass
    finally:
        if trials.exists():
            _remove_leftovers(run_dir)


def _remove_leftovers(run_dir: Path) -> None:
    for name in (NEXT_FOLDER, LAST_FOLDER):
        shutil.rmtree(run_dir / name, ignore_errors=True)


def _build(listing: Listing, folder: Path) -> None:
    folder.mkdir()
    shutil.copymode(listing.folder, folder)
    name = part_name(1)
    with (folder / name).open("w+b") as file:
        with pq.ParquetWriter(file, TRIALS, compression="zstd", write_statistics=False) as writer:
            _copy_rows(listing, writer)
        file.flush()
        os.fsync(file.fileno())
        file.seek(0)
        write_atomically(folder / LIST_NAME, Part(name, crc32_of(file)).line)


def _copy_rows(listing: Listing, writer: pq.ParquetWriter) -> None:
    group: list[pa.Table] = []
    for part in listing.parts:
        with opened_part(listing, part) as file:
            if not set(file.schema_arrow.names) <= set(TRIALS.names):
                raise _WouldLoseColumns
            for batch in file.iter_batches(_ROWS_PER_GROUP, use_threads=False):
                group.append(with_columns(pa.Table.from_batches([batch]), TRIALS.names))
                if sum(map(len, group)) >= _ROWS_PER_GROUP or len(group) == _MOST_PARTS_PER_GROUP:
                    writer.write_table(pa.concat_tables(group))
                    group = []
    if group:
        writer.write_table(pa.concat_tables(group))


def _swap(new: Path, old: Path, aside: Path) -> None:
    if _exchange(new, old):
        return
    # Between these two, plain pyarrow finds no folder. Our readers look in `aside`, and the next writer moves it back.
    old.rename(aside)
    new.rename(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, which Linux can do on local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _CURRENT_FOLDER, os.fsencode(first), _CURRENT_FOLDER, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
