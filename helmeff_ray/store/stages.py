"""load/: the requests of each stage of sustained load, in a file that is written once, whole."""

import logging
import zlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from helmeff_ray.errors import InputError
from helmeff_ray.store.files import write_atomically
from helmeff_ray.store.manifest import Manifest, StageRecord

log = logging.getLogger(__name__)

FOLDER = "load"
_ROWS_PER_GROUP = 10_000
LOAD_ROWS = pa.schema(
    [
        ("target", pa.string()),
        ("stage", pa.string()),
        # When it was due, and when it left, from the stage's start.
        ("arrival_s", pa.float64()),
        ("sent_s", pa.float64()),
        # As the server counted them; of a failed request, as they were asked for.
        ("prompt_tokens", pa.int32()),
        ("output_tokens", pa.int32()),
        # From `arrival_s`. A failed request's runtime is until it failed.
        ("first_token_s", pa.float64()),
        ("runtime_s", pa.float64()),
        ("status", pa.string()),
        ("error", pa.string()),
        ("cached_tokens", pa.int32()),
        ("cost_usd", pa.float64()),
        # When each chunk of the stream came, from `arrival_s`. Only a probe keeps them.
        ("token_times_s", pa.list_(pa.float64())),
    ]
)


def as_load_rows(given: pa.Table, target: str, stage: str) -> pa.Table:
    """The rows with every column of LOAD_ROWS, from a table that has only some of them."""
    constants = {"target": target, "stage": stage} | ({} if "status" in given.column_names else {"status": "ok"})
    columns = [
        given[field.name].cast(field.type)
        if field.name in given.column_names and field.name not in constants
        else pa.repeat(pa.scalar(constants.get(field.name), field.type), len(given))
        for field in LOAD_ROWS
    ]
    return pa.table(columns, schema=LOAD_ROWS)


def write_stage(run_dir: Path, target: str, name: str, record: StageRecord, tables: Iterable[pa.Table]) -> None:
    """Fills in the record's file. The stage counts once the manifest is saved with that record. Raises OSError."""
    buffer, record.requests = pa.BufferOutputStream(), 0
    with pq.ParquetWriter(buffer, LOAD_ROWS, compression="zstd", write_statistics=False) as writer:
        for table in tables:
            for start in range(0, len(table), _ROWS_PER_GROUP):
                writer.write_table(as_load_rows(table.slice(start, _ROWS_PER_GROUP), target, name))
            record.requests += len(table)
    data = buffer.getvalue()
    # Named after the stage, so that one which was written and never entered is replaced, and not doubled.
    identity = f"{target}\0{name}".encode()
    record.file = f"stage-{zlib.crc32(identity):08x}{zlib.adler32(identity):08x}.parquet"
    record.crc32 = zlib.crc32(data)
    (run_dir / FOLDER).mkdir(exist_ok=True)
    write_atomically(run_dir / FOLDER / record.file, data)


def read_stage(run_dir: Path, record: StageRecord) -> pa.Table:
    """Empty for a stage of which only a summary is known."""
    if record.file is None:
        return LOAD_ROWS.empty_table()
    path = run_dir / FOLDER / Path(record.file).name
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore it, or resume the sweep.") from error
    if zlib.crc32(data) != record.crc32:
        raise InputError(f"{path} is damaged: its checksum is not that of what was written. Move it away, and resume.")
    # Each thread would keep memory of its own.
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)


def forget_lost_stages(run_dir: Path, manifest: Manifest) -> None:
    """Drops the stages whose rows are gone from the manifest, so that a resume measures them again."""
    for name, target in manifest.targets.items():
        for stage, record in list(target.stages.items()):
            if record.file and not (run_dir / FOLDER / record.file).is_file():
                log.warning("%s: the rows of the stage %s are gone.", name, stage)
                del target.stages[stage]
