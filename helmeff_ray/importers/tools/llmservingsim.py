"""The requests.jsonl of LLMServingSim's runs of a real vLLM, which has the engine's own clock, and their meta.json."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.importers.imported import Imported, Importer, ImportOptions
from helmeff_ray.importers.set_ups import name_of, pool_replicas, refuse_first
from helmeff_ray.importers.stages import add_stage, from_zero, timed_stage
from helmeff_ray.importers.tools.results import file_beside, first_record, reader_of, records, unzipped_name, with_keys
from helmeff_ray.store.manifest import ServerLimits, StageRecord
from helmeff_ray.workload.tables.columns import OUTPUT_TOKENS, PROMPT_TOKENS, Column
from helmeff_ray.workload.tables.reader import read_table

_MOMENTS = ("queued_ts", "first_token_ts", "last_token_ts")
_COLUMNS = (
    PROMPT_TOKENS,
    OUTPUT_TOKENS,
    *(Column(name, float, required=True, may_be_blank=False, most=1e10) for name in _MOMENTS),
)
_REQUESTS, _META = "requests.jsonl", "meta.json"


@reader_of("LLMServingSim")
def read_requests(path: Path, options: ImportOptions) -> list[Imported]:
    table = read_table(path, _COLUMNS, options.columns)
    table.refuse_faults(except_in=table.failures.failed)
    queued, first, last = (table.values[name] for name in _MOMENTS)
    out_of_order = pc.or_(pc.less(first, queued), pc.less(last, first)).fill_null(False).to_numpy()
    refuse_first(table, out_of_order, f"{', '.join(_MOMENTS)} are not in that order")
    times = {"arrival_s": queued, "first_token_s": pc.subtract(first, queued), "runtime_s": pc.subtract(last, queued)}
    lengths = {name: table.values[name] for name in ("prompt_tokens", "output_tokens")}
    rows = pa.table(times | lengths | {"status": table.failures.status(), "error": table.failures.error()})
    name = name_of(path)
    target = Imported(name, name, "imported", source_notes=["'queued_ts' is the arrival", *table.ignored_notes()])
    add_stage(target, name, timed_stage(from_zero(rows.filter(queued.is_valid())), StageRecord()))
    if (meta := file_beside(path, _META)).is_file():
        _read_meta(target, meta)
    return [target]


def _read_meta(target: Imported, path: Path) -> None:
    (meta,) = records(path)
    engine = meta.get("engine_kwargs", {})
    target.limits = ServerLimits(
        step_tokens=engine.get("max_num_batched_tokens"),
        max_sequences=engine.get("max_num_seqs"),
        kv_cache_tokens=meta.get("kv_cache", {}).get("num_kv_tokens"),
    )
    target.device, target.tp = meta.get("hardware", {}).get("device_name"), engine.get("tensor_parallel_size")
    if (replicas := engine.get("data_parallel_size", 1)) > 1:
        pool_replicas(target, replicas)
    target.source_notes.append(f"what no flag says of the server is taken from {_META} beside it")


def requests_beside(path: Path, head: bytes) -> Path | None:
    is_meta = unzipped_name(path) == _META and "engine_kwargs" in first_record(path)
    return file_beside(path, _REQUESTS) if is_meta else None


IMPORTER = Importer(None, read_requests, matches=with_keys(*_MOMENTS))
