"""The one process that may add to a run folder."""

import contextlib
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from helmeff_ray.errors import InputError
from helmeff_ray.store.compaction import compact
from helmeff_ray.store.lock import locked
from helmeff_ray.store.manifest import Manifest
from helmeff_ray.store.outputs import require_outside_runs
from helmeff_ray.store.parts import PartWriter, list_parts, stage_part, trials_folder
from helmeff_ray.store.run import Run
from helmeff_ray.store.schema import TRIALS
from helmeff_ray.store.transaction import roll_back, transaction

log = logging.getLogger(__name__)

_COLUMNS = frozenset(TRIALS.names)


class RunWriter:
    """Rows are buffered until `flush`, which adds one new file: a file that a reader has seen never changes."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self._rows: list[Mapping[str, Any]] = []
        self._saved_manifest = ""
        self.added_rows = False
        self._parts = PartWriter(run_dir)
        require_outside_runs(run_dir)
        with contextlib.ExitStack() as held:
            try:
                self._made_folder = not run_dir.exists()
                run_dir.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(run_dir))
                roll_back(run_dir)
            except OSError as error:
                raise InputError(f"Cannot use {run_dir} as a run folder: {error.strerror}.") from error
            is_begun = list_parts(run_dir).parts or (run_dir / "manifest.json").exists()
            self.manifest = Run.open(run_dir).manifest if is_begun else Manifest()
            self._lock = held.pop_all()

    @property
    def run(self) -> Run:
        """The run as it stands now, with the manifest that is in memory."""
        return Run(self.run_dir, self.manifest)

    def keep_folder(self) -> None:
        """Otherwise a folder that this writer made is removed again if it never got a manifest."""
        self._made_folder = False

    def add(self, row: Mapping[str, Any]) -> None:
        _require_known(row)
        self._rows.append(row)

    def flush(self) -> None:
        """The manifest goes first, so that no stored row lacks the record of what it ran on. Raises OSError."""
        trials_folder(self.run_dir).mkdir(exist_ok=True)
        if (current := self.manifest.model_dump_json()) != self._saved_manifest:
            self.manifest.write(self.run_dir)
            self._saved_manifest = current
        if self._rows:
            self.write_part(pa.Table.from_pylist(self._rows, TRIALS))
            self._rows.clear()

    def write_part(self, table: pa.Table) -> None:
        self._parts.add(_as_parquet(table))
        self.added_rows = True

    @contextlib.contextmanager
    def all_or_nothing(self, trials: pa.Table) -> Iterator[Path]:
        """Adds the manifest, these rows and the files that are put in the yielded folder. Raises OSError."""
        with transaction(self.run_dir) as staged:
            trials_folder(staged).mkdir()
            if len(trials):
                stage_part(self.run_dir, staged, _as_parquet(trials))
            yield staged
            self.manifest.write(staged)

    def compact(self) -> None:
        self._parts = PartWriter(self.run_dir)
        try:
            compact(self.run_dir)
        except OSError as error:
            log.warning("The parts of %s stay as they are, and are slower to read: %s.", self.run_dir, error.strerror)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._made_folder and not (self.run_dir / "manifest.json").exists():
            shutil.rmtree(self.run_dir, ignore_errors=True)  # The sweep was refused before it began.
        self._lock.close()


def _as_parquet(table: pa.Table) -> bytes:
    _require_known(table.column_names)
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, compression="zstd", write_statistics=False)
    return buffer.getvalue()


def _require_known(columns: Iterable[str]) -> None:
    """Arrow would drop the others without a word."""
    if not _COLUMNS.issuperset(columns):
        raise ValueError(f"A trial has no column {', '.join(sorted(set(columns) - _COLUMNS))}.")
